"""js.fuse against numba, on three workloads as loops over scalars, which is how numba's users write for speed."""

import math
from collections.abc import Callable, Iterator

import jax
import numba
import numpy as np
import program_workloads as w
from harness import Row, faster, race

import jaxsplice as js

f32 = np.float32


@numba.njit(fastmath=True)
def slope(x: float, y: float, z: float) -> tuple[float, float, float]:
    return f32(10) * (y - x), x * (f32(14) - z) - y, x * y - f32(8 / 3) * z


@numba.njit(fastmath=True, parallel=True)
def ode_ensemble(starts: np.ndarray) -> np.ndarray:
    ends, h, half, sixth, two = starts + f32(3), f32(1e-3), f32(1e-3 / 2), f32(1e-3 / 6), f32(2)
    for i in numba.prange(len(ends)):
        x, y, z = ends[i]
        for _ in range(10_000):
            a = slope(x, y, z)
            b = slope(x + half * a[0], y + half * a[1], z + half * a[2])
            c = slope(x + half * b[0], y + half * b[1], z + half * b[2])
            d = slope(x + h * c[0], y + h * c[1], z + h * c[2])
            x += sixth * (a[0] + two * b[0] + two * c[0] + d[0])
            y += sixth * (a[1] + two * b[1] + two * c[1] + d[1])
            z += sixth * (a[2] + two * b[2] + two * c[2] + d[2])
        ends[i] = x, y, z
    return ends


@numba.njit(fastmath=True)
def hidden_markov(moves: np.ndarray, emissions: np.ndarray) -> np.ndarray:
    belief, following = emissions[0].copy(), emissions[0].copy()
    for emission in emissions[1:]:
        for j in range(len(belief)):
            most, total = belief[0] + moves[0, j], f32(0)
            for i in range(1, len(belief)):
                most = max(most, belief[i] + moves[i, j])
            for i in range(len(belief)):
                total += math.exp(belief[i] + moves[i, j] - most)
            following[j] = most + math.log(total) + emission[j]
        belief, following = following, belief
    return belief


@numba.njit(fastmath=True, parallel=True)
def uneven_newton(u: np.ndarray, v: np.ndarray) -> np.ndarray:
    anomalies, one = np.empty_like(u), f32(1)
    for i in numba.prange(len(u)):
        mean, eccentricity = f32(6) / (one + math.exp(-u[i])), f32(0.99) / (one + math.exp(f32(-2) * v[i]))
        x = f32(3.1)
        for _ in range(50):
            change = (x - eccentricity * math.sin(x) - mean) / (one - eccentricity * math.cos(x))
            x -= change
            if abs(change) <= 1e-4:
                break
        anomalies[i] = x
    return anomalies


def against_numba(workload: w.Workload, peer: Callable[..., np.ndarray]) -> Row:
    arrays, fused = w.arguments(workload), js.fuse(workload.function)
    on_host = jax.tree.map(np.array, arrays)
    expected = peer(*on_host)
    np.testing.assert_allclose(fused(*arrays), expected, rtol=0, atol=1e-3 * np.abs(expected).max())
    return faster(f"{workload.name} / numba", *race(lambda: fused(*arrays), lambda: peer(*on_host), rounds=7))


def rows() -> Iterator[Row]:
    yield against_numba(w.ode_ensemble(256, 10_000), ode_ensemble)
    yield against_numba(w.hidden_markov(20_000, 12), hidden_markov)
    yield against_numba(w.uneven_newton(500_000), uneven_newton)
