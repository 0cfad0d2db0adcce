"""Runs a function under the native sampler, and shares its wall time among places.

Each tick's time is divided equally among the threads that were at work in the function's generated code, or in
something that it had called. So the shares add up to the time that the user waits, however many threads there are.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ... import _native
from ..._compiler.emit.places import Place
from ..._compiler.ir.remarks import Kind
from .addresses import AddressMap
from .timing import repeat

_SECONDS = 1.0  # to sample for, at least; its 1000 ticks put a share within about 3 points
_PERIOD_SECONDS = 1e-3
_MOST_TICKS = 10_000  # a longer call is sampled less often


class Sampled(NamedTuple):
    """The shares of the time, from 0 to 1, that went to each place and that was spent `outside` generated code."""

    shares: dict[Place, float]
    outside: float
    seconds_per_call: float


def sample(run: Callable[[], Any], expected_seconds: float, places: AddressMap) -> Sampled:
    """Sample calls of `run`, each of which takes about `expected_seconds`."""
    sampler = _native.Sampler(max(_PERIOD_SECONDS, expected_seconds / _MOST_TICKS))
    try:
        _, seconds = repeat(run, _SECONDS)
    finally:
        ticks = sampler.stop()
    total = sum(tick_seconds for tick_seconds, _ in ticks)
    shares = {place: x / total for place, x in seconds_by_place(ticks, places).items()}
    return Sampled(shares, max(1 - sum(shares.values()), 0), seconds)


def seconds_by_place(ticks: Sequence[tuple[float, Any]], places: AddressMap) -> dict[Place, float]:
    seconds: dict[Place, float] = collections.defaultdict(float)
    place_of = functools.cache(places.place_of)
    for tick_seconds, samples in ticks:
        found = [place for address, mark in samples if (place := place_of(address, mark))]
        # A thread that is waiting for others to finish adds nothing to their time.
        working = [place for place in found if place.remark.kind is not Kind.THREADS] or found
        for place in working:
            seconds[place] += tick_seconds / len(working)
    return seconds
