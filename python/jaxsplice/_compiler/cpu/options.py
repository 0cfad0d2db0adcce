"""Lists the legal ways to run a nest of independent loops, each with its code and its cost.

A nest can run in order, with lanes along one of its loops, or in tiles. The last two split a loop into *groups* of
consecutive trips. If the last group is not full, then every group runs under a mask, since all share one body. So there
is also a *peeled* option, with a second copy of the body for the full groups. This is `-x`, under a mask:

    loop i < 32
      lanes lane < min((i*-32 + 1001), 32)
        out[i*32 + lane] <- neg(in[i*32 + lane])

And this is the same, peeled:

    loop i < 32
      if le(32, min((i*-32 + 1001), 32))
        lanes lane < 32
          out[i*32 + lane] <- neg(in[i*32 + lane])
      if bit_not(le(32, min((i*-32 + 1001), 32)))
        lanes lane < min((i*-32 + 1001), 32)
          out[i*32 + lane] <- neg(in[i*32 + lane])

Further registers for each value, and peeling, repeat the body's code, which takes time to build. So they must save a
share of the whole program's time, and a nest that hardly counts gets neither.

A long body is never peeled. A body gets no lanes if it has an atomic store or calls the micro-kernels, if the length of
an axis would differ between the lanes, or if the lanes' temporaries would be too large.
"""

import math
from collections.abc import Iterator, Set
from dataclasses import dataclass

from .. import ir, tuning
from ..analysis.cost import nest_trips, size_in_lines, work
from ..analysis.divergence import Divergence
from ..analysis.nests import flatten_nest, result_stride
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

_NARROWEST_VECTOR_BYTES = 16  # as in SSE and NEON


@dataclass(frozen=True)
class Option:
    """One way to run a nest: `body` runs once for each point of `loops`, and takes `cycles` each time.

    If it `streams`, the loops in `body` pass over whole rows of a tile, which the processor fetches ahead best.
    """

    choice: Choice
    loops: list[ir.Axis]
    body: ir.Body
    cycles: float
    streams: bool = False


