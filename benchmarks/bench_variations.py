"""Other Pallas kernels, sizes and blocks, against the same jobs in plain JAX."""

from collections.abc import Iterator

from bench_pallas import prepare
from harness import Row, faster, race
from pallas_variations import VARIATIONS


def rows() -> Iterator[Row]:
    for workload in VARIATIONS:
        times = race(*prepare(workload)[0], rounds=5 if "x10" in workload.name else 21)
        yield faster(workload.name, *times, target=workload.target)
