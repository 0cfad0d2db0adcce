"""The time and memory that long functions take to compile, against XLA's. Each is built in a process of its own."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from bench_compiler import in_kernel, in_program
from harness import Row, costs, peak_mib


def chain(x: jax.Array, equations: int) -> jax.Array:
    y = x
    for _ in range(equations // 3):
        y = jnp.tanh(y) * 0.9 + x
    return y


def with_constants(x: jax.Array, equations: int) -> jax.Array:
    for k, constant in enumerate(np.random.default_rng(0).uniform(0.5, 1.5, (equations, x.shape[-1])).astype("f4")):
        x = x * constant if k % 2 else x + constant
    return x


def mixture(x: jax.Array, equations: int) -> jax.Array:
    """Different steps in a seeded order, so that little of its code can be shared."""
    rng, values = np.random.default_rng(0), [x]
    steps = [
        lambda a, b, c: jnp.tanh(a * c + b),
        lambda a, b, c: jax.lax.select(a > b, a * c, b),
        lambda a, b, c: (a - a.max(1, keepdims=True)) * c,
        lambda a, b, c: a * c - b * 0.5,
        lambda a, b, c: jnp.sin(a) * b + c,
    ]
    for _ in range(equations // 3):
        earlier = values[-rng.integers(1, min(len(values), 8) + 1)]
        values.append(steps[rng.integers(len(steps))](values[-1], earlier, rng.uniform(-1, 1)))
    return values[-1]


CASES = {"chain": (chain, in_kernel), "constants": (with_constants, in_program), "mixture": (mixture, in_kernel)}


def _measure(name: str, equations: int) -> None:
    (body, wrap), x = CASES[name], jnp.ones((64, 256))
    function = lambda x: body(x, equations)
    seconds = []
    for side in (wrap(function), function):
        traced = jax.jit(side).trace(x)
        start = time.perf_counter()
        traced.lower().compile()
        seconds.append(time.perf_counter() - start)
        if len(seconds) == 1:
            memory = max(peak_mib(), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
    print(json.dumps([*seconds, memory]))


def rows() -> Iterator[Row]:
    for name, equations in [
        ("chain", 1000),
        ("chain", 3000),
        ("chain", 20_000),
        ("constants", 1000),
        ("mixture", 1000),
        ("mixture", 5000),
        ("mixture", 20_000),
    ]:
        with tempfile.TemporaryDirectory() as cache:
            environment = {**os.environ, "JAXSPLICE_CACHE_DIR": cache}
            output = subprocess.check_output([sys.executable, __file__, name, str(equations)], env=environment)
        ours, theirs, memory = json.loads(output)
        yield costs(f"Compiling {equations:,} equations, {name}", ours, theirs, 3)
        yield Row("  the largest process", sizes=[f"{memory:.0f} MiB"], target="< 1000 MiB", met=memory < 1000)


if __name__ == "__main__":
    _measure(sys.argv[1], int(sys.argv[2]))
