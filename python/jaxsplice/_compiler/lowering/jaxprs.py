"""Walks a jaxpr, and lowers each equation by its plan.

The walk keeps the jaxpr's frame (see builder.py) up to date. It leaves a result lazy, with two exceptions. A result is
stored if its chain of lazy operations has grown too deep, or if it is costly and would be computed several times.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax.extend.core import Literal

from ... import _compat
from .. import tuning
from ..ir import FAR, location
from . import updates
from .builder import Builder
from .demand import Demand
from .origins import reads_first
from .patches import Patched
from .values import LazyArray


def lower_jaxpr(b: Builder, closed: Any, operands: Sequence[Any]) -> list[Any]:
    """Emit a jaxpr, closed or not, and return the values of its outputs. Some Plan must have it among its bodies."""
    return updates.unpatched(b, lower_keeping_patches(b, closed, operands))


def lower_keeping_patches(b: Builder, closed: Any, operands: Sequence[Any]) -> list[Any]:
    """Do as `lower_jaxpr` does, but the operands and the results may be patched arrays."""
    jaxpr, constants = _compat.open_jaxpr(closed)
    if jaxpr in b.plans:  # It never runs, so its equations have no plans.
        return list(b.plans[jaxpr](b, jaxpr))
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    # Some primitives pass a jaxpr's constants as operands, so constants fill only the inputs that are left over.
    needed_constants = zip(constants, inputs[: len(inputs) - len(operands)], strict=False)
    values = [*(b.jax_constant(x, v.aval) for x, v in needed_constants), *operands]
    return lower_equations(b, jaxpr.eqns, dict(zip(inputs, values, strict=True)), jaxpr.outvars)


def _needed_operands(eqn: Any) -> Sequence[Any]:
    """Return an equation's operands, without those that only the derivative rule of a call would read."""
    if _compat.name_of(eqn) not in ("custom_jvp_call", "custom_vjp_call"):
        return eqn.invars  # type: ignore[no-any-return]
    jaxpr, _ = _compat.open_jaxpr(_compat.called_jaxpr(eqn))
    used = last_uses(jaxpr.eqns, jaxpr.outvars, _needed_operands)
    return [v for v, inner in zip(eqn.invars, jaxpr.invars, strict=True) if inner in used]


def last_uses(
    eqns: Sequence[Any], outputs: Sequence[Any], operands_of: Callable[[Any], Sequence[Any]] = lambda eqn: eqn.invars
) -> dict[Any, int]:
    """Return the index of the last equation that uses each variable. An output is used after the last equation."""
    uses = {v: i for i, eqn in enumerate(eqns) for v in _compat.variables(operands_of(eqn))}
    return uses | dict.fromkeys(_compat.variables(outputs), len(eqns))


def lower_equations(b: Builder, eqns: Sequence[Any], inputs: Mapping[Any, Any], outputs: Sequence[Any]) -> list[Any]:
    """Emit the equations, and return the values of the outputs. `inputs` maps each free variable to its value.

    The values may be patched arrays.
    """
    eqns = reads_first(b, eqns, outputs)
    last_use = last_uses(eqns, outputs, _needed_operands)
    demand = Demand(eqns, outputs)
    frame = {v: value for v, value in inputs.items() if v in last_use}

    def read(v: Any) -> Any:
        """Return the value of a variable or a literal. An operand that is not needed may have none."""
        return b.jax_constant(v.val, v.aval) if isinstance(v, Literal) else frame.get(v)

    def bind(v: Any, value: Any) -> None:
        limit = demand.cost_limit(v)
        if isinstance(value, LazyArray):
            if value.depth > tuning.MAX_LAZY_DEPTH:
                value = b.materialize(value)
            if limit is not None:
                value = b.store_if_costly(value, limit)
        frame[v] = value
        if isinstance(value, Patched) and value.base.cost > min(limit or FAR, tuning.COMPARED_COST):
            updates.unpatched(b, [value])  # This replaces it in the frame.

    b.frames.append(frame)
    for v, value in list(frame.items()):
        bind(v, value)
    for i, eqn in enumerate(eqns):
        operands = list(map(read, eqn.invars))
        # Dying operands leave the frame before the rule runs, so that the rule can update them in place.
        for v in _compat.variables(eqn.invars):
            if last_use.get(v) == i:
                frame.pop(v, None)
        with location.inside(eqn):
            if any(isinstance(x, Patched) for x in operands):
                results = updates.lower_with_patches(b, eqn, operands, all(map(demand.is_barely_read, eqn.outvars)))
            else:
                results = b.plans[eqn](b, eqn, *operands)
            for v, value in zip(eqn.outvars, results if isinstance(results, list) else [results], strict=True):
                if v in last_use:
                    bind(v, value)
    results = list(map(read, outputs))
    b.frames.pop()
    return results
