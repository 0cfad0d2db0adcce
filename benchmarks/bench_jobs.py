"""js.fuse against jax.jit, on whole jobs."""

import statistics
from collections.abc import Iterator

import further_job_programs
import jax
import job_programs
from duels import duel, memory_row
from harness import Row, costs, faster


def rows() -> Iterator[Row]:
    older = further_job_programs.JOBS_FOR_OLDER_JAX if jax.__version_info__ < (0, 12) else ()
    for title, jobs in ("the jobs", job_programs.JOBS), ("the further jobs", (*further_job_programs.JOBS, *older)):
        ratios = []
        for job in jobs:
            ours, peer = duel(job, job in job_programs.CHAOTIC)
            ratios.append(peer.seconds / ours.seconds)
            yield faster(job.__name__, ours.seconds, peer.seconds, 1)
            yield costs("  its first call", ours.first_call, peer.first_call)
            yield memory_row(ours, peer)
        mean = statistics.geometric_mean(ratios)
        yield Row(f"the geometric mean of {title}", result=f"{mean:.2f}x faster", target=">= 2.5x", met=mean >= 2.5)
