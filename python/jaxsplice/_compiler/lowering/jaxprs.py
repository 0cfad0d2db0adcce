"""Walks a jaxpr, and lowers each equation by its plan.

The walk keeps the jaxpr's frame (see builder.py) up to date. It leaves a result lazy, with two exceptions. A result is
stored if its chain of lazy operations has grown too deep, or if it is costly and several statements would compute it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from jax.extend.core import Literal

from ... import _compat
from .. import tuning
from ..ir import location
from .builder import Builder
from .registry import RULES
from .values import LazyArray


def lower_jaxpr(b: Builder, closed: Any, operands: Sequence[Any]) -> list[Any]:
    """Emit a jaxpr, closed or not, and return the values of its outputs. Some Plan must have it among its bodies."""
    jaxpr, constants = _compat.open_jaxpr(closed)
    if jaxpr in b.plans:  # It never runs, so its equations have no plans.
        return list(b.plans[jaxpr](b, jaxpr))
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    # Some primitives pass a jaxpr's constants as operands, so constants fill only the inputs that are left over.
    needed_constants = zip(constants, inputs[: len(inputs) - len(operands)], strict=False)
    values = [*(b.constant(_compat.constant_data(x, v.aval)) for x, v in needed_constants), *operands]
    return lower_equations(b, jaxpr.eqns, dict(zip(inputs, values, strict=True)), jaxpr.outvars)


def last_uses(eqns: Sequence[Any], outputs: Sequence[Any]) -> dict[Any, int]:
    """Return the index of the last equation that uses each variable. An output is used after the last equation."""
    uses = {v: i for i, eqn in enumerate(eqns) for v in _compat.variables(eqn.invars)}
    return uses | dict.fromkeys(_compat.variables(outputs), len(eqns))


def lower_equations(b: Builder, eqns: Sequence[Any], inputs: Mapping[Any, Any], outputs: Sequence[Any]) -> list[Any]:
    """Emit the equations, and return the values of the outputs. `inputs` maps each free variable to its value."""
    last_use = last_uses(eqns, outputs)
    shared = _shared_variables(eqns, outputs)
    frame = {v: value for v, value in inputs.items() if v in last_use}

    def read(v: Any) -> Any:
        return b.constant(_compat.constant_data(v.val, v.aval)) if isinstance(v, Literal) else frame[v]

    def bind(v: Any, value: Any) -> None:
        if isinstance(value, LazyArray):
            if value.depth > tuning.MAX_LAZY_DEPTH:
                value = b.materialize(value)
            if v in shared:
                value = b.store_if_costly(value, tuning.RECOMPUTED_COST)
        frame[v] = value

    b.frames.append(frame)
    for v, value in list(frame.items()):
        bind(v, value)
    for i, eqn in enumerate(eqns):
        operands = list(map(read, eqn.invars))
        # Dying operands leave the frame before the rule runs, so that the rule can update them in place.
        for v in _compat.variables(eqn.invars):
            if last_use[v] == i:
                frame.pop(v, None)
        with location.inside(eqn):
            results = b.plans[eqn](b, eqn, *operands)
            for v, value in zip(eqn.outvars, results if isinstance(results, list) else [results], strict=True):
                if v in last_use:
                    bind(v, value)
    results = list(map(read, outputs))
    b.frames.pop()
    return results


def _shared_variables(eqns: Sequence[Any], outputs: Sequence[Any]) -> set[Any]:
    """Return the variables that more than one statement would compute, if they were left lazy.

    A variable's *sinks* are the statements that would compute it. They are found backwards. An equation that does not
    fuse is a sink of its operands, and is named by its index. An equation that fuses passes its result's sink on to its
    operands. Outputs of one shape are stored by one statement, so that sink is named by the shape.

    With `e = exp(x)`, the outputs `e + 1` and `e * 2` give `e` one sink. The outputs `e + 1` and `e.sum()` give it two.
    """
    sinks: dict[Any, set[Any]] = {v: {v.aval.shape} for v in _compat.variables(outputs)}
    for i, eqn in reversed(list(enumerate(eqns))):
        operand_sinks = {i}
        if _fuses(eqn):
            # A result with several sinks is expected to be stored here, which makes this equation the sink.
            result_sinks = [sinks.get(v, set()) for v in eqn.outvars]
            operand_sinks = set().union(*(reached if len(reached) <= 1 else {i} for reached in result_sinks))
        for v in _compat.variables(eqn.invars):
            sinks.setdefault(v, set()).update(operand_sinks)
    return {v for v, reached in sinks.items() if len(reached) > 1}


def _fuses(eqn: Any) -> bool:
    """Return whether an equation, and every equation inside it, has a rule that fuses."""
    names = map(_compat.name_of, _compat.all_equations([eqn]))
    return all(name in RULES and RULES[name].fuses for name in names)
