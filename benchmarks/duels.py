"""Times a job in two processes that take turns. Each process has its own settings and its own peak of memory."""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from harness import Row, peak_mib, race_in_turns

import jaxsplice as js

_TURNS, _TURN_SECONDS = 9, 0.1
_call: Callable[[], Any]  # In each of the two processes, this runs its side of the job.


class Side(NamedTuple):
    seconds: float
    first_call: float
    peak_mib: float


def duel(make: Callable[[], Any], is_chaotic: bool = False) -> tuple[Side, Side]:
    """Return the figures of js.fuse and of the peer, once their results have been found to agree.

    `make` returns a function, its arguments, and perhaps a native peer. Otherwise the peer is jax.jit.
    """
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as ours, ProcessPoolExecutor(1, context) as peer:
        pools = ours, peer
        results, first_calls = zip(*(pool.submit(_start, make, pool is ours).result() for pool in pools), strict=True)
        for actual, expected in zip(*results, strict=True):
            assert np.isfinite(actual).all() == np.isfinite(expected).all()
            if not is_chaotic:
                np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-3 * np.abs(expected).max(initial=0))
        turns = [[pool.submit(_take_turn).result() for pool in pools] for _ in range(_TURNS)]
        peaks = [pool.submit(peak_mib).result() for pool in pools]
    first, second = map(Side, map(statistics.median, zip(*turns, strict=True)), first_calls, peaks)
    return first, second


def memory_row(ours: Side, peer: Side) -> Row:
    sizes, share = [f"{side.peak_mib:.0f} MiB" for side in (ours, peer)], ours.peak_mib / peer.peak_mib
    return Row("  its peak memory", result=f"{share:.2f}x as much", target="<= 1.5x", met=share <= 1.5, sizes=sizes)


def _start(make: Callable[[], Any], is_fused: bool) -> tuple[list[np.ndarray], float]:
    """Return the results of the first call, and its time."""
    global _call
    function, arguments, *native = make()
    if native and not is_fused:
        _call = native[0]
    else:
        jax.eval_shape(function, *arguments)  # so that the time leaves out the libraries' own first use
        compiled = (js.fuse if is_fused else jax.jit)(lambda *xs: function(*xs))
        _call = lambda: compiled(*arguments)
    start = time.perf_counter()
    results = list(map(np.asarray, jax.tree.leaves(_call())))
    return results, time.perf_counter() - start


def _take_turn() -> float:
    return race_in_turns(_call, seconds=_TURN_SECONDS, least_calls=1)[0]
