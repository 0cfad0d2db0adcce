"""Estimates how long a launch takes, to choose the size of the team for each trip, and between generated code and XLA.

Work is counted in the instructions that one thread issues. A warp issues one every few cycles, unless so many warps
are running that they queue for the schedulers. The figures are rounded from an H100's.
"""

import math
from collections.abc import Sequence, Set

from .. import ir
from ..axes.loops import trips
from ..ir.algebra import MATH
from ..ir.expr import Access, Buffer, Expr
from ..simplifying.scalars import is_short

WARP = 32  # threads
LAUNCH_SECONDS = 2.5e-6
CYCLES_PER_SECOND = 1.7e9
SCHEDULERS = 528  # each issues one instruction of one warp in a cycle
BYTES_PER_SECOND = 2.5e12
_LATENCY = 4  # cycles from one instruction of a warp to its next
_CROWDING = 1 / 192  # further cycles, for each thread of a team: its warps share one multiprocessor, and wait together
_ACCESS = 4  # instructions' worth, for each 128 bytes that a warp's load or store is spread over
_GATHERED = 16  # such stretches, if the addresses follow no pattern
_BARRIER, _SHUFFLE = 10, 4  # instructions' worth
_INSTRUCTIONS = {**MATH, "div": 8, "rem": 12, "sqrt": 8, "const": 0, "var": 0, "load": 0, "unrounded_mul": 0}
_POINTS_PER_THREAD = 8  # of a team's widest statement, which is as many as stay in registers with ease
_TEAMS = (8, 16, 32, 64, 128, 256, 512, 1024)  # threads; a shorter axis is unrolled


def team_sizes(body: ir.Body) -> list[int]:
    """Return the numbers of threads that are worth trying for one trip."""
    loops = (s for s in ir.nested(body) if isinstance(s, ir.Loop) and s.independent)
    widest = max([1, *(s.points for s in ir.leaves(body)), *map(trips, loops)])
    least = min(widest / _POINTS_PER_THREAD, _TEAMS[-1])
    # One that is too small for the widest statement may suit a long loop beside it.
    return [1, *(size for size in _TEAMS if least <= size < 2 * widest or (size == WARP and _has_loop(body)))]


def _has_loop(body: ir.Body) -> bool:
    return any(isinstance(s, ir.Loop) and not s.independent for s in ir.nested(body))


def _count(loops: Sequence[ir.Axis]) -> int:
    return math.prod(trips(ir.Loop(*axis, [])) for axis in loops)


def seconds(loops: Sequence[ir.Axis], body: ir.Body, size: int) -> float:
    """Return the time that teams of `size` threads take to issue the instructions of all trips."""
    instructions = _alone(body, loops[-1][0] if loops else None) if size == 1 else _together(body, size)
    cycles = max(_LATENCY + _CROWDING * size, _count(loops) * size / WARP / SCHEDULERS)
    return instructions * cycles / CYCLES_PER_SECOND


def memory_seconds(loops: Sequence[ir.Axis], body: ir.Body, local: Set[Buffer]) -> float:
    """Return the time that it takes to read or write once what the launch touches of the arrays in global memory."""
    touched: dict[Buffer, float] = {}

    def visit(block: ir.Body, times: int) -> None:
        for s in block:
            for buffer in (access.buffer for access in s.accesses if access.buffer not in local):
                touched[buffer] = touched.get(buffer, 0) + times * s.points * buffer.dtype.itemsize
            if isinstance(s, ir.Region):
                visit(s.body, times * (trips(s) if isinstance(s, ir.Loop) else 1))

    visit(body, _count(loops))
    return sum(min(count, buffer.nbytes) for buffer, count in touched.items()) / BYTES_PER_SECOND


def stretches(access: Access, moving: Expr | None) -> int:
    """Over how many times the least memory a warp's access is spread, if its threads differ by one in `moving`."""
    terms = access.offset.terms
    if any(term is not moving and moving in term.variables for term in terms):
        return _GATHERED
    return min(max(abs(terms.get(moving, 0)), 1), WARP) if moving else 1


