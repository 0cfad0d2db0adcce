"""Factorisations and solves, by LAPACK's unblocked algorithms and with its conventions.

Each step works on whole rows and columns, and chooses the elements that change with a mask such as `rows > k`. So all
steps have the same shapes, and can be the trips of one loop. For a small matrix the steps are unrolled instead. The
step's number `k` is then a Python int and not a tracer, so the masks are constants and fold away.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from .... import _compat
from ... import tuning


def is_small(shape: Sequence[int]) -> bool:
    """Return whether generated code factorises a matrix faster than a call of LAPACK. A thin matrix may be long."""
    return min(shape[-2:]) <= tuning.UNROLLED_FACTORS and shape[-2] * shape[-1] <= tuning.SMALL_MATRIX


def _repeat(count: int, step: Callable[[Any, Any], Any], state: Any) -> Any:
    """Apply `state = step(k, state)` for each k below `count`. A short loop is unrolled."""
    if count > tuning.UNROLLED_FACTORS:
        return lax.fori_loop(np.int32(0), np.int32(count), step, state)
    for k in range(count):
        state = step(k, state)
    return state


def indices(count: int) -> Any:
    return lax.iota(np.int32, count)


def take(a: Any, k: Any, axis: int = 0) -> Any:
    """Return element or row k of an array, or column k if `axis` is 1."""
    if isinstance(k, int):
        return lax.index_in_dim(a, k, axis, keepdims=False)
    return lax.dynamic_index_in_dim(a, k, axis, keepdims=False, allow_negative_indices=False)


def nan_unless(is_valid: Any, x: Any) -> Any:
    return jnp.where(is_valid, x, complex(np.nan, np.nan) if jnp.iscomplexobj(x) else np.nan)


def _magnitude(x: Any) -> Any:
    """Return the magnitude by which LAPACK picks a pivot."""
    return jnp.abs(x.real) + jnp.abs(x.imag) if jnp.iscomplexobj(x) else jnp.abs(x)


def cholesky(a: Any) -> Any:
    """Replace the lower triangle by the Cholesky factor. A matrix that is not positive definite gives all NaNs."""
    rows = indices(len(a))[:, None]

    def step(k: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
        a, has_failed = state
        column = take(a, k, axis=1)
        pivot = take(column, k).real
        root = jnp.sqrt(pivot)
        column = jnp.where(rows[:, 0] == k, root, column * (1 / root))[:, None]
        updated = jnp.where(k == rows.T, column, a - column * jnp.conj(column.T))
        a = jnp.where((rows >= rows.T) & (k <= rows.T), updated, a)
        is_bad_pivot = ~(pivot > 0) if _compat.CHOLESKY_FAILS_ON_NAN else pivot <= 0
        return a, has_failed | is_bad_pivot

    a, has_failed = _repeat(len(a), step, (a, np.False_))
    return nan_unless(~has_failed, a)


def _pivot_row(column: Any, k: Any) -> Any:
    """Return the index of the largest element from index k on. The first of several wins."""
    sizes = _magnitude(column)
    if not isinstance(k, int) or len(column) > tuning.UNROLLED_PIVOT_ROWS:
        return jnp.argmax(jnp.where(indices(len(column)) >= k, sizes, -1)).astype(np.int32)
    largest = take(sizes, k)
    index = jnp.asarray(k, np.int32)
    for i in range(k + 1, len(column)):
        is_larger = take(sizes, i) > largest
        largest = jnp.where(is_larger, take(sizes, i), largest)
        index = jnp.where(is_larger, np.int32(i), index)
    return index


def _swap_rows(a: Any, k: Any, later: Any) -> Any:
    """Return the array with rows k and `later` exchanged. `later` must be at least k."""
    rows = indices(len(a)).reshape(-1, *[1] * (a.ndim - 1))
    if isinstance(k, int) and len(a) <= tuning.UNROLLED_PIVOT_ROWS:
        # Selects let a small matrix stay in registers, where a load at a computed index would need it in memory.
        later_row = take(a, k)
        for i in range(k + 1, len(a)):
            later_row = jnp.where(later == i, take(a, i), later_row)
    else:
        later_row = take(a, later)
    return jnp.where(rows == k, later_row, jnp.where((rows > k) & (rows == later), take(a, k), a))


def _small_lu(a: Any) -> tuple[Any, Any, Any]:
    """Return what `lu` does, by unrolled steps on arrays that shrink.

    Each step finishes one row and sets it aside. Of the rows that remain, `lower` has the finished columns, `trailing`
    has the other columns, and `order` has the original indices.
    """
    lower = a[:, :0]
    trailing = a
    order = indices(len(a))
    finished_rows, pivots, finished_order = [], [], []
    for k in range(min(a.shape)):
        pivot_row = _pivot_row(take(trailing, 0, axis=1), 0)
        lower, trailing, order = (_swap_rows(x, 0, pivot_row) for x in (lower, trailing, order))
        finished_rows.append(jnp.concatenate([lower[:1], trailing[:1]], 1))
        pivots.append(pivot_row + np.int32(k))
        finished_order.append(order[:1])
        multipliers = trailing[1:, :1] * (1 / jnp.where(trailing[0, 0] == 0, 1, trailing[0, 0]))
        lower = jnp.concatenate([lower[1:], multipliers], 1)
        trailing = trailing[1:, 1:] - multipliers * trailing[:1, 1:]
        order = order[1:]
    if len(lower):  # A tall matrix has rows left over.
        finished_rows.append(lower)
    return jnp.concatenate(finished_rows), jnp.stack(pivots), jnp.concatenate([*finished_order, order])


def lu(a: Any) -> tuple[Any, Any, Any]:
    """Return L and U in one matrix, the pivots, and the permutation of the rows that the pivots make."""
    count = min(a.shape)
    if 0 < count <= tuning.UNROLLED_FACTORS:
        return _small_lu(a)
    rows, columns = indices(a.shape[0])[:, None], indices(a.shape[1])

    def step(k: Any, state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        a, pivots, order = state
        pivot_row = _pivot_row(take(a, k, axis=1), k)
        a, order = _swap_rows(a, k, pivot_row), _swap_rows(order, k, pivot_row)
        row = take(a, k)
        pivot = take(row, k)
        multipliers = take(a, k, axis=1)[:, None] * (1 / jnp.where(pivot == 0, 1, pivot))
        a = jnp.where((rows > k) & (columns >= k), jnp.where(columns == k, multipliers, a - multipliers * row), a)
        return a, jnp.where(indices(count) == k, pivot_row, pivots), order

    return _repeat(count, step, (a, indices(count), indices(len(a))))  # type: ignore[no-any-return]


def permutation(pivots: Any, size: int) -> Any:
    """Return the permutation that results from exchanging rows k and `pivots[k]`, for each k in turn."""
    rows = indices(size)

    def step(k: Any, order: Any) -> Any:
        other = take(pivots, k)
        return jnp.where(rows == k, take(order, other), jnp.where(rows == other, take(order, k), order))

    return _repeat(len(pivots), step, rows)


def triangular_solve(
    a: Any, b: Any, left_side: bool, lower: bool, transpose_a: bool, conjugate_a: bool, unit_diagonal: bool
) -> Any:
    """Solve `a @ x = b`, or `x @ a = b` unless `left_side`, by substitution."""
    a = jnp.conj(a) if conjugate_a else a
    # A solve on the right is a solve on the left with everything transposed, and two transposes of `a` cancel.
    if transpose_a == left_side:
        a, lower = a.T, not lower
    count = len(a)
    rows = indices(count)[:, None]

    def step(i: Any, x: Any) -> Any:
        k = i if lower else count - 1 - i
        column = take(a, k, axis=1)
        solved = take(x, k) if unit_diagonal else take(x, k) * (1 / take(column, k))
        return jnp.where(rows == k, solved, jnp.where(rows > k if lower else rows < k, x - column[:, None] * solved, x))

    x = _repeat(count, step, b if left_side else b.T)
    return x if left_side else x.T


def norm(x: Any) -> Any:
    """Return the Euclidean norm along the last axis. No square overflows, and none vanishes that matters."""
    largest = jnp.abs(x).max(-1, keepdims=True)
    tiny = jnp.finfo(x.dtype).tiny
    scale = jnp.clip(largest, tiny, 1 / tiny)  # The reciprocal must not be flushed to zero.
    return scale[..., 0] * jnp.sqrt((jnp.abs(x * (1 / scale)) ** 2).sum(-1))


def _reflect(a: Any, vector: Any, tau: Any, k: Any) -> Any:
    """Multiply a matrix from the left by the Householder reflection `I - tau * outer(v, conj(v))`.

    v is zero before index k, is one at k, and equals `vector` after k.
    """
    rows = indices(len(a))[:, None]
    v = jnp.where(rows == k, 1, vector[:, None])
    projection = tau * jnp.where(rows >= k, jnp.conj(v) * a, 0).sum(0)
    return jnp.where((rows >= k) & (tau != 0), a - v * projection, a)


def geqrf(a: Any) -> tuple[Any, Any]:
    """Return a QR factorisation: R with the vectors of Q's reflections below it, and the tau of each reflection."""
    rows, columns = indices(a.shape[0]), indices(a.shape[1])
    count = min(a.shape)

    def step(k: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
        a, taus = state
        column = take(a, k, axis=1)
        first = take(column, k)
        length = norm(jnp.where(rows >= k, column, 0))
        is_reduced = jnp.all(jnp.where(rows > k, column == 0, True)) & (first.imag == 0)
        diagonal = jnp.where(is_reduced, first, -jnp.copysign(length, first.real))
        tau = jnp.where(is_reduced, 0, (diagonal - first) / diagonal)
        vector = jnp.where(is_reduced, column, column * (1 / (first - diagonal)))
        column = jnp.where(rows > k, vector, jnp.where(rows == k, diagonal, column))
        is_moved = ((rows == k) | (vector != 0))[:, None]  # LAPACK skips the other rows, even if tau overflowed.
        reflected = jnp.where(is_moved, _reflect(a, vector, jnp.conj(tau), k), a)
        a = jnp.where(columns > k, reflected, jnp.where(columns == k, column[:, None], a))
        return a, jnp.where(indices(count) == k, tau, taus)

    return _repeat(count, step, (a, jnp.zeros(count, a.dtype)))  # type: ignore[no-any-return]


def householder_product(a: Any, taus: Any) -> Any:
    """Return the leading columns of Q, from the reflections that `geqrf` gives. The result has the shape of `a`."""

    def step(i: Any, q: Any) -> Any:
        k = len(taus) - 1 - i
        return jnp.where(indices(a.shape[1]) >= k, _reflect(q, take(a, k, axis=1), take(taus, k), k), q)

    return _repeat(len(taus), step, jnp.eye(a.shape[0], a.shape[1], dtype=a.dtype))


def ormqr(a: Any, taus: Any, c: Any, left: bool, transpose: bool) -> Any:
    """Multiply `c` from the left or the right by Q, or by its conjugate transpose. Q is given as `geqrf` gives it."""
    # A product from the right is the conjugate transpose of a product from the left.
    is_adjoint = transpose == left

    def step(i: Any, c: Any) -> Any:
        k = i if is_adjoint else len(taus) - 1 - i
        return _reflect(c, take(a, k, axis=1), jnp.conj(take(taus, k)) if is_adjoint else take(taus, k), k)

    return _repeat(len(taus), step, c) if left else jnp.conj(_repeat(len(taus), step, jnp.conj(c.T)).T)


def tridiagonal_solve(below: Any, diagonal: Any, above: Any, b: Any) -> Any:
    """Solve a tridiagonal system by Gaussian elimination with pivoting. A singular system gives all NaNs.

    Pivoting gives the upper triangle three diagonals. So a row is held as three coefficients, starting at the column
    that is being eliminated, and then its right-hand side.
    """
    above = jnp.where(indices(len(above)) < len(above) - 1, above, 0)

    def eliminate(carried: tuple[Any, ...], incoming: tuple[Any, ...]) -> tuple[Any, Any]:
        """Finish whichever row has the larger pivot, and carry the other row on without its first coefficient."""
        carried = (carried[0], carried[1], jnp.zeros_like(carried[1]), carried[2])
        swaps = _magnitude(carried[0]) < _magnitude(incoming[0])
        upper = [jnp.where(swaps, y, x) for x, y in zip(carried, incoming, strict=True)]
        lower = [jnp.where(swaps, x, y) for x, y in zip(carried, incoming, strict=True)]
        multiplier = lower[0] / upper[0]
        return tuple(x - multiplier * y for x, y in zip(lower[1:], upper[1:], strict=True)), upper

    def substitute(next_two: tuple[Any, Any], row: list[Any]) -> tuple[Any, Any]:
        x = (row[3] - row[1] * next_two[0] - row[2] * next_two[1]) / row[0]
        return (x, next_two[0]), x

    first_row = diagonal[0], above[0], b[0]
    (last_pivot, _, last_b), rows = lax.scan(eliminate, first_row, (below[1:], diagonal[1:], above[1:], b[1:]))
    last = last_b / last_pivot
    earlier = lax.scan(substitute, (last, jnp.zeros_like(last)), rows, reverse=True)[1]
    return nan_unless((last_pivot != 0) & jnp.all(rows[0] != 0), jnp.concatenate([earlier, last[None]]))
