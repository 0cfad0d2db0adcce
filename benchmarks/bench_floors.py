"""How far each Pallas workload is from what this machine's memory or multipliers allow."""

import functools
import os
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from bench_pallas import prepare
from harness import HERE, Row, costs, race
from pallas_workloads import WORKLOADS

import jaxsplice as js

# Multiply-adds, or other vector operations that take their place, in the workloads that are bound by those.
# Attention needs half of its two products. A step of mandelbrot has seven operations.
OPERATIONS = {"matmul": 1024**3, "causal_attention": 4 * 2048**2 * 64, "mandelbrot": 512 * 512 * 100 * 7}
_TRIPS = 20_000


def rows() -> Iterator[Row]:
    floors = js.cpp.load(HERE / "floors.cpp")
    tasks = jnp.ones(16 * len(os.sched_getaffinity(0)))
    peak = functools.partial(jax.jit(lambda x: floors.multiply_add(x, trips=_TRIPS)), tasks)
    peak_operations = float(peak()[1].sum())
    for workload in WORKLOADS:
        ours = prepare(workload)[0][0]
        if workload.name in OPERATIONS:
            seconds, floor = race(ours, peak)
            yield costs(f"{workload.name} / multipliers", seconds, floor * OPERATIONS[workload.name] / peak_operations)
        else:
            stream = jax.jit(floors.copy if len(ours.args) == 1 else floors.add)
            yield costs(f"{workload.name} / memory", *race(ours, functools.partial(stream, *ours.args), rounds=61))
