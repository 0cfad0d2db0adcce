"""Fits temporaries to the vectors that use them. The lanes' axis goes last, and rows are padded to whole vectors.

Padding lets a row be stored without a mask. A processor hands a plain store straight to the loads that follow it, but
they must wait for a masked one to reach the cache. This is a loop that adds `x[i]` to all of `x`. Where a line has
two `if`s, the first masks a load and the last masks the store. Before:

    v = lt(lane, 13)
    tmp[lane] <- in[lane] if v if v
    loop i < 10
      v1 = lt(lane1, 13)
      tmp1[lane1] <- add(tmp[lane1] if v1, tmp[i]) if v1
      v2 = lt(lane2, 13)
      tmp[lane2] <- tmp1[lane2] if v2 if v2
    v3 = lt(lane3, 13)
    out[lane3] <- tmp[lane3] if v3 if v3

After, with both temporaries grown from 13 elements to 16, so that no store to them has a mask:

    tmp[lane] <- in[lane] if lt(lane, 13)
    loop i < 10
      tmp1[lane1] <- add(select(lt(lane1, 13), tmp[lane1], 0.0), tmp[i])
      tmp[lane2] <- select(lt(lane2, 13), tmp1[lane2], 0.0)
    v = lt(lane3, 13)
    out[lane3] <- select(v, tmp[lane3], 0.0) if v

A temporary that is larger than the first cache is cut into *blocks* instead, one for each group of lanes. With 16 lanes
along `i`, `tmp[i, j]` becomes `tmp[i // 16, j, i % 16]`. So each task keeps to memory of its own, and in order.

Rows of 1,024 bytes, or of a multiple, are *skewed* by one more cache line if the code walks down their columns, as the
lanes of a batch do. Otherwise a column's lines would compete for the same few places in the cache.

The pass leaves alone a temporary that a call or the micro-kernels use. It also keeps every mask that does anything but
turn off the lanes past the end of a row.
"""

import collections
import math
from collections.abc import Iterator, Set
from typing import NamedTuple

from .. import ir, tuning
from ..analysis.cost import trips
from ..ir import Access, Buffer, Expr, Index, Rewriter, apply, compare, expr
from ..passes.allocation import ALIGNMENT
from ..passes.layouts import with_axis_last, with_free_layout
from ..target import Cpu


class _Use(NamedTuple):
    """A load or a store, inside these `loops`, from the outermost inwards."""

    access: Access
    mask: Expr | None
    loops: tuple[ir.Loop, ...]

    @property
    def times(self) -> int:
        return math.prod(trips(loop.count) for loop in self.loops)


class _Layout(NamedTuple):
    """`buffer` replaces a temporary, and has that temporary's `axis` as its last, or a `block` of that axis."""

    buffer: Buffer
    axis: int
    block: int | None = None

    def moved(self, access: Access) -> Access:
        point = with_axis_last(access.point, self.axis)
        if self.block:
            which, within = point[-1].divmod(self.block)
            point = which, *point[:-1], within
        return Access(self.buffer, point)

    def spares_mask(self, access: Access, mask: Expr | None) -> bool:
        """Return whether an access to the old temporary has a mask that the padding makes needless."""
        return not self.block and 0 < _unmasked_reach(access, mask, self.axis) <= self.buffer.shape[-1]

    def cost(self, use: _Use) -> int:
        """Return the cost of a use, counted in plain loads."""
        if self.moved(use.access).is_spread:
            return use.times * tuning.SPREAD_ACCESS
        if use.mask is not None and not self.spares_mask(use.access, use.mask):
            return use.times * tuning.MASKED_ACCESS
        return use.times

    def total_cost(self, uses: list[_Use]) -> int:
        return sum(map(self.cost, uses))


def fit_rows(body: ir.Body, local: Set[Buffer], target: Cpu) -> ir.Body:
    """Return a body that already has its vectors, with the cheapest layout for each temporary."""
    in_matmuls = {buffer for s in ir.leaves(body) if isinstance(s, ir.Matmul) for buffer in s.buffers}
    free = with_free_layout(body, local) - in_matmuls
    uses_of: dict[Buffer, list[_Use]] = collections.defaultdict(list)
    for use in _uses(body):
        if use.access.buffer in free and use.access.point:
            uses_of[use.access.buffer].append(use)
    layouts = {}
    for buffer, uses in uses_of.items():
        if not any(term.lane for use in uses for term in use.access.terms):
            continue
        present = _Layout(buffer, len(buffer.shape) - 1)
        improve = _with_best_axis if buffer.nbytes <= target.l1_bytes else _in_best_blocks
        if (layout := _skewed(improve(present, uses), uses)) is not present:
            layouts[buffer] = layout
    return ir.transform(body, _Mover(layouts).statement) if layouts else body


def _uses(body: ir.Body, loops: tuple[ir.Loop, ...] = ()) -> Iterator[_Use]:
    for s in body:
        yield from (_Use(x.data, expr.mask_of(x), loops) for x in s.nodes if x.op == "load")
        yield from (_Use(target, store.mask, loops) for store in s.own_stores for target in store.targets)
        if isinstance(s, ir.Region):
            yield from _uses(s.body, (*loops, s) if isinstance(s, ir.Loop) else loops)