class Nest:
    """A nest is a run of independent loops directly inside each other, whose counts do not depend on each other.

    Its methods name a loop by its position `k`. The loop whose results are closest together in memory comes last.
    `program_cycles` is the whole program's time, divided by how often the nest runs.
    """

    def __init__(self, outermost: ir.Loop, local: Set[Buffer], target: Cpu, program_cycles: float) -> None:
        self._local, self._target, self._program_cycles = local, target, program_cycles
        self._loops, self._body = flatten_nest(outermost, local)
        self._extents = tuple(count.most for _, count in self._loops)
        self._shared = ir.written(self._body) - local  # what the nest writes for the code around it
        # This is for the user, in case the chosen option has no lanes. It is known once the options have been listed.
        self.why_no_lanes = ""

    def options(self, *, may_tile: bool) -> Iterator[Option]:
        """Yield every legal option, without threads. The scheduler may add those to any of them."""
        cycles = prices.estimate(self._body, self._target).overlapped
        yield Option(Choice(self._extents), self._loops, self._body, cycles)
        for k in range(len(self._loops)):
            yield from self._in_lanes(k)
        if may_tile and not any(isinstance(s, ir.Matmul) for s in ir.leaves(self._body)):
            yield from self._in_tiles()

    def _is_contiguous(self, k: int) -> bool:
        """Return whether successive trips of a loop store their results side by side."""
        variable, _ = self._loops[k]
        return result_stride(variable, self._body, self._local) == 1

    def _in_lanes(self, k: int) -> Iterator[Option]:
        """Yield the options with lanes along one loop, in which each value takes one register, then two, and so on."""
        statements = list(ir.nested(self._body))
        if any(isinstance(s, ir.Matmul) or any(store.atomic for store in s.own_stores) for s in statements):
            self.why_no_lanes = "it shares a loop with an atomic update or a matrix product"
            return
        variable, count = self._loops[k]
        itemsize = max(prices.widest_itemsize(s.nodes) for s in statements)
        width = self._target.lanes_for(count.most, itemsize)
        if width * itemsize < _NARROWEST_VECTOR_BYTES:
            self.why_no_lanes = self.why_no_lanes or f"its axis of {count.most} is too short"
            return
        staged = reduce_conditions(stage_inputs(self._body, variable))
        local = {*self._local, *ir.written(staged)} - self._shared
        lines = size_in_lines(staged)
        has_loop = ir.has_loop(self._body)
        copy_share = tuning.COST_PER_LINE * min(lines, tuning.MAX_PRICED_LINES)
        # A loop may gain several times from more registers, which must not depend on a guess of the rest's time.
        copy_cycles = 0 if has_loop else copy_share * self._program_cycles
        least_cycles = math.inf  # of the whole nest, in the options so far
        # More registers give the core independent work while it waits for a result, as it must most of all in a loop.
        for registers in tuning.LANE_REGISTERS_IN_LOOP if has_loop else tuning.LANE_REGISTERS:
            split = Split(k, width * registers)
            is_half_idle = split.size // 2 >= count.most
            is_too_long = lines * registers > tuning.MAX_LANE_LINES
            cannot_repay = (registers - 1) * copy_cycles > tuning.MOST_REGISTER_GAIN * least_cycles
            if registers > 1 and (is_half_idle or is_too_long or cannot_repay):
                break
            lane = expr.lane_counter(Lanes(split.size, width, itemsize))
            loops, trips, body = _split_loop(self._loops, split, lane, staged)
            divergence = Divergence(body, lane, local)
            extents = [term for s in ir.nested(body) for _, extent in s.all_axes for term in extent.terms]
            bytes_per_lane = sum(x.nbytes for x in divergence.varying if isinstance(x, Buffer))
            if divergence.differs(extents):
                self.why_no_lanes = "the length of an axis differs within the batch"
                return
            if bytes_per_lane * split.size > tuning.MAX_LANE_BYTES:
                self.why_no_lanes = self.why_no_lanes or "each element of the batch needs too much memory"
                return
            self.why_no_lanes = "they were estimated to be slower"
            time = prices.estimate(body, self._target, prices.InLanes(lane, divergence, local))
            tasks = max(nest_trips(loops), 1)
            cycles = (time.overlapped + 1) * (1 + copy_share * registers) + (registers - 1) * copy_cycles / tasks
            least_cycles = min(least_cycles, tasks * cycles)
            over_lanes = ir.Loop(lane, trips, body, independent=True)
            is_masked = bool(trips.terms)
            masking = tuning.MASKING if is_masked else 1
            yield Option(Choice(self._extents, split), loops, [over_lanes], cycles * masking)
            if is_masked and lines <= tuning.MAX_PEELED_LINES:
                cycles += registers * copy_cycles / tasks
                yield Option(Choice(self._extents, split, peels=True), loops, _peeled(over_lanes, local), cycles)

    def _in_tiles(self) -> Iterator[Option]:
        tilings = (tuple(map(self._evened, limits)) for limits in self._largest_tiles())
        return filter(None, map(self._tiled, dict.fromkeys(tilings)))

    def _largest_tiles(self) -> Iterator[list[Split]]:
        """Yield each kind of tile that might pay, as the most trips that it takes of one loop or of two."""
        last = len(self._loops) - 1
        variable, _ = self._loops[last]
        divergence = Divergence(self._body, variable, self._local)
        if any(s.all_axes and divergence.is_uniform(s) for s in ir.leaves(self._body)):
            yield [Split(last, tuning.SHARING_ROWS)]  # what all trips have in common is then done once for each tile
        if self._is_contiguous(last) and any(isinstance(s, ir.Loop) for s in self._body):
            yield [Split(last, tuning.STREAMED_ROW)]  # the inner loop then runs along rows, and not down a column
        if has_product(self._body):
            for k in range(max(last - 1, 0), last + 1):
                yield from ([Split(k, rows)] for rows, _ in tuning.PRODUCT_TILES)
                if self._extents[k] <= tuning.FEW_PRODUCT_ROWS * self._target.cores:
                    yield [Split(k, tuning.FEW_PRODUCT_ROWS)]
            if last > 0:
                yield from ([Split(last - 1, rows), Split(last, columns)] for rows, columns in tuning.PRODUCT_TILES)
                # A layer's gradient has few rows and a long sum, and would otherwise be one tile, for one core.
                rows, columns = tuning.PRODUCT_TILES[0]
                rows_per_core = math.ceil(self._extents[last - 1] / self._target.cores)
                is_long = nest_trips(self._loops) * work(self._body) > tuning.WORK_FOR_THREADS
                if is_long and PRODUCT_ROWS <= rows_per_core < rows:
                    yield [Split(last - 1, rows_per_core), Split(last, columns)]

    def _evened(self, limit: Split) -> Split:
        """Return a split into tiles of about equal size, which is a multiple of the micro-kernels' block."""
        extent = self._extents[limit.loop]
        if extent == 0:
            return Split(limit.loop, 0)
        numbers_rows = limit.size % PRODUCT_ROWS == 0 and not self._is_contiguous(limit.loop)
        block = PRODUCT_ROWS if numbers_rows else min(limit.size, tuning.TILE_COLUMN_BLOCK)
        tiles = math.ceil(extent / limit.size)
        return Split(limit.loop, min(math.ceil(extent / tiles / block) * block, extent))

    def _tiled(self, splits: tuple[Split, ...]) -> Option | None:
        """Return the option with these tiles, or None if one of the splits cannot become an axis."""
        loops, body = self._loops, self._body
        for split in reversed(splits):
            if split.size < 2:
                return None
            inner = expr.counter(split.size)
            loops, trips, body = _split_loop(loops, split, inner, body)
            local = ir.written(body) - self._shared
            if (widened := as_axis(inner, trips, body, local, is_last=self._is_contiguous(split.loop))) is None:
                return None
            body = widened
        body = with_matmuls(body, ir.written(body) - self._shared)
        cycles = prices.estimate(body, self._target).busy
        _, most_product_columns = tuning.PRODUCT_TILES[-1]
        streams = splits[-1].size > most_product_columns
        return Option(Choice(self._extents, tiles=splits), loops, body, cycles, streams=streams)


