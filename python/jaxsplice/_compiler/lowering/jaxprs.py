"""Walks a jaxpr, lowers each equation as was planned, and decides which values get memory of their own."""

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
    jaxpr, constants = _compat.open_jaxpr(closed)
    names = [*jaxpr.constvars, *jaxpr.invars]
    # Some primitives pass a jaxpr's constants as operands.
    own = zip(constants, names[: len(names) - len(operands)], strict=False)
    values = [*(b.constant(_compat.constant_data(x, v.aval)) for x, v in own), *operands]
    return lower_equations(b, jaxpr.eqns, dict(zip(names, values, strict=True)), jaxpr.outvars)


def last_uses(eqns: Sequence[Any], outputs: Sequence[Any]) -> dict[Any, int]:
    """Return the place of the last equation that uses each variable. An output is used after the last equation."""
    uses = {v: i for i, eqn in enumerate(eqns) for v in _compat.variables(eqn.invars)}
    return uses | dict.fromkeys(_compat.variables(outputs), len(eqns))


def lower_equations(b: Builder, eqns: Sequence[Any], given: Mapping[Any, Any], outputs: Sequence[Any]) -> list[Any]:
    """Append the equations to the builder, and return the values of the outputs. `given` has those of the inputs."""
    last_use, forks = last_uses(eqns, outputs), _forks(eqns, outputs)
    frame = {v: value for v, value in given.items() if v in last_use}

    def read(v: Any) -> Any:
        return b.constant(_compat.constant_data(v.val, v.aval)) if isinstance(v, Literal) else frame[v]

    def keep(v: Any, value: Any) -> None:
        if isinstance(value, LazyArray) and value.depth > tuning.MAX_LAZY_DEPTH:
            value = b.materialize(value)
        frame[v] = b.cheap(value, tuning.RECOMPUTED_COST) if isinstance(value, LazyArray) and v in forks else value

    b.frames.append(frame)
    for v, value in list(frame.items()):
        keep(v, value)
    for i, eqn in enumerate(eqns):
        operands = list(map(read, eqn.invars))
        for v in _compat.variables(eqn.invars):
            if last_use[v] == i:
                frame.pop(v, None)
        with location.inside(eqn):
            results = b.plans[eqn](b, eqn, *operands)
            for v, value in zip(eqn.outvars, results if isinstance(results, list) else [results], strict=True):
                if v in last_use:
                    keep(v, value)
    results = list(map(read, outputs))
    b.frames.pop()
    return results


def _forks(eqns: Sequence[Any], outputs: Sequence[Any]) -> set[Any]:
    """The variables that more than one statement would compute. Results of one shape count as one."""
    sinks: dict[Any, set[Any]] = {v: {v.aval.shape} for v in _compat.variables(outputs)}
    for i, eqn in reversed(list(enumerate(eqns))):
        targets = {i}
        if all((found := RULES.get(_compat.name_of(x))) and found.fuses for x in _compat.all_equations([eqn])):
            reached = [sinks.get(v, set()) for v in eqn.outvars]
            targets = set().union(*(those if len(those) <= 1 else {i} for those in reached))
        for v in _compat.variables(eqn.invars):
            sinks.setdefault(v, set()).update(targets)
    return {v for v, those in sinks.items() if len(those) > 1}
