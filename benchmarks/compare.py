"""Times every Pallas kernel and fused program with this jaxsplice and with another, taking turns in one run.

python benchmarks/compare.py OTHER_PYTHON [part of a name ...]

OTHER_PYTHON is an interpreter that has the other version installed, and the same JAX. The exit status is 1 if this
version is the slower one, beyond the noise, on any program.
"""

import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import bench_fuse
import jax
import large_programs
import library_programs
import pallas_variations
import pallas_workloads
import program_workloads
from bench_pallas import prepare
from harness import costs

import jaxsplice as js

ROUNDS, RUNS = 9, 3
NOISE = 1.1  # two copies of one version seldom differ by more

Call = Callable[[], Any]


def _kernel(workload: pallas_workloads.Workload) -> Call:
    return prepare(workload)[0][0]


def _fused(function: Callable[..., Any], arguments: Sequence[Any]) -> Call:
    return functools.partial(jax.jit(js.fuse(function)), *arguments)


def _workload(workload: program_workloads.Workload) -> Call:
    return _fused(workload.function, program_workloads.arguments(workload))


def programs() -> list[tuple[str, Callable[[], Call]]]:
    """Return each program's name, and a function that compiles it."""
    kernels = *pallas_workloads.WORKLOADS, *pallas_variations.VARIATIONS
    workloads = [
        *program_workloads.WORKLOADS,
        *(x._replace(name=f"{x.name}, {label}") for label, x in bench_fuse.VARIATIONS),
        *(program_workloads.Workload(name, 0, *program) for name, program in large_programs.PROGRAMS.items()),
    ]
    return [
        *((f"Pallas {x.name}", functools.partial(_kernel, x)) for x in kernels),
        *((x.name, functools.partial(_workload, x)) for x in workloads),
        *((name, lambda make=make: _fused(*make())) for name, make in library_programs.PROGRAMS.items()),
    ]


def serve() -> None:
    """For each number that is read, print the best of a few times of that program."""
    compiled = functools.lru_cache(1)(lambda number: programs()[number][1]())
    for line in sys.stdin:
        function, times = compiled(int(line)), []
        for _ in range(RUNS):
            start = time.perf_counter()
            jax.block_until_ready(function())
            times.append(time.perf_counter() - start)
        print(min(times), flush=True)


def ask(worker: subprocess.Popen[str], number: int) -> float:
    assert worker.stdin is not None and worker.stdout is not None
    print(number, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def main(other: str, *names: str) -> int:
    start = lambda python: subprocess.Popen(
        [python, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    print(f"{'':44}{'this':>11}{'other':>11}")
    rows = []
    with start(sys.executable) as ours, start(other) as theirs:
        for number, (name, _) in enumerate(programs()):
            if not names or any(part in name for part in names):
                times = [[ask(worker, number) for worker in (ours, theirs)] for _ in range(ROUNDS)]
                rows.append(costs(name, *map(statistics.median, zip(*times, strict=True)), NOISE))
                print(rows[-1], flush=True)
    return 0 if all(row.met for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:])) if sys.argv[1:] else serve()
