"""Eigenvalues and singular values, by Jacobi's method.

A *rotation* mixes two rows p and q so that the element that couples them becomes zero. A *sweep* rotates every pair of
rows once. Later rotations disturb the earlier zeros, but less each time, so sweeps repeat until no pair is coupled.
The pairs come in the same order for every matrix, so the matrices of a batch can share vectors.
"""

import itertools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import tuning
from . import factors
from .factors import indices, take

_MAX_SWEEPS = 60  # A typical matrix needs about six.
_Rotate = Callable[[Any, Any, Any], Any]


def _rotation(first: Any, second: Any, between: Any, is_needed: Any) -> tuple[Any, Any]:
    """Return the cosine and the sine of the smaller rotation that makes a 2 x 2 Hermitian matrix diagonal.

    The matrix has `first` and `second` on its diagonal, and `between` above it. Unless `is_needed`, the angle is zero.
    """
    size = jnp.abs(between)
    ratio = (second - first) / (2 * size)
    # The square of a large ratio could overflow, and adding one to it would change nothing.
    root = jnp.where(jnp.abs(ratio) < 1 / jnp.finfo(ratio.dtype).eps, jnp.sqrt(1 + ratio * ratio), jnp.abs(ratio))
    tangent = jnp.where(is_needed, jnp.copysign(1 / (jnp.abs(ratio) + root), ratio), 0)
    cosine = lax.rsqrt(1 + tangent * tangent)
    return cosine, jnp.where(is_needed, cosine * tangent * jnp.sign(between), 0)


def _rotated_rows(a: Any, p: Any, q: Any, cosine: Any, sine: Any) -> Any:
    x, y = take(a, p), take(a, q)
    first, second = cosine * x - sine * y, jnp.conj(sine) * x + cosine * y
    if isinstance(p, int):
        return jnp.where(indices(len(a))[:, None] == p, first, jnp.where(indices(len(a))[:, None] == q, second, a))
    return lax.dynamic_update_index_in_dim(lax.dynamic_update_index_in_dim(a, first, p, 0), second, q, 0)


