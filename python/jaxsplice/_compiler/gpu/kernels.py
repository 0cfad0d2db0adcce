"""Makes a kernel of a launch: gives each trip a team of threads, sizes the grid, and places the temporaries."""

import math
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import NamedTuple

from .. import ir, tuning
from ..ir import Access, Buffer, Expr, Index, Rewriter, expr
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


class Stretch(NamedTuple):
    """Where a temporary is for the team with some number: at `offset + number * stride` bytes."""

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
    threads: int  # of a block
    private: Set[Buffer]  # in a thread's registers or on its stack
    shared: Mapping[Buffer, Stretch]  # by the team's number within its block
    shared_bytes: int
    scratch: Mapping[Buffer, Stretch]
    scratch_bytes: int

    @property
    def as_loops(self) -> ir.Body:
        teams = Index(self.blocks * self.threads // self.team_size)
        return ir.in_loops([(self.team, teams), (self.member, Index(self.team_size))], self.body, independent=True)


def choose(launch: Launch) -> tuple[Choice, float]:
    """Return how many threads run each trip, and the seconds that the launch should then take."""
    extents = tuple(count.most for _, count in launch.loops)
    body = reduce_conditions(launch.body)
    times = {Choice(extents, team=size): prices.seconds(launch.loops, body, size) for size in prices.team_sizes(body)}
    choice = chooser.get()(sorted(times, key=times.__getitem__))
    return choice, tuning.LAUNCH_SECONDS + max(times[choice], prices.memory_seconds(launch.loops, body, launch.local))


def to_kernel(launch: Launch, team_size: int) -> Kernel:
    prologue = for_one_thread(reduce_conditions(launch.prologue))
    outside = ir.written(launch.body) - launch.local
    temporaries = lambda body: ir.written(body) - outside
    body = reduce_conditions(launch.body)
    body = hoist_invariants(body, temporaries(body))
    body = remove_dead_code(to_scalars(body, temporaries(body), in_lanes=team_size == 1), outside)
    member = expr.counter(team_size)
    if team_size == 1:
        code = TeamCode(for_one_thread(body), Arena(), Arena())
    else:
        code = for_a_team(body, temporaries(body), member, team_size)

    private = temporaries([*prologue, *code.body]).difference(code.shared.offsets, code.overflow.offsets)
    large = _too_large_for_the_stack([*prologue, *code.body], private)
    trips = count_points(launch.loops)
    blocks, per_block = _grid(trips, code, team_size, sum(buffer.nbytes for buffer in large))
    team = expr.counter(teams := blocks * per_block)
    between_trips: ir.Body = []
    if team_size > 1 and teams < trips.most:  # one team's trips share their temporaries
        between_trips.append(ir.Barrier(location=launch.body[0].location))
    body = [*prologue, *share_out(launch.loops, [*code.body, *between_trips], Index.of(team), teams)]

    # With the threads' axis last, adjacent threads touch adjacent elements.
    homes, thread = {x: x.reshaped((*x.shape, teams * team_size)) for x in large}, Index.of(team) * team_size
    to_home = lambda x: Access(homes[x.buffer], (*x.point, thread + Index.of(member))) if x.buffer in homes else x
    scratch = {x: Stretch(offset, code.overflow.nbytes) for x, offset in code.overflow.offsets.items()}
    scratch_bytes = teams * code.overflow.nbytes
    for home in homes.values():
        scratch[home] = Stretch(scratch_bytes)
        scratch_bytes += aligned(home.nbytes)
    folding = FOLDING_BYTES if team_size > prices.WARP else 0
    return Kernel(
        Rewriter({}, to_home).body(body) if homes else body,
        team,
        member,
        team_size,
        blocks,
        threads=per_block * team_size,
        private=private.difference(large),
        shared={x: Stretch(folding + offset, code.shared.nbytes) for x, offset in code.shared.offsets.items()},
        shared_bytes=folding + per_block * code.shared.nbytes,
        scratch=scratch,
        scratch_bytes=scratch_bytes,
    )


def _grid(trips: Index, code: TeamCode, team_size: int, bytes_per_thread: int) -> tuple[int, int]:
    """Return the number of blocks, and of teams in each. If those are fewer than the trips, they take turns."""
    teams = max(min(trips.most, tuning.RESIDENT_THREADS // team_size) if trips.terms else trips.constant, 1)
    is_short = team_size == 1 and not ir.has_loop(code.body)
    if is_short and teams >= 2 * tuning.RESIDENT_THREADS:
        teams = math.ceil(teams / tuning.SHORT_TRIPS_PER_THREAD)
    per_block = 1
    if team_size <= prices.WARP:
        fills_the_gpu = teams * team_size >= tuning.BLOCK_OF_TEAMS * tuning.MULTIPROCESSORS
        threads = tuning.BLOCK_OF_TEAMS if fills_the_gpu else prices.WARP
        per_block = min(threads // team_size, teams, SHARED_BYTES // max(code.shared.nbytes, 1))
    bytes_per_block = per_block * (code.overflow.nbytes + team_size * bytes_per_thread)
    affordable = max(tuning.GPU_SCRATCH_BYTES // max(bytes_per_block, 1), tuning.MULTIPROCESSORS)
    return min(math.ceil(teams / per_block), affordable), per_block


def _too_large_for_the_stack(body: ir.Body, private: Set[Buffer]) -> list[Buffer]:
    """Return the arrays that are left when the smallest have filled it."""
    arrays = sorted(expr.in_order(private - find_cells(body, private).keys()), key=lambda buffer: buffer.nbytes)
    room = tuning.GPU_STACK_BYTES
    while arrays and arrays[0].nbytes <= room:
        room -= arrays.pop(0).nbytes
    return arrays
