"""js.fuse against jax.jit, on classic algorithms and array idioms at two sizes."""

import statistics
from collections.abc import Iterator

from bench_fuse import against_jit
from classic_programs import PROGRAMS
from harness import Row, faster


def rows() -> Iterator[Row]:
    ratios = []
    for name, make in PROGRAMS.items():
        for scale, label in [(1, name.replace("_", " ")), (10, "  at ten times the size")]:
            timed = against_jit(*make(scale), error=2e-3)
            ratios.append(timed.theirs / timed.ours)
            yield faster(label, timed.ours, timed.theirs, 0.9)
    yield Row("their geometric mean", result=f"{statistics.geometric_mean(ratios):.2f}x faster")
