"""The unchanged scripts of scripts/, from start to exit, with `python -m jaxsplice run` and without."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from harness import HERE, Row, faster


def _run(script: Path, cache: str, *launcher: str) -> tuple[float, float]:
    """Return the script's time, and the number that it prints last."""
    start, environment = time.perf_counter(), {**os.environ, "JAXSPLICE_CACHE_DIR": cache}
    done = subprocess.run([sys.executable, *launcher, script], env=environment, capture_output=True, check=True)
    return time.perf_counter() - start, float(done.stdout.split()[-1])


def rows() -> Iterator[Row]:
    ratios = []
    for script in sorted((HERE / "scripts").glob("*.py")):
        with tempfile.TemporaryDirectory() as cache:
            plain, expected = _run(script, cache)
            (cold, first), (warm, second) = (_run(script, cache, "-m", "jaxsplice", "run") for _ in range(2))
        assert first == second
        np.testing.assert_allclose(first, expected, rtol=0.05)
        ratios.append(plain / warm)
        yield faster(script.stem, cold, plain, 1)
        yield faster("  with a warm cache", warm, plain)
    mean = statistics.geometric_mean(ratios)
    yield Row("the geometric mean with warm caches", result=f"{mean:.2f}x faster", target=">= 2x", met=mean >= 2)
