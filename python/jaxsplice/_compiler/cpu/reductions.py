"""Writes a reduction for a CPU: in order, with several partial results, or across the lanes of a vector."""

import math

from .. import ir, tuning
from ..analysis.cost import size_in_lines
from ..ir import Expr, Index, Lanes, Rewriter, apply, compare, expr, neutral
from ..passes.folds import Fold, fold_in_order
from ..target import Cpu
from . import prices


def in_order(s: ir.Reduce, most_ways: int) -> ir.Body:
    """Without vectors of its own, but with up to so many partial results."""
    if not s.inner:
        return [ir.Map(s.axes, [ir.Store(*s.store.targets[0], _alone(s))])]
    *middle, (last, extent) = s.inner
    most_ways = min(most_ways, max(extent.constant // tuning.MIN_PARTIAL_TERMS, 1))
    ways = max(k for k in range(1, most_ways + 1) if extent.constant % k == 0)
    group = expr.counter(extent.constant // ways)
    terms = [Rewriter({last: Index.of(group) * ways + k}).expr(s.store.value) for k in range(ways)]
    return fold_in_order(s, [*middle, (group, Index(extent.constant // ways))], terms)


def _alone(s: ir.Reduce) -> Expr:
    return apply(s.op, neutral(s.op, s.store.value.dtype), s.store.value)


def across_lanes(s: ir.Reduce, target: Cpu) -> ir.Body | None:
    """With vectors along one of the axes that it sums over. None if none is long enough."""
    loads = [x.data for x in s.nodes if x.op == "load"]
    adjacent = lambda axis: (sum(access.stride(axis[0]) == 1 for access in loads), axis[1].most)
    axis = max((axis for axis in s.inner if axis[1].most > tuning.SHORT_AXIS), key=adjacent, default=None)
    itemsize = prices.widest_itemsize(s.nodes)
    if axis is None or target.lanes(itemsize) == 1:
        return None
    (variable, extent), others = axis, [other for other in s.inner if other is not axis]
    width = min(target.lanes(itemsize), 1 << (extent.most - 1).bit_length())
    each = max(tuning.ISSUE * size_in_lines([s]), 1)
    time = lambda n: math.ceil(extent.most / (n * width)) * max(n * each, tuning.LATENCY) + n * tuning.LATENCY
    count = width * min((1, 2, 4), key=time)
    lane = expr.lane_counter(Lanes(count, width, itemsize))
    fold, (whole, rest) = Fold(s, lane, 1), divmod(extent.most, count)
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