def _unmasked_reach(access: Access, mask: Expr | None, axis: int) -> int:
    """Return how long an axis must be for a vector's access to need no mask, or zero if no length is enough.

    Padding is enough only if the lanes run along this axis alone, and the mask turns off just those past its end.
    """
    lanes = [term for term in access.terms if term.lane]
    if mask is None or len(lanes) != 1:
        return 0
    (lane,) = lanes
    index, shape = access.point[axis], access.buffer.shape
    if lane.lane is not lane or index.terms.get(lane) != 1 or index.bounds[0] < 0:
        return 0
    others = [(x, size) for k, (x, size) in enumerate(zip(access.point, shape, strict=True)) if k != axis]
    if not all(x.is_inside(size) and lane not in x.terms for x, size in others):
        return 0
    place = Index(0, {lane: 1})
    start = index - place
    lanes_inside = (Index(shape[axis]) - start).clamp(0, lane.data.count)
    return index.most + 1 if mask is compare("lt", place, Index.of(lanes_inside.expr())) else 0


def _with_best_axis(present: _Layout, uses: list[_Use]) -> _Layout:
    """Try each axis as the last, padded, and return the cheapest layout, which may be the present one."""
    best, buffer = present, present.buffer
    for axis, size in reversed(list(enumerate(buffer.shape))):
        padded = max(size, *(_unmasked_reach(use.access, use.mask, axis) for use in uses))
        shape = (*with_axis_last(buffer.shape, axis)[:-1], padded)
        best = min(best, _Layout(buffer.reshaped(shape), axis), key=lambda layout: layout.total_cost(uses))
    return best


def _in_best_blocks(present: _Layout, uses: list[_Use]) -> _Layout:
    """Try blocks for the lanes of each use that is spread. Return the cheapest layout if it gains a lot."""
    buffer = present.buffer
    candidates = {
        (axis, term.data.count)
        for use in uses
        if use.access.is_spread
        for axis, index in enumerate(use.access.point)
        for term, factor in index.terms.items()
        if term.lane is term and factor == 1 and term.data.count <= buffer.shape[axis]
    }
    best, least = present, present.total_cost(uses) / tuning.BLOCKED_LAYOUT_GAIN
    for axis, block in sorted(candidates):
        if buffer.has_dynamic_length or any(use.access.point[axis].bounds[0] < 0 for use in uses):
            continue
        *others, size = with_axis_last(buffer.shape, axis)
        layout = _Layout(buffer.reshaped((math.ceil(size / block), *others, block)), axis, block)
        if (cost := layout.total_cost(uses)) < least:
            best, least = layout, cost
    return best


def _skewed(layout: _Layout, uses: list[_Use]) -> _Layout:
    """Return the layout with one more cache line in each row, if a column would otherwise crowd a few cache sets."""
    buffer = layout.buffer
    *others, size = buffer.shape
    if size * buffer.dtype.itemsize % tuning.CROWDING_BYTES or buffer.has_dynamic_length:
        return layout
    if min(math.prod(others), _tallest_column(layout, uses)) < tuning.CROWDING_ROWS:
        return layout
    longer = layout._replace(buffer=buffer.reshaped((*others, size + ALIGNMENT // buffer.dtype.itemsize)))
    return longer if longer.total_cost(uses) <= layout.total_cost(uses) else layout


def _tallest_column(layout: _Layout, uses: list[_Use]) -> int:
    """Return about how many rows the code visits before it moves along the last axis."""
    rows_at: dict[Index, dict[tuple[Index, ...], int]] = collections.defaultdict(dict)
    for use in uses:
        *row, column = layout.moved(use.access).point
        count = 1
        for loop in reversed(use.loops):
            if loop.variable in column.variables:
                break
            if any(loop.variable in index.variables for index in row):
                count *= trips(loop.count)
        rows_at[column][tuple(row)] = count
    return max(sum(rows.values()) for rows in rows_at.values())


class _Mover:
    """Rewrites statements for the temporaries' new layouts, and drops the masks that those make needless."""

    def __init__(self, layouts: dict[Buffer, _Layout]) -> None:
        self._layouts = layouts
        self._rewriter = Rewriter({}, self._move, self._unmask_load)

    def statement(self, s: ir.Statement) -> ir.Body:
        if s.buffers.isdisjoint(self._layouts):
            return [s]
        if isinstance(s, ir.Map):
            return [s.replace(stores=list(map(self._store, s.stores)))]
        if not isinstance(s, ir.Region):
            return self._rewriter.statement(s)
        body = ir.transform(s.body, self.statement)
        if isinstance(s, ir.Loop):
            return [s.replace(count=s.count and self._rewriter.index(s.count), body=body)]
        return [ir.If(self._rewriter.expr(s.condition), body)]

    def _move(self, access: Access) -> Access:
        return self._layouts[access.buffer].moved(access) if access.buffer in self._layouts else access

    def _spares_mask(self, access: Access, mask: Expr | None) -> bool:
        return access.buffer in self._layouts and self._layouts[access.buffer].spares_mask(access, mask)

    def _unmask_load(self, old: Expr, new: Expr) -> Expr:
        if old.op == new.op == "load" and self._spares_mask(old.data, expr.mask_of(old)):
            # A masked load gives zeros in the lanes that are off, whereas the padding may hold anything.
            return apply("select", expr.mask_of(new) or expr.TRUE, expr.load(*new.data), expr.const(0, new.dtype))
        return new

    def _store(self, old: ir.Store) -> ir.Store:
        new = self._rewriter.store(old)
        return ir.Store(new.buffer, new.point, new.value) if self._spares_mask(old.targets[0], old.mask) else new
