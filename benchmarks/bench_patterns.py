"""js.fuse against jax.jit, on programs that are easy to compile badly."""

from collections.abc import Iterator

from bench_fuse import against_jit
from harness import Row, faster
from pattern_programs import PROGRAMS


def rows() -> Iterator[Row]:
    for name, (make, target) in PROGRAMS.items():
        timed = against_jit(*make())
        yield faster(name, timed.ours, timed.theirs, target)
