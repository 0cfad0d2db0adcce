"""What js.profile's build and its sampler add to a call, against the ordinary fused function."""

import statistics
import timeit
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import library_programs
import numpy as np
import program_workloads
from harness import HERE, Row, costs, race

import jaxsplice as js
from jaxsplice import _native
from jaxsplice._base.observing import Observer, observed

_BATCH_SECONDS = 0.02  # of calls that are timed together, so that the sampler has ticks to make


def _row(name: str, function: Callable[..., Any], arguments: Sequence[Any]) -> Row:
    arguments = jax.device_put(arguments)
    ordinary = jax.jit(js.fuse(function)).lower(*arguments).compile()
    with observed(Observer(places={})):
        profiled = jax.jit(js.fuse(lambda *xs: function(*xs))).lower(*arguments).compile()
    (seconds,) = race(lambda: ordinary(*arguments), rounds=3)
    calls = int(_BATCH_SECONDS / seconds) + 1

    def timed(compiled: Callable[..., Any]) -> float:
        return timeit.timeit(lambda: jax.block_until_ready(compiled(*arguments)), number=calls) / calls

    def sampled() -> float:
        sampler = _native.Sampler(1e-3)
        seconds = timed(profiled)
        sampler.stop()
        return seconds

    ours, theirs = zip(*((sampled(), timed(ordinary)) for _ in range(21)), strict=True)
    return costs(f"Profiling: {name}", statistics.median(ours), statistics.median(theirs), 1.15)


def rows() -> Iterator[Row]:
    for workload in program_workloads.WORKLOADS:
        yield _row(workload.name, workload.function, program_workloads.arguments(workload))
    for name, make in library_programs.PROGRAMS.items():
        yield _row(name, *make())
    kernel = js.cpp.load(HERE / "small.cpp").increment
    loop = lambda x: jax.lax.fori_loop(0, 100_000, lambda _, x: kernel(x), x)
    yield _row("a loop of tiny kernel calls", loop, [np.ones(16, np.float32)])
