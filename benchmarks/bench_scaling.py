"""How a kernel's cost follows vmap, the number of cores and the size of its operands."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from harness import HERE, Row, costs, faster, peak_mib, race

import jaxsplice as js


def kepler_inputs(count: int) -> list[jax.Array]:
    rng = np.random.default_rng(0)
    return [jnp.asarray(rng.random(count, np.float32) * np.float32(top)) for top in (2 * np.pi, 0.95)]


def measure(count: int) -> None:
    """In a process of its own, whose cores and peak memory are its alone. It times a call for each line of input."""
    kepler = jax.jit(js.cpp.load(HERE.parent / "examples/kepler.cpp").kepler)
    kepler(*kepler_inputs(10)).block_until_ready()
    before = peak_mib()
    inputs = kepler_inputs(count)
    for _ in sys.stdin:
        (seconds,) = race(lambda: kepler(*inputs), rounds=1)
        print(json.dumps([seconds, peak_mib() - before]), flush=True)


def in_turns(*settings: tuple[int, int], rounds: int) -> np.ndarray:
    """For each (count, cores), the median seconds and MiB. The processes take turns, so noise falls on all alike."""
    processes = []
    for count, cores in settings:
        allowed = sorted(os.sched_getaffinity(0))[:cores]
        code = f"import os; os.sched_setaffinity(0, {allowed}); import bench_scaling; bench_scaling.measure({count})"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        processes.append(subprocess.Popen([sys.executable, "-c", code], cwd=HERE, text=True, bufsize=1, **pipes))

    def ask(process: subprocess.Popen[str]) -> list[float]:
        process.stdin.write("\n")
        return json.loads(process.stdout.readline())

    samples = [list(map(ask, processes)) for _ in range(rounds + 1)]
    for process in processes:
        process.communicate()
    return np.median(samples[1:], axis=0)


def rows() -> Iterator[Row]:
    norm = js.cpp.load(HERE.parent / "examples/downstream/rms_norm.cpp").rms_norm
    x = jnp.ones((10_000, 256), jnp.float32)
    function = lambda x: norm(x, eps=1e-5)
    mapped, batched = jax.jit(jax.vmap(function)), jax.jit(function)
    yield costs(
        "vmap over 10,000 rows / the batched call", *race(lambda: mapped(x), lambda: batched(x), rounds=201), 1.1
    )

    one, two, large = in_turns((1_000_000, 1), (1_000_000, 2), (10_000_000, 2), rounds=11)
    yield faster("Kepler on two cores / on one", two[0], one[0], target=1.8)
    yield costs("Kepler, 10M values / 1M", large[0], two[0], target=11)
    ratio = large[1] / two[1]
    sizes = f"{large[1]:.0f} MiB", f"{two[1]:.0f} MiB"
    yield Row("  its peak memory", sizes=sizes, result=f"{ratio:.2f}x as much", target="<= 11x", met=ratio <= 11)
