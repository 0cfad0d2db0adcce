"""Cholesky, LU and triangular solves of real matrices, as loops that shrink with the triangle.

JAX cannot express such loops, since its shapes are fixed. The batch's axes are in every statement, so the schedule
gives a large batch the lanes and the threads, and a single matrix vectors along its rows. defined.py says when these
are used.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .... import _compat
from ... import ir
from ...ir import BOOL, INT32, Expr, Index, Point, apply, compare, expr, negated
from ..builder import Builder
from ..values import LazyArray, Ref, derive, uniform
from .reductions import reduce

_Assignment = tuple[Ref, Point, Expr]


class _Batch:
    """Emits statements for each matrix of a batch. Its arrays have the batch's axes first."""

    def __init__(self, b: Builder, matrices: LazyArray) -> None:
        self._b, self._dtype, self.shape = b, matrices.dtype, matrices.shape[:-2]

    def new(self, *shape: int, dtype: np.dtype | None = None) -> Ref:
        return self._b.temporary((*self.shape, *shape), dtype or self._dtype)

    def filled(self, value: Any, *shape: int, dtype: np.dtype | None = None) -> Ref:
        return self._b.copy(uniform(expr.const(value, dtype or self._dtype), (*self.shape, *shape)))

    def each(self, shape: Sequence[int | Index], assign: Callable[..., list[_Assignment]]) -> None:
        """Emit the assignments for each point of a shape. `assign` gets a function that loads, and the point's indices.

        Neither that function's points nor those of the assignments have the batch's axes.
        """

        def stores(point: Point) -> list[ir.Store]:
            own = point[: len(self.shape)]
            load = lambda x, *rest: (x.read() if isinstance(x, Ref) else x).at((*own, *rest))
            return [ir.Store(ref.buffer, (*own, *rest), x) for ref, rest, x in assign(load, *point[len(own) :])]

        self._b.each((*self.shape, *shape), stores)


def _less_product(total: Expr, x: Expr, y: Expr) -> Expr:
    return apply("sub", total, apply("mul", x, y))


def _reciprocal(x: Expr) -> Expr:
    return apply("div", expr.const(1, x.dtype), x)


def cholesky(b: Builder, eqn: Any, a: LazyArray) -> LazyArray:
    """Compute the factor's transpose row by row, each from the rows above it. A failure gives all NaNs."""
    batch, n, zero = _Batch(b, a), a.shape[-1], expr.const(0, a.dtype)
    upper, has_failed = batch.new(n, n), batch.filled(False, dtype=BOOL)
    diagonal = batch.new(n)  # what is left of it, so that each pivot is ready when its row starts
    batch.each([n], lambda at, i: [(diagonal, (i,), at(a, i, i))])
    with b.loop(n) as k:
        scale, column, totals = batch.new(), batch.new(n), batch.new(n)
        after, remaining = k + 1, Index(n - 1) - k

        def take_root(at: Callable[..., Expr]) -> list[_Assignment]:
            pivot = at(diagonal, k)
            is_bad = negated(apply("lt", zero, pivot)) if _compat.CHOLESKY_FAILS_ON_NAN else apply("le", pivot, zero)
            root = apply("sqrt", pivot)
            failed = apply("bit_or", at(has_failed), is_bad)
            return [(upper, (k, k), root), (scale, (), _reciprocal(root)), (has_failed, (), failed)]

        def finish(at: Callable[..., Expr], i: Index) -> list[_Assignment]:
            element = apply("mul", at(totals, i), at(scale))
            rest = _less_product(at(diagonal, after + i), element, element)
            return [(upper, (k, after + i), element), (diagonal, (after + i,), rest)]

        batch.each([], take_root)
        batch.each([k], lambda at, j: [(column, (j,), at(upper, j, k))])
        batch.each([remaining], lambda at, i: [(totals, (i,), at(a, after + i, k))])
        with b.loop(k) as j:
            term = lambda at, i: _less_product(at(totals, i), at(upper, j, after + i), at(column, j))
            batch.each([remaining], lambda at, i: [(totals, (i,), term(at, i))])
        batch.each([remaining], finish)

    factor, failures, nan = _transposed(upper.read()), has_failed.read(), expr.const(np.nan, a.dtype)

    def element(point: Point) -> Expr:
        in_triangle = apply("select", compare("le", point[-1], point[-2]), factor.at(point), zero)
        return apply("select", failures.at(point[:-2]), nan, in_triangle)

    return derive(a.shape, a.dtype, element, [factor, failures])


def _transposed(x: LazyArray) -> LazyArray:
    *batch, rows, columns = range(len(x.shape))
    return x.transpose([*batch, columns, rows])


