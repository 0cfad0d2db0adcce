"""with_derivatives and linear."""

import functools
import operator
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.interpreters import ad

from .._base.errors import DerivativeError
from .._wrapper import Wrapper, parameters
from .fitting import Space
from .linear_map import Flat, LinearMap, close_over
from .state import without_refs

_Rule = Callable[..., Any]


def with_derivatives(
    f: Callable[..., Any],
    jvp: _Rule | None = None,
    vjp: _Rule | None = None,
    *,
    no_derivative: int | Iterable[int] = (),
) -> Callable[..., Any]:
    """Returns `f` with rules for forward mode, reverse mode or both.

    The rules may call kernels and callbacks. A rule in plain JAX also serves the other mode, and higher
    derivatives work where the rules can themselves be differentiated.

    Positional arguments are the operands. Keywords are not differentiated; they go to `f`, and to a rule
    that has parameters of their names. A rule with a further parameter `result` gets what `f` returned.

    Args:
      jvp: `jvp(primals, tangents)` returns the tangent of the result. Both are tuples, with one entry for
        each operand.
      vjp: `vjp(primals, cotangent)` returns a tuple with each operand's cotangent, or None for zero. That
        of a broadcast operand may keep the broadcast shape.
      no_derivative: the places of operands that the rules leave out. Asking for the derivative in one raises
        `DerivativeError`.
    """
    if jvp is None and vjp is None:
        raise TypeError("with_derivatives needs a jvp rule, a vjp rule or both")
    _check_callable(f=f, **{key: rule for key, rule in [("jvp", jvp), ("vjp", vjp)] if rule is not None})
    name = getattr(f, "__name__", "the function")
    barred = _places(no_derivative)

    def tangent_of(result: Any, primals: tuple[Any, ...], tangents: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        inputs, outputs = Space(primals), Space(result)

        def forward(arrays: Sequence[Any]) -> list[Any]:
            assert jvp is not None
            returned = jvp(primals, inputs.fill(arrays), **_rule_keywords(jvp, keywords, result))
            return outputs.fit(f"the jvp rule of {name}", returned, sums=False)

        def backward(arrays: Sequence[Any]) -> list[Any]:
            assert vjp is not None
            returned = vjp(primals, outputs.fill(arrays), **_rule_keywords(vjp, keywords, result))
            return inputs.fit(f"the vjp rule of {name}", _per_operand(returned, len(primals)), sums=True)

        arrays = inputs.pick(tangents)
        if not inputs.avals or not outputs.avals:
            return outputs.fill([ad.zeros_like_aval(aval) for aval in outputs.avals])
        if vjp is None:
            return outputs.fill(forward(arrays))
        rules = [(backward, outputs.avals), *([(forward, inputs.avals)] if jvp else [])]
        (transposed, *given), fixed, effects = close_over(rules)
        rule = LinearMap(name, given[0] if given else None, transposed, inputs.avals, outputs.avals, effects)
        return outputs.fill(rule(fixed, arrays))

    @functools.wraps(f, updated=())
    def differentiable(*operands: Any, **keywords: Any) -> Any:
        if any(not -len(operands) <= i < len(operands) for i in barred):
            raise TypeError(f"{name} has no_derivative={barred}, but got {len(operands)} positional operands")
        stateless = without_refs(lambda *xs: f(*xs, **keywords), operands)
        function: Any = jax.custom_jvp(stateless.function)

        def differentiate(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
            if barred:
                _check_still(name, tangents[1:], barred)
                tangents = jax.tree.map(lambda t: ad.zeros_like_aval(t.aval) if _is_zero(t) else t, tangents)
            result, state = function(*primals)
            unchanging = [ad.zeros_like_aval(jax.typeof(x).to_tangent_aval()) for x in state]
            return (result, state), (tangent_of(result, primals[1:], tangents[1:], keywords), unchanging)

        function.defjvp(differentiate, symbolic_zeros=bool(barred))
        result, state = function(stateless.read(), *stateless.operands)
        stateless.write(state)
        return result

    return Wrapper(differentiable, with_derivatives, f, jvp, vjp, no_derivative=barred)


def linear(f: Callable[..., Any], transpose: _Rule) -> Callable[..., Any]:
    """Returns `f`, which must be linear in all of its operands together, with derivatives of every order.

    `transpose(cotangent)` returns the operand's cotangent, or a tuple of them for several operands. It is
    the plain transpose, with no complex conjugate. Keywords are as in `with_derivatives`.
    """
    _check_callable(f=f, transpose=transpose)
    name = getattr(f, "__name__", "the function")
    state = threading.local()

    @functools.wraps(f, updated=())
    def differentiable(*operands: Any, **keywords: Any) -> Any:
        leaves = jax.tree.leaves(operands)
        if not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return f(*operands, **keywords)
        inputs = Space(operands)
        if not inputs.avals:
            return f(*operands, **keywords)
        spaces = []

        def forward(arrays: Sequence[Any]) -> list[Any]:
            result = f(*inputs.fill(arrays, operands), **keywords)
            spaces.append(Space(result))
            if len(spaces[0].avals) < len(jax.tree.leaves(result)):
                raise TypeError(f"{name} returns integers, so it is not linear. Use with_derivatives")
            return list(spaces[0].pick(result))

        def backward(arrays: Sequence[Any]) -> list[Any]:
            returned = transpose(outputs.fill(arrays), **parameters.accepted(transpose, keywords))
            return inputs.fit(f"the transpose of {name}", _per_operand(returned, len(operands)), sums=True)

        arrays = inputs.pick(operands)
        (closed,), fixed, effects = close_over([(forward, inputs.avals)])
        outputs = spaces[0]
        transposed: Flat = lambda _, arrays: backward(arrays)
        # A transpose may call this very function. That call's own transpose is then traced only if needed.
        if not getattr(state, "in_transpose", False):
            state.in_transpose = True
            try:
                (transposed,), fixed, more = close_over([(backward, outputs.avals)], fixed)
            finally:
                state.in_transpose = False
            effects |= more
        return outputs.fill(LinearMap(name, closed, transposed, inputs.avals, outputs.avals, effects)(fixed, arrays))

    return Wrapper(differentiable, linear, f, transpose)


def _places(given: int | Iterable[int]) -> tuple[int, ...]:
    places = list(given) if isinstance(given, Iterable) else [given]
    if any(isinstance(place, bool) for place in places):
        raise TypeError(f"no_derivative takes the places of operands, such as 1 or (0, 2), but got {given!r}")
    return tuple(map(operator.index, places))


def _rule_keywords(rule: _Rule, keywords: dict[str, Any], result: Any) -> dict[str, Any]:
    asked = {"result": result} if parameters.requires(rule, "result", after=2) else {}
    return asked | parameters.accepted(rule, keywords)


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, jax.custom_derivatives.SymbolicZero)


def _check_still(name: str, tangents: Sequence[Any], places: Sequence[int]) -> None:
    for i in places:
        if any(not _is_zero(t) and jax.typeof(t).dtype != jax.float0 for t in jax.tree.leaves(tangents[i])):
            raise DerivativeError(
                f"JAX needs the derivative of {name} in operand {i}, which is listed in no_derivative. Add it to the "
                "rules, or pass it through jax.lax.stop_gradient"
            )


def _per_operand(returned: Any, count: int) -> Any:
    """A function of one operand may return its cotangent bare."""
    if returned is None:
        raise TypeError("a vjp or transpose rule returned nothing. For a zero cotangent, return (None,)")
    return (returned,) if count == 1 and not (isinstance(returned, tuple | list) and len(returned) == 1) else returned


def _check_callable(**functions: Any) -> None:
    for key, function in functions.items():
        if not callable(function):
            raise TypeError(f"{key} must be callable, but got {type(function).__name__}")
