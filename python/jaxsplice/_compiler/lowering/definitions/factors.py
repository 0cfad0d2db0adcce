"""Factorisations and solves, by LAPACK's unblocked algorithms and with its conventions.

Each step works on whole rows and columns under masks. For a small matrix the steps are unrolled, so that the masks are
constants and fold away.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from .... import _compat
from ... import tuning


def is_small(shape: Sequence[int]) -> bool:
    """Whether factorising a matrix takes less time here than a call of LAPACK does. A thin one may be long."""
    return min(shape[-2:]) <= tuning.UNROLLED_FACTORS and shape[-2] * shape[-1] <= 4 * tuning.UNROLLED_FACTORS**2


def repeat(count: int, step: Callable[[Any, Any], Any], state: Any) -> Any:
    if count > tuning.UNROLLED_FACTORS:
        return lax.fori_loop(np.int32(0), np.int32(count), step, state)
    for k in range(count):
        state = step(k, state)
    return state


def places(count: int) -> Any:
    return lax.iota(np.int32, count)


def line(a: Any, k: Any, axis: int = 0) -> Any:
    if isinstance(k, int):
        return lax.index_in_dim(a, k, axis, keepdims=False)
    return lax.dynamic_index_in_dim(a, k, axis, keepdims=False, allow_negative_indices=False)


def nan_unless(is_right: Any, x: Any) -> Any:
    return jnp.where(is_right, x, complex(np.nan, np.nan) if jnp.iscomplexobj(x) else np.nan)


def _size(x: Any) -> Any:
    """What LAPACK picks a pivot by."""
    return jnp.abs(x.real) + jnp.abs(x.imag) if jnp.iscomplexobj(x) else jnp.abs(x)


def cholesky(a: Any) -> Any:
    rows = places(len(a))[:, None]

    def step(k: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
        a, has_failed = state
        column = line(a, k, 1)
        pivot = line(column, k).real
        root = jnp.sqrt(pivot)
        column = jnp.where(rows[:, 0] == k, root, column * (1 / root))[:, None]
        rest = jnp.where(k == rows.T, column, a - column * jnp.conj(column.T))
        return jnp.where((rows >= rows.T) & (k <= rows.T), rest, a), has_failed | (
            ~(pivot > 0) if _compat.CHOLESKY_FAILS_ON_NAN else pivot <= 0
        )

    a, has_failed = repeat(len(a), step, (a, np.False_))
    return nan_unless(~has_failed, a)


def _pivot(column: Any, k: Any) -> Any:
    """The place of the first largest element from `k` on."""
    sizes = _size(column)
    if not isinstance(k, int) or len(column) > 2 * tuning.UNROLLED_FACTORS:
        return jnp.argmax(jnp.where(places(len(column)) >= k, sizes, -1)).astype(np.int32)
    best, place = line(sizes, k), jnp.asarray(k, np.int32)
    for i in range(k + 1, len(column)):
        is_larger = line(sizes, i) > best
        best, place = jnp.where(is_larger, line(sizes, i), best), jnp.where(is_larger, np.int32(i), place)
    return place


def _exchanged(a: Any, k: Any, later: Any) -> Any:
    """Two of its rows."""
    rows = places(len(a)).reshape(-1, *[1] * (a.ndim - 1))
    if isinstance(k, int) and len(a) <= 2 * tuning.UNROLLED_FACTORS:
        other = line(a, k)
        for i in range(k + 1, len(a)):
            other = jnp.where(later == i, line(a, i), other)
    else:
        other = line(a, later)
    return jnp.where(rows == k, other, jnp.where((rows > k) & (rows == later), line(a, k), a))


def _small_lu(a: Any) -> tuple[Any, Any, Any]:
    """Each step works only on the rows that are left: their finished columns, and the rest."""
    finished, rest, order = a[:, :0], a, places(len(a))
    rows, pivots, origins = [], [], []
    for k in range(min(a.shape)):
        place = _pivot(line(rest, 0, 1), 0)
        finished, rest, order = (_exchanged(x, 0, place) for x in (finished, rest, order))
        rows.append(jnp.concatenate([finished[:1], rest[:1]], 1))
        pivots.append(place + np.int32(k))
        origins.append(order[:1])
        factors = rest[1:, :1] * (1 / jnp.where(rest[0, 0] == 0, 1, rest[0, 0]))
        finished, rest = jnp.concatenate([finished[1:], factors], 1), rest[1:, 1:] - factors * rest[:1, 1:]
        order = order[1:]
    below = [finished] if len(finished) else []
    return jnp.concatenate([*rows, *below]), jnp.stack(pivots), jnp.concatenate([*origins, order])


def lu(a: Any) -> tuple[Any, Any, Any]:
    """Also the pivots, and the permutation that they make."""
    if 0 < min(a.shape) <= tuning.UNROLLED_FACTORS:
        return _small_lu(a)
    rows, columns, count = places(a.shape[0])[:, None], places(a.shape[1]), min(a.shape)

    def step(k: Any, state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        a, pivots, order = state
        place = _pivot(line(a, k, 1), k)
        a, order = _exchanged(a, k, place), _exchanged(order, k, place)
        row = line(a, k)
        pivot = line(row, k)
        factors = line(a, k, 1)[:, None] * (1 / jnp.where(pivot == 0, 1, pivot))
        a = jnp.where((rows > k) & (columns >= k), jnp.where(columns == k, factors, a - factors * row), a)
        return a, jnp.where(places(count) == k, place, pivots), order

    return repeat(count, step, (a, places(count), places(len(a))))  # type: ignore[no-any-return]


def permutation(pivots: Any, size: int) -> Any:
    rows = places(size)

    def step(k: Any, order: Any) -> Any:
        other = line(pivots, k)
        return jnp.where(rows == k, line(order, other), jnp.where(rows == other, line(order, k), order))

    return repeat(len(pivots), step, rows)


def triangular_solve(
    a: Any, b: Any, left_side: bool, lower: bool, transpose_a: bool, conjugate_a: bool, unit_diagonal: bool
) -> Any:
    a = jnp.conj(a) if conjugate_a else a
    if transpose_a == left_side:
        a, lower = a.T, not lower
    rows, count = places(len(a))[:, None], len(a)

    def step(i: Any, x: Any) -> Any:
        k = i if lower else count - 1 - i
        column = line(a, k, 1)
        known = line(x, k) if unit_diagonal else line(x, k) * (1 / line(column, k))
        return jnp.where(rows == k, known, jnp.where(rows > k if lower else rows < k, x - column[:, None] * known, x))

    x = repeat(count, step, b if left_side else b.T)
    return x if left_side else x.T


def norm(x: Any) -> Any:
    """Return the Euclidean norm along the last axis. No square overflows, and none vanishes that matters."""
    largest = jnp.abs(x).max(-1, keepdims=True)
    tiny = jnp.finfo(x.dtype).tiny
    scale = jnp.clip(largest, tiny, 1 / tiny)  # so that its reciprocal is not flushed to zero
    return scale[..., 0] * jnp.sqrt((jnp.abs(x * (1 / scale)) ** 2).sum(-1))


def reflect(a: Any, vector: Any, factor: Any, k: Any) -> Any:
    """By the reflection whose vector is one at `k`, is `vector` after that, and is zero before."""
    rows = places(len(a))[:, None]
    v = jnp.where(rows == k, 1, vector[:, None])
    shadow = factor * jnp.where(rows >= k, jnp.conj(v) * a, 0).sum(0)
    return jnp.where((rows >= k) & (factor != 0), a - v * shadow, a)


def geqrf(a: Any) -> tuple[Any, Any]:
    """R, with the vectors of the reflections below it; and their factors."""
    rows, columns, count = places(a.shape[0]), places(a.shape[1]), min(a.shape)

    def step(k: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
        a, factors = state
        column = line(a, k, 1)
        first, length = line(column, k), norm(jnp.where(rows >= k, column, 0))
        is_done = jnp.all(jnp.where(rows > k, column == 0, True)) & (first.imag == 0)
        diagonal = jnp.where(is_done, first, -jnp.copysign(length, first.real))
        factor = jnp.where(is_done, 0, (diagonal - first) / diagonal)
        vector = jnp.where(is_done, column, column * (1 / (first - diagonal)))
        column = jnp.where(rows > k, vector, jnp.where(rows == k, diagonal, column))
        is_moved = ((rows == k) | (vector != 0))[:, None]  # LAPACK skips the other rows, even if the factor overflowed
        reflected = jnp.where(is_moved, reflect(a, vector, jnp.conj(factor), k), a)
        a = jnp.where(columns > k, reflected, jnp.where(columns == k, column[:, None], a))
        return a, jnp.where(places(count) == k, factor, factors)

    return repeat(count, step, (a, jnp.zeros(count, a.dtype)))  # type: ignore[no-any-return]


def householder_product(a: Any, factors: Any) -> Any:
    def step(i: Any, q: Any) -> Any:
        k = len(factors) - 1 - i
        return jnp.where(places(a.shape[1]) >= k, reflect(q, line(a, k, 1), line(factors, k), k), q)

    return repeat(len(factors), step, jnp.eye(a.shape[0], a.shape[1], dtype=a.dtype))


def ormqr(a: Any, factors: Any, c: Any, left: bool, transpose: bool) -> Any:
    """Multiplies `c` by the product of the reflections, or by its conjugate transpose."""
    is_adjoint = transpose == left

    def step(i: Any, c: Any) -> Any:
        k = i if is_adjoint else len(factors) - 1 - i
        return reflect(c, line(a, k, 1), jnp.conj(line(factors, k)) if is_adjoint else line(factors, k), k)

    return repeat(len(factors), step, c) if left else jnp.conj(repeat(len(factors), step, jnp.conj(c.T)).T)


def tridiagonal_solve(below: Any, diagonal: Any, above: Any, b: Any) -> Any:
    """By elimination with pivoting. The upper triangle then has three diagonals."""
    above = jnp.where(places(len(above)) < len(above) - 1, above, 0)

    def eliminate(held: tuple[Any, ...], fresh: tuple[Any, ...]) -> tuple[Any, Any]:
        held = (held[0], held[1], jnp.zeros_like(held[1]), held[2])
        swaps = _size(held[0]) < _size(fresh[0])
        upper = [jnp.where(swaps, y, x) for x, y in zip(held, fresh, strict=True)]
        lower = [jnp.where(swaps, x, y) for x, y in zip(held, fresh, strict=True)]
        factor = lower[0] / upper[0]
        return tuple(x - factor * y for x, y in zip(lower[1:], upper[1:], strict=True)), upper

    def substitute(later: tuple[Any, Any], row: list[Any]) -> tuple[Any, Any]:
        x = (row[3] - row[1] * later[0] - row[2] * later[1]) / row[0]
        return (x, later[0]), x

    held, rows = lax.scan(eliminate, (diagonal[0], above[0], b[0]), (below[1:], diagonal[1:], above[1:], b[1:]))
    last = held[2] / held[0]
    earlier = lax.scan(substitute, (last, jnp.zeros_like(last)), rows, reverse=True)[1]
    return nan_unless((held[0] != 0) & jnp.all(rows[0] != 0), jnp.concatenate([earlier, last[None]]))
