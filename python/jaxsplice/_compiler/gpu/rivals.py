"""Estimates how long XLA takes for some equations on a GPU.

XLA fuses elementwise work into its neighbours and runs each fusion at the speed of memory. What it pays for is
launches: one for each operation that cannot fuse, in every trip of a loop.
"""

import math
from collections.abc import Sequence
from typing import Any

from ... import _compat
from ..axes.loops import UNKNOWN_TRIPS
from ..lowering.jaxprs import RULES
from .cost import BYTES_PER_SECOND, CYCLES_PER_SECOND, LAUNCH_SECONDS, SCHEDULERS, WARP

_OPERATIONS_PER_SECOND = SCHEDULERS * WARP * CYCLES_PER_SECOND
_DECISION_SECONDS = 10e-6  # the host waits for the condition of a branch or a while loop
_LIBRARY_SECONDS = 20e-6  # a factorisation is several launches of cuSOLVER's
_LOOPS = ("scan", "while", "jaxsplice_each", "pallas_call")


def has_loop(eqn: Any) -> bool:
    return _compat.name_of(eqn) in _LOOPS or holds_loop(eqn)


def holds_loop(eqn: Any) -> bool:
    """Whether there is a loop inside it, apart from itself."""
    return any(has_loop(inner) for jaxpr in _compat.jaxprs_in(eqn) for inner in jaxpr.eqns)


def xla_seconds(eqns: Sequence[Any], results: Sequence[Any]) -> float:
    """Whatever makes the `results` is taken to read as much as it writes."""
    return LAUNCH_SECONDS + 2 * _bytes(results) / BYTES_PER_SECOND + sum(map(_seconds, eqns))


def _bytes(variables: Sequence[Any]) -> int:
    avals = (_compat.physical(v.aval) for v in variables)
    return sum(aval.size * aval.dtype.itemsize for aval in avals if isinstance(aval, _compat.Aval))


def _seconds(eqn: Any) -> float:
    name, inside = _compat.name_of(eqn), list(_compat.jaxprs_in(eqn))
    if name == "pallas_call":  # XLA has no way to run it
        return math.inf
    if name in (*_LOOPS, "cond"):
        parts = [xla_seconds(jaxpr.eqns, jaxpr.outvars) for jaxpr in inside]
        if name == "cond":
            return _DECISION_SECONDS + max(parts)
        if name == "while":
            return UNKNOWN_TRIPS * (_DECISION_SECONDS + sum(parts))
        if name == "scan":
            return float(max(eqn.params["length"], 1) * (LAUNCH_SECONDS + sum(parts)))
        return sum(parts) + int(eqn.params["size"]) * _work_of_one(inside[0])
    if _compat.is_call(eqn):
        return sum(_seconds(inner) for jaxpr in inside for inner in jaxpr.eqns)
    if name not in RULES or RULES[name].fuses:
        return _bytes(eqn.outvars) / _OPERATIONS_PER_SECOND
    launching = _LIBRARY_SECONDS if RULES[name].group == "Linear algebra" else LAUNCH_SECONDS
    return launching + _bytes([*eqn.invars, *eqn.outvars]) / BYTES_PER_SECOND


def _work_of_one(jaxpr: Any) -> float:
    """What one more element adds to a batch, which JAX's batching runs with the same launches."""
    total = 2 * _bytes(jaxpr.outvars) / BYTES_PER_SECOND
    for eqn in jaxpr.eqns:
        times = {"scan": eqn.params.get("length"), "while": UNKNOWN_TRIPS}.get(_compat.name_of(eqn), 1)
        total += _bytes(eqn.outvars) / _OPERATIONS_PER_SECOND + times * sum(map(_work_of_one, _compat.jaxprs_in(eqn)))
    return total
