"""Replaces a primitive that has no rule by what JAX lowers it to."""

from collections.abc import Container
from typing import Any

import jax

from ... import _compat
from . import stablehlo
from .builder import Builder


def name_of(eqn: Any) -> str:
    """As its user would know it."""
    if eqn.primitive.name.startswith("jaxsplice"):
        return f"the call of {eqn.params.get('op') or eqn.params['rule']}"
    return f"the primitive {eqn.primitive.name}"


def expand(b: Builder, eqn: Any, known: Container[str]) -> Any:
    """A jaxpr that takes and gives physical values. Primitives with `known` names are not taken further apart."""
    return b.remembered("expansion", eqn, lambda: _expanded(b, eqn, known))


def _expanded(b: Builder, eqn: Any, known: Container[str]) -> Any:
    if (simpler := _compat.expansion(eqn)) is not None:
        return simpler
    avals = [_compat.physical(v.aval) for v in eqn.invars]
    if eqn.effects or not all(isinstance(aval, jax.core.ShapedArray) for aval in avals):
        raise b.unsupported(name_of(eqn))
    try:
        return stablehlo.to_jaxpr(_compat.lower_alone(eqn, known), avals)
    except (NotImplementedError, stablehlo.UnreadableError) as error:
        raise b.unsupported(name_of(eqn)) from error
