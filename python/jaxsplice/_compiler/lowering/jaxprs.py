"""Walks a jaxpr, applies each primitive's rule, and decides which values get memory of their own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from ... import _compat
from ..cpp.types import SCALAR_TYPES
from ..ir import expr
from .builder import Builder
from .expansion import expand
from .tile import Tile, uniform

# Up to this many operations, computing an element twice is cheaper than storing and loading it.
_RECOMPUTED_COST = 3
_DTYPES = {*SCALAR_TYPES, *expr.NARROW_INTEGERS, *expr.NARROW_FLOATS, np.dtype("c8"), np.dtype("c16")}
MAX_DEPTH = 60  # keeps a long chain of operations from exhausting Python's stack


@dataclass(frozen=True)
class Rule:
    """`lower(builder, eqn, *operands)` returns one value or a list. A rule that `fuses` emits no statement.

    A PRNG key is a tile of its data, with further axes. Only a rule that `takes_keys` is given those.
    """

    lower: Callable[..., Any]
    group: str
    fuses: bool
    takes_keys: bool


RULES: dict[str, Rule] = {}


def rule(
    names: str, group: str, fuses: bool = False, takes_keys: bool = False
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        RULES.update(dict.fromkeys(names.split(), Rule(function, group, fuses, takes_keys)))
        return function

    return register


def check_dtype(b: Builder, aval: Any) -> None:
    if getattr(_compat.physical(aval), "dtype", None) not in _DTYPES:
        raise b.unsupported(f"a value of type {aval}")


def lower_jaxpr(b: Builder, closed: Any, operands: Sequence[Any]) -> list[Any]:
    jaxpr, constants = _compat.open_jaxpr(closed)
    names = [*jaxpr.constvars, *jaxpr.invars]
    # Some primitives pass a jaxpr's constants as operands.
    own = zip(constants, names[: len(names) - len(operands)], strict=False)
    values = [*(b.constant(_compat.constant_data(x, v.aval)) for x, v in own), *operands]
    last_use = {v: i for i, eqn in enumerate(jaxpr.eqns) for v in eqn.invars if not isinstance(v, Literal)}
    last_use |= {v: len(jaxpr.eqns) for v in jaxpr.outvars if not isinstance(v, Literal)}
    frame = {v: value for v, value in zip(names, values, strict=True) if v in last_use}
    forks = _forks(jaxpr)

    def read(v: Any) -> Any:
        return b.constant(_compat.constant_data(v.val, v.aval)) if hasattr(v, "val") else frame[v]

    def keep(v: Any, value: Any) -> None:
        if isinstance(value, Tile) and value.depth > MAX_DEPTH:
            value = b.materialize(value)
        frame[v] = b.cheap(value, _RECOMPUTED_COST) if isinstance(value, Tile) and v in forks else value

    b.frames.append(frame)
    for v, value in list(frame.items()):
        keep(v, value)
    for i, eqn in enumerate(jaxpr.eqns):
        b.equations.append(eqn)
        b.used_results = [v in last_use for v in eqn.outvars]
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
    found, avals = RULES.get(_compat.name_of(eqn)), [v.aval for v in (*eqn.invars, *eqn.outvars)]
    for aval in avals:
        check_dtype(b, aval)
    results = [_compat.physical(v.aval) for v in eqn.outvars]
    if all(isinstance(aval, _compat.Aval) and aval.size == 0 for aval in results) and not eqn.effects:
        return [uniform(expr.const(0, aval.dtype), aval.shape) for aval in results]
    if found is None or (not found.takes_keys and any(map(_compat.is_key, avals))):
        return lower_jaxpr(b, expand(b, eqn, RULES), operands)
    results = found.lower(b, eqn, *operands)
    return results if isinstance(results, list) else [results]


def lower_function(
    b: Builder, eqn: Any, function: Callable[..., Any], tiles: Sequence[Tile], variant: Any = None
) -> list[Any]:
    """For a rule that is written in JAX. `function` is traced once for all equations like `eqn`, and each `variant`."""

    def trace() -> Any:
        with _compat.untyped_tracing(), jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            jaxpr = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(tile.shape, tile.dtype) for tile in tiles))
        return _compat.without_dead_code(jaxpr)

    return lower_jaxpr(b, b.remembered(("definition", variant), eqn, trace), tiles)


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
    found = RULES.get(_compat.name_of(eqn))
    if found is None or not found.fuses:
        return False
    return all(_fuses(inner) for jaxpr in _compat.jaxprs_in(eqn) for inner in jaxpr.eqns)
