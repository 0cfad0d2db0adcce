"""Makes a kernel of a launch: gives each trip a team of threads, sizes the grid, and places the temporaries.

This is the launch of `-x`:

    each i < 1048576
      out[i] <- neg(in[i])

In its kernel, `i` numbers the teams of the grid, and `j` the threads of a team. A team is one thread here, and takes
four trips, because the trips are short and there are more of them than the GPU can run at once:

    each i < 262144
      each j < 1
        loop k < 4
          out[k*262144 + i] <- neg(in[k*262144 + i])

A thread's own arrays go on its stack. Those that do not fit go to *scratch*, which is global memory that the caller
provides. The grid is not allowed to grow beyond what GPU_SCRATCH_BYTES can serve; its teams take more turns instead.
"""

import math
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from .. import ir, tuning
from ..analysis.cost import executions, nest_trips
from ..ir import Access, Buffer, Expr, Index, Rewriter, expr
from ..ir.remarks import Kind, Remark, Work
from ..ir.schedule import Choice, chooser
from ..passes.allocation import aligned
from ..passes.buffers import Arena, find_cells
from ..passes.conditions import reduce_conditions
from ..passes.dead_code import remove_dead_code
from ..passes.invariants import hoist_invariants
from ..passes.scalars import to_scalars
from . import prices
from .launches import Launch
from .sharing import count_points, share_out
from .teams import FOLDING_BYTES, SHARED_BYTES, TeamCode, for_a_team
from .threads import for_one_thread


class Placement(NamedTuple):
    """The team with some number has its copy of a temporary at `offset + number * stride` bytes."""

    offset: int
    stride: int = 0


