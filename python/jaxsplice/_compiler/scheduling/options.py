"""The legal ways to run a nest of independent loops, each with its code and its cost."""

import math
from collections.abc import Iterator, Set
from dataclasses import dataclass

from .. import ir
from ..axes.loops import has_product
from ..axes.nests import distance, flatten_nest
from ..ir import expr
from ..ir.algebra import compare, negated
from ..ir.expr import Buffer, Expr, Index, Lanes
from ..ir.rewrite import Rewriter, fresh_copy
from ..target import Target
from . import cost
from .choices import Choice, Split
from .divergence import Divergence
from .matmuls import with_matmuls
from .staging import stage_inputs
from .tiles import as_axis

_MAX_LINES = 1000  # of C++ for the lanes of one loop, beyond which each value takes two registers at most
_MAX_PEELED_LINES = 100
_MAX_PRIVATE_BYTES = 32 << 20  # of the temporaries of one group of lanes
_TILES = ((96, 128), (192, 256))  # rows and columns, at most
_SHARING_ROWS = 16  # of a tile whose only purpose is to share the work that all trips have in common
_STREAMED_ROW = 1024  # of a tile that a loop streams through memory
_CYCLES_PER_LINE = 1e-4  # of the time, which settles a tie for the shorter code


@dataclass(frozen=True)
class Option:
    """`body` runs once for each point of `loops`, and takes `cycles` each time."""

    choice: Choice
    loops: list[ir.Axis]
    body: ir.Body
    cycles: float
    streams: bool = False  # whether its loops take whole rows of a tile, which the processor fetches ahead best


