"""A CPU's prices for the counts of analysis/cost.py: how many cycles a body takes. They only rank schedules."""

import math
from collections.abc import Set
from dataclasses import dataclass
from typing import NamedTuple

from .. import ir, tuning
from ..analysis.axis_groups import free_axes
from ..analysis.cost import instructions, trips
from ..analysis.divergence import Divergence
from ..analysis.products import factors_of
from ..ir import Access, Buffer, Expr, expr
from ..target import PRODUCT_ROWS, Cpu
from .matmuls import as_matmul

_ONE_AT_A_TIME = ("lgamma", "digamma", "bessel_i1e", "sinpi", "cospi", "nextafter")


class Time(NamedTuple):
    busy: float = 0  # cycles in which the core's units are taken
    chain: float = 0  # the longest wait of one result for another

    @property
    def overlapped(self) -> float:
        """As one of many independent trips."""
        waiting = max(self.chain * min(self.busy / tuning.WINDOW, 1) - self.busy, 0)
        return self.busy + tuning.EXPOSED_WAIT * waiting


@dataclass(frozen=True)
class InLanes:
    lane: Expr
    known: Divergence
    local: Set[Buffer]

    @property
    def registers_per_value(self) -> int:
        return int(self.lane.data.count // self.lane.data.width)


def estimate(body: ir.Body, target: Cpu, lanes: InLanes | None = None, moving: Expr | None = None) -> Time:
    """`moving` counts the trips of the loop that it is the body of."""
    busy = chain = 0.0
    for s in body:
        if isinstance(s, ir.Loop):
            time = _loop(s, target, lanes)
        elif isinstance(s, ir.If) and all(isinstance(inner, ir.Check) for inner in ir.leaves(s.body)):
            time = Time(tuning.ISSUE)
        elif isinstance(s, ir.If):
            is_rare = s.condition.op == "eq" and not (lanes and lanes.known.splits(s))
            share = tuning.RARE_BRANCH if is_rare else 1
            time = Time(*(part * share for part in estimate(s.body, target, lanes, moving)))
        elif isinstance(s, ir.Matmul):
            time = Time(_matmul(s, target))
        elif isinstance(s, ir.Call):
            time = Time(_call(s) * (lanes.lane.data.count if lanes else 1))
        elif lanes and not lanes.known.is_common(s):
            time = _in_lanes(s, target, lanes, moving)
        else:
            time = _alone(s, target)
        busy, chain = busy + time.busy, chain + time.chain
    return Time(busy, chain)


def _loop(loop: ir.Loop, target: Cpu, lanes: InLanes | None) -> Time:
    trip = estimate(loop.body, target, lanes, loop.variable)
    cycles = trip.overlapped if loop.independent else max(trip)
    if lanes:
        carried = sum(buffer.size for buffer in loop.reads & loop.writes & lanes.known.varying)  # type: ignore[attr-defined]
        if carried < target.registers < (carried + 2) * lanes.registers_per_value:
            cycles *= tuning.SPILLING
        if lanes.known.splits(loop):
            cycles *= 1 + tuning.SLOWEST_LANE * math.log2(lanes.lane.data.count)
    return Time(trips(loop.count) * (cycles + 1))


def _instructions(x: Expr) -> int:
    return instructions(x, tuning.CPU_INSTRUCTIONS, tuning.HALF_INSTRUCTIONS if expr.is_half(x.dtype) else 1)


def _chain(s: ir.Statement) -> float:
    ready: dict[Expr, float] = {}
    for x in s.nodes:
        ready[x] = max((ready[arg] for arg in x.args), default=0) + math.ceil(_instructions(x) / 2) * tuning.LATENCY
    return max(ready.values(), default=0)


def _arithmetic(nodes: list[Expr], lanes: int, registers: int) -> float:
    slow = sum(x.op in _ONE_AT_A_TIME for x in nodes)
    return tuning.ISSUE * registers * sum(map(_instructions, nodes)) + slow * lanes * tuning.SCALAR_MATH_CYCLES


def _alone(s: ir.Statement, target: Cpu) -> Time:
    """A statement that may take lanes along any of its own axes."""
    if calls := as_matmul(s):
        return estimate(calls, target)
    cycles = s.points * (_arithmetic(s.nodes, 1, 1) + tuning.ISSUE * len(s.accesses))
    width = target.lanes(widest_itemsize(s.nodes))
    for axis in s.all_axes if width > 1 and not getattr(s, "ordered", False) else ():
        variable, length = axis[0], max(axis[1].most, 1)
        nodes = [x for x in s.nodes if variable in x.variables]
        used = [access for access in s.accesses if variable in access.offset.variables]
        memory = sum(tuning.ISSUE if x.stride(variable) == 1 else tuning.SCATTERED * min(width, length) for x in used)
        row = math.ceil(length / width) * (_arithmetic(nodes, width, 1) + memory)
        if axis not in free_axes(s):
            row += tuning.ACROSS
        cycles = min(cycles, s.points / length * (row + 1))
    return Time(cycles, _chain(s) + (tuning.LATENCY * tuning.ACROSS if isinstance(s, ir.Reduce) else 0))


def widest_itemsize(nodes: list[Expr]) -> int:
    """Of the values that would be in vectors. Indices take four bytes there."""
    is_index = lambda x: x.dtype == expr.INT64 and x.op in ("var", "index", "const", "convert")
    return max([4, *(x.dtype.itemsize for x in nodes if not is_index(x))])


def _in_lanes(s: ir.Statement, target: Cpu, lanes: InLanes, moving: Expr | None) -> Time:
    known, count, registers = lanes.known, lanes.lane.data.count, lanes.registers_per_value
    if isinstance(s, ir.Reduce) and s.axes and (loads := factors_of(s)):
        varying = [x for x in loads if known.differs([x])]
        if len(varying) == 1 and varying[0].data.buffer in lanes.local and s.points >= 32:
            loading = 1 + registers / PRODUCT_ROWS
            per_point = max(tuning.ISSUE * max(registers, loading), tuning.LATENCY / PRODUCT_ROWS)
            return Time(tuning.CALL + s.points * per_point)
    cycles = _arithmetic([x for x in s.nodes if known.differs([x])], count, registers) + tuning.ISSUE
    for access in s.accesses:
        if access.buffer in known.varying and not known.differs(access.terms):
            cycles += registers * _of_temporary(access.buffer.nbytes * count, access.buffer.size, target)
        elif not known.differs(access.offset.terms):
            cycles += tuning.ISSUE
        elif access.stride(lanes.lane) == 1 and not known.differs(access.offset.terms.keys() - {lanes.lane}):
            is_small = access.buffer.nbytes <= target.l1_bytes // 2
            cycles += registers * tuning.ISSUE if is_small else registers + _jump(access, moving, count)
        else:
            cycles += _scattered(access, lanes.lane) * count
    if isinstance(s, ir.Reduce):
        cycles = max(cycles, tuning.LATENCY / 2)
    return Time(s.points * cycles, _chain(s))


def _scattered(access: Access, lane: Expr) -> float:
    """Cycles for one element."""
    stride = abs(access.offset.terms.get(lane, 0)) * access.buffer.dtype.itemsize
    return tuning.FAR_APART if stride >= tuning.FAR_BYTES else tuning.SCATTERED


def _jump(access: Access, moving: Expr | None, length: int) -> float:
    """For a stretch of so many elements, of which each trip of a loop takes another."""
    stride = abs(access.offset.terms.get(moving, 0)) if moving else 0
    return tuning.JUMP if stride > length else 0


def _of_temporary(nbytes: int, size: int, target: Cpu) -> float:
    """Cycles to move a vector from or to it. A small one is in registers."""
    if size <= target.registers // 2:
        return 0
    return tuning.ISSUE if nbytes <= target.l1_bytes // 2 else 1 if nbytes <= target.l2_bytes // 2 else 2


def _call(s: ir.Call) -> float:
    """A guess, since what it calls is unknown."""
    return tuning.CALL + tuning.SCATTERED * sum(x.buffer.size for x in s.arguments)


def _matmul(s: ir.Matmul, target: Cpu) -> float:
    rows, columns, depth = (size.most for size in s.sizes)
    width = target.lanes(s.c.corner.buffer.dtype.itemsize)
    vectors = math.ceil(columns / width)
    broadcasts = tuning.BROADCAST * math.ceil(vectors / target.product_vectors)
    per_row = max(tuning.ISSUE * vectors, tuning.LATENCY / min(rows, PRODUCT_ROWS), broadcasts)
    packing = depth * (2 * vectors + 8 if s.b.column_stride == 1 else tuning.SCATTERED * columns)
    results = rows * vectors * (1 if rows * columns * 4 <= target.l1_bytes else 2)
    return tuning.CALL + packing + rows * depth * per_row + results