def triangular_solve(b: Builder, eqn: Any, a: LazyArray, right_sides: LazyArray) -> LazyArray:
    """Solve by substitution, one row of the solution after another."""
    is_left, is_lower = eqn.params["left_side"], eqn.params["lower"]
    batch, n = _Batch(b, a), a.shape[-1]
    # A solve on the right is a solve on the left with everything transposed, and two transposes of `a` cancel.
    if eqn.params["transpose_a"] == is_left:
        a, is_lower = _transposed(a), not is_lower
    right_sides = right_sides if is_left else _transposed(right_sides)
    width = right_sides.shape[-1]
    a = b.store_if_costly(a) if width > 1 else a
    row = lambda step: step if is_lower else Index(n - 1) - step

    scales, x = batch.filled(1, n), batch.new(n, width)
    if not eqn.params["unit_diagonal"]:
        batch.each([n], lambda at, i: [(scales, (i,), _reciprocal(at(a, i, i)))])
    batch.each([n, width], lambda at, i, c: [(x, (i, c), at(right_sides, i, c))])
    with b.loop(n) as k:
        totals = batch.new(width)
        batch.each([width], lambda at, c: [(totals, (c,), at(x, row(k), c))])
        with b.loop(k) as j:
            term = lambda at, c: _less_product(at(totals, c), at(a, row(k), row(j)), at(x, row(j), c))
            batch.each([width], lambda at, c: [(totals, (c,), term(at, c))])
        batch.each([width], lambda at, c: [(x, (row(k), c), apply("mul", at(totals, c), at(scales, row(k))))])
    return x.read() if is_left else _transposed(x.read())


def lu(b: Builder, eqn: Any, matrices: LazyArray) -> list[LazyArray]:
    """Return L and U in one matrix, the pivots, and the permutation, as LAPACK's unblocked algorithm finds them."""
    batch, (height, width) = _Batch(b, matrices), matrices.shape[-2:]
    steps = min(height, width)
    a, pivots, order = b.copy(matrices), batch.filled(0, steps, dtype=INT32), batch.new(height, dtype=INT32)
    batch.each([height], lambda _, i: [(order, (i,), expr.convert(i.expr(), INT32))])
    with b.loop(steps) as k:
        chosen, scale, row = _pivot_rows(b, a.read(), k), batch.new(), batch.new(width)
        after = k + 1

        def swap(at: Callable[..., Expr], x: Ref, *rest: Index) -> list[_Assignment]:
            other = Index.of(at(chosen)).clamp(0, height - 1)
            return [(x, (other, *rest), at(x, k, *rest)), (x, (k, *rest), at(x, other, *rest))]

        def invert_pivot(at: Callable[..., Expr]) -> list[_Assignment]:
            pivot = at(a, k, k)
            is_zero = apply("eq", pivot, expr.const(0, a.dtype))
            return [(scale, (), _reciprocal(apply("select", is_zero, expr.const(1, a.dtype), pivot)))]

        def eliminate(at: Callable[..., Expr], i: Index, j: Index) -> list[_Assignment]:
            point = after + i, after + j
            return [(a, point, _less_product(at(a, *point), at(multipliers, i), at(row, after + j)))]

        def keep_multiplier(at: Callable[..., Expr], i: Index) -> list[_Assignment]:
            multiplier = apply("mul", at(a, after + i, k), at(scale))
            return [(a, (after + i, k), multiplier), (multipliers, (i,), multiplier)]

        multipliers = batch.new(height)
        batch.each([], lambda at: [(pivots, (k,), at(chosen)), *swap(at, order)])
        batch.each([width], lambda at, j: swap(at, a, j))
        batch.each([width], lambda at, j: [(row, (j,), at(a, k, j))])
        batch.each([], invert_pivot)
        batch.each([Index(height) - after], keep_multiplier)
        batch.each([Index(height) - after, Index(width) - after], eliminate)
    return [a.read(), pivots.read(), order.read()]


def _pivot_rows(b: Builder, a: LazyArray, k: Index) -> LazyArray:
    """Return the row of the largest element of column k, from row k on. The first of several wins, as does a NaN."""
    shape, last = a.shape[:-1], len(a.shape) - 2

    def size(point: Point) -> Expr:
        is_candidate = compare("le", k, point[-1])
        return apply("select", is_candidate, apply("abs", a.at((*point, k))), expr.const(-1, a.dtype))

    sizes = b.materialize(derive(shape, a.dtype, size, [a]))
    largest = reduce(b, "max", sizes, [last])

    def row_if_largest(point: Point) -> Expr:
        value = sizes.at(point)
        wins = apply("bit_or", apply("eq", value, largest.at(point[:-1])), apply("ne", value, value))
        return apply("select", wins, expr.convert(point[-1].expr(), INT32), expr.const(shape[-1], INT32))

    return reduce(b, "min", derive(shape, INT32, row_if_largest, [sizes, largest]), [last])
