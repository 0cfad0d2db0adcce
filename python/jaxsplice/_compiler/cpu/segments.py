"""Sorts the indices of a scatter once, if they do not change in a loop. Each trip then sums over *segments*.

A scatter must run in order, and each update waits for memory. A segment has the updates of one element, in their
original order, so the result has the same bits. Segments are independent, so threads can share them. Whatever else the
updates need that does not change is stored in the sorted order too. For a sparse matrix, that converts COO to CSR.

This is a loop of twenty steps `x = zeros(200).at[rows].add(a * x[columns])`. Before:

    loop i < 20
      map j < 200
        tmp[j] <- 0.0
      map k < 1000 in order
        v = min(max(in[k], 0), 199)
        v1 = min(max(select(lt(in2[k], 0), add(in2[k], 200), in2[k]), 0), 199)
        tmp[v] <- add(tmp[v], unrounded_mul(in1[k], tmp1[v1]))
      map l < 200
        tmp1[l] <- tmp[l]

After the statements that count and sort, this is the loop:

    loop i < 20
      map j < 200
        tmp[j] <- 0.0
      each k < 200
        total[] <- tmp[k]
        let v = starts[k]
        let v1 = sub(starts[k + 1], v)
        loop l < v1
          let v2 = (v + l)
          total[] <- add(total[], unrounded_mul(sorted[v2], tmp1[sorted1[v2]]))
        tmp[k] <- total[]
      map m < 200
        tmp1[m] <- tmp[m]

A scatter is left alone if it or its loop is short, or if it has few updates for each element of its result.
"""

import math
from collections.abc import Callable, Set

from .. import ir, tuning
from ..analysis.cost import trips
from ..ir import INT32, UNROUNDED, Buffer, Expr, Index, Rewriter, apply, expr, located

_ANY_LENGTH = (0, 2**31 - 1)  # With these bounds, the estimates take a segment's length to be unknown, and not huge.


def sum_by_segments(body: ir.Body) -> ir.Body:
    result: ir.Body = []
    for s in body:
        if isinstance(s, ir.Loop) and not s.independent and trips(s.count) >= tuning.MIN_INSPECTED_TRIPS:
            inner: ir.Body = []
            for statement in s.body:
                with located(statement.location):
                    scatter = _Scatter.of(statement, s)
                    inner.append(scatter.by_segments() if scatter else statement)
                result += scatter.inspection if scatter else []
            s = s.replace(body=inner)
        result.append(s.replace(body=sum_by_segments(s.body)) if isinstance(s, ir.Region) else s)
    return result


