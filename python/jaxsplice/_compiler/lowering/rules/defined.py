"""The primitives that `definitions` writes in JAX."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .... import _compat
from ...ir.algebra import extremes
from ...ir.expr import Point
from ...numbers.terms import Term
from ..builder import Builder
from ..definitions import bits, factors, folds, fourier, ordering, spectra
from ..expansion import expand
from ..jaxprs import RULES, lower_function, lower_jaxpr, rule
from ..tile import Tile, derive

_ALGEBRA, _REDUCTIONS, _WINDOWS, _SORTING = "Linear algebra", "Reductions", "Convolutions and windows", "Sorting"
_THREEFRY_COST = 60  # of each of its two results
_Definition = Callable[..., Any]  # takes the equation, and its operands as JAX values


def _defined(names: str, group: str) -> Callable[[_Definition], _Definition]:
    def register(definition: _Definition) -> _Definition:
        rule(names, group)(lambda b, eqn, *tiles: lower_function(b, eqn, functools.partial(definition, eqn), tiles))
        return definition

    return register


def _mapped(function: Callable[..., Any], axes: int) -> Callable[..., Any]:
    for _ in range(axes):
        function = jax.vmap(function)
    return function


def _algebra(
    name: str, function: Callable[..., Any], *parameters: str, is_small: Callable[[Builder, Any], bool]
) -> None:
    """LAPACK takes what is not small, where there is one."""

    @rule(name, _ALGEBRA)
    def lower(b: Builder, eqn: Any, *tiles: Tile) -> list[Any]:
        is_unusual = eqn.params.get("subset_by_index") or eqn.params.get("perturb_singular")
        if is_unusual or (b.calls and not b.calls.target.is_standalone and not is_small(b, eqn)):
            return lower_jaxpr(b, expand(b, eqn, RULES), tiles)
        if b.matches_libraries and name in ("eigh", "svd") and _needs_vectors(b, eqn):
            raise b.unsupported(f"the vectors of {name}, whose signs cuSOLVER chooses,")
        one = functools.partial(function, **{key: eqn.params[key] for key in parameters})
        return lower_function(
            b, eqn, _mapped(one, len(tiles[-1 if name == "tridiagonal_solve" else 0].shape) - 2), tiles
        )


def _is_unrolled(b: Builder, eqn: Any) -> bool:
    return factors.is_small(eqn.invars[0].aval.shape)


def _needs_vectors(b: Builder, eqn: Any) -> bool:
    """Whether the eigenvectors or the singular vectors are used, to which each library gives its own signs."""
    return any(b.used_results[:1] if eqn.primitive.name == "eigh" else b.used_results[1:])


def _is_small_spectrum(b: Builder, eqn: Any) -> bool:
    return max(eqn.invars[0].aval.shape[-2:]) <= spectra.UNROLLED and not _needs_vectors(b, eqn)


_SOLVING = "left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal"
_algebra("cholesky", factors.cholesky, is_small=_is_unrolled)
_algebra("lu", factors.lu, is_small=_is_unrolled)
_algebra("triangular_solve", factors.triangular_solve, *_SOLVING, is_small=_is_unrolled)
_algebra("geqrf", factors.geqrf, is_small=_is_unrolled)
_algebra("householder_product", factors.householder_product, is_small=_is_unrolled)
_algebra("ormqr", factors.ormqr, "left", "transpose", is_small=_is_unrolled)
_algebra("tridiagonal_solve", factors.tridiagonal_solve, is_small=lambda *_: True)
_algebra("eigh", spectra.eigh, "lower", is_small=_is_small_spectrum)
_algebra("svd", spectra.svd, "full_matrices", "compute_uv", is_small=_is_small_spectrum)


@_defined("lu_pivots_to_permutation", _ALGEBRA)
def _permutation(eqn: Any, pivots: Any) -> Any:
    return _mapped(functools.partial(factors.permutation, size=eqn.params["permutation_size"]), pivots.ndim - 1)(pivots)


@_defined("fft", "Products")
def _fft(eqn: Any, x: Any) -> Any:
    return fourier.fft(x, eqn.params["fft_type"].name, eqn.params["fft_lengths"])


def _along(axis: int, function: Callable[..., Sequence[Any]], arrays: Sequence[Any]) -> list[Any]:
    results = _mapped(function, arrays[0].ndim - 1)(*(jnp.moveaxis(x, axis, -1) for x in arrays))
    return [jnp.moveaxis(x, -1, axis) for x in results]


@_defined("sort", _SORTING)
def _sort(eqn: Any, *arrays: Any) -> list[Any]:
    return _along(eqn.params["dimension"], functools.partial(ordering.sort, num_keys=eqn.params["num_keys"]), arrays)


@_defined("top_k approx_top_k", _SORTING)
def _top_k(eqn: Any, x: Any) -> list[Any]:
    axis, largest = eqn.params.get("axis", eqn.params.get("reduction_dimension")), eqn.params.get("is_max_k", True)
    return _along(axis, functools.partial(ordering.top_k, k=eqn.outvars[0].aval.shape[axis], largest=largest), [x])


@rule("reduce", _REDUCTIONS)
def _reduce(b: Builder, eqn: Any, *tiles: Tile) -> list[Any]:
    """XLA first drops the arrays whose totals nothing needs, which decides the order in which it folds the others."""
    count, used = len(eqn.outvars), list(b.used_results)
    kept, combine = _compat.fold_of_used(eqn.params["jaxpr"], used if len(used) == count else [True] * count)
    operands = [tiles[k + offset] for offset in (0, count) for k in kept]
    fold = lambda *xs: folds.reduce_by_jaxpr(xs[: len(kept)], xs[len(kept) :], combine, eqn.params["dimensions"])
    results = dict(zip(kept, lower_function(b, eqn, fold, operands, variant=tuple(kept)), strict=True))
    return [results.get(k) for k in range(count)]


@_defined("reduce_window", _WINDOWS)
def _reduce_window(eqn: Any, *operands: Any) -> Sequence[Any]:
    combine = lambda *xs: jax.core.eval_jaxpr(_compat.open_jaxpr(eqn.params["jaxpr"])[0], eqn.params["consts"], *xs)
    count = len(eqn.outvars)
    return folds.Windows.of(eqn.params, eqn.outvars[0].aval.shape).reduce(operands[:count], operands[count:], combine)


def _extremes(eqn: Any, x: Any, shape: Sequence[int]) -> Any:
    least, greatest = extremes(x.dtype)
    keeps, worst = (operator.ge, least) if eqn.params["select_prim"].name == "ge" else (operator.le, greatest)
    for_scatter = eqn.primitive.name == "select_and_scatter_add"
    return folds.Windows.of(eqn.params, shape).chosen(x, keeps, np.array(worst, x.dtype), for_scatter)


@_defined("select_and_gather_add", _WINDOWS)
def _select_and_gather(eqn: Any, tangents: Any, x: Any) -> Any:
    chosen = _extremes(eqn, x, eqn.outvars[0].aval.shape)
    return tangents.ravel().at[chosen].get(mode="fill", fill_value=0, wrap_negative_indices=False)


@_defined("select_and_scatter_add", _WINDOWS)
def _select_and_scatter(eqn: Any, source: Any, x: Any) -> Any:
    places = jnp.zeros(x.size, source.dtype).at[_extremes(eqn, x, source.shape)]
    add = places.max if source.dtype == bool else places.add
    return add(source, mode="drop", wrap_negative_indices=False).reshape(x.shape)


@rule("rng_bit_generator", "Random numbers")
def _rng_bit_generator(b: Builder, eqn: Any, state: Tile) -> list[Any]:
    dtype, is_threefry = np.dtype(eqn.params["dtype"]), eqn.params["algorithm"].name == "RNG_THREE_FRY"
    generate = lambda state: bits.rng_bit_generator(state, eqn.params["shape"], dtype, is_threefry)
    with jax.enable_x64(True):
        return lower_function(b, eqn, generate, [state])


@rule("threefry2x32", "Random numbers", fuses=True)
def _threefry(b: Builder, eqn: Any, *tiles: Tile) -> list[Tile]:
    shape = eqn.outvars[0].aval.shape
    operands = [(tile if tile.size == eqn.outvars[0].aval.size else b.cheap(tile)).broadcast(shape) for tile in tiles]

    @functools.cache
    def words(point: Point) -> tuple[Term, Term]:
        return bits.threefry(*(Term(tile.at(point)) for tile in operands))

    def word(k: int) -> Tile:
        return derive(shape, tiles[0].dtype, lambda point: words(point)[k].x, operands, _THREEFRY_COST)

    return [word(0), word(1)]
