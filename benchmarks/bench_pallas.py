"""Compiled Pallas kernels against the same jobs in plain JAX."""

import functools
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from harness import Row, faster, race
from pallas_workloads import WORKLOADS, Workload

import jaxsplice as js


def example(spec: Any, rng: np.random.Generator) -> jax.Array:
    shape, dtype = (spec, np.float32) if isinstance(spec, tuple) else (spec.shape, spec.dtype)
    return jnp.asarray(rng.standard_normal(shape, np.float32) * (20 if dtype == np.int8 else 1)).astype(dtype)


def prepare(workload: Workload) -> tuple[list[functools.partial[Any]], float]:
    """Our function and XLA's, checked against each other, and the seconds that ours took to compile."""
    rng = np.random.default_rng(0)
    arrays = [example(spec, rng) for spec in workload.shapes]
    start = time.perf_counter()
    ours = jax.jit(functools.partial(workload.tiled, js.pallas.pallas_call)).lower(*arrays).compile()
    seconds, theirs = time.perf_counter() - start, jax.jit(workload.plain)
    actual, expected = np.asarray(ours(*arrays)), np.asarray(theirs(*arrays))
    if "mandelbrot" in workload.name:  # escape counts are chaotic: rounding may move a few
        np.testing.assert_array_less(np.mean(expected != actual), 1e-3)
    else:
        rtol, (actual, expected) = 1e-2 if actual.itemsize == 2 else 1e-4, np.float64([actual, expected])
        np.testing.assert_allclose(actual, expected, rtol=rtol, atol=1e-5 * np.abs(expected).max())
    return [functools.partial(function, *arrays) for function in (ours, theirs)], seconds


def rows() -> Iterator[Row]:
    for workload in WORKLOADS:
        (functions, seconds), limit = prepare(workload), 3 if "attention" in workload.name else 1
        yield faster(f"Pallas {workload.name} / XLA", *race(*functions, rounds=61), target=workload.target)
        yield Row("  to compile it", times=[seconds], target=f"< {limit} s", met=seconds < limit)
