"""The legal ways to run a nest of independent loops, each with its code and its cost."""

import math
from collections.abc import Iterator, Set
from dataclasses import dataclass

from .. import ir, tuning
from ..analysis.cost import size_in_lines
from ..analysis.divergence import Divergence
from ..analysis.nests import distance, flatten_nest
from ..analysis.products import has_product
from ..ir import Buffer, Expr, Index, Lanes, Rewriter, compare, expr, negated
from ..ir.rewrite import fresh_copy
from ..ir.schedule import Choice, Split
from ..passes.conditions import reduce_conditions
from ..target import PRODUCT_ROWS, Cpu
from . import prices
from .matmuls import with_matmuls
from .staging import stage_inputs
from .tiles import as_axis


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

    def __init__(self, outermost: ir.Loop, local: Set[Buffer], target: Cpu) -> None:
        self._local, self._target = local, target
        self.loops, self.body = flatten_nest(outermost, local)
        self._extents = tuple(count.most for _, count in self.loops)

    def _distance(self, variable: Expr) -> int:
        return distance(variable, self.body, self._local)

    def options(self, may_tile: bool) -> Iterator[Option]:
        in_order = prices.estimate(self.body, self._target).overlapped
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
        itemsize = max(prices.widest_itemsize(s.nodes) for s in statements)
        width = min(self._target.lanes(itemsize), 1 << (self._extents[k] - 1).bit_length())
        if width * itemsize < 16:
            return
        staged = reduce_conditions(stage_inputs(self.body, self.loops[k][0]))
        local = {*self._local, *(buffer for s in staged for buffer in s.writes)} - self._shared
        lines = size_in_lines(staged)
        for registers in (1, 2, 4, 8) if ir.has_loop(self.body) else (1, 2, 4):
            is_too_long = lines * registers // 2 > tuning.MAX_LANE_LINES
            if registers > 1 and (width * registers // 2 >= self._extents[k] or is_too_long):
                break
            lane, loops = expr.lane_counter(Lanes(width * registers, width, itemsize)), list(self.loops)
            trips, body = self._split(loops, split := Split(k, width * registers), lane, staged)
            known = Divergence(body, lane, local)
            extents = [term for s in ir.nested(body) for _, extent in s.all_axes for term in extent.terms]
            private = sum(x.nbytes for x in known.varying if isinstance(x, Buffer)) * split.size
            if known.differs(extents) or private > tuning.MAX_LANE_BYTES:
                return
            time = prices.estimate(body, self._target, prices.InLanes(lane, known, local))
            cycles = (time.overlapped + 1) * (1 + tuning.COST_PER_LINE * registers * min(lines, 100))
            masked = ir.Loop(lane, trips, body, independent=True)
            yield Option(Choice(self._extents, split), loops, [masked], cycles * (tuning.MASKING if trips.terms else 1))
            if trips.terms and lines <= tuning.MAX_PEELED_LINES:
                yield Option(Choice(self._extents, split, peels=True), loops, _peeled(masked, local), cycles)

    @property
    def _shared(self) -> set[Buffer]:
        return {buffer for s in self.body for buffer in s.writes if buffer not in self._local}

    def _in_tiles(self) -> Iterator[Option]:
        last = len(self.loops) - 1
        known, tilings = Divergence(self.body, self.loops[last][0], self._local), []
        if any(s.all_axes and known.is_common(s) for s in ir.leaves(self.body)):
            tilings.append([(last, tuning.SHARING_ROWS)])
        if self._distance(self.loops[last][0]) == 1 and any(isinstance(s, ir.Loop) for s in self.body):
            tilings.append([(last, tuning.STREAMED_ROW)])
        if has_product(self.body):
            tilings += [[(k, rows)] for k in range(max(last - 1, 0), last + 1) for rows, _ in tuning.PRODUCT_TILES]
            tilings += [[(last - 1, rows), (last, columns)] for rows, columns in tuning.PRODUCT_TILES if last > 0]
        for splits in dict.fromkeys(tuple(Split(k, self._tile_size(k, most)) for k, most in x) for x in tilings):
            loops, body = list(self.loops), self.body
            for split in reversed(splits):
                is_last = self._distance(self.loops[split.loop][0]) == 1
                trips, body = self._split(loops, split, inner := expr.counter(split.size), body)
                local = ir.written(body) - self._shared
                if split.size < 2 or (widened := as_axis(inner, trips, body, local, is_last)) is None:
                    break
                body = widened
            else:
                body = with_matmuls(body, ir.written(body) - self._shared)
                cycles = prices.estimate(body, self._target).busy
                streams = splits[-1].size > tuning.PRODUCT_TILES[-1][1]
                yield Option(Choice(self._extents, tiles=splits), loops, body, cycles, streams)

    def _tile_size(self, k: int, most: int) -> int:
        """Tiles of even size, which is a multiple of the micro-kernels' block."""
        is_row = most % PRODUCT_ROWS == 0 and self._distance(self.loops[k][0]) != 1
        extent, step = self._extents[k], PRODUCT_ROWS if is_row else min(most, 64)
        return min(math.ceil(extent / math.ceil(extent / most) / step) * step, extent) if extent else 0


def _peeled(masked: ir.Loop, local: Set[Buffer]) -> ir.Body:
    assert masked.count is not None
    lane, size = masked.variable, masked.variable.data.count
    is_full = compare("le", size, masked.count)
    full = ir.Loop(lane, Index(size), fresh_copy(masked.body, local), independent=True)
    return [ir.If(is_full, [full]), ir.If(negated(is_full), [masked])]
