"""Writes a reduction as loops that add into cells."""

import functools
import math
from collections.abc import Callable, Sequence

from .. import ir
from ..ir import expr
from ..ir.algebra import apply, compare, neutral
from ..ir.expr import Access, Buffer, Expr, Index, Lanes
from ..ir.rewrite import Rewriter
from ..scheduling import cost
from ..simplifying.scalars import SHORT_AXIS
from ..target import Target

# The error of a sum or a product grows with the number of terms that are taken in order. So a long one is a tree, with
# runs of this length, as XLA's is. Up to two runs are not worth dividing.
_RUN = 32
_Step = Callable[[Sequence[Access]], ir.Body]  # adds one point's terms to each of some cells


class _Fold:
    """Its cells hold vectors if there is a `lane`, and there are several if the additions should overlap."""

    def __init__(self, s: ir.Reduce, lane: Expr | None, ways: int) -> None:
        self._op, self._dtype, self._lane, self._ways = s.op, s.store.value.dtype, lane, ways
        self._is_rounded = s.op in ("add", "mul") and self._dtype.kind == "f"

    def new_cells(self) -> tuple[list[Access], ir.Statement]:
        shape, point = ((self._lane.data.count,), (Index(0, {self._lane: 1}),)) if self._lane else ((), ())
        cells = [Access(Buffer("partial", self._dtype, shape), point) for _ in range(self._ways)]
        return cells, ir.Map([], [ir.Store(*cell, neutral(self._op, self._dtype)) for cell in cells])

    def add(self, cells: Sequence[Access], terms: Sequence[Expr], mask: Expr | None = None) -> ir.Body:
        def updated(old: Expr, term: Expr) -> Expr:
            return apply("select", mask or expr.TRUE, apply(self._op, old, term), old)

        return [ir.Map([], [ir.Store(*x, updated(expr.load(*x), term)) for x, term in zip(cells, terms, strict=True)])]

    def total(self, cells: Sequence[Access]) -> Expr:
        return functools.reduce(functools.partial(apply, self._op), (expr.load(*cell) for cell in cells))

    def over(self, axes: Sequence[ir.Axis], step: _Step, cells: Sequence[Access]) -> ir.Body:
        if not self._is_rounded or math.prod(extent.most for _, extent in axes) <= 2 * _RUN:
            return ir.in_loops(axes, step(cells))
        (variable, extent), *rest = axes
        fresh, start = self.new_cells()
        finish = self.add(cells, [expr.load(*cell) for cell in fresh])
        if extent.most <= 2 * _RUN:
            return [ir.Loop(variable, extent, [start, *self.over(rest, step, fresh), *finish])]
        runs, place = expr.counter(math.ceil(extent.most / _RUN)), expr.counter(_RUN)
        first = Index(0, {runs: _RUN})
        length = Index(_RUN) if extent.most % _RUN == 0 else (extent - first).clamp(0, _RUN)
        placed = lambda cells: [ir.Let(variable, (first + Index(0, {place: 1})).expr()), *step(cells)]

        def one_run(cells: Sequence[Access]) -> ir.Body:
            inner = self.over([(place, length), *rest], placed, fresh)
            return [start, *inner, *self.add(cells, [expr.load(*cell) for cell in fresh])]

        return self.over([(runs, Index(math.ceil(extent.most / _RUN)))], one_run, cells)


def in_order(s: ir.Reduce, most_ways: int) -> ir.Body:
    """Without vectors of its own, but with up to so many partial results."""
    if not s.inner:
        return [ir.Map(s.axes, [ir.Store(*s.store.targets[0], _alone(s))])]
    *middle, (last, extent) = s.inner
    ways = max(k for k in range(1, most_ways + 1) if extent.constant % k == 0 and (k == 1 or extent.constant >= 8 * k))
    fold, group = _Fold(s, None, ways), expr.counter(extent.constant // ways)
    terms = [Rewriter({last: Index.of(group) * ways + k}).expr(s.store.value) for k in range(ways)]
    cells, start = fold.new_cells()
    steps = fold.over([*middle, (group, Index(extent.constant // ways))], lambda cells: fold.add(cells, terms), cells)
    return ir.in_loops(s.axes, [start, *steps, ir.assign(s.store.buffer, fold.total(cells), s.store.point)])


def _alone(s: ir.Reduce) -> Expr:
    return apply(s.op, neutral(s.op, s.store.value.dtype), s.store.value)


def across_lanes(s: ir.Reduce, target: Target) -> ir.Body | None:
    """With vectors along one of the axes that it sums over. None if none is long enough."""
    loads = [x.data for x in s.nodes if x.op == "load"]
    adjacent = lambda axis: (sum(cost.is_contiguous(access, axis[0]) for access in loads), axis[1].most)
    axis = max((axis for axis in s.inner if axis[1].most > SHORT_AXIS), key=adjacent, default=None)
    itemsize = cost.widest_itemsize(s.nodes)
    if axis is None or target.lanes(itemsize) == 1:
        return None
    (variable, extent), others = axis, [other for other in s.inner if other is not axis]
    width = min(target.lanes(itemsize), 1 << (extent.most - 1).bit_length())
    each = max(cost.ISSUE * cost.size_in_lines([s]), 1)
    time = lambda n: math.ceil(extent.most / (n * width)) * max(n * each, cost.LATENCY) + n * cost.LATENCY
    count = width * min((1, 2, 4), key=time)
    lane = expr.lane_counter(Lanes(count, width, itemsize))
    fold, (whole, rest) = _Fold(s, lane, 1), divmod(extent.most, count)
    cells, start = fold.new_cells()
    body: ir.Body = [start]

    def steps(axes: list[ir.Axis], first: Index, mask: Expr | None) -> ir.Body:
        def masked(old: Expr, new: Expr) -> Expr:
            if mask is None or new.op != "load" or new.lane is None:
                return new
            return expr.load(new.data.buffer, new.data.point, apply("bit_and", mask, expr.mask_of(new) or expr.TRUE))

        term = Rewriter({variable: first + Index(0, {lane: 1})}, replace=masked).expr(s.store.value)
        return fold.over(axes, lambda cells: fold.add(cells, [term], mask), cells)

    if whole:
        groups, (group,) = ir.new_axes([whole])
        body += steps([*others, *groups], group * count, None)
    if rest:
        body += steps(others, Index(whole * count), compare("lt", Index(0, {lane: 1}), rest))
    return ir.in_loops(s.axes, [*body, ir.assign(s.store.buffer, expr.across(s.op, fold.total(cells)), s.store.point)])
