"""Gradients of differentiable kernels, against the function itself, hand-written rules, Eigen and JAX."""

import itertools
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from harness import HERE, Row, costs, faster, peak_mib, race

import jaxsplice as js

SOURCE = HERE / "derivatives.cpp"
EIGEN = Path("/usr/include/eigen3")


def rosenbrock(x: jax.Array) -> jax.Array:
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def volatility(h: jax.Array) -> jax.Array:
    return -jnp.sum((h[1:] - 0.95 * h[:-1]) ** 2 + h[1:] + jnp.exp(-h[1:])) / 2


def pendulum(torque: jax.Array) -> jax.Array:
    def step(state: Any, push: jax.Array) -> Any:
        angle, speed = state
        speed += 0.01 * (push - jnp.sin(angle) - speed)
        angle += 0.01 * speed
        return (angle, speed), angle**2 + push**2

    return jax.lax.scan(step, (1.0, 0.0), torque)[1].sum()


def decay(p: jax.Array, t: jax.Array) -> jax.Array:
    return jnp.sum(p[0::2] * jnp.exp(-p[1::2] * t[:, None]), -1)


def uniform(*shape: int, dtype: Any = np.float32) -> jax.Array:
    return jnp.asarray(np.random.default_rng(0).uniform(0.3, 1.5, shape), dtype)


def timed(args: Any, *functions: Callable[..., Any]) -> list[float]:
    """All but the first are gradients, and must agree."""
    calls = [lambda f=jax.jit(f): f(*args) for f in functions]  # noqa: B008
    for call in calls[2:]:
        np.testing.assert_allclose(call(), calls[1](), rtol=1e-3, atol=1e-4)
    return race(*calls)


def elementwise(lib: js.cpp.Library, peers: js.cpp.Library, name: str) -> Iterator[Row]:
    kernel = lib[name]
    by_rule = lambda rule: js.with_derivatives(kernel, vjp=lambda primals, cotangent: rule(*primals, cotangent))
    gradient = lambda f: jax.grad(lambda *xs: f(*xs).sum(), (0, 1, 2))
    ways = kernel, by_rule(lib[f"{name}_rule"]), by_rule(peers[f"{name}_eigen"])
    call, ours, written, eigen = timed(list(uniform(3, 1_000_000)), kernel, *map(gradient, ways))
    yield costs(f"grad of {name}, 1M values / one call", ours, call, target=4)
    yield costs("  / a hand-written rule", ours, written, target=1.3)
    yield faster("  / Eigen's AutoDiffScalar", ours, eigen)


def bytes_per_input(size: int) -> float:
    """Of the peak memory that a gradient adds to a new process."""
    with jax.enable_x64():
        x = uniform(size, dtype=float)
        gradient = jax.jit(jax.grad(js.cpp.load(SOURCE).rosenbrock)).lower(x).compile()
        before = peak_mib(restart=True)
        gradient(x).block_until_ready()
        return (peak_mib() - before) * 2**20 / size


def rows() -> Iterator[Row]:
    if not EIGEN.is_dir():
        sys.exit("this group needs Eigen; install libeigen3-dev")
    lib = js.cpp.load(SOURCE)
    peers = js.cpp.load(SOURCE, defines={"WITH_EIGEN": 1}, include_dirs=EIGEN)
    for name in ["lorentzian", "ringdown", "huber"]:
        yield from elementwise(lib, peers, name)

    with jax.enable_x64():
        for twin in [rosenbrock, volatility, pendulum]:
            kernel = lib[twin.__name__]
            call, ours, xla = timed([uniform(100_000, dtype=float)], kernel, jax.grad(kernel), jax.grad(twin))
            yield costs(f"grad of {twin.__name__}, 100k inputs / one call", ours, call, target=15)
            yield faster("  / plain JAX", ours, xla)

        for size in [4, 8, 24]:
            gradient = lambda f: jax.grad(lambda p, t: jnp.sum(f(p, t) ** 2))
            args = uniform(size, dtype=float), uniform(100_000, dtype=float)
            call, ours, xla = timed(args, lib.decay, gradient(lib.decay), gradient(decay))
            yield costs(f"fit {size} parameters to 100k times / one call", ours, call)
            yield faster("  / plain JAX", ours, xla)

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        small, large = pool.map(bytes_per_input, [1_000_000, 10_000_000])
    growth = large / small
    yield Row(
        "memory for each of 10M inputs / of 1M",
        sizes=[f"{large:.0f} B", f"{small:.0f} B"],
        result=f"{growth:.2f}x as much",
        target="<= 1.2x",
        met=growth <= 1.2,
    )

    fresh = itertools.count()
    load = lambda: js.cpp.load(SOURCE, defines={"BUILD": next(fresh)}).ringdown
    both, alone = race(lambda: jax.jit(jax.grad(load())).lower(1.0, 1.0, 1.0), lambda: load() and None, rounds=3)
    yield costs("build a first derivative / load its source", both - alone, alone)
