"""Buffer programs: the cost of a thunk, of a loop over small kernels, and of lowering."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import plain_ffi
from harness import HERE, Row, costs, faster, peak_mib, race

import jaxsplice as js
from jaxsplice import thunks

TRIPS = 20_000
X = np.ones(16, np.float32)


def looped(body: Callable[[Any, Any], None]) -> Callable[[], jax.Array]:
    def count(trips: Any, going: Any) -> None:
        trips[...] += 1
        going[...] = trips[...] <= TRIPS

    @thunks.jit(scratch_shapes=(X, np.int32(0), np.False_))
    def program(x: Any, y: Any, trips: Any, going: Any) -> None:
        thunks.memzero(trips)
        thunks.copy(x, y)
        thunks.while_loop(going, lambda: thunks.call_jax(count, trips, going), lambda: body(x, y))

    @jax.jit
    def function(x: jax.Array) -> jax.Array:
        program(ref := jax.new_ref(x))
        return ref[...]

    return lambda: function(X)


def repeated(step: Callable[[Any, Any], None], count: int) -> Callable[[Any, Any], None]:
    def body(x: Any, y: Any) -> None:
        for _ in range(count // 2):
            step(x, y)
            step(y, x)

    return body


def ten_calls(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    trips, x = state
    for _ in range(10):
        x = plain_ffi.call("Increment", x)
    return trips + 1, x


def seconds_to_run(count: int) -> float:
    start = time.perf_counter()
    thunks.jit(repeated(thunks.copy, count))(jax.new_ref(jnp.ones(16)), jax.new_ref(jnp.ones(16)))
    return time.perf_counter() - start


def peak_rise() -> float:
    """In MiB, of updating 256 MiB. It needs a process of its own."""
    kernel = js.cpp.load(HERE / "small.cpp").increment

    @thunks.jit
    def program(x: Any) -> None:
        thunks.kernel(kernel, x, x)
        thunks.call_jax(lambda x: x.set(2 * x[...]), x)

    def function(x: jax.Array) -> jax.Array:
        program(ref := jax.new_ref(x))
        return jax.freeze(ref)

    compiled = jax.jit(function, donate_argnums=0).lower(jax.ShapeDtypeStruct((1 << 26,), np.float32)).compile()
    x = jnp.ones(1 << 26).block_until_ready()
    before = peak_mib(restart=True)
    compiled(x).block_until_ready()
    return peak_mib() - before


def rows() -> Iterator[Row]:
    kernel = js.cpp.load(HERE / "small.cpp").increment
    apart = lambda x, y: thunks.kernel(kernel, x, y)
    peer = jax.jit(lambda x: jax.lax.while_loop(lambda state: state[0] < TRIPS, ten_calls, (0, x)))
    kinds = {"copy": thunks.copy, "fill": lambda x, _: thunks.memzero(x), "kernel": apart}
    ten = [looped(repeated(step, 10)) for step in (apart, lambda x, _: apart(x, x))]
    theirs, ours, in_place, *each = race(lambda: peer(X), *ten, *(looped(repeated(s, 100)) for s in kinds.values()))
    for kind, seconds in zip(kinds, each, strict=True):
        yield costs(f"{kind} thunk / bare FFI call", seconds / TRIPS / 100, theirs / TRIPS / 10, target=0.2)
    yield faster("loop of ten kernels / ten FFI calls", ours / TRIPS, theirs / TRIPS, target=3)
    yield faster("the same, each kernel in place", in_place / TRIPS, theirs / TRIPS, target=3)
    seconds_to_run(10)
    yield costs("lowering 100,000 thunks / 10,000", seconds_to_run(100_000), seconds_to_run(10_000), target=13)
    command = [sys.executable, "-c", "import bench_programs; print(bench_programs.peak_rise())"]
    rise = float(subprocess.check_output(command, cwd=HERE))
    yield Row("rise in peak memory, updating 256 MiB", sizes=[f"{rise:.1f} MiB"], target="none", met=rise < 8)
