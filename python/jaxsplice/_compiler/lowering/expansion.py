"""Replaces a primitive that has no rule by what JAX lowers it to."""

from collections.abc import Container
from typing import Any

import jax

from ... import _compat
from . import stablehlo
from .attributes import UnreadableError
from .builder import Builder


def name_of(eqn: Any) -> str:
    """As its user would know it."""
    if eqn.primitive.name.startswith("jaxsplice"):
        return f"the call of {eqn.params.get('op') or eqn.params['rule']}"
    return f"the primitive {eqn.primitive.name}"


def expand(b: Builder, eqn: Any, known: Container[str]) -> Any:
    """A jaxpr that takes and gives physical values. Primitives with `known` names are not taken further apart."""
    return b.remembered("expansion", eqn, lambda: _expanded(b, eqn, known))


def formula_of_xla(b: Builder, eqn: Any, known: Container[str]) -> Any:
    """Return a jaxpr of the steps by which XLA computes a function of elements, or None if it is one step there too."""

    def read() -> Any:
        try:
            jaxpr = stablehlo.to_jaxpr(_compat.lower_alone(eqn, known), [v.aval for v in eqn.invars])
        except (NotImplementedError, UnreadableError):  # an operation of its own, such as a newer StableHLO's fma
            return None
        dtype = eqn.invars[0].aval.dtype
        has_itself = any(x.primitive is eqn.primitive and x.invars[0].aval.dtype == dtype for x in jaxpr.eqns)
        return None if has_itself or _compat.has_primitive(jaxpr, "ffi_call") else jaxpr

    return b.remembered("formula", eqn, read)


def _expanded(b: Builder, eqn: Any, known: Container[str]) -> Any:
    if (simpler := _compat.expansion(eqn)) is not None:
        return simpler
    avals = [_compat.physical(v.aval) for v in eqn.invars]
    if eqn.effects or not all(isinstance(aval, jax.core.ShapedArray) for aval in avals):
        raise b.unsupported(name_of(eqn))
    try:
        return stablehlo.to_jaxpr(_compat.lower_alone(eqn, known), avals)
    except (NotImplementedError, UnreadableError) as error:
        raise b.unsupported(name_of(eqn)) from error