def adjacent_last(axes: Sequence[ir.Axis], s: ir.Statement) -> list[ir.Axis]:
    """Order the axes as memory has them, in the first array along which they all move. Stores come first."""
    for access in reversed(s.accesses):
        strides = access.offset.terms
        if all(variable in strides for variable, _ in axes):
            return sorted(axes, key=lambda axis: -abs(strides[axis[0]]))
    return list(axes)


def _of_one_point(s: ir.Statement, moving: Expr | None, size: int = WARP) -> float:
    arithmetic = sum(_INSTRUCTIONS.get(x.op, 1) for x in s.nodes)
    # A small array stays in registers, and so does what has no index.
    in_memory = (access for access in s.accesses if access.buffer.size > WARP)
    # The teams of a warp each touch their own row of an array, in a different place.
    rows = lambda access: 1 if access.offset.variables <= s.defines else WARP // size
    return 1 + arithmetic + sum(_ACCESS * max(stretches(access, moving), rows(access)) for access in in_memory)


def _alone(body: ir.Body, moving: Expr | None) -> float:
    """The instructions of a thread that runs all of the body."""
    total = 0.0
    for s in body:
        if isinstance(s, ir.Region):
            total += 1 + _alone(s.body, moving) * (trips(s) if isinstance(s, ir.Loop) else 1)
        else:
            total += s.points * _of_one_point(s, moving)
    return total


def _together(body: ir.Body, size: int) -> float:
    """The instructions of each thread in a team that runs the body."""
    total = 0.0
    for s in body:
        if isinstance(s, ir.Loop):
            total += min(trips(s) * (1 + _together(s.body, size)), _with_shared_trips(s, size))
        elif isinstance(s, ir.If):
            total += 1 + _together(s.body, size)
        elif not s.all_axes or is_short(s, in_lanes=False) or (isinstance(s, ir.Map) and s.ordered):
            total += _alone([s], None) + (_BARRIER if any(buffer.size > WARP for buffer in s.writes) else 0)
        elif isinstance(s, ir.Reduce):
            total += _BARRIER + min(_in_groups(s, size, width) for width in _group_widths(size))
        else:
            moving = adjacent_last(s.all_axes, s)[-1][0]
            total += _BARRIER + math.ceil(s.points / size) * _of_one_point(s, moving, size)
    return total


def _with_shared_trips(loop: ir.Loop, size: int) -> float:
    # A thread that failed alone would leave the others waiting at the next barrier.
    if not loop.independent or ir.has_check(loop.body):
        return math.inf
    count = trips(loop)
    while len(loop.body) == 1 and isinstance(inner := loop.body[0], ir.Loop) and inner.independent:
        count, loop = count * trips(inner), inner
    return _BARRIER + math.ceil(count / size) * _alone(loop.body, loop.variable)


def shares_trips(loop: ir.Loop, size: int) -> bool:
    """Whether the threads of a team each take some of the trips. Otherwise they run each trip together."""
    shared = _with_shared_trips(loop, size)
    return shared < math.inf and shared <= trips(loop) * (1 + _together(loop.body, size))


def _group_widths(size: int) -> list[int]:
    return [*(1 << k for k in range(WARP.bit_length()) if 1 << k < size), size]


def _in_groups(s: ir.Reduce, size: int, width: int) -> float:
    results = math.prod(extent.most for _, extent in s.axes)
    moving = adjacent_last(s.inner if width > 1 or not s.axes else s.axes, s)[-1:]
    adding = math.ceil(s.points / max(results, 1) / width) * _of_one_point(s, moving[0][0] if moving else None, size)
    folding = _SHUFFLE * math.log2(width) + (2 * _BARRIER if width > WARP else 0)
    return math.ceil(results / (size // width)) * (adding + folding)


def threads_per_result(s: ir.Reduce, size: int) -> int:
    """How many of a team's threads work on each result of a reduction."""
    return min(_group_widths(size), key=lambda width: _in_groups(s, size, width))
