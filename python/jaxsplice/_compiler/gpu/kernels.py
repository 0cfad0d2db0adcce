"""Makes a kernel of a launch: gives each trip a thread or a block, sizes the grid, and places the temporaries."""

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import NamedTuple

from .. import ir
from ..cpp.memory import ALIGNMENT, Arena, find_cells
from ..ir import expr
from ..ir.expr import Access, Buffer, Expr, Index
from ..ir.rewrite import Rewriter
from ..scheduling.choices import Choice, chooser
from ..scheduling.options import without_tests_over_axes
from ..simplifying.dead_code import remove_dead_code
from ..simplifying.invariants import hoist_invariants
from ..simplifying.scalars import to_scalars
from . import cost
from .blocks import FOLDING_BYTES, BlockCode, for_a_block
from .launches import Launch
from .sharing import count_points, share_out
from .threads import for_one_thread

# CUDA sets a thread's stack aside for every thread that the GPU could hold, outside XLA's memory.
_STACK_BYTES = 2048
# A grid is cut down until its temporaries take no more than this, but it keeps a block for each multiprocessor.
_SCRATCH_BYTES, _MULTIPROCESSORS = 1 << 30, 132
_RESIDENT_THREADS = _MULTIPROCESSORS * 2048
_BLOCK_OF_TRIPS = 128  # threads, when each has a trip of its own and there are enough to fill the GPU
# A thread takes this many short trips, so that enough loads are in flight to keep the memory busy.
_SHORT_TRIPS_PER_THREAD = 4


class Stretch(NamedTuple):
    """Where a temporary is in the kernel's scratch: at `offset + block * stride` bytes."""

    offset: int
    stride: int = 0


@dataclass(frozen=True)
class Kernel:
    """Each thread runs `body`, with the variables `block` and `thread` set to its place."""

    body: ir.Body
    block: Expr
    blocks: int
    thread: Expr
    threads: int
    private: Set[Buffer]  # in a thread's registers or on its stack
    shared: Mapping[Buffer, int]  # offsets in shared memory
    shared_bytes: int
    scratch: Mapping[Buffer, Stretch]
    scratch_bytes: int

    @property
    def as_loops(self) -> ir.Body:
        return ir.in_loops([(self.block, Index(self.blocks)), (self.thread, Index(self.threads))], self.body, True)


def choose(launch: Launch) -> tuple[Choice, float]:
    """Return how many threads run each trip, and the seconds that the launch should then take."""
    extents = tuple(count.most for _, count in launch.loops)
    body = without_tests_over_axes(launch.body)
    times = {Choice(extents, team=size): cost.seconds(launch.loops, body, size) for size in cost.block_sizes(body)}
    choice = chooser.get()(sorted(times, key=times.__getitem__))
    return choice, times[choice]


def to_kernel(launch: Launch, team: int) -> Kernel:
    """`team` threads run each trip."""
    prologue = for_one_thread(without_tests_over_axes(launch.prologue))
    outside = {x for s in launch.body for x in s.writes} - launch.local
    temporaries = lambda body: {x for s in body for x in s.writes} - outside
    body = hoist_invariants(without_tests_over_axes(launch.body), temporaries(launch.body))
    body = remove_dead_code(to_scalars(body, temporaries(body), in_lanes=team == 1), outside)

    total = count_points(launch.loops)
    # If only the data tells how many trips there are, a grid that fills the GPU takes turns.
    trips = min(total.most, _RESIDENT_THREADS // team) if total.terms else total.constant
    if team == 1:
        threads = _BLOCK_OF_TRIPS if trips >= _BLOCK_OF_TRIPS * _MULTIPROCESSORS else min(max(trips, 1), cost.WARP)
        thread = expr.counter(threads)
        code = BlockCode(for_one_thread(body), Arena(), Arena())
        is_short = not any(isinstance(s, ir.Loop) for s in ir.nested(code.body))
        per_thread = _SHORT_TRIPS_PER_THREAD if is_short and trips >= 2 * _RESIDENT_THREADS else 1
        blocks = math.ceil(trips / threads / per_thread)
    else:
        threads, blocks, thread = team, trips, expr.counter(team)
        code = for_a_block(body, temporaries(body), thread, team)

    private = temporaries([*prologue, *code.body]).difference(code.shared.offsets, code.overflow.offsets)
    large = _too_large_for_the_stack([*prologue, *code.body], private)
    bytes_per_block = code.overflow.nbytes + threads * sum(buffer.nbytes for buffer in large)
    blocks = max(min(blocks, max(_SCRATCH_BYTES // max(bytes_per_block, 1), _MULTIPROCESSORS), 2**31 - 1), 1)
    block = expr.counter(blocks)
    place = Index.of(block) * threads + Index.of(thread)
    if team == 1:
        body = share_out(launch.loops, code.body, place, blocks * threads)
    else:
        between_trips = [ir.Barrier()] if blocks < total.most else []  # the next one uses the same temporaries
        body = share_out(launch.loops, [*code.body, *between_trips], Index.of(block), blocks)

    # With the threads' axis last, adjacent threads touch adjacent elements.
    homes = {x: x.reshaped((*x.shape, blocks * threads)) for x in large}
    to_home = lambda x: Access(homes[x.buffer], (*x.point, place)) if x.buffer in homes else x
    body = Rewriter({}, to_home).body([*prologue, *body]) if homes else [*prologue, *body]
    scratch = {x: Stretch(offset, code.overflow.nbytes) for x, offset in code.overflow.offsets.items()}
    scratch_bytes = blocks * code.overflow.nbytes
    for home in homes.values():
        scratch[home] = Stretch(scratch_bytes)
        scratch_bytes += math.ceil(home.nbytes / ALIGNMENT) * ALIGNMENT
    shared = {x: FOLDING_BYTES + offset for x, offset in code.shared.offsets.items()}
    shared_bytes = FOLDING_BYTES + code.shared.nbytes if team > 1 else 0
    return Kernel(body, block, blocks, thread, threads, private - {*large}, shared, shared_bytes, scratch, scratch_bytes)


def _too_large_for_the_stack(body: ir.Body, private: Set[Buffer]) -> list[Buffer]:
    """Return the arrays that are left when the smallest have filled it."""
    arrays = sorted(expr.in_order(private - find_cells(body, private).keys()), key=lambda buffer: buffer.nbytes)
    room = _STACK_BYTES
    while arrays and arrays[0].nbytes <= room:
        room -= arrays.pop(0).nbytes
    return arrays