def _sweep_until_converged(size: int, rotate: _Rotate, arrays: Any) -> Any:
    """Rotate every pair of rows p < q, again and again, until a whole sweep changes nothing. Return the arrays.

    `rotate(p, q, arrays)` returns the new arrays, and whether it changed them.
    """

    def rotate_pair(p: Any, q: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
        arrays, any_changed = state
        arrays, has_changed = rotate(p, q, arrays)
        return arrays, any_changed | has_changed

    def rotate_and_advance(carry: tuple[Any, Any, Any], _: None) -> tuple[Any, None]:
        p, q, state = carry
        next_p = jnp.where(q == size - 1, p + 1, p)
        next_q = jnp.where(q == size - 1, p + 2, q + 1)
        return (next_p, next_q, rotate_pair(p, q, state)), None

    def sweep(carry: tuple[Any, Any, Any]) -> tuple[Any, ...]:
        sweeps, arrays, _ = carry
        state = arrays, np.False_
        if size <= tuning.UNROLLED_SPECTRUM:
            for p, q in itertools.combinations(range(size), 2):
                state = rotate_pair(p, q, state)
        else:
            pairs = size * (size - 1) // 2
            (_, _, state), _ = lax.scan(rotate_and_advance, (np.int32(0), np.int32(1), state), length=pairs)
        return sweeps + 1, *state

    def should_continue(carry: tuple[Any, Any, Any]) -> Any:
        sweeps, _, any_changed = carry
        return any_changed & (sweeps < _MAX_SWEEPS)

    return lax.while_loop(should_continue, sweep, (np.int32(0), arrays, np.True_))[1]


def _scale(a: Any) -> Any:
    """Return the power of two to divide by, so that sums of squares just fit. Small values then have most room."""
    info = jnp.finfo(a.dtype)
    largest = jnp.abs(a).max()
    # Clearing the mantissa rounds down to a power of two.
    bits = lax.bitcast_convert_type(largest, np.dtype(f"i{largest.dtype.itemsize}"))
    power = lax.bitcast_convert_type(bits >> info.nmant << info.nmant, largest.dtype)
    return jnp.maximum(power * 2.0 ** -((info.maxexp - a.size.bit_length()) // 2 - 3), info.tiny)


def _is_coupled(between: Any, first: Any, second: Any, tolerance: float) -> Any:
    """Return whether an element off the diagonal is large enough to need a rotation.

    It is compared with its own two diagonal elements, and not with the whole matrix, so small values keep their digits.
    """
    info = jnp.finfo(first.dtype)
    mean = jnp.sqrt(jnp.abs(first)) * jnp.sqrt(jnp.abs(second))
    return jnp.abs(between) > jnp.maximum(tolerance * info.eps * mean, info.tiny / info.eps)


def eigh(a: Any, lower: bool) -> tuple[Any, Any]:
    """Return the eigenvectors and the ascending eigenvalues of a Hermitian matrix. Only one triangle is read."""
    size = len(a)
    rows = indices(size)[:, None]
    a = jnp.where(rows >= rows.T if lower else rows <= rows.T, a, jnp.conj(a.T))
    scale = _scale(a)

    def rotate(p: Any, q: Any, arrays: tuple[Any, Any]) -> tuple[Any, Any]:
        a, vectors = arrays
        first, second, between = take(take(a, p), p).real, take(take(a, q), q).real, take(take(a, p), q)
        is_needed = _is_coupled(between, first, second, tolerance=0.5)
        angle = _rotation(first, second, between, is_needed)
        # Rotating the rows of the conjugate transpose rotates the columns.
        a = _rotated_rows(jnp.conj(_rotated_rows(a, p, q, *angle).T), p, q, *angle)
        is_cleared = ((rows == p) & (q == rows.T)) | ((rows == q) & (p == rows.T))
        return (jnp.where(is_cleared, 0, a), _rotated_rows(vectors, p, q, *angle)), is_needed

    diagonal, vectors = _sweep_until_converged(size, rotate, (a * (1 / scale), jnp.eye(size, dtype=a.dtype)))
    values, order = lax.sort_key_val(jnp.where(rows == rows.T, diagonal.real, 0).sum(1) * scale, indices(size))
    is_finite = jnp.isfinite(a).all()
    return factors.nan_unless(is_finite, jnp.conj(vectors[order].T)), factors.nan_unless(is_finite, values)


def svd(a: Any, full_matrices: bool, compute_uv: bool) -> list[Any]:
    """Return the descending singular values and then, if `compute_uv`, U and the conjugate transpose of V.

    This is the one-sided method: pairs of columns are rotated until all are orthogonal, and their norms are then the
    singular values. The columns are held as rows.
    """
    if a.shape[0] < a.shape[1]:
        values, *vectors = svd(a.T, full_matrices, compute_uv)
        return [values, *(x.T for x in reversed(vectors))]
    height, size = a.shape
    scale = _scale(a)
    squared_norm = lambda x: (x * jnp.conj(x)).real.sum(-1)

    def rotate(p: Any, q: Any, arrays: tuple[Any, Any]) -> tuple[Any, Any]:
        x, y = take(arrays[0], p), take(arrays[0], q)
        first, second, between = squared_norm(x), squared_norm(y), (x * jnp.conj(y)).sum()
        is_needed = _is_coupled(between, first, second, tolerance=height**0.5)
        angle = _rotation(first, second, between, is_needed)
        return tuple(_rotated_rows(rows, p, q, *angle) for rows in arrays), is_needed

    initial = jnp.conj(a.T) * (1 / scale), jnp.eye(size, dtype=a.dtype)
    columns, right = _sweep_until_converged(size, rotate, initial)
    negated, order = lax.sort_key_val(-factors.norm(columns), indices(size))
    results = [-negated * scale]
    if compute_uv:
        # The columns are orthogonal already. Their QR also gives vectors for values of zero, and for a full U.
        reflections, taus = factors.geqrf(jnp.conj(columns[order].T))
        width = height if full_matrices else size
        left = factors.householder_product(jnp.pad(reflections, ((0, 0), (0, width - size))), taus)
        # Where R's diagonal is negative, the QR has negated a left vector, so the right vector is negated too.
        is_flipped = jnp.where(indices(size)[:, None] == indices(size), reflections[:size].real, 0).sum(1) < 0
        results += [left, jnp.where(is_flipped[:, None], -right[order], right[order])]
    return [factors.nan_unless(jnp.isfinite(a).all(), x) for x in results]
