"""Compiled Pallas kernels against the same kernels in JAX's interpreter."""

import functools
from collections.abc import Iterator

import jax
from bench_pallas import prepare
from harness import Row, faster, race
from jax.experimental import pallas as pl
from pallas_workloads import WORKLOADS


def rows() -> Iterator[Row]:
    for workload in WORKLOADS:
        ours = prepare(workload)[0][0]
        theirs = jax.jit(functools.partial(workload.tiled, functools.partial(pl.pallas_call, interpret=True)))
        yield faster(f"{workload.name} / the interpreter", *race(ours, functools.partial(theirs, *ours.args), rounds=5))
