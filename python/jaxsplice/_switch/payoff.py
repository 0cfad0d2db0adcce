"""Decides whether fusing a program should repay the time that it takes to build.

The decision rests on the jaxpr alone, and not on timings, counts of calls or what is in the cache. So a function rounds
the same way in each of its calls and in each run, and a seeded sampler repeats its draws.
"""

import collections
from typing import Any

from .. import _compat
from .._compiler import tuning
from .._partition.work import count_work


def is_eager_operation(jaxpr: Any) -> bool:
    """Return whether a program is one of JAX's own functions or primitives, with nobody else's code inside."""
    # The outermost equations may have the lines of the code that JAX is differentiating.
    inner = (inner for eqn in jaxpr.eqns for body in _compat.jaxprs_in(eqn) for inner in body.eqns)
    return _compat.is_defined_by_jax(jaxpr) and not _compat.has_users_code(inner)


def why_not_worth_it(jaxpr: Any) -> str | None:
    """Return the reason to leave a program to XLA, or None if it should be fused."""
    is_one_primitive = _compat.is_defined_by_jax(jaxpr) and len(jaxpr.eqns) == 1
    is_loose_loop = is_one_primitive and _compat.name_of(jaxpr.eqns[0]) in ("scan", "while", "cond")
    work = count_work(
        jaxpr.eqns, tuning.UNKNOWN_TRIPS if is_loose_loop else tuning.MAIN_LOOP_TRIPS, skips_compiled=True
    )
    if work.executed < tuning.FEW_EQUATIONS:
        return "it has too few operations for fusing to gain much"
    gain = work.xla_seconds - work.fused_seconds
    if gain < tuning.LEAST_GAIN * work.xla_seconds:
        return "its time goes to large matrix products, at which XLA is as fast"
    calls = tuning.LOOSE_LOOP_CALLS if is_loose_loop else tuning.STEP_CALLS if _is_step(jaxpr) else tuning.JITTED_CALLS
    build_seconds = tuning.BUILD_SECONDS + tuning.BUILD_SECONDS_PER_EQUATION * work.written
    if calls * gain < build_seconds:
        return f"it would take about {build_seconds / gain:,.0f} calls to repay the build"
    return None


def _is_step(jaxpr: Any) -> bool:
    """Return whether some results could be the next call's operands, as in a simulator, a sampler or an optimiser."""
    types = lambda avals: collections.Counter((getattr(x, "shape", ()), getattr(x, "dtype", None)) for x in avals)
    return (types(jaxpr.in_avals) & types(jaxpr.out_avals)).total() >= (2 if len(jaxpr.out_avals) > 2 else 1)
