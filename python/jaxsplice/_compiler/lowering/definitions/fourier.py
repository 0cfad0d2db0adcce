"""Fourier transforms of any length, as a few products with small matrices.

That takes more arithmetic than butterflies do, but all of it runs in the micro-kernels. Arrays have the transformed
axis first, and are pairs of real and imaginary parts. An imaginary part of None is zero.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import tuning

_Pair = tuple[Any, Any]


def _turns(numerators: np.ndarray, denominator: int) -> np.ndarray:
    return np.exp(-2j * np.pi * (numerators % denominator) / denominator)  # type: ignore[no-any-return]


def _times(x: _Pair, factors: np.ndarray) -> _Pair:
    """The factors stand along the first axes."""
    shape = (*factors.shape, *[1] * (x[0].ndim - factors.ndim))
    c, s = (part.astype(x[0].dtype).reshape(shape) for part in (factors.real, factors.imag))
    return (x[0] * c, x[0] * s) if x[1] is None else (x[0] * c - x[1] * s, x[0] * s + x[1] * c)


def _each(function: Any, x: _Pair) -> _Pair:
    return function(x[0]), None if x[1] is None else function(x[1])


def _by_matrix(x: _Pair) -> _Pair:
    n = len(x[0])
    roots = _turns(np.outer(np.arange(n), np.arange(n)), n).round(16)
    c, s = roots.real.astype(x[0].dtype), roots.imag.astype(x[0].dtype)
    matrix, stacked = (
        (np.block([[c], [s]]), x[0]) if x[1] is None else (np.block([[c, -s], [s, c]]), jnp.concatenate(x))
    )
    both = (matrix @ stacked.reshape(len(stacked), -1)).reshape(2, *x[0].shape)
    return both[0], both[1]


def _first_factor(n: int) -> int:
    """The largest up to the radix, and up to about the square root, or else the smallest of all."""
    factors = [k for k in range(2, int(n**0.5) + 1) if n % k == 0]
    return max((k for k in factors if k <= tuning.FFT_RADIX), default=min(factors, default=n))


def _forward(x: _Pair) -> _Pair:
    n, rest = len(x[0]), x[0].shape[1:]
    first = _first_factor(n)
    if n <= tuning.FFT_RADIX or first == n <= tuning.FFT_LONGEST_PRIME:
        return _by_matrix(x)
    if first == n:
        return _by_convolution(x)
    second = n // first
    columns = _forward(_each(lambda part: part.reshape(first, second, *rest), x))
    turned = _times(columns, _turns(np.outer(np.arange(first), np.arange(second)), n))
    return _each(lambda part: part.reshape(n, *rest), _forward(_each(lambda part: part.swapaxes(0, 1), turned)))


def _backward(x: _Pair) -> _Pair:
    """Exchanging the parts before and after turns a transform round."""
    imaginary, real = _forward((x[1], x[0]))
    return real * (1 / len(real)), imaginary * (1 / len(real))


def _by_convolution(x: _Pair) -> _Pair:
    n = len(x[0])
    size, chirp = 1 << (2 * n - 2).bit_length(), _turns(np.arange(n, dtype=np.int64) ** 2, 2 * n)
    response = np.fft.fft(np.concatenate([chirp, np.zeros(size - 2 * n + 1), chirp[:0:-1]]).conj())
    padded = _each(lambda part: jnp.pad(part, [(0, size - n)] + [(0, 0)] * (part.ndim - 1)), _times(x, chirp))
    return _times(_each(lambda part: part[:n], _backward(_times(_forward(padded), response))), chirp)


def _whole_spectrum(half: _Pair, n: int) -> _Pair:
    """That of a real signal. The imaginary parts that must be zero are ignored."""
    count, places = n - len(half[0]), jnp.arange(len(half[0])).reshape(-1, *[1] * (half[0].ndim - 1))
    imaginary = jnp.where((places == 0) | (2 * places == n), 0, half[1])
    return jnp.concatenate([half[0], half[0][count:0:-1]]), jnp.concatenate([imaginary, -imaginary[count:0:-1]])


def fft(x: Any, kind: str, lengths: Sequence[int]) -> Any:
    """`kind` is FFT, IFFT, RFFT or IRFFT. The transform is over the last axes."""
    pair: _Pair = (x, None) if kind == "RFFT" else (x.real, x.imag)
    last = x.ndim - 1
    axes = range(x.ndim - len(lengths), x.ndim)
    for axis in reversed(axes) if kind == "RFFT" else axes:
        pair = _each(functools.partial(jnp.moveaxis, source=axis, destination=0), pair)
        if kind == "IRFFT" and axis == last:
            pair = _whole_spectrum(pair, lengths[-1])
        pair = _backward(pair) if kind.startswith("I") else _forward(pair)
        if kind == "RFFT" and axis == last:
            pair = _each(lambda part: part[: lengths[-1] // 2 + 1], pair)
        pair = _each(functools.partial(jnp.moveaxis, source=0, destination=axis), pair)
    return pair[0] if kind == "IRFFT" else lax.complex(*pair)
