"""Timing, and the rows of the report."""

import dataclasses
import os
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxsplice import _toolchain

HERE = Path(__file__).parent
_TURN_SECONDS = 0.05

# This flag keeps XLA to AVX2. Generated code is then kept to it too.
if "--xla_cpu_max_isa=AVX2" in os.environ.get("XLA_FLAGS", ""):
    _host = _toolchain.host_target()
    _avx2 = dataclasses.replace(_host, features=tuple(name for name in _host.features if "512" not in name))
    _toolchain.host_target = lambda: _avx2


def cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), "an unnamed CPU")


def peak_mib(restart: bool = False) -> float:
    """Of this process's memory. Not from getrusage, whose figure starts at the parent process's."""
    if restart:
        Path("/proc/self/clear_refs").write_text("5")
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def race(*functions: Callable[[], Any], rounds: int = 21) -> list[float]:
    """Each function's median time in seconds. They take turns, so that noise falls on all alike."""
    times: list[list[float]] = [[] for _ in functions]
    for _ in range(rounds + 1):
        for function, record in zip(functions, times, strict=True):
            start = time.perf_counter()
            jax.block_until_ready(function())
            jax.effects_barrier()
            record.append(time.perf_counter() - start)
    return [statistics.median(record[1:]) for record in times]


def race_in_turns(*functions: Callable[[], Any], seconds: float = 0.6, least_calls: int = 3) -> list[float]:
    """Return each function's median time. In its turn, a function is called over and over.

    Threads spin for a while after their work ends, and would slow a short call of the next function.
    """
    times: list[list[float]] = [[] for _ in functions]
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or min(map(len, times)) < least_calls:
        for function, record in zip(functions, times, strict=True):
            turn_ends = time.perf_counter() + _TURN_SECONDS
            while (start := time.perf_counter()) < turn_ends:
                jax.block_until_ready(function())
                record.append(time.perf_counter() - start)
    return list(map(statistics.median, times))


def per_step(*loops: tuple[Callable[[jax.Array], jax.Array], int]) -> list[float]:
    """The time of each step function on 16 floats, called so many times inside a fori_loop."""
    x = jnp.ones(16, jnp.float32)

    def looped(step: Callable[[jax.Array], jax.Array], count: int) -> Callable[[], jax.Array]:
        function = jax.jit(lambda x: jax.lax.fori_loop(0, count, lambda _, x: step(x), x))
        return lambda: function(x)

    times = race(*(looped(*loop) for loop in loops))
    return [seconds / count for seconds, (_, count) in zip(times, loops, strict=True)]


def _duration(seconds: float) -> str:
    scale, unit = next((pair for pair in [(1, "s"), (1e-3, "ms"), (1e-6, "µs")] if seconds >= pair[0]), (1e-9, "ns"))
    return f"{seconds / scale:.3g} {unit}"


def _columns(name: str, ours: str, peer: str, result: str, target: str) -> str:
    return f"{name:44}{ours:>11}{peer:>11}  {result:16}{target:12}"


HEADING = _columns("", "jaxsplice", "peer", "result", "target").rstrip()


@dataclass(frozen=True)
class Row:
    """One measurement, and whether it met its target. A row with an indented name continues the row above it."""

    name: str
    times: Sequence[float] = ()  # in seconds: jaxsplice's, then the peer's if there is a peer
    result: str = ""
    target: str = ""
    met: bool = True
    sizes: Sequence[str] = ()  # printed in place of the times, by a row that measures memory or code

    def __str__(self) -> str:
        ours, peer, *_ = *(self.sizes or map(_duration, self.times)), "", ""
        return (_columns(self.name, ours, peer, self.result, self.target) + ("" if self.met else " MISSED")).rstrip()


def faster(name: str, ours: float, peer: float, target: float | None = None) -> Row:
    """Return a row whose target, if any, is to be at least `target` times as fast as the peer."""
    goal = f">= {target}x" if target else ""
    met = target is None or peer / ours >= target
    return Row(name, (ours, peer), f"{peer / ours:.2f}x faster", goal, met)


def costs(name: str, ours: float, peer: float, target: float | None = None) -> Row:
    """Return a row whose target, if any, is to take at most `target` times the peer's time."""
    goal = f"<= {target}x" if target else ""
    met = target is None or ours / peer <= target
    return Row(name, (ours, peer), f"{ours / peer:.2f}x the time", goal, met)
