"""Callbacks and channels against JAX's own. Small calls are on 16 floats inside a fori_loop."""

import collections
import threading
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from harness import Row, costs, faster, per_step, race
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback

import jaxsplice as js

ONE = np.float32(1)


def increment(x: np.ndarray) -> np.ndarray:
    return np.asarray(x) + ONE


def increment_into(ctx: Any, out: Any, x: Any) -> None:
    np.add(np.asarray(x), ONE, out=np.asarray(out))


def ignore(*args: Any) -> None:
    pass


def both(step: Callable[..., Any], ours: Any, theirs: Any, their_count: int = 300) -> list[float]:
    return per_step((lambda x: step(ours, x), 20_000), (lambda x: step(theirs, x), their_count))


def small_calls() -> Iterator[Row]:
    ours, theirs = both(lambda call, x: call(increment, x, x), js.pure_callback, jax.pure_callback)
    yield faster("pure_callback / JAX's", ours, theirs, target=20)
    bare = min(timeit.repeat("f(x)", globals={"f": increment, "x": np.ones(16, "f4")}, number=20_000)) / 20_000
    yield costs("pure_callback / the bare Python call", ours, bare)
    times = both(lambda call, x: call(increment, x, x, ordered=True), js.io_callback, io_callback)
    yield faster("io_callback, ordered / JAX's", *times, target=15)
    times = both(lambda call, x: (call(ignore, x), x + 1)[1], js.debug_callback, jax.debug.callback)
    yield faster("debug_callback / JAX's", *times, target=15)
    times = both(lambda call, x: call(increment_into, x)(x), js.buffer_callback, buffer_callback, 20_000)
    yield faster("buffer_callback / JAX's", *times, target=1.5)


def large_calls() -> Iterator[Row]:
    x = jnp.ones(16 << 20, jnp.float32)

    def timed(*steps: Callable[[jax.Array], Any]) -> list[float]:
        return race(*(lambda function=function: function(x) for function in map(jax.jit, steps)), rounds=9)

    times = timed(lambda x: js.pure_callback(increment, x, x), lambda x: jax.pure_callback(increment, x, x))
    yield faster("pure_callback, 64 MiB / JAX's", *times, target=1.5)
    result = jax.ShapeDtypeStruct((), x.dtype)
    yield faster(
        "buffer_callback, 64 MiB / one copy of it", *timed(js.buffer_callback(ignore, result), jnp.copy), target=10
    )


def sends() -> Iterator[Row]:
    """Either way, Python ends up with every item."""
    kept: collections.deque[Any] = collections.deque(maxlen=1)
    with js.Channel("benchmark") as channel:
        threading.Thread(target=kept.extend, args=(channel,)).start()
        times = per_step(
            (lambda x: (js.send(channel, x), x + 1)[1], 20_000),
            (lambda x: (io_callback(kept.append, None, x, ordered=True), x + 1)[1], 300),
        )
    yield faster("send to a thread / JAX's ordered io_callback", *times, target=50)


def rows() -> Iterator[Row]:
    yield from small_calls()
    yield from large_calls()
    yield from sends()
