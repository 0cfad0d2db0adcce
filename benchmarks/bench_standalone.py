"""Standalone libraries: a small model called from C, the size of the runtime, and building large weights."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from harness import HERE, Row, costs, faster, peak_mib, race

import jaxsplice as js

CALLS = 20_000
MAIN = f"""
#include "model.h"
int main(void) {{
  static char workspace[MODEL_WORKSPACE_BYTES];
  float x[32] = {{1}}, y[10];
  for (int i = 0; i < {CALLS}; ++i) if (model_run(workspace, x, y)) return 1;
}}
"""


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def small_model(x: jax.Array) -> jax.Array:
    return jax.nn.softmax(jax.nn.relu(x @ normal(32, 64) + normal(64)) @ normal(64, 10))


def build_cost(megabytes: int) -> tuple[float, float]:
    """Seconds, and the rise of peak memory in MiB. It needs a process of its own."""
    weights, x = normal(megabytes * 250, 1000), normal(1000)
    with tempfile.TemporaryDirectory() as folder:
        js.aot.build(lambda x: x + 1, x, out_dir=folder)
        before, start = peak_mib(restart=True), time.perf_counter()
        js.aot.build(lambda x: weights @ x, x, out_dir=folder)
    return time.perf_counter() - start, peak_mib() - before


def rows() -> Iterator[Row]:
    jitted, x = jax.jit(small_model), jax.numpy.ones(32)
    with tempfile.TemporaryDirectory() as folder:
        library = js.aot.build(small_model, x, out_dir=folder).static_library
        Path(folder, "main.c").write_text(MAIN)
        subprocess.run(["cc", "-O2", "main.c", library, "-o", "main"], cwd=folder, check=True)

        def from_python() -> None:
            for _ in range(CALLS):
                jitted(x).block_until_ready()

        ours, theirs = race(lambda: subprocess.check_call([f"{folder}/main"]), from_python, rounds=7)
        yield faster("small model from C / jax.jit from Python", ours / CALLS, theirs / CALLS, target=5)
        library = js.aot.build(lambda x: x, x, target="hexagon-v68", out_dir=folder).library
        size = int(subprocess.check_output(["size", library]).split()[6])
        yield Row(
            "the runtime on Hexagon, with builtins",
            sizes=[f"{size / 1024:.1f} KiB"],
            target="< 64 KiB",
            met=size < 65536,
        )
    code = "import bench_standalone as b; print(*b.build_cost({}))"
    large, small = (
        list(map(float, subprocess.check_output([sys.executable, "-c", code.format(size)], cwd=HERE).split()))
        for size in (100, 10)
    )
    yield costs("building 100 MB of weights / 10 MB", large[0], small[0], target=12)
    rises = f"{large[1]:.0f} MiB", f"{small[1]:.0f} MiB"
    yield Row("  its rise in peak memory", sizes=rises, target="linear", met=large[1] < 600)
