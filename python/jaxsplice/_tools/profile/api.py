"""This is js.profile itself."""

import collections
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from ... import _compat, _fuse, _module
from ..._base import observing
from ..._base.errors import UnsupportedError
from ..._compat import Frame
from ..._compiler.emit.places import Place
from ..._compiler.ir.location import at
from ..tracing import TracedCall, function_name, has_unfused_work, trace_call
from . import sampling, timing, xla_part
from .addresses import AddressMap
from .report import Profile

_COMPILER_STAGES = ("partitioning", "lowering", "optimising", "compiling C++")


def profile(f: Callable[..., Any], /, *args: Any, repeat_effects: bool = False, **kwargs: Any) -> Profile:
    """Measures `f(*args, **kwargs)` under `jax.jit` and fused, and finds which source lines take the fused time.

    If `f` is fused, or calls a fused function, it runs as it is written. Otherwise it runs as `js.fuse(f)` would. Both
    run on the CPU, for a few seconds in all, or for a few calls if those take longer. Static arguments are passed as
    they are, and no argument is donated.

    Args:
      repeat_effects: whether `f` may have effects, such as prints, IO callbacks and writes to refs. They then happen
        in every one of the many calls.

    Raises:
      UnsupportedError: if `f` has an effect, and `repeat_effects` is not set.
    """
    args, kwargs = jax.tree.map(_on_cpu, (args, kwargs))
    with jax.default_device(jax.local_devices(backend="cpu")[0]), jax.disable_jit(False):
        started = time.perf_counter()
        call = trace_call(f, args, kwargs)
        tracing_seconds = time.perf_counter() - started
        if not repeat_effects:
            _refuse_effects(call.traced.jaxpr)
        fused = _compile(f, call, observing.Observer(places={}))
        plain = _compile(f, call, observing.Observer(leaves_all_to_xla=True))

        times = timing.measure(plain.run, fused.run)
        places = AddressMap(fused.observer.found(_module.Image), fused.observer.places or {})
        sampled = sampling.sample(fused.run, times.fused, places)
        outside = xla_part.share_out(fused.compiled, fused.run, sampled.outside, sampled.seconds_per_call)

    # What has no line of its own counts for the function's first line.
    name = function_name(f)
    definition = _compat.definition_of(call.traced.jaxpr) or (Frame("", 0, name),)
    costs: dict[Place, float] = collections.defaultdict(float)
    for place, share in (*sampled.shares.items(), *outside.items()):
        costs[place._replace(stack=place.stack or definition)] += share * times.fused
    return Profile(
        name=name,
        jit_seconds=times.plain,
        fused_seconds=times.fused,
        sampled_seconds=sampled.seconds_per_call,
        jit_first_call=tracing_seconds + sum(plain.stages.values()) + times.first_plain,
        first_call={"tracing": tracing_seconds, **fused.stages, "running": times.first_fused},
        difference=times.difference,
        relative_difference=times.relative_difference,
        static_numbers=call.static_numbers,
        is_partly_fused=_compat.has_primitive(call.traced.jaxpr, "jaxsplice_fuse")
        and has_unfused_work(call.traced.jaxpr),
        costs=costs,
    )


def _on_cpu(leaf: Any) -> Any:
    """Return an argument's array in the CPU's memory, so that no call has to move it there."""
    if isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct):
        raise TypeError(
            f"js.profile runs the function, so it needs real arrays, but got a {type(leaf).__name__}. Call it outside "
            "jit, grad and vmap, as in js.profile(jax.grad(f), x), or use js.describe"
        )
    is_elsewhere = (
        isinstance(leaf, jax.Array)
        and not _compat.is_ref(leaf)
        and any(device.platform != "cpu" for device in leaf.devices())
    )
    if is_elsewhere:
        return jax.device_put(leaf, jax.local_devices(backend="cpu")[0])
    if isinstance(leaf, np.ndarray):
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            return jax.device_put(leaf)
    return leaf


def _refuse_effects(closed: Any) -> None:
    jaxpr = _compat.open_jaxpr(closed)[0]
    has_effect = (eqn for eqn in _compat.all_equations(jaxpr.eqns) if _compat.outward_effects(eqn))
    if innermost := next((eqn for eqn in has_effect if not _compat.jaxprs_in(eqn)), None):
        cause = "has an effect" + at(next(iter(_compat.frames_of(innermost)), None))
    elif _compat.outward_effects(jaxpr):
        cause = "has an effect"
    elif not _compat.written_refs(jaxpr.eqns).isdisjoint([*jaxpr.constvars, *jaxpr.invars]):
        cause = "writes to a ref"
    else:
        return
    raise UnsupportedError(
        f"js.profile calls the function many times, but it {cause}. Pass repeat_effects=True to let that happen "
        "in every call, or leave that part out"
    )


class _Compiled(NamedTuple):
    compiled: Any  # a jax.stages.Compiled
    run: Callable[[], Any]  # calls it on the operands, and waits for its results
    observer: observing.Observer
    stages: dict[str, float]  # the seconds that each stage of compiling took, in order


def _compile(f: Callable[..., Any], call: TracedCall, observer: observing.Observer) -> _Compiled:
    """Compile the traced function afresh, with fusing unless the observer turns that off."""
    closed = call.traced.jaxpr
    function = _compat.named_like(lambda *operands: _compat.evaluate(closed, operands), f)
    if not observer.leaves_all_to_xla and not _compat.has_primitive(closed, "jaxsplice_fuse"):
        function = _fuse.fuse(function)
    traced = jax.jit(function).trace(*call.operands)
    with observing.observed(observer), _compat.whole_tracebacks():
        with observing.stage("JAX's lowering"):
            lowered = traced.lower()
        with observing.stage("XLA's compiling"):
            compiled = lowered.compile()
    order = (*_COMPILER_STAGES, "JAX's lowering", "XLA's compiling")
    stages = {name: observer.seconds[name] for name in order if name in observer.seconds}

    has_effects = bool(_compat.outward_effects(closed))
    refs = [x for x in (*call.operands, *closed.consts) if _compat.is_ref(x)]

    def run() -> Any:
        results = compiled(*call.operands)
        for result in results:
            result.block_until_ready()
        if has_effects:
            jax.effects_barrier()
        if not results:
            jax.block_until_ready([ref[...] for ref in refs[:1]])
        return results

    return _Compiled(compiled, run, observer, stages)
