"""Takes the refs out of a function, because JAX cannot compile a custom_jvp that uses any."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax

from .. import _compat
from .._base.errors import DerivativeError


@dataclass(frozen=True)
class Stateless:
    """`function(state, *operands)` returns the result, and the new values of the refs that it writes."""

    function: Callable[..., tuple[Any, list[Any]]]
    operands: Sequence[Any]  # with its value in place of each ref
    refs: Sequence[Any] = ()  # those from outside, whose values are the state
    written: Sequence[Any] = ()

    def read(self) -> list[Any]:
        return list(map(_value, self.refs))

    def write(self, values: Sequence[Any]) -> None:
        for ref, value in zip(self.written, values, strict=True):
            _compat.assign(ref, lax.stop_gradient(value))


def without_refs(f: Callable[..., Any], operands: Sequence[Any]) -> Stateless:
    """Outside a jit or a loop, refs need no removing, and `f` may branch on its values."""
    if not _compat.is_staging():
        return Stateless(lambda _, *xs: (f(*xs), []), operands)
    tree: Any
    leaves, tree = jax.tree.flatten(tuple(operands))
    results: list[Any] = []

    def arrays_in(xs: Sequence[Any]) -> list[Any]:
        return [x for x, leaf in zip(jax.tree.leaves(xs), leaves, strict=True) if not _compat.is_ref(leaf)]

    def flat(*arrays: Any) -> list[Any]:
        rest = iter(arrays)
        values, structure = jax.tree.flatten(f(*tree.unflatten(x if _compat.is_ref(x) else next(rest) for x in leaves)))
        results.append(structure)
        return values

    jaxpr, captured = _compat.trace_open(flat, arrays_in(operands))
    refs = [k for k, x in enumerate(captured) if _compat.is_ref(x)]
    changed = _compat.written_refs(jaxpr.eqns)
    written = [k for k in refs if jaxpr.invars[k] in changed]

    def function(state: Sequence[Any], *xs: Any) -> tuple[Any, list[Any]]:
        current = dict(zip(refs, state, strict=True))
        inputs = [*(current.get(k, x) for k, x in enumerate(captured)), *arrays_in(xs)]
        if not _compat.has_refs(jaxpr):
            return results[0].unflatten(_compat.evaluate(jaxpr, inputs)), []
        values, finals = _compat.evaluate_with_refs(jaxpr, inputs)
        return results[0].unflatten(values), [finals[k] for k in written]

    plain = tree.unflatten(_value(x) if _compat.is_ref(x) else x for x in leaves)
    return Stateless(function, plain, [captured[k] for k in refs], [captured[k] for k in written])


def _value(ref: Any) -> Any:
    return _undifferentiated(ref[...])


@jax.custom_jvp
def _undifferentiated(value: Any) -> Any:
    return value


def _refuse_tangent(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    """A ref has a tangent only if it was made inside the function that JAX is differentiating, or passed to it."""
    (value,), (tangent,) = primals, tangents
    if not isinstance(tangent, jax.custom_derivatives.SymbolicZero) and tangent.dtype != jax.float0:
        raise DerivativeError(
            "a function with derivative rules uses a ref that JAX is differentiating, but its rules cover only its "
            "operands. Pass it the ref's value as an operand, through jax.lax.stop_gradient if that is meant, or make "
            "the ref outside the function that is differentiated"
        )
    return _undifferentiated(value), tangent


_undifferentiated.defjvp(_refuse_tangent, symbolic_zeros=True)