@dataclass(frozen=True)
class Kernel:
    """Each thread runs `body`. In it, `team` numbers the teams of the grid, and `member` the threads of a team."""

    body: ir.Body
    team: Expr
    member: Expr
    team_size: int
    blocks: int
    threads: int  # in each block
    private: Set[Buffer]  # in a thread's registers or on its stack
    shared: Mapping[Buffer, Placement]  # in shared memory, by the team's number within its block
    shared_bytes: int
    scratch: Mapping[Buffer, Placement]  # in global memory, by the team's number within the grid
    scratch_bytes: int

    @property
    def as_loops(self) -> ir.Body:
        """Return the body inside loops over the teams and their threads, for the printer and the analyses."""
        teams = Index(self.blocks * self.threads // self.team_size)
        return ir.in_loops([(self.team, teams), (self.member, Index(self.team_size))], self.body, independent=True)


def choose_team(launch: Launch) -> tuple[Choice, float]:
    """Return how many threads run each trip, and the seconds that the launch should then take."""
    extents = tuple(count.most for _, count in launch.loops)
    body = reduce_conditions(launch.body)
    times = {
        Choice(extents, team=size): prices.compute_seconds(launch.loops, body, size) for size in prices.team_sizes(body)
    }
    choice = chooser.get()(sorted(times, key=times.__getitem__))
    return choice, tuning.LAUNCH_SECONDS + max(times[choice], prices.memory_seconds(launch.loops, body, launch.local))


def launch_work(launch: Launch, choice: Choice) -> Iterator[Work]:
    """Yield the work of each statement of a launch, with a remark that tells the user how the launch runs."""
    remark = Remark(Kind.GENERATED, f"a launch over {choice}" if choice.extents else f"a launch that runs {choice}")
    for s, times in executions(launch.body, nest_trips(launch.loops)):
        yield from (Work(location, remark, times * s.points) for location in s.locations)


def to_kernel(launch: Launch, team_size: int) -> Kernel:
    """Return the kernel in which a team of `team_size` threads runs each trip of a launch."""
    prologue = for_one_thread(reduce_conditions(launch.prologue))
    results = ir.written(launch.body) - launch.local
    body = _simplify(launch.body, results, team_size)
    member = expr.counter(team_size)
    if team_size == 1:
        code = TeamCode(for_one_thread(body), Arena(), Arena())
    else:
        code = for_a_team(body, ir.written(body) - results, member, team_size)

    per_thread = [*prologue, *code.body]
    private = ir.written(per_thread).difference(results, code.shared.offsets, code.overflow.offsets)
    spilled = _too_large_for_the_stack(per_thread, private)
    trips = count_points(launch.loops)
    blocks, teams_per_block = _grid(trips, code, team_size, sum(buffer.nbytes for buffer in spilled))
    teams = blocks * teams_per_block
    team = expr.counter(teams)
    trip = list(code.body)
    if team_size > 1 and teams < trips.most:  # a team's next trip reuses the temporaries of its last one
        trip.append(ir.Barrier(location=launch.body[0].location))
    body = [*prologue, *share_out(launch.loops, trip, Index.of(team), teams)]

    scratch = {x: Placement(offset, code.overflow.nbytes) for x, offset in code.overflow.offsets.items()}
    scratch_bytes = teams * code.overflow.nbytes
    if spilled:
        thread = Index.of(team) * team_size + Index.of(member)
        body, interleaved = _interleave(body, spilled, thread, teams * team_size)
        for buffer in interleaved:
            scratch[buffer] = Placement(scratch_bytes)
            scratch_bytes += aligned(buffer.nbytes)
    folding_bytes = FOLDING_BYTES if team_size > prices.WARP else 0
    return Kernel(
        body,
        team,
        member,
        team_size,
        blocks,
        threads=teams_per_block * team_size,
        private=private.difference(spilled),
        shared={x: Placement(folding_bytes + offset, code.shared.nbytes) for x, offset in code.shared.offsets.items()},
        shared_bytes=folding_bytes + teams_per_block * code.shared.nbytes,
        scratch=scratch,
        scratch_bytes=scratch_bytes,
    )


def _simplify(trip: ir.Body, results: Set[Buffer], team_size: int) -> ir.Body:
    """Run the passes that find more to do in a single trip, whose temporaries are small."""
    body = reduce_conditions(trip)
    body = hoist_invariants(body, ir.written(body) - results)
    # Threads that each run their own trip are like the lanes of a vector, so longer axes are worth unrolling.
    body = to_scalars(body, ir.written(body) - results, in_lanes=team_size == 1)
    return remove_dead_code(body, results)


def _grid(trips: Index, code: TeamCode, team_size: int, spilled_bytes: int) -> tuple[int, int]:
    """Return the number of blocks, and of teams in each. If the teams are fewer than the trips, they take turns.

    Each thread needs `spilled_bytes` of scratch.
    """
    # If the number of trips depends on the data, its bound may be huge, so the grid only fills the GPU once.
    teams = min(trips.most, tuning.RESIDENT_THREADS // team_size) if trips.terms else trips.constant
    teams = max(teams, 1)
    has_short_trips = team_size == 1 and not ir.has_loop(code.body)
    if has_short_trips and teams >= tuning.MIN_WAVES * tuning.RESIDENT_THREADS:
        teams = math.ceil(teams / tuning.SHORT_TRIPS_PER_THREAD)
    teams_per_block = 1
    if team_size <= prices.WARP:
        fills_the_gpu = teams * team_size >= tuning.BLOCK_OF_TEAMS * tuning.MULTIPROCESSORS
        threads = tuning.BLOCK_OF_TEAMS if fills_the_gpu else prices.WARP
        teams_per_block = min(threads // team_size, teams, SHARED_BYTES // max(code.shared.nbytes, 1))
    scratch_per_block = teams_per_block * (code.overflow.nbytes + team_size * spilled_bytes)
    most_blocks = max(tuning.GPU_SCRATCH_BYTES // max(scratch_per_block, 1), tuning.MULTIPROCESSORS)
    return min(math.ceil(teams / teams_per_block), most_blocks), teams_per_block


def _too_large_for_the_stack(body: ir.Body, private: Set[Buffer]) -> list[Buffer]:
    """Return the private arrays that are left over when the smallest ones have filled a thread's stack."""
    arrays = sorted(expr.sorted_buffers(private - find_cells(body, private).keys()), key=lambda buffer: buffer.nbytes)
    room = tuning.GPU_STACK_BYTES
    while arrays and arrays[0].nbytes <= room:
        room -= arrays.pop(0).nbytes
    return arrays


def _interleave(body: ir.Body, arrays: Sequence[Buffer], thread: Index, threads: int) -> tuple[ir.Body, list[Buffer]]:
    """Replace each private array by a buffer that holds all threads' copies. Return the body and those buffers.

    The threads' axis comes last, so that adjacent threads touch adjacent elements.
    """
    widened = {x: x.reshaped((*x.shape, threads)) for x in arrays}

    def redirect(access: Access) -> Access:
        return Access(widened[access.buffer], (*access.point, thread)) if access.buffer in widened else access

    return Rewriter({}, redirect).body(body), list(widened.values())
