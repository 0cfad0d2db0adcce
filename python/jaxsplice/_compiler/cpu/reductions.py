"""Writes a reduction as loops, with several partial results so that no operation has to wait for the one before.

`across_lanes` keeps a partial result in each lane of a vector, and folds the lanes at the end. This is `x.max()` of 100
elements, of which the last 4 go under a mask:

    partial[lane] <- -inf
    loop i < 3
      partial[lane] <- max(partial[lane], in[i*32 + lane])
    v = lt(lane, 4)
    v1 = select(v, max(partial[lane], in[lane + 96] if v), partial[lane])
    partial[lane] <- v1
    tmp[] <- across_max(partial[lane])

`in_order` is for a reduction that has no axis long enough for that, or whose lanes are already taken. It deals the
terms out among several cells. This is `x.max(0)` of 20 rows, with a lane for each column:

    partial[lane] <- -inf
    partial1[lane] <- -inf
    loop i < 10
      partial[lane] <- max(partial[lane], in[i*2, lane])
      partial1[lane] <- max(partial1[lane], in[i*2 + 1, lane])
    out[lane] <- max(partial[lane], partial1[lane])

It never leaves terms over, so the number of cells must divide the length of the last axis.
"""

import itertools
import math

from .. import ir, tuning
from ..analysis.cost import size_in_lines
from ..ir import Expr, Index, Lanes, Rewriter, apply, compare, expr, neutral
from ..passes.folds import Fold, fold_in_order
from ..target import Cpu
from . import prices


def in_order(s: ir.Reduce, most_partials: int) -> ir.Body:
    """Return loops that compute a reduction without vectors of its own, with up to so many partial results."""
    if not s.inner:
        only_term = apply(s.op, neutral(s.op, s.store.value.dtype), s.store.value)
        return [ir.Map(s.axes, [ir.Store(*s.store.targets[0], only_term)])]
    *outer_axes, (variable, extent) = s.inner
    length = extent.constant
    most_partials = min(most_partials, max(length // tuning.MIN_PARTIAL_TERMS, 1))
    partials = max(k for k in range(1, most_partials + 1) if length % k == 0)
    trip = expr.counter(length // partials)
    terms = [Rewriter({variable: Index.of(trip) * partials + k}).expr(s.store.value) for k in range(partials)]
    return fold_in_order(s, [*outer_axes, (trip, Index(length // partials))], terms)


def in_blocks(s: ir.Reduce, most_cells: int) -> ir.Body | None:
    """Return loops that compute a block of a reduction's results at once, or None if those would share no loads.

    A product of matrices then loads six elements for nine terms, and not eighteen. If the blocks do not fill an axis,
    the last one overlaps the one before it.
    """
    if s.points < tuning.MIN_BLOCKED_POINTS or s.writes & s.reads or any(extent.terms for _, extent in s.all_axes):
        return None
    axes, loads = s.axes[-2:], [x for x in s.nodes if x.op == "load"]

    def loads_in_all(sizes: tuple[int, ...]) -> float:
        blocks = math.prod(math.ceil(extent.most / size) for (_, extent), size in zip(axes, sizes, strict=True))
        copies = lambda x: math.prod(size for (v, _), size in zip(axes, sizes, strict=True) if v in x.variables)
        # A block of few cells waits for its last additions.
        return blocks * max(sum(map(copies, loads)) + math.prod(sizes) / 2, tuning.PARTIAL_SUMS)

    shapes = itertools.product(*(range(1, min(extent.most, most_cells) + 1) for _, extent in axes))
    most_cells = min(most_cells, tuning.MAX_PEELED_LINES // size_in_lines([s]))
    sizes = min((sizes for sizes in shapes if math.prod(sizes) <= most_cells), key=loads_in_all, default=())
    if math.prod(sizes) == 1 or all(v in x.variables for v, _ in axes for x in loads):
        return None
    block_axes, block = ir.new_axes([math.ceil(n.most / size) for (_, n), size in zip(axes, sizes, strict=True)])
    corner = [(i * size).clamp(0, n.most - size) for i, (_, n), size in zip(block, axes, sizes, strict=True)]
    points = [
        Rewriter({v: first + k for (v, _), first, k in zip(axes, corner, offsets, strict=True)})
        for offsets in itertools.product(*map(range, sizes))
    ]
    fold = Fold(s, ways=len(points))
    cells, start = fold.new_cells()
    terms = [point.expr(s.store.value) for point in points]
    steps = fold.over(s.inner, lambda cells: fold.add(cells, terms), cells)
    stores = [
        ir.Store(*point.access(s.store.targets[0]), expr.load(*x)) for point, x in zip(points, cells, strict=True)
    ]
    return ir.in_loops([*s.axes[:-2], *block_axes], [start, *steps, ir.Map([], stores)])


def across_lanes(s: ir.Reduce, target: Cpu) -> ir.Body | None:
    """Return loops that compute a reduction with vectors along an axis that it folds, or None if no axis suits them."""
    axis = _best_axis(s)
    itemsize = prices.widest_itemsize(s.nodes)
    if axis is None or target.lanes(itemsize) == 1:
        return None
    variable, extent = axis
    other_axes = [other for other in s.inner if other is not axis]
    width = target.lanes_for(extent.most, itemsize)
    count = width * _best_registers(s, extent.most, width)
    lane = expr.lane_counter(Lanes(count, width, itemsize))
    place = Index(0, {lane: 1})
    fold = Fold(s, lane, 1)
    cells, start = fold.new_cells()

    def add_vectors(axes: list[ir.Axis], first: Index, mask: Expr | None) -> ir.Body:
        """Return loops over `axes` that each time add one vector of terms, of which `first` is the first."""

        def with_mask(old: Expr, new: Expr) -> Expr:
            if mask is None or new.op != "load" or new.lane is None:
                return new
            return expr.load(new.data.buffer, new.data.point, apply("bit_and", mask, expr.mask_of(new) or expr.TRUE))

        term = Rewriter({variable: first + place}, replace=with_mask).expr(s.store.value)
        return fold.over(axes, lambda cells: fold.add(cells, [term], mask), cells)

    body: ir.Body = [start]
    full_vectors, left_over = divmod(extent.most, count)
    if full_vectors:
        vector_axes, (vector,) = ir.new_axes([full_vectors])
        body += add_vectors([*other_axes, *vector_axes], vector * count, None)
    if left_over:
        body += add_vectors(other_axes, Index(full_vectors * count), compare("lt", place, left_over))
    body.append(ir.assign(s.store.buffer, expr.across(s.op, fold.total(cells)), s.store.point))
    return ir.in_loops(s.axes, body)


def _best_axis(s: ir.Reduce) -> ir.Axis | None:
    """Return the long axis along which the most loads are contiguous, and among equals the longest."""
    loads = [x.data for x in s.nodes if x.op == "load"]

    def merit(axis: ir.Axis) -> tuple[int, int]:
        variable, extent = axis
        return sum(access.stride(variable) == 1 for access in loads), extent.most

    return max((axis for axis in s.inner if axis[1].most > tuning.SHORT_AXIS), key=merit, default=None)


def _best_registers(s: ir.Reduce, length: int, width: int) -> int:
    """Return how many registers of partial results to keep. More of them wait less, but take longer to fold."""
    per_register = max(tuning.ISSUE * size_in_lines([s]), 1)

    def cycles(registers: int) -> float:
        trips = math.ceil(length / (registers * width))
        return trips * max(registers * per_register, tuning.LATENCY) + registers * tuning.LATENCY

    return min(tuning.LANE_REGISTERS, key=cycles)
