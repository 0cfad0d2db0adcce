"""js.fuse against jax.jit, on whole jobs at ten times their size."""

import functools
from collections.abc import Iterator

import job_programs
from duels import duel, memory_row
from harness import Row, faster


def rows() -> Iterator[Row]:
    for job in job_programs.JOBS:
        ours, peer = duel(functools.partial(job, scale=10), job in job_programs.CHAOTIC)
        yield faster(job.__name__, ours.seconds, peer.seconds, 1)
        yield memory_row(ours, peer)