class _Scatter:
    """An ordered Map in a loop. Its `rows` axes pick an element along the `keyed` dimensions of its result.

    Its other axes are windows, which run along the other dimensions. `inspection` collects what goes before the loop.
    """

    def __init__(self, s: ir.Map, loop: ir.Loop, rows: list[ir.Axis], keyed: list[int]) -> None:
        (self._store,) = s.stores
        self._rows, self._keyed = rows, keyed
        self._windows = [axis for axis in s.axes if axis not in rows]
        self._is_fixed = _fixed_test(loop, {v for v, _ in rows})
        self._row_shape = [extent.constant for _, extent in rows]
        self._key_shape = [self._store.buffer.shape[k] for k in keyed]
        self.inspection: ir.Body = []

    @staticmethod
    def of(s: ir.Statement, loop: ir.Loop) -> "_Scatter | None":
        """Return the statement as a _Scatter, or None if it is not one that repays sorting."""
        if not isinstance(s, ir.Map) or not s.ordered or len(s.stores) != 1 or ir.is_opaque(s):
            return None
        (store,) = s.stores
        picking = {v for index in store.point for term in index.terms if term.op != "var" for v in term.variables}
        rows = [axis for axis in s.axes if axis[0] in picking]
        variables = {v for v, _ in rows}
        keyed = [k for k, index in enumerate(store.point) if not variables.isdisjoint(index.variables)]
        deciding = [*(store.point[k].expr() for k in keyed), *filter(None, [store.mask])]
        if any(extent.terms for _, extent in s.axes) or not all(map(_fixed_test(loop, variables), deciding)):
            return None
        old = expr.load(store.buffer, store.point)
        reads_only_old = all(x is old for x in s.nodes if x.op == "load" and x.data.buffer is store.buffer)
        windows = [v for v, _ in s.axes if v not in variables]
        has_own_windows = all(any(index.terms.get(v) == 1 for index in store.point) for v in windows)
        updates = math.prod(extent.constant for _, extent in rows)
        keys = math.prod(store.buffer.shape[k] for k in keyed)
        repays = max(tuning.MIN_INSPECTED_UPDATES, tuning.MIN_SEGMENT * keys) <= updates < _ANY_LENGTH[1]
        return _Scatter(s, loop, rows, keyed) if reads_only_old and has_own_windows and repays else None

    def _at_row(self, number: Index) -> dict[Expr, Index]:
        """Return the values of the row axes for the update with this number."""
        return dict(zip((v for v, _ in self._rows), expr.unflatten(number, self._row_shape), strict=True))

    def _sort(self) -> tuple[Buffer, Buffer]:
        """Emit a counting sort. Return where each segment starts, and the number of the update at each position."""
        updates, keys = math.prod(self._row_shape), math.prod(self._key_shape)
        starts, free = (Buffer("starts", INT32, (keys + 1,)) for _ in range(2))
        order = Buffer("order", INT32, (updates,))
        zero, one = expr.const(0, INT32), expr.const(1, INT32)

        def for_each(count: int, make_body: Callable[[Index], ir.Body]) -> None:
            variable = expr.counter(count)
            self.inspection.append(ir.Loop(variable, Index(count), make_body(Index(0, {variable: 1}))))

        def for_each_update(make_body: Callable[[Index, Index], ir.Body]) -> None:
            def if_made(number: Index) -> ir.Body:
                store = Rewriter(self._at_row(number)).store(self._store)
                key = expr.flatten([store.point[k] for k in self._keyed], self._key_shape)
                variable = expr.var(expr.INT64, (0, keys - 1))
                body = [ir.Let(variable, key.expr()), *make_body(number, Index.of(variable))]
                return [ir.If(store.mask, body)] if store.mask else body

            for_each(updates, if_made)

        def increment(buffer: Buffer, index: Index, amount: Expr = one) -> ir.Statement:
            return ir.assign(buffer, apply("add", expr.load(buffer, (index,)), amount), (index,))

        def place(number: Index, key: Index) -> ir.Body:
            position = Index.of(expr.load(free, (key,), bounds=(0, updates - 1)))
            return [ir.assign(order, expr.convert(number.expr(), INT32), (position,)), increment(free, key)]

        for buffer in starts, order:  # The positions after the last segment stay at update 0.
            axes, point = ir.new_axes(buffer.shape)
            self.inspection.append(ir.Map(axes, [ir.Store(buffer, point, zero)]))
        for_each_update(lambda _, key: [increment(starts, key + 1)])
        for_each(keys, lambda key: [increment(starts, key + 1, expr.load(starts, (key,)))])
        axes, point = ir.new_axes(starts.shape)
        self.inspection.append(ir.Map(axes, [ir.Store(free, point, expr.load(starts, point))]))
        for_each_update(place)
        return starts, order

    def _fixed_parts(self) -> list[Expr]:
        """Return the largest parts of an update's value that read memory, and are the same in every trip."""
        is_part = lambda x: bool(x.reads and x.variables) and x.op != UNROUNDED and self._is_fixed(x)
        old = expr.load(self._store.buffer, self._store.point)
        parts = {x for x in expr.walk([self._store.value]) if is_part(x)}
        return list(
            dict.fromkeys(y for x in expr.walk([self._store.value], {old, *parts}) for y in x.args if y in parts)
        )

    def by_segments(self) -> ir.Statement:
        """Return the loop over segments that replaces the scatter, and emit what it needs into `inspection`."""
        starts, order = self._sort()
        store, (updates,), (ends,) = self._store, order.shape, starts.shape
        row_at = lambda position: self._at_row(Index.of(expr.load(order, (position,), bounds=(0, updates - 1))))
        sorted_parts = {x: Buffer("sorted", x.dtype, order.shape) for x in self._fixed_parts()}
        if sorted_parts:
            axes, (position,) = ir.new_axes(order.shape)
            rewriter = Rewriter(row_at(position))
            self.inspection.append(
                ir.Map(axes, [ir.Store(y, (position,), rewriter.expr(x)) for x, y in sorted_parts.items()])
            )

        key, step = expr.counter(ends - 1), expr.counter(updates)
        first, length, place = (
            expr.var(INT32, (0, updates)),
            expr.var(INT32, _ANY_LENGTH),
            expr.var(expr.INT64, (0, updates - 1)),
        )
        position = Index.of(place)
        point = list(store.point)
        for k, index in zip(self._keyed, expr.unflatten(Index.of(key), self._key_shape), strict=True):
            point[k] = index
        element = ir.Access(store.buffer, tuple(point))
        # Without windows, the total stays in a register.
        total = element if self._windows else ir.Access(Buffer("total", store.buffer.dtype, ()), ())
        values: dict[Expr, Index | Expr] = {
            x: expr.load(y, (position,), bounds=x.bounds) for x, y in sorted_parts.items()
        }
        values |= {expr.load(store.buffer, store.point): expr.load(*total), **row_at(position)}
        add = ir.Map(self._windows, [ir.Store(*total, Rewriter(values).expr(store.value))])
        body: ir.Body = [
            ir.Let(first, expr.load(starts, (Index.of(key),))),
            ir.Let(length, apply("sub", expr.load(starts, (Index.of(key) + 1,)), first)),
            ir.Loop(step, Index.of(length), [ir.Let(place, (Index.of(first) + Index.of(step)).expr()), add]),
        ]
        if total is not element:
            body = [
                ir.assign(total.buffer, expr.load(*element)),
                *body,
                ir.assign(store.buffer, expr.load(*total), element.point),
            ]
        return ir.Loop(key, Index(ends - 1), body, independent=True)


def _fixed_test(loop: ir.Loop, rows: Set[Expr]) -> Callable[[Expr], bool]:
    """Return a test of whether an expression of the `rows` can be evaluated before the loop."""

    def is_fixed(x: Expr) -> bool:
        is_same = x.reads.isdisjoint(loop.writes) and (x.variables - rows).isdisjoint(loop.defines)
        return is_same and all(y.data.is_inside for y in expr.walk([x]) if y.op == "load")

    return is_fixed
