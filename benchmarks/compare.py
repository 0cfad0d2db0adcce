"""Times every Pallas kernel with this jaxsplice and with another, taking turns in one run.

python benchmarks/compare.py OTHER_PYTHON [part of a name ...]

OTHER_PYTHON is an interpreter that has the other version installed, and the same JAX.
"""

import statistics
import subprocess
import sys
import time

from bench_pallas import prepare
from harness import costs
from pallas_variations import VARIATIONS
from pallas_workloads import WORKLOADS

KERNELS = (*WORKLOADS, *VARIATIONS)
ROUNDS, RUNS = 7, 3
NOISE = 1.15  # two copies of one version differ by up to this much


def serve() -> None:
    """For each number that it reads, prints the best of a few times of that kernel."""
    latest, function = None, None
    for line in sys.stdin:
        if function is None or line != latest:
            latest, function = line, prepare(KERNELS[int(line)])[0][0]
        times = []
        for _ in range(RUNS):
            start = time.perf_counter()
            function().block_until_ready()
            times.append(time.perf_counter() - start)
        print(min(times), flush=True)


def ask(worker: subprocess.Popen[str], number: int) -> float:
    assert worker.stdin is not None and worker.stdout is not None
    print(number, file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def main(other: str, *names: str) -> None:
    start = lambda python: subprocess.Popen(
        [python, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    print(f"{'':44}{'this':>11}{'other':>11}")
    with start(sys.executable) as ours, start(other) as theirs:
        for number, kernel in enumerate(KERNELS):
            if not names or any(name in kernel.name for name in names):
                times = [[ask(worker, number) for worker in (ours, theirs)] for _ in range(ROUNDS)]
                print(costs(kernel.name, *map(statistics.median, zip(*times, strict=True)), NOISE), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else serve()
