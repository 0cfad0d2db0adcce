"""Puts a GPU's prices on the counts of analysis/cost.py, to tell how long a launch takes with each size of team.

Work is counted in the instructions that one thread issues. A warp issues one every few cycles, unless so many warps
are running that they queue for the schedulers.

The price of an access depends on how far apart the elements of a warp's threads lie. Throughout, `moving` is the
variable in which adjacent threads differ by one, or None if they all have the same variables.
"""

import math
from collections.abc import Sequence, Set

from .. import ir, tuning
from ..analysis.cost import bytes_moved, executions, instructions, nest_trips, trips
from ..ir import Access, Buffer, Expr
from ..passes.scalars import is_unrollable

WARP = 32  # threads


def team_sizes(body: ir.Body) -> list[int]:
    """Return the numbers of threads that are worth trying for one trip."""
    loops = [s for s in ir.nested(body) if isinstance(s, ir.Loop)]
    widest = max([1, *(s.points for s in ir.leaves(body)), *(trips(s.count) for s in loops if s.independent)])
    least = min(widest / tuning.POINTS_PER_THREAD, tuning.TEAM_SIZES[-1])
    # A warp that is too small for the widest statement may still suit a long loop beside that statement.
    tries_a_warp = any(not s.independent for s in loops)
    most = tuning.MAX_THREADS_PER_POINT * widest
    return [1, *(size for size in tuning.TEAM_SIZES if least <= size < most or (size == WARP and tries_a_warp))]


def compute_seconds(loops: Sequence[ir.Axis], body: ir.Body, team_size: int) -> float:
    """Return the time that the teams take to issue the instructions of all trips."""
    issued = _cost_alone(body, _last_variable(loops)) if team_size == 1 else _cost_together(body, team_size)
    latency = tuning.WARP_LATENCY + tuning.CROWDING * team_size
    warps_per_scheduler = nest_trips(loops) * team_size / WARP / tuning.SCHEDULERS
    return issued * max(latency, warps_per_scheduler) / tuning.GPU_CYCLES_PER_SECOND


def memory_seconds(loops: Sequence[ir.Axis], body: ir.Body, local: Set[Buffer]) -> float:
    """Return the time that it takes to read or write once what the launch touches of the arrays in global memory."""
    moved = bytes_moved(body, nest_trips(loops))
    return sum(min(moved[x], x.nbytes) for x in moved if x not in local) / tuning.GPU_BYTES_PER_SECOND


def shares_trips(loop: ir.Loop, team_size: int) -> bool:
    """Return whether the threads of a team each take some of the trips. Otherwise they run each trip together."""
    shared = _cost_of_shared_trips(loop, team_size)
    return shared < math.inf and shared <= _cost_of_joint_trips(loop, team_size)


def threads_per_result(s: ir.Reduce, team_size: int) -> int:
    """Return how many of a team's threads work on each result of a reduction."""
    return min(_group_widths(team_size), key=lambda width: _cost_in_groups(s, team_size, width))


def stretches(access: Access, moving: Expr | None) -> int:
    """Return how many stretches of memory a warp's access touches, where 32 adjacent elements make one stretch."""
    stride = access.stride(moving)
    return tuning.GATHERED_STRETCHES if stride is None else min(max(abs(stride), 1), WARP)


def adjacent_last(axes: Sequence[ir.Axis], s: ir.Statement) -> list[ir.Axis]:
    """Return the axes by falling stride, in the first array along which they all move. Stores are tried first."""
    for access in reversed(s.accesses):
        strides = access.offset.terms
        if all(variable in strides for variable, _ in axes):
            return sorted(axes, key=lambda axis: -abs(strides[axis[0]]))
    return list(axes)


def _last_variable(axes: Sequence[ir.Axis]) -> Expr | None:
    return axes[-1][0] if axes else None