class Nest:
    """Independent loops directly inside each other, whose counts do not depend on each other."""

    def __init__(self, outermost: ir.Loop, local: Set[Buffer], target: Target) -> None:
        self._local, self._target = local, target
        self.loops, self.body = flatten_nest(outermost, local)
        self._extents = tuple(count.most for _, count in self.loops)

    def _distance(self, variable: Expr) -> int:
        return distance(variable, self.body, self._local)

    def options(self, may_tile: bool) -> Iterator[Option]:
        in_order = cost.estimate(self.body, self._target).overlapped
        yield Option(Choice(self._extents), self.loops, self.body, in_order)
        for k in range(len(self.loops)):
            yield from self._in_lanes(k)
        if may_tile and not any(isinstance(s, ir.Matmul) for s in ir.leaves(self.body)):
            yield from self._in_tiles()

    def _split(self, loops: list[ir.Axis], split: Split, inner: Expr, body: ir.Body) -> tuple[Index, ir.Body]:
        """Puts the loop over groups in `loops`. Returns the trips of a group, and the body in terms of `inner`."""
        (variable, count), size = loops[split.loop], split.size
        groups = (count + size - 1).divmod(size)[0]
        group = expr.counter(groups.most)
        first = Index.of(group) * size
        loops[split.loop] = group, groups
        is_even = not count.where(lambda term: count.terms[term] % size).terms and count.constant % size == 0
        trips = Index(size) if is_even else (count - first).clamp(0, size)
        return trips, Rewriter({variable: first + Index(0, {inner: 1})}).body(body)

    def _in_lanes(self, k: int) -> Iterator[Option]:
        statements = list(ir.nested(self.body))
        if any(isinstance(s, ir.Matmul) or any(store.atomic for store in s.own_stores) for s in statements):
            return
        itemsize = max(cost.widest_itemsize(s.nodes) for s in statements)
        width = min(self._target.lanes(itemsize), 1 << (self._extents[k] - 1).bit_length())
        if width * itemsize < 16:
            return
        staged = without_tests_over_axes(stage_inputs(self.body, self.loops[k][0]))
        local = {*self._local, *(buffer for s in staged for buffer in s.writes)} - self._shared
        lines = cost.size_in_lines(staged)
        has_loop = any(isinstance(s, ir.Loop) for s in statements)
        for registers in (1, 2, 4, 8) if has_loop else (1, 2, 4):
            if registers > 1 and (width * registers // 2 >= self._extents[k] or lines * registers // 2 > _MAX_LINES):
                break
            lane, loops = expr.lane_counter(Lanes(width * registers, width, itemsize)), list(self.loops)
            trips, body = self._split(loops, split := Split(k, width * registers), lane, staged)
            known = Divergence(body, lane, local)
            extents = [term for s in ir.nested(body) for _, extent in s.all_axes for term in extent.terms]
            private = sum(x.nbytes for x in known.varying if isinstance(x, Buffer)) * split.size
            if known.differs(extents) or private > _MAX_PRIVATE_BYTES:
                return
            time = cost.estimate(body, self._target, cost.InLanes(lane, known, local))
            cycles = (time.overlapped + 1) * (1 + _CYCLES_PER_LINE * registers * min(lines, 100))
            masked = ir.Loop(lane, trips, body, independent=True)
            yield Option(Choice(self._extents, split), loops, [masked], cycles * (1.05 if trips.terms else 1))
            if trips.terms and lines <= _MAX_PEELED_LINES:
                yield Option(Choice(self._extents, split, peels=True), loops, _peeled(masked, local), cycles)

    @property
    def _shared(self) -> set[Buffer]:
        return {buffer for s in self.body for buffer in s.writes if buffer not in self._local}

    def _in_tiles(self) -> Iterator[Option]:
        last = len(self.loops) - 1
        known, tilings = Divergence(self.body, self.loops[last][0], self._local), []
        if any(s.all_axes and known.is_common(s) for s in ir.leaves(self.body)):
            tilings.append([(last, _SHARING_ROWS)])
        if self._distance(self.loops[last][0]) == 1 and any(isinstance(s, ir.Loop) for s in self.body):
            tilings.append([(last, _STREAMED_ROW)])
        if has_product(self.body):
            tilings += [[(k, rows)] for k in range(max(last - 1, 0), last + 1) for rows, _ in _TILES]
            tilings += [[(last - 1, rows), (last, columns)] for rows, columns in _TILES if last > 0]
        for splits in dict.fromkeys(tuple(Split(k, self._tile_size(k, most)) for k, most in x) for x in tilings):
            loops, body = list(self.loops), self.body
            for split in reversed(splits):
                is_last = self._distance(self.loops[split.loop][0]) == 1
                trips, body = self._split(loops, split, inner := expr.counter(split.size), body)
                local = {buffer for s in body for buffer in s.writes} - self._shared
                if split.size < 2 or (widened := as_axis(inner, trips, body, local, is_last)) is None:
                    break
                body = widened
            else:
                body = with_matmuls(body, {buffer for s in body for buffer in s.writes} - self._shared)
                cycles, streams = cost.estimate(body, self._target).busy, splits[-1].size > _TILES[-1][1]
                yield Option(Choice(self._extents, tiles=splits), loops, body, cycles, streams)

    def _tile_size(self, k: int, most: int) -> int:
        """Tiles of even size, which is a multiple of the micro-kernels' block."""
        is_row = most % 6 == 0 and self._distance(self.loops[k][0]) != 1
        extent, step = self._extents[k], 6 if is_row else min(most, 64)
        return min(math.ceil(extent / math.ceil(extent / most) / step) * step, extent) if extent else 0


def _peeled(masked: ir.Loop, local: Set[Buffer]) -> ir.Body:
    assert masked.count is not None
    lane, size = masked.variable, masked.variable.data.count
    is_full = compare("le", size, masked.count)
    full = ir.Loop(lane, Index(size), fresh_copy(masked.body, local), independent=True)
    return [ir.If(is_full, [full]), ir.If(negated(is_full), [masked])]


def without_tests_over_axes(body: ir.Body) -> ir.Body:
    """Each Check or Break that has axes becomes a reduction, and a test of its result."""
    result: ir.Body = []
    for s in body:
        if isinstance(s, ir.Region):
            result.append(s.replace(body=without_tests_over_axes(s.body)))
        elif isinstance(s, ir.Check | ir.Break) and s.axes:
            flag, op = Buffer("flag", expr.BOOL, ()), "bit_and" if isinstance(s, ir.Check) else "bit_or"
            result.append(ir.Reduce([], s.axes, op, ir.Store(flag, (), s.condition)))
            if isinstance(s, ir.Check):  # it looks again, for the point to report
                again = Rewriter({v: expr.var(v.dtype, v.bounds) for v, _ in s.axes}).statement(s)[0]
                result.append(ir.If(negated(expr.load(flag)), ir.in_loops(again.all_axes, [again.replace(axes=())])))
            else:
                result.append(ir.Break(expr.load(flag)))
        else:
            result.append(s)
    return result
