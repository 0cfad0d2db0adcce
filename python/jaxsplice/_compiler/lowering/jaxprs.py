"""Walks a jaxpr, applies each primitive's rule, and decides which values get memory of their own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.extend.core import Literal

from ... import _compat
from ..cpp.types import SCALAR_TYPES
from ..ir import expr
from .builder import Builder
from .tile import Tile, uniform

# Up to this many operations, computing an element twice is cheaper than storing and loading it.
_RECOMPUTED_COST = 3
MAX_DEPTH = 60  # keeps a long chain of operations from exhausting Python's stack


@dataclass(frozen=True)
class Rule:
    """`lower(builder, eqn, *operands)` returns one value or a list. A rule that `fuses` emits no statement."""

    lower: Callable[..., Any]
    group: str
    fuses: bool


RULES: dict[str, Rule] = {}


def rule(names: str, group: str, fuses: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names.split(), Rule(function, group, fuses)))
        return function

    return register


def name_of(eqn: Any) -> str:
    """As its user would know it."""
    if eqn.primitive.name.startswith("jaxsplice"):
        return f"the call of {eqn.params.get('op') or eqn.params['rule']}"
    return f"the primitive {eqn.primitive.name}"


def check_dtype(b: Builder, aval: Any) -> None:
    if getattr(aval, "dtype", None) not in SCALAR_TYPES:
        raise b.unsupported("a DMA or a semaphore" if "sem" in str(aval) else f"a value of type {aval}")


def lower_jaxpr(b: Builder, closed: Any, operands: Sequence[Any]) -> list[Any]:
    jaxpr, constants = _compat.open_jaxpr(closed)
    names = [*jaxpr.constvars, *jaxpr.invars]
    # Some primitives pass a jaxpr's constants as operands.
    values = [*(b.constant(np.asarray(x)) for x in constants[: len(names) - len(operands)]), *operands]
    last_use = {v: i for i, eqn in enumerate(jaxpr.eqns) for v in eqn.invars if not isinstance(v, Literal)}
    last_use |= {v: len(jaxpr.eqns) for v in jaxpr.outvars if not isinstance(v, Literal)}
    frame = {v: value for v, value in zip(names, values, strict=True) if v in last_use}
    forks = _forks(jaxpr)

    def read(v: Any) -> Any:
        return b.constant(np.asarray(v.val, v.aval.dtype)) if hasattr(v, "val") else frame[v]

    def keep(v: Any, value: Any) -> None:
        if isinstance(value, Tile) and value.depth > MAX_DEPTH:
            value = b.materialize(value)
        frame[v] = b.cheap(value, _RECOMPUTED_COST) if isinstance(value, Tile) and v in forks else value

    b.frames.append(frame)
    for v, value in list(frame.items()):
        keep(v, value)
    for i, eqn in enumerate(jaxpr.eqns):
        b.equations.append(eqn)
        arguments = list(map(read, eqn.invars))
        for v in eqn.invars:
            if not isinstance(v, Literal) and last_use[v] == i:
                frame.pop(v, None)
        for v, value in zip(eqn.outvars, _apply(b, eqn, arguments), strict=True):
            if v in last_use:
                keep(v, value)
        b.equations.pop()
    results = list(map(read, jaxpr.outvars))
    b.frames.pop()
    return results


def _apply(b: Builder, eqn: Any, operands: list[Any]) -> list[Any]:
    expansion = None if eqn.primitive.name in RULES else _compat.expansion(eqn)
    if eqn.primitive.name not in RULES and expansion is None:
        raise b.unsupported(name_of(eqn))
    for v in eqn.outvars:
        check_dtype(b, v.aval)
    if expansion is not None:
        return lower_jaxpr(b, expansion, operands)
    empty = [isinstance(v.aval, _compat.Aval) and v.aval.size == 0 for v in eqn.outvars]
    if all(empty) and not eqn.effects:
        return [uniform(expr.const(0, v.aval.dtype), v.aval.shape) for v in eqn.outvars]
    results = RULES[eqn.primitive.name].lower(b, eqn, *operands)
    return results if isinstance(results, list) else [results]


def _forks(jaxpr: Any) -> set[Any]:
    """The variables that more than one statement would compute. Results of one shape count as one."""
    sinks: dict[Any, set[Any]] = {v: {v.aval.shape} for v in jaxpr.outvars if not isinstance(v, Literal)}
    for i, eqn in reversed(list(enumerate(jaxpr.eqns))):
        targets = {i}
        if _fuses(eqn):
            reached = [sinks.get(v, set()) for v in eqn.outvars]
            targets = set().union(*(those if len(those) <= 1 else {i} for those in reached))
        for v in eqn.invars:
            if not isinstance(v, Literal):
                sinks.setdefault(v, set()).update(targets)
    return {v for v, those in sinks.items() if len(those) > 1}


def _fuses(eqn: Any) -> bool:
    found = RULES.get(eqn.primitive.name)
    if found is None or not found.fuses:
        return False
    return all(_fuses(inner) for jaxpr in _compat.jaxprs_in(eqn) for inner in jaxpr.eqns)
