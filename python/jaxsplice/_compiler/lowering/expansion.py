"""Plans that replace an equation by a jaxpr of simpler equations.

The jaxpr comes from a function that we wrote in JAX (`defined_as`), or from JAX's own lowering of the primitive to
StableHLO (`expanded`). Its equations are then planned and lowered like the user's.
"""

from collections.abc import Callable, Hashable
from typing import Any

import jax

from ... import _compat
from . import stablehlo
from .attributes import UnreadableError
from .jaxprs import lower_keeping_patches
from .registry import RULES, Plan, Refusal, Setting
from .updates import takes_patches


def name_of(eqn: Any) -> str:
    """Return a phrase that names an equation in a message for the user."""
    if eqn.primitive.name.startswith("jaxsplice"):
        return f"the call of {eqn.params.get('op') or eqn.params['rule']}"
    return f"the primitive {eqn.primitive.name}"


def inlined(jaxpr: Any, skipped: int = 0) -> Plan:
    """Return a plan that lowers a jaxpr in place of the equation, on all operands but the first `skipped`."""
    lower = lambda b, _, *operands: lower_keeping_patches(b, jaxpr, operands[skipped:])
    return Plan(takes_patches(slice(None))(lower), [jaxpr])


def defined_as(setting: Setting, eqn: Any, function: Callable[..., Any], variant: Hashable = None) -> Plan:
    """Return a plan that lowers a JAX function of the operands in place of the equation.

    Equal equations share one trace of the function. If the function depends on more than the equation's parameters and
    the types of its operands, `variant` must tell the cases apart.
    """

    def trace() -> Any:
        avals = [_compat.physical(v.aval) for v in eqn.invars]
        specs = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
        # Our definitions rely on the usual promotions, even if the user has turned those off.
        with _compat.untyped_tracing(), jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return _compat.without_dead_code(jax.make_jaxpr(function)(*specs))

    return inlined(setting.remembered(("definition", variant), eqn, trace))


def expanded(setting: Setting, eqn: Any) -> Plan:
    """Return a plan that lowers what JAX itself lowers the equation to, or raise a Refusal.

    Within that expansion, primitives that have rules are not taken further apart.
    """

    def trace() -> Any:
        if (simpler := _compat.expansion(eqn)) is not None:
            return simpler
        avals = [_compat.physical(v.aval) for v in eqn.invars]
        if eqn.effects or not all(isinstance(aval, _compat.Aval) for aval in avals):
            raise Refusal(name_of(eqn))
        try:
            return stablehlo.to_jaxpr(_compat.lower_alone(eqn, RULES), avals)
        except (NotImplementedError, UnreadableError) as error:
            raise Refusal(name_of(eqn)) from error

    return inlined(setting.remembered("expansion", eqn, trace))


def formula_of_xla(setting: Setting, eqn: Any) -> Any:
    """Return a jaxpr of the formula by which XLA computes an elementwise equation, or None if XLA has no formula."""

    def trace() -> Any:
        try:
            jaxpr = stablehlo.to_jaxpr(_compat.lower_alone(eqn, RULES), [v.aval for v in eqn.invars])
        except (NotImplementedError, UnreadableError):  # It is one operation, such as a newer StableHLO's fma.
            return None
        dtype = eqn.invars[0].aval.dtype
        # A formula that holds the same operation again would be expanded for ever.
        is_circular = any(x.primitive is eqn.primitive and x.invars[0].aval.dtype == dtype for x in jaxpr.eqns)
        return None if is_circular or _compat.has_primitive(jaxpr, "ffi_call") else jaxpr

    return setting.remembered("formula", eqn, trace)
