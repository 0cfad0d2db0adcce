"""Times a function's plain and fused forms against each other, and compares their results."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ... import _compat

# The two take turns, so that a change in the machine's speed affects both.
_ROUNDS, _ROUND_SECONDS = 7, 0.04
_ENOUGH_SECONDS = 1.0  # after this much, a function sits out the remaining rounds
_LONG_SECONDS = 5.0  # a first call that takes this long is not repeated, since warming up cannot matter to it


class Times(NamedTuple):
    """The seconds of the first call and of a typical later one, each way, and how far the results are apart."""

    first_plain: float
    first_fused: float
    plain: float
    fused: float
    difference: float
    relative_difference: float


def measure(plain: Callable[[], Any], fused: Callable[[], Any]) -> Times:
    """Call two functions that wait for their results, and return the median time of each."""
    (expected, first_plain), (found, first_fused) = _first_call(plain), _first_call(fused)
    differences = [_difference(a, b) for a, b in zip(expected, found, strict=True)] or [(0.0, 0.0)]
    del expected, found
    rounds = {
        run: [first] if first > _LONG_SECONDS else [] for run, first in [(plain, first_plain), (fused, first_fused)]
    }
    for _ in range(_ROUNDS):
        for run, seconds in rounds.items():
            if sum(seconds) < _ENOUGH_SECONDS:
                _, mean = repeat(run, _ROUND_SECONDS)
                seconds.append(mean)
    absolute, relative = map(max, zip(*differences, strict=True))
    return Times(
        first_plain, first_fused, statistics.median(rounds[plain]), statistics.median(rounds[fused]), absolute, relative
    )


def _first_call(run: Callable[[], Any]) -> tuple[Sequence[Any], float]:
    started = time.perf_counter()
    results = run()
    return results, time.perf_counter() - started


def repeat(run: Callable[[], Any], least_seconds: float) -> tuple[int, float]:
    """Call a function until so much time has passed. Return the number of calls, and the mean time of one."""
    started, calls, elapsed = time.perf_counter(), 0, 0.0
    while elapsed < least_seconds:
        run()
        calls += 1
        elapsed = time.perf_counter() - started
    return calls, elapsed / calls


def _difference(expected: Any, found: Any) -> tuple[float, float]:
    """Return the largest difference between two arrays, and that as a share of their largest finite magnitude.

    Equal infinities do not differ, and nor do two NaNs. A NaN and a number are infinitely far apart.
    """
    a, b = (np.asarray(jax.random.key_data(x) if _compat.is_key(jax.typeof(x)) else x) for x in (expected, found))
    if a.dtype == jax.dtypes.float0:
        return 0.0, 0.0
    wide = np.clongdouble if a.dtype.kind == "c" else np.longdouble if a.itemsize == 8 else np.float64
    differs = a != b
    a_there, b_there = a[differs].astype(wide), b[differs].astype(wide)
    with np.errstate(all="ignore"):
        gaps = np.abs(a_there - b_there)[~(np.isnan(a_there) & np.isnan(b_there))]
        largest = float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max(initial=0))
        if largest in (0, np.inf):
            return largest, largest
        scale = max(float(np.abs(x[np.isfinite(x)].astype(wide)).max(initial=0)) for x in (a, b))
    return largest, largest / scale
