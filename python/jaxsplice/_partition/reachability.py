"""Finds the branches and the loop bodies that can never run, which may therefore hold what the compiler does not take.

    lax.cond(jnp.asarray(x.shape[0]) < 1, report_error, lambda: None)
    lax.fori_loop(0, 5, lambda i, x: lax.cond(i > 9, unsupported, jnp.sin, x), x)

The question is asked only after a refusal inside such a body. A branch's index is followed back through the enclosing
jaxprs. If it depends on nothing but constants, the counters of scans and the positions in a Pallas grid, then JAX
evaluates it at every value of those.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from .. import _compat
from .._compiler import tuning
from .._compiler.lowering import RULES, InXla, last_uses
from .._compiler.lowering.rules.control import counter_increment
from .xla_cost import nbytes


@dataclass(eq=False)
class Nesting:
    """A jaxpr, which is a body of the equation `holder` in the jaxpr `outer`, unless it is the outermost.

    `grid` has the size of each axis of any enclosing Pallas grid, or None where only the call knows it.
    """

    closed: Any
    holder: Any = None
    outer: Nesting | None = None
    grid: Mapping[Any, int | None] = field(default_factory=dict)

    @property
    def jaxpr(self) -> Any:
        return _compat.open_jaxpr(self.closed)[0]

    @functools.cached_property
    def used(self) -> Container[Any]:
        return last_uses(self.jaxpr.eqns, self.jaxpr.outvars)

    @functools.cached_property
    def definitions(self) -> dict[Any, Any]:
        return {v: eqn for eqn in self.jaxpr.eqns for v in eqn.outvars}


class _UnknownError(Exception):
    """A value depends on data, or on something that must not be run while compiling."""


class _UnboundError(Exception):
    """A value depends on a loop's position, which `key` names and which takes `count` values."""

    def __init__(self, key: Hashable, count: int) -> None:
        self.key, self.count = key, count


def never_runs(body: Nesting) -> bool:
    """Return whether it is certain that the holder never runs this body."""
    eqn, outer = body.holder, body.outer
    if _compat.name_of(eqn) == "scan":
        return bool(eqn.params["length"] == 0)
    if _compat.name_of(eqn) != "cond" or outer is None or eqn.params.get("branches_platforms"):
        return False
    try:
        with jax.ensure_compile_time_eval(), jax.default_device(jax.devices("cpu")[0]), _compat.untyped_tracing():
            indices = np.unique(jax.jit(lambda: _at_every_position(eqn.invars[0], outer, {}, 1))())
    except Exception:  # Whatever cannot be evaluated is unknown, and then the refusal stands.
        return False
    branches = eqn.params["branches"]
    return all(branches[k] is not body.closed for k in np.clip(indices, 0, len(branches) - 1))


def _at_every_position(v: Any, nesting: Nesting, positions: dict[Hashable, Any], count: int) -> Any:
    """Return a variable's values, with a leading axis for each loop that it depends on and `positions` lacks."""
    try:
        return _Evaluator(positions).value(v, nesting)
    except _UnboundError as error:
        key, size = error.key, error.count
    if count * size > tuning.MAX_SEARCHED_TRIPS:
        raise _UnknownError
    return lax.map(lambda i: _at_every_position(v, nesting, positions | {key: i}, count * size), np.arange(size))


class _Evaluator:
    """Computes variables as JAX values, at one position of each loop."""

    def __init__(self, positions: Mapping[Hashable, Any]) -> None:
        self._positions = positions
        self._results = functools.cache(self._compute)
        self._enter = functools.cache(lambda call, outer: Nesting(_compat.called_jaxpr(call), call, outer, outer.grid))

    def _position(self, key: Hashable, count: int | None, dtype: Any) -> Any:
        if key not in self._positions:
            raise _UnknownError if count is None else _UnboundError(key, count)
        return self._positions[key].astype(dtype)

    def value(self, v: Any, nesting: Nesting) -> Any:
        if isinstance(v, Literal):
            return jnp.asarray(_compat.constant_data(v.val, v.aval))
        if nbytes([v]) > tuning.FOLDED_BYTES:
            raise _UnknownError
        if (eqn := nesting.definitions.get(v)) is None:
            return self._input(v, nesting)
        place = eqn.outvars.index(v)
        if _compat.is_call(eqn):
            inner = self._enter(eqn, nesting)
            return self.value(inner.jaxpr.outvars[place], inner)
        return self._results(eqn, nesting)[place]

    def _compute(self, eqn: Any, nesting: Nesting) -> Sequence[Any]:
        name, dtype = _compat.name_of(eqn), eqn.outvars[0].aval.dtype
        if name in ("program_id", "num_programs"):
            axis = eqn.params["axis"]
            size = nesting.grid[axis]
            return [self._position(axis, size, dtype) if name == "program_id" else jnp.asarray(size, dtype)]
        # Another library's primitive is taken to be array code, but JAX's own may call Python or depend on a platform.
        if eqn.effects or (name in RULES and RULES[name].in_xla is not InXla.FUSED) or _compat.jaxprs_in(eqn):
            raise _UnknownError
        results = eqn.primitive.bind(*(self.value(v, nesting) for v in eqn.invars), **eqn.params)
        return list(results) if eqn.primitive.multiple_results else [results]

    def _input(self, v: Any, nesting: Nesting) -> Any:
        (jaxpr, constants), eqn = _compat.open_jaxpr(nesting.closed), nesting.holder
        if v in jaxpr.constvars and len(constants):
            return jnp.asarray(constants[jaxpr.constvars.index(v)])
        if nesting.outer is None or not (_compat.is_call(eqn) or _compat.name_of(eqn) in ("cond", "scan")):
            raise _UnknownError
        place = jaxpr.invars.index(v)
        operand = self.value(eqn.invars[place - len(jaxpr.invars)], nesting.outer)  # a cond's index comes first
        if _compat.name_of(eqn) != "scan" or place < (counts := _compat.scan_counts(eqn))[0]:
            return operand
        trip = self._position(eqn, eqn.params["length"], np.int32)
        if place >= sum(counts):
            return operand[eqn.params["length"] - 1 - trip if eqn.params["reverse"] else trip]
        if (increment := counter_increment(jaxpr, v, jaxpr.outvars[place - counts[0]])) is None:
            raise _UnknownError
        return operand + trip.astype(operand.dtype) * increment
