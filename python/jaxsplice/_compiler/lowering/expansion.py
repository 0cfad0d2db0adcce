"""Plans that replace an equation by a jaxpr: one that is written in JAX, or the one that JAX itself lowers it to."""

from collections.abc import Callable, Hashable
from typing import Any

import jax

from ... import _compat
from . import stablehlo
from .attributes import UnreadableError
from .jaxprs import lower_jaxpr
from .registry import RULES, Plan, Refusal, Setting


def name_of(eqn: Any) -> str:
    """Return what the user would call an equation."""
    if eqn.primitive.name.startswith("jaxsplice"):
        return f"the call of {eqn.params.get('op') or eqn.params['rule']}"
    return f"the primitive {eqn.primitive.name}"


def inlined(jaxpr: Any, skipped: int = 0) -> Plan:
    """Plan to lower a jaxpr in place of the equation. It takes all operands but the first `skipped`."""
    return Plan(lambda b, _, *operands: lower_jaxpr(b, jaxpr, operands[skipped:]), [jaxpr])


def defined_as(setting: Setting, eqn: Any, function: Callable[..., Any], variant: Hashable = None) -> Plan:
    """Plan to lower a JAX function of the operands. It is traced once for all equal equations, and each `variant`."""

    def trace() -> Any:
        specs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (_compat.physical(v.aval) for v in eqn.invars)]
        with _compat.untyped_tracing(), jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return _compat.without_dead_code(jax.make_jaxpr(function)(*specs))

    return inlined(setting.remembered(("definition", variant), eqn, trace))


def expanded(setting: Setting, eqn: Any) -> Plan:
    """Plan to lower what JAX makes of the equation. Primitives that have rules are not taken further apart."""

    def read() -> Any:
        if (simpler := _compat.expansion(eqn)) is not None:
            return simpler
        avals = [_compat.physical(v.aval) for v in eqn.invars]
        if eqn.effects or not all(isinstance(aval, _compat.Aval) for aval in avals):
            raise Refusal(name_of(eqn))
        try:
            return stablehlo.to_jaxpr(_compat.lower_alone(eqn, RULES), avals)
        except (NotImplementedError, UnreadableError) as error:
            raise Refusal(name_of(eqn)) from error

    return inlined(setting.remembered("expansion", eqn, read))


def formula_of_xla(setting: Setting, eqn: Any) -> Any:
    """Return a jaxpr of the steps by which XLA computes a function of elements, or None if it is one step there too."""

    def read() -> Any:
        try:
            jaxpr = stablehlo.to_jaxpr(_compat.lower_alone(eqn, RULES), [v.aval for v in eqn.invars])
        except (NotImplementedError, UnreadableError):  # an operation of its own, such as a newer StableHLO's fma
            return None
        dtype = eqn.invars[0].aval.dtype
        has_itself = any(x.primitive is eqn.primitive and x.invars[0].aval.dtype == dtype for x in jaxpr.eqns)
        return None if has_itself or _compat.has_primitive(jaxpr, "ffi_call") else jaxpr

    return setting.remembered("formula", eqn, read)
