"""A GPU's prices for the counts of analysis/cost.py: how long a launch takes, for each size of team.

Work is counted in the instructions that one thread issues. A warp issues one every few cycles, unless so many warps
are running that they queue for the schedulers.
"""

import math
from collections.abc import Sequence, Set

from .. import ir, tuning
from ..analysis.cost import bytes_moved, executions, instructions, nest_trips, trips
from ..ir import Access, Buffer, Expr
from ..passes.scalars import is_short

WARP = 32  # threads


def team_sizes(body: ir.Body) -> list[int]:
    """Return the numbers of threads that are worth trying for one trip."""
    loops = (s for s in ir.nested(body) if isinstance(s, ir.Loop) and s.independent)
    widest = max([1, *(s.points for s in ir.leaves(body)), *(trips(s.count) for s in loops)])
    least = min(widest / tuning.POINTS_PER_THREAD, tuning.TEAM_SIZES[-1])
    # One that is too small for the widest statement may suit a long loop beside it.
    suits = lambda size: least <= size < 2 * widest or (size == WARP and _has_loop(body))
    return [1, *filter(suits, tuning.TEAM_SIZES)]


def _has_loop(body: ir.Body) -> bool:
    return any(isinstance(s, ir.Loop) and not s.independent for s in ir.nested(body))


def seconds(loops: Sequence[ir.Axis], body: ir.Body, size: int) -> float:
    """Return the time that teams of `size` threads take to issue the instructions of all trips."""
    issued = _alone(body, loops[-1][0] if loops else None) if size == 1 else _together(body, size)
    cycles = max(tuning.WARP_LATENCY + tuning.CROWDING * size, nest_trips(loops) * size / WARP / tuning.SCHEDULERS)
    return issued * cycles / tuning.GPU_CYCLES_PER_SECOND


def memory_seconds(loops: Sequence[ir.Axis], body: ir.Body, local: Set[Buffer]) -> float:
    """Return the time that it takes to read or write once what the launch touches of the arrays in global memory."""
    moved = bytes_moved(body, nest_trips(loops))
    return sum(min(moved[x], x.nbytes) for x in moved if x not in local) / tuning.GPU_BYTES_PER_SECOND


def stretches(access: Access, moving: Expr | None) -> int:
    """Over how many times the least memory a warp's access is spread, if its threads differ by one in `moving`."""
    stride = access.stride(moving)
    return tuning.GATHERED_STRETCHES if stride is None else min(max(abs(stride), 1), WARP)


def adjacent_last(axes: Sequence[ir.Axis], s: ir.Statement) -> list[ir.Axis]:
    """Order the axes as memory has them, in the first array along which they all move. Stores come first."""
    for access in reversed(s.accesses):
        strides = access.offset.terms
        if all(variable in strides for variable, _ in axes):
            return sorted(axes, key=lambda axis: -abs(strides[axis[0]]))
    return list(axes)


def _of_one_point(s: ir.Statement, moving: Expr | None, size: int = WARP) -> float:
    arithmetic = sum(instructions(x, tuning.GPU_INSTRUCTIONS) for x in s.nodes)
    # A small array stays in registers, and so does what has no index.
    in_memory = (access for access in s.accesses if access.buffer.size > WARP)
    # The teams of a warp each touch their own row of an array, in a different place.
    rows = lambda access: 1 if access.offset.variables <= s.defines else WARP // size
    return 1 + arithmetic + tuning.GPU_ACCESS * sum(max(stretches(x, moving), rows(x)) for x in in_memory)


def _alone(body: ir.Body, moving: Expr | None) -> float:
    """The instructions of a thread that runs all of the body."""
    once = lambda s: 1 if isinstance(s, ir.Region) else s.points * _of_one_point(s, moving)
    return float(sum(times * once(s) for s, times in executions(body)))


def _together(body: ir.Body, size: int) -> float:
    """The instructions of each thread in a team that runs the body."""
    total = 0.0
    for s in body:
        if isinstance(s, ir.Loop):
            total += min(trips(s.count) * (1 + _together(s.body, size)), _with_shared_trips(s, size))
        elif isinstance(s, ir.If):
            total += 1 + _together(s.body, size)
        elif not s.all_axes or is_short(s, in_lanes=False) or (isinstance(s, ir.Map) and s.ordered):
            total += _alone([s], None) + (tuning.BARRIER if any(buffer.size > WARP for buffer in s.writes) else 0)
        elif isinstance(s, ir.Reduce):
            total += tuning.BARRIER + min(_in_groups(s, size, width) for width in _group_widths(size))
        else:
            moving = adjacent_last(s.all_axes, s)[-1][0]
            total += tuning.BARRIER + math.ceil(s.points / size) * _of_one_point(s, moving, size)
    return total


def _with_shared_trips(loop: ir.Loop, size: int) -> float:
    # A thread that failed alone would leave the others waiting at the next barrier.
    if not loop.independent or ir.has_check(loop.body):
        return math.inf
    count = trips(loop.count)
    while len(loop.body) == 1 and isinstance(inner := loop.body[0], ir.Loop) and inner.independent:
        count, loop = count * trips(inner.count), inner
    return tuning.BARRIER + math.ceil(count / size) * _alone(loop.body, loop.variable)


def shares_trips(loop: ir.Loop, size: int) -> bool:
    """Whether the threads of a team each take some of the trips. Otherwise they run each trip together."""
    shared = _with_shared_trips(loop, size)
    return shared < math.inf and shared <= trips(loop.count) * (1 + _together(loop.body, size))


def _group_widths(size: int) -> list[int]:
    return [*(1 << k for k in range(WARP.bit_length()) if 1 << k < size), size]


def _in_groups(s: ir.Reduce, size: int, width: int) -> float:
    results = math.prod(extent.most for _, extent in s.axes)
    moving = adjacent_last(s.inner if width > 1 or not s.axes else s.axes, s)[-1:]
    adding = math.ceil(s.points / max(results, 1) / width) * _of_one_point(s, moving[0][0] if moving else None, size)
    folding = tuning.SHUFFLE * math.log2(width) + (2 * tuning.BARRIER if width > WARP else 0)
    return math.ceil(results / (size // width)) * (adding + folding)


def threads_per_result(s: ir.Reduce, size: int) -> int:
    """How many of a team's threads work on each result of a reduction."""
    return min(_group_widths(size), key=lambda width: _in_groups(s, size, width))
