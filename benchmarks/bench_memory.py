"""Growth of the resident set over a long run, after a warm-up of the same length."""

import ctypes
import gc
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import plain_ffi
from harness import HERE, Row

import jaxsplice as js

FLAT_MIB = 2


def resident_mib() -> float:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def growth(work: Callable[[], Any]) -> float:
    work()
    before = resident_mib()
    work()
    return resident_mib() - before


def compare(name: str, ours: float, peer: float) -> Row:
    flat = ours - max(peer, 0) < FLAT_MIB
    sizes = f"{ours:+.1f} MiB", f"{peer:+.1f} MiB"
    return Row(name, sizes=sizes, result=f"{ours - peer:+.1f} MiB", target=f"< {FLAT_MIB} MiB", met=flat)


def rows() -> Iterator[Row]:
    x = jnp.ones(16, jnp.float32)
    kernel = js.cpp.load(HERE / "small.cpp").increment
    steps = (lambda x: js.pure_callback(lambda x: x - 1, x, kernel(x)), lambda x: plain_ffi.call("Increment", x))

    def calls(step: Callable[[jax.Array], jax.Array]) -> float:
        loop = jax.jit(lambda x: jax.lax.fori_loop(0, 1_000_000, lambda _, x: step(x), x))
        return growth(lambda: loop(x).block_until_ready())

    def compilations(step: Callable[[jax.Array], jax.Array]) -> float:
        def work() -> None:
            for _ in range(1000):
                jax.jit(lambda x: step(x))(x).block_until_ready()

        return growth(work)

    yield compare("memory, 1M calls / FFI handler", *map(calls, steps))
    yield compare("memory, 1,000 compilations / FFI handler", *map(compilations, steps))