def _split_loop(loops: list[ir.Axis], split: Split, inner: Expr, body: ir.Body) -> tuple[list[ir.Axis], Index, ir.Body]:
    """Split one loop of a nest into groups, within which `inner` numbers the trips.

    Return the nest's loops with a loop over the groups in its place, the number of trips in a group, and the new body.
    """
    variable, count = loops[split.loop]
    groups, _ = (count + split.size - 1).divmod(split.size)
    group = expr.counter(groups.most)
    first = Index.of(group) * split.size
    all_are_full = all(factor % split.size == 0 for factor in (count.constant, *count.terms.values()))
    trips = Index(split.size) if all_are_full else (count - first).clamp(0, split.size)
    new_loops = [*loops[: split.loop], (group, groups), *loops[split.loop + 1 :]]
    return new_loops, trips, Rewriter({variable: first + Index(0, {inner: 1})}).body(body)


def _peeled(masked: ir.Loop, local: Set[Buffer]) -> ir.Body:
    """Return a branch that runs a copy of a loop over lanes if its group is full, and the masked loop otherwise."""
    assert masked.count is not None
    lane = masked.variable
    is_full = compare("le", lane.data.count, masked.count)
    full = ir.Loop(lane, Index(lane.data.count), fresh_copy(masked.body, local), independent=True)
    return [ir.If(is_full, [full]), ir.If(negated(is_full), [masked])]
