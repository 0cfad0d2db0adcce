"""Fourier transforms of any length, as a few products with small matrices.

A short transform is one product with the DFT matrix. A longer one is split by the Cooley-Tukey rule: 1024 points are
viewed as 32 x 32, transformed along the first axis, multiplied by twiddle factors, and transformed along the second. A
long prime length becomes a convolution, by Bluestein's algorithm. Products take more arithmetic than butterflies do,
but all of it runs in the micro-kernels.

The private functions transform the first axis of a _Pair, which holds an array's real and imaginary parts. An imaginary
part of None stands for zero.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import tuning

_Pair = tuple[Any, Any]


def _roots_of_unity(numerators: np.ndarray, denominator: int) -> np.ndarray:
    """Return exp(-2 pi i k / denominator) for each numerator k."""
    return np.exp(-2j * np.pi * (numerators % denominator) / denominator)  # type: ignore[no-any-return]


def _times(x: _Pair, factors: np.ndarray) -> _Pair:
    """Multiply by complex constants, whose axes line up with the first axes of x."""
    shape = (*factors.shape, *[1] * (x[0].ndim - factors.ndim))
    c, s = (part.astype(x[0].dtype).reshape(shape) for part in (factors.real, factors.imag))
    return (x[0] * c, x[0] * s) if x[1] is None else (x[0] * c - x[1] * s, x[0] * s + x[1] * c)


def _map_parts(function: Any, x: _Pair) -> _Pair:
    return function(x[0]), None if x[1] is None else function(x[1])


def _by_matrix(x: _Pair) -> _Pair:
    """Transform by one real matrix product, with the real parts stacked on the imaginary parts."""
    n = len(x[0])
    # Rounding makes zeros of parts such as cos(pi / 2), which come out as about 1e-17.
    roots = _roots_of_unity(np.outer(np.arange(n), np.arange(n)), n).round(16)
    c, s = roots.real.astype(x[0].dtype), roots.imag.astype(x[0].dtype)
    if x[1] is None:
        matrix, stacked = np.block([[c], [s]]), x[0]
    else:
        matrix, stacked = np.block([[c, -s], [s, c]]), jnp.concatenate(x)
    parts = (matrix @ stacked.reshape(len(stacked), -1)).reshape(2, *x[0].shape)
    return parts[0], parts[1]


def _first_factor(n: int) -> int:
    """Return the factor to split off a length, or the length itself if it is prime.

    This is the largest factor that exceeds neither the radix nor the square root, or else the smallest factor.
    """
    factors = [k for k in range(2, int(n**0.5) + 1) if n % k == 0]
    return max((k for k in factors if k <= tuning.FFT_RADIX), default=min(factors, default=n))


def _forward(x: _Pair) -> _Pair:
    n, *batch = x[0].shape
    first = _first_factor(n)
    is_prime = first == n
    if n <= tuning.FFT_RADIX or (is_prime and n <= tuning.FFT_LONGEST_PRIME):
        return _by_matrix(x)
    if is_prime:
        return _by_convolution(x)
    second = n // first
    columns = _forward(_map_parts(lambda part: part.reshape(first, second, *batch), x))
    twiddled = _times(columns, _roots_of_unity(np.outer(np.arange(first), np.arange(second)), n))
    rows = _forward(_map_parts(lambda part: part.swapaxes(0, 1), twiddled))
    return _map_parts(lambda part: part.reshape(n, *batch), rows)


def _inverse(x: _Pair) -> _Pair:
    """Return the inverse transform, which is the forward one with the two parts exchanged before and after, over n."""
    imaginary, real = _forward((x[1], x[0]))
    return real * (1 / len(real)), imaginary * (1 / len(real))


def _by_convolution(x: _Pair) -> _Pair:
    """Transform by Bluestein's algorithm: a convolution with a chirp, done by transforms of a power-of-two length."""
    n = len(x[0])
    size = 1 << (2 * n - 2).bit_length()
    chirp = _roots_of_unity(np.arange(n, dtype=np.int64) ** 2, 2 * n)
    response = np.fft.fft(np.concatenate([chirp, np.zeros(size - 2 * n + 1), chirp[:0:-1]]).conj())
    padded = _map_parts(lambda part: jnp.pad(part, [(0, size - n)] + [(0, 0)] * (part.ndim - 1)), _times(x, chirp))
    convolved = _inverse(_times(_forward(padded), response))
    return _times(_map_parts(lambda part: part[:n], convolved), chirp)


def _whole_spectrum(half: _Pair, n: int) -> _Pair:
    """Return all n frequencies of a real signal, from the first half. Imaginary parts that must be zero are ignored."""
    real, imaginary = half
    missing = n - len(real)
    frequencies = jnp.arange(len(real)).reshape(-1, *[1] * (real.ndim - 1))
    imaginary = jnp.where((frequencies == 0) | (2 * frequencies == n), 0, imaginary)
    return jnp.concatenate([real, real[missing:0:-1]]), jnp.concatenate([imaginary, -imaginary[missing:0:-1]])


def fft(x: Any, kind: str, lengths: Sequence[int]) -> Any:
    """Transform the last axes of x, which have these lengths as a signal. `kind` is FFT, IFFT, RFFT or IRFFT."""
    pair: _Pair = (x, None) if kind == "RFFT" else (x.real, x.imag)
    last = x.ndim - 1
    axes = range(x.ndim - len(lengths), x.ndim)
    # The last axis is the one that is halved, so a real transform starts with it, and its inverse ends with it.
    for axis in reversed(axes) if kind == "RFFT" else axes:
        pair = _map_parts(functools.partial(jnp.moveaxis, source=axis, destination=0), pair)
        if kind == "IRFFT" and axis == last:
            pair = _whole_spectrum(pair, lengths[-1])
        pair = _inverse(pair) if kind.startswith("I") else _forward(pair)
        if kind == "RFFT" and axis == last:
            pair = _map_parts(lambda part: part[: lengths[-1] // 2 + 1], pair)
        pair = _map_parts(functools.partial(jnp.moveaxis, source=0, destination=axis), pair)
    return pair[0] if kind == "IRFFT" else lax.complex(*pair)
