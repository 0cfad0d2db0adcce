"""js.fuse against jax.jit, on programs from public libraries."""

import statistics
from collections.abc import Iterator

from bench_fuse import against_jit
from harness import Row, costs, faster
from library_programs import PROGRAMS


def rows() -> Iterator[Row]:
    ratios = []
    for name, make in PROGRAMS.items():
        timed = against_jit(*make(), error=2e-2)  # adaptive steps and chains amplify rounding
        ratios.append(timed.theirs / timed.ours)
        yield faster(name, timed.ours, timed.theirs, 0.9)
        yield costs("  its first call", timed.our_first_call, timed.their_first_call, 3)
    mean = statistics.geometric_mean(ratios)
    yield Row("their geometric mean", result=f"{mean:.2f}x faster", target=">= 3x", met=mean >= 3)
