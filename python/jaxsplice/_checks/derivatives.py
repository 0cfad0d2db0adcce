"""Checks derivative rules against finite differences."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._base.errors import DerivativeError
from . import Unavailable
from .compare import assert_all, is_inexact, magnitude, widened

Arrays = list[Any]


def derivatives(f: Callable[..., Any], args: Sequence[Any]) -> str | None:
    """Returns a note if only one mode works."""
    tree: Any
    leaves, tree = jax.tree.flatten(tuple(args))
    modes = set()
    rng = np.random.default_rng(0)
    # One operand at a time, so that a large derivative cannot hide a wrong small one.
    for index in (i for i, x in enumerate(leaves) if is_inexact(x)):

        def function(x: Any, index: int = index) -> Arrays:
            results = f(*tree.unflatten([*leaves[:index], x, *leaves[index + 1 :]]))
            return [y for y in jax.tree.leaves(results) if is_inexact(y)]

        modes |= _check_operand(function, leaves[index], f"along operand {index}", rng)
    if not modes:
        raise Unavailable("no float result has a rule for a float operand; see jaxsplice.with_derivatives")
    return None if len(modes) == 2 else f"in {modes.pop()} mode only"


def _random_like(x: Any, rng: np.random.Generator) -> Any:
    values = rng.uniform(0.5, 1, x.shape) * rng.choice([-1, 1], x.shape)
    return values * np.exp(2j * np.pi * rng.random(x.shape)) if jnp.iscomplexobj(x) else values


def _check_operand(function: Callable[[Any], Arrays], x: Any, along: str, rng: np.random.Generator) -> set[str]:
    results = function(x)
    if not results:
        return set()
    push = _attempt(lambda: jax.jvp(function, (x,), (x,))) and (lambda t: jax.jvp(function, (x,), (t,))[1])
    pull = _attempt(lambda: jax.vjp(function, x)[1](results)) and jax.vjp(function, x)[1]
    if not push and not pull:
        return set()
    epsilon = max(float(jnp.finfo(y.dtype).eps) for y in (x, *results))
    step, size = 2.0 ** round(np.log2(epsilon) / 3), np.abs(widened(x))
    size = np.where(size > 0, size, 1e-2)
    # A short step suits a function that oscillates, and one in proportion to x suits a power or a logarithm.
    for scale in (np.minimum(size, np.maximum(1, 32 * size * epsilon / step)), size):
        moved = x + jnp.asarray(_random_like(x, rng) * scale * step / 2, x.dtype)
        direction = (moved - x) * (2 / step)  # so that the steps are exact
        slopes, errors = _differences(function, x, direction, results, step)
        if all(
            magnitude(error) <= magnitude(slope) / 4 or not slope.any()
            for slope, error in zip(slopes, errors, strict=True)
        ):
            break
    else:
        raise Unavailable(f"finite differences {along} are too imprecise here; try float64, or another point")
    tangents = [widened(t) for t in push(direction)] if push else []
    for i, tangent in enumerate(tangents):
        agrees = ~np.isfinite(slopes[i] + errors[i]) | (np.abs(tangent - slopes[i]) <= errors[i])
        assert_all(
            agrees,
            tangent,
            slopes[i],
            f"against finite differences in a random direction, the jvp of result {i} {along}",
        )
    for i, slope in enumerate((tangents or slopes) if pull else []):
        known = np.isfinite(slope + errors[i])
        # A jvp that has passed is the sharper oracle.
        allowed = 64 * epsilon * np.sqrt(slope.size) * magnitude(slope) if tangents else np.sum(errors[i][known])
        # The first cotangent makes all terms add up, which shows a wrong scale; the second, a wrong place.
        for values in (np.abs(_random_like(results[i], rng)) * np.conj(np.sign(slope)), _random_like(results[i], rng)):
            cotangents = [jnp.zeros_like(y) for y in results]
            cotangents[i] = jnp.asarray(np.where(known, values, 0), results[i].dtype)
            terms = widened(pull(cotangents)[0]) * widened(direction)
            actual, expected = np.nansum(terms).real, np.sum((widened(cotangents[i]) * slope)[known]).real
            if not abs(actual - expected) <= allowed + 64 * epsilon * np.nansum(np.abs(terms)):
                raise AssertionError(
                    f"in a random direction, the vjp of result {i} {along} gives {actual:.6g} and not {expected:.6g}"
                )
    return {mode for mode, found in [("forward", push), ("reverse", pull)] if found}


def _attempt(differentiate: Callable[[], Any]) -> Any:
    """None if there is no rule."""
    try:
        return differentiate()
    except DerivativeError:
        return None
    except TypeError as error:
        if "custom_vjp" in str(error):  # JAX's way of saying that there is no forward mode
            return None
        raise


def _differences(
    function: Callable[[Any], Arrays], x: Any, direction: Any, results: Arrays, step: float
) -> tuple[Arrays, Arrays]:
    """Central differences, and bounds on their error from a second step size, from a kink and from rounding."""
    samples = ([widened(y) for y in function(x + k * step * direction)] for k in (-1, -0.5, 0.5, 1))
    slopes, errors = [], []
    with np.errstate(invalid="ignore"):
        for y, far_below, below, above, far_above in zip(results, *samples, strict=True):
            middle, fine, coarse = widened(y), (above - below) / step, (far_above - far_below) / (2 * step)
            kink = 4 * (above + below - 2 * middle) - (far_above + far_below - 2 * middle)
            rounding = 8 * float(jnp.finfo(y.dtype).eps) / step * (magnitude(middle) + magnitude(fine))
            slopes.append(np.asarray(fine))
            # At a kink there is no derivative to compare with.
            is_smooth = np.abs(kink) / step <= 4 * rounding + np.abs(fine) / 8
            errors.append(np.where(is_smooth, 4 * np.abs(fine - coarse) + rounding, np.nan))
    return slopes, errors