def _cost_of_point(s: ir.Statement, moving: Expr | None, team_size: int = WARP) -> float:
    """Return the instructions that a thread issues for one point of a statement."""

    def touched(access: Access) -> int:
        # If the address depends on the trip, the teams of a warp each touch their own row, in a different place.
        rows = 1 if access.offset.variables <= s.defines else WARP // team_size
        return max(stretches(access, moving), rows)

    arithmetic = sum(instructions(x, tuning.GPU_INSTRUCTIONS) for x in s.nodes)
    # A small array stays in registers, and so does what has no index.
    in_memory = (access for access in s.accesses if access.buffer.size > WARP)
    return 1 + arithmetic + tuning.GPU_ACCESS * sum(map(touched, in_memory))


def _cost_alone(body: ir.Body, moving: Expr | None) -> float:
    """Return the instructions of a thread that runs all of the body."""

    def cost_once(s: ir.Statement) -> float:
        return 1 if isinstance(s, ir.Region) else s.points * _cost_of_point(s, moving)

    return float(sum(times * cost_once(s) for s, times in executions(body)))


def _cost_together(body: ir.Body, team_size: int) -> float:
    """Return the instructions of each thread in a team that runs the body."""
    total = 0.0
    for s in body:
        if isinstance(s, ir.Loop):
            total += min(_cost_of_joint_trips(s, team_size), _cost_of_shared_trips(s, team_size))
        elif isinstance(s, ir.If):
            total += 1 + _cost_together(s.body, team_size)
        elif not s.all_axes or is_unrollable(s, in_lanes=False) or (isinstance(s, ir.Map) and s.ordered):
            writes_memory = any(buffer.size > WARP for buffer in s.writes)
            total += _cost_alone([s], None) + (tuning.BARRIER if writes_memory else 0)
        elif isinstance(s, ir.Reduce):
            total += tuning.BARRIER + min(_cost_in_groups(s, team_size, width) for width in _group_widths(team_size))
        else:
            moving = _last_variable(adjacent_last(s.all_axes, s))
            total += tuning.BARRIER + math.ceil(s.points / team_size) * _cost_of_point(s, moving, team_size)
    return total


def _cost_of_joint_trips(loop: ir.Loop, team_size: int) -> float:
    """Return the instructions of each thread if the whole team runs every trip of a loop."""
    return trips(loop.count) * (1 + _cost_together(loop.body, team_size))


def _cost_of_shared_trips(loop: ir.Loop, team_size: int) -> float:
    """Return the instructions of each thread if it runs some of a nest's trips alone, or infinity if it may not."""
    # A thread that failed alone would leave the others waiting at the next barrier.
    if not loop.independent or ir.has_check(loop.body):
        return math.inf
    count = trips(loop.count)
    while len(loop.body) == 1 and isinstance(inner := loop.body[0], ir.Loop) and inner.independent:
        count *= trips(inner.count)
        loop = inner
    return tuning.BARRIER + math.ceil(count / team_size) * _cost_alone(loop.body, loop.variable)


def _group_widths(team_size: int) -> list[int]:
    """Return the numbers of threads that can fold one result: a power of two within a warp, or the whole team."""
    within_a_warp = (1 << k for k in range(WARP.bit_length()))
    return [*(width for width in within_a_warp if width < team_size), team_size]


def _cost_in_groups(s: ir.Reduce, team_size: int, width: int) -> float:
    """Return the instructions of each thread if a group of `width` threads works on each result of a reduction."""
    results = math.prod(extent.most for _, extent in s.axes)
    # Adjacent threads take adjacent terms, unless each thread has a result of its own.
    moving = _last_variable(adjacent_last(s.inner if width > 1 or not s.axes else s.axes, s))
    adding = math.ceil(s.points / max(results, 1) / width) * _cost_of_point(s, moving, team_size)
    folding = tuning.SHUFFLE * math.log2(width)
    if width > WARP:  # the warps then meet in shared memory, between two barriers
        folding += 2 * tuning.BARRIER
    return math.ceil(results / (team_size // width)) * (adding + folding)
