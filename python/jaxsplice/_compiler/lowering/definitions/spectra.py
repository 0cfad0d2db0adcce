"""Eigenvalues and singular values by Jacobi's rotations, which take the same steps for every matrix of a batch."""

import itertools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import tuning
from . import factors
from .factors import line, places

_MAX_SWEEPS = 60  # it takes about six
_Rotate = Callable[[Any, Any, Any], Any]


def _rotation(first: Any, second: Any, between: Any, is_needed: Any) -> tuple[Any, Any]:
    """The cosine and the sine that make a 2 x 2 Hermitian matrix diagonal, by the smaller angle."""
    size = jnp.abs(between)
    ratio = (second - first) / (2 * size)
    root = jnp.where(jnp.abs(ratio) < 1 / jnp.finfo(ratio.dtype).eps, jnp.sqrt(1 + ratio * ratio), jnp.abs(ratio))
    tangent = jnp.where(is_needed, jnp.copysign(1 / (jnp.abs(ratio) + root), ratio), 0)
    cosine = lax.rsqrt(1 + tangent * tangent)
    return cosine, jnp.where(is_needed, cosine * tangent * jnp.sign(between), 0)


def _rotated_rows(a: Any, p: Any, q: Any, cosine: Any, sine: Any) -> Any:
    x, y = line(a, p), line(a, q)
    first, second = cosine * x - sine * y, jnp.conj(sine) * x + cosine * y
    if isinstance(p, int):
        return jnp.where(places(len(a))[:, None] == p, first, jnp.where(places(len(a))[:, None] == q, second, a))
    return lax.dynamic_update_index_in_dim(lax.dynamic_update_index_in_dim(a, first, p, 0), second, q, 0)


def _sweeps(size: int, rotate: _Rotate, arrays: Any) -> Any:
    """`rotate(p, q, arrays)` also says whether it changed anything. This goes on until nothing does."""

    def one(p: Any, q: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
        arrays, has_changed = rotate(p, q, state[0])
        return arrays, state[1] | has_changed

    def next_pair(pair: tuple[Any, Any, Any], _: None) -> tuple[Any, None]:
        p, q, state = pair
        return (jnp.where(q == size - 1, p + 1, p), jnp.where(q == size - 1, p + 2, q + 1), one(p, q, state)), None

    def sweep(outer: tuple[Any, Any, Any]) -> tuple[Any, ...]:
        state = outer[1], np.False_
        if size <= tuning.UNROLLED_SPECTRUM:
            for p, q in itertools.combinations(range(size), 2):
                state = one(p, q, state)
        else:
            state = lax.scan(next_pair, (np.int32(0), np.int32(1), state), length=size * (size - 1) // 2)[0][2]
        return outer[0] + 1, *state

    return lax.while_loop(lambda s: s[2] & (s[0] < _MAX_SWEEPS), sweep, (np.int32(0), arrays, np.True_))[1]


def _scale(a: Any) -> Any:
    """Return the power of two to divide by, so that sums of squares just fit. Small values then have most room."""
    largest, info = jnp.abs(a).max(), jnp.finfo(a.dtype)
    bits = lax.bitcast_convert_type(largest, np.dtype(f"i{largest.dtype.itemsize}"))
    power = lax.bitcast_convert_type(bits >> info.nmant << info.nmant, largest.dtype)
    return jnp.maximum(power * 2.0 ** -((info.maxexp - a.size.bit_length()) // 2 - 3), info.tiny)


def _is_coupled(between: Any, first: Any, second: Any, tolerance: float) -> Any:
    """Whether an element off the diagonal matters, relative to the two on it. So small values keep their digits."""
    info = jnp.finfo(first.dtype)
    mean = jnp.sqrt(jnp.abs(first)) * jnp.sqrt(jnp.abs(second))
    return jnp.abs(between) > jnp.maximum(tolerance * info.eps * mean, info.tiny / info.eps)


def eigh(a: Any, lower: bool) -> tuple[Any, Any]:
    """The vectors and the values, in ascending order."""
    size, rows = len(a), places(len(a))[:, None]
    a = jnp.where(rows >= rows.T if lower else rows <= rows.T, a, jnp.conj(a.T))
    scale = _scale(a)

    def rotate(p: Any, q: Any, arrays: tuple[Any, Any]) -> tuple[Any, Any]:
        a, vectors = arrays
        first, second, between = line(line(a, p), p).real, line(line(a, q), q).real, line(line(a, p), q)
        is_needed = _is_coupled(between, first, second, tolerance=0.5)
        angle = _rotation(first, second, between, is_needed)
        a = _rotated_rows(jnp.conj(_rotated_rows(a, p, q, *angle).T), p, q, *angle)
        is_cleared = ((rows == p) & (q == rows.T)) | ((rows == q) & (p == rows.T))
        return (jnp.where(is_cleared, 0, a), _rotated_rows(vectors, p, q, *angle)), is_needed

    diagonal, vectors = _sweeps(size, rotate, (a * (1 / scale), jnp.eye(size, dtype=a.dtype)))
    values, order = lax.sort_key_val(jnp.where(rows == rows.T, diagonal.real, 0).sum(1) * scale, places(size))
    is_finite = jnp.isfinite(a).all()
    return factors.nan_unless(is_finite, jnp.conj(vectors[order].T)), factors.nan_unless(is_finite, values)


def svd(a: Any, full_matrices: bool, compute_uv: bool) -> list[Any]:
    """The values in descending order, and then perhaps U and the conjugate transpose of V."""
    if a.shape[0] < a.shape[1]:
        values, *vectors = svd(a.T, full_matrices, compute_uv)
        return [values, *(x.T for x in reversed(vectors))]
    (height, size), scale = a.shape, _scale(a)
    square = lambda x: (x * jnp.conj(x)).real.sum(-1)

    def rotate(p: Any, q: Any, arrays: tuple[Any, Any]) -> tuple[Any, Any]:
        x, y = line(arrays[0], p), line(arrays[0], q)
        first, second, between = square(x), square(y), (x * jnp.conj(y)).sum()
        is_needed = _is_coupled(between, first, second, tolerance=height**0.5)
        angle = _rotation(first, second, between, is_needed)
        return tuple(_rotated_rows(rows, p, q, *angle) for rows in arrays), is_needed

    columns, right = _sweeps(size, rotate, (jnp.conj(a.T) * (1 / scale), jnp.eye(size, dtype=a.dtype)))
    negated, order = lax.sort_key_val(-factors.norm(columns), places(size))
    results = [-negated * scale]
    if compute_uv:
        # The columns are orthogonal already. Their QR also gives vectors for values of zero, and for a full U.
        reflections, strengths = factors.geqrf(jnp.conj(columns[order].T))
        width = height if full_matrices else size
        left = factors.householder_product(jnp.pad(reflections, ((0, 0), (0, width - size))), strengths)
        is_flipped = jnp.where(places(size)[:, None] == places(size), reflections[:size].real, 0).sum(1) < 0
        results += [left, jnp.where(is_flipped[:, None], -right[order], right[order])]
    return [factors.nan_unless(jnp.isfinite(a).all(), x) for x in results]
