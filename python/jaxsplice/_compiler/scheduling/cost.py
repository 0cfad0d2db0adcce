"""The one cost model: how many cycles a body takes on a target. It only has to rank choices.

The figures are rounded from the throughputs and latencies of recent x86-64 cores, which start two vector operations in
a cycle. They were checked against benchmarks/pallas_variations.py.
"""

import math
from collections.abc import Set
from dataclasses import dataclass
from typing import NamedTuple

from .. import ir
from ..axes.families import free_axes
from ..axes.loops import has_product, trips
from ..ir import expr
from ..ir.algebra import MATH
from ..ir.expr import Access, Buffer, Expr, Index
from ..target import Target
from .divergence import Divergence
from .matmuls import as_matmul

ISSUE = 0.5  # cycles in which one more instruction can start
LATENCY = 4  # of an arithmetic instruction
WAKING = 30_000  # of threads, and waiting for the last
_WINDOW = 100  # cycles of work that a core looks ahead, to overlap independent trips
_EXPOSED = 0.9  # share of a wait that nothing else fills
_SCATTERED = 1.5  # for each element of a vector that is not contiguous in memory
_FAR_APART, _FAR_BYTES = 4.0, 1024  # the same for elements so far apart that they evict each other from the cache
_JUMP = 30  # for moving on to a stretch of a large array that does not follow the last
_ACROSS = 12  # for folding the lanes of a vector
_CALL = 40  # of the micro-kernels, or of a thunk
_SPILLING = 1.3  # slowdown of a loop that carries more than fits in the registers
_WAITING = 0.07  # share of time lost to the slowest lane, for each doubling of the lanes
_PRODUCT_ROWS = 6
_INSTRUCTIONS = {**MATH, "div": 8, "rem": 12, "sqrt": 10, "max": 4, "min": 4, "floor": 6, "ceil": 6}
_ONE_AT_A_TIME = ("lgamma", "digamma", "bessel_i1e", "sinpi", "cospi", "nextafter")
_ONE_AT_A_TIME_CYCLES = 100
_FREE = ("const", "var", "index", "load", "bit_cast", "unrounded_mul")


class Time(NamedTuple):
    busy: float = 0  # cycles in which the core's units are taken
    chain: float = 0  # the longest wait of one result for another

    @property
    def overlapped(self) -> float:
        """As one of many independent trips."""
        waiting = max(self.chain * min(self.busy / _WINDOW, 1) - self.busy, 0)
        return self.busy + _EXPOSED * waiting


@dataclass(frozen=True)
class InLanes:
    lane: Expr
    known: Divergence
    local: Set[Buffer]

    @property
    def registers(self) -> int:
        """That one value takes."""
        return int(self.lane.data.count // self.lane.data.width)


def size_in_lines(body: ir.Body) -> int:
    """Of its C++, without unrolling."""
    statements = list(ir.nested(body))
    return len(statements) + len({x for s in statements for x in s.nodes if x.op not in ("const", "var", "index")})


def estimate(body: ir.Body, target: Target, lanes: InLanes | None = None, moving: Expr | None = None) -> Time:
    """`moving` counts the trips of the loop that it is the body of."""
    busy = chain = 0.0
    for s in body:
        if isinstance(s, ir.Loop):
            time = _loop(s, target, lanes)
        elif isinstance(s, ir.If) and all(isinstance(inner, ir.Check) for inner in ir.leaves(s.body)):
            time = Time(ISSUE)
        elif isinstance(s, ir.If):
            is_rare = s.condition.op == "eq" and not (lanes and lanes.known.splits(s))
            time = Time(*(part * (0.1 if is_rare else 1) for part in estimate(s.body, target, lanes, moving)))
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


def _loop(loop: ir.Loop, target: Target, lanes: InLanes | None) -> Time:
    trip = estimate(loop.body, target, lanes, loop.variable)
    cycles = trip.overlapped if loop.independent else max(trip)
    if lanes:
        carried = sum(buffer.size for buffer in loop.reads & loop.writes & lanes.known.varying)  # type: ignore[attr-defined]
        if carried < target.registers < (carried + 2) * lanes.registers:
            cycles *= _SPILLING
        if lanes.known.splits(loop):
            cycles *= 1 + _WAITING * math.log2(lanes.lane.data.count)
    return Time(trips(loop) * (cycles + 1))


def _instructions(x: Expr) -> int:
    return 0 if x.op in _FREE else _INSTRUCTIONS.get(x.op, 8 if expr.is_half(x.dtype) else 1)


def _chain(s: ir.Statement) -> float:
    ready: dict[Expr, float] = {}
    for x in s.nodes:
        ready[x] = max((ready[arg] for arg in x.args), default=0) + math.ceil(_instructions(x) / 2) * LATENCY
    return max(ready.values(), default=0)


def _arithmetic(nodes: list[Expr], lanes: int, registers: int) -> float:
    slow = sum(x.op in _ONE_AT_A_TIME for x in nodes)
    return ISSUE * registers * sum(map(_instructions, nodes)) + slow * lanes * _ONE_AT_A_TIME_CYCLES


def is_contiguous(access: Access, variable: Expr) -> bool:
    moving = access.offset.where(lambda term: variable in term.variables)
    return moving == Index(0, {variable: 1})


def _alone(s: ir.Statement, target: Target) -> Time:
    """A statement that may take lanes along any of its own axes."""
    if calls := as_matmul(s):
        return estimate(calls, target)
    cycles = s.points * (_arithmetic(s.nodes, 1, 1) + ISSUE * len(s.accesses))
    width = target.lanes(widest_itemsize(s.nodes))
    for axis in s.all_axes if width > 1 and not getattr(s, "ordered", False) else ():
        variable, length = axis[0], max(axis[1].most, 1)
        nodes = [x for x in s.nodes if variable in x.variables]
        used = [access for access in s.accesses if variable in access.offset.variables]
        memory = sum(ISSUE if is_contiguous(x, variable) else _SCATTERED * min(width, length) for x in used)
        row = math.ceil(length / width) * (_arithmetic(nodes, width, 1) + memory)
        if axis not in free_axes(s):
            row += _ACROSS
        cycles = min(cycles, s.points / length * (row + 1))
    return Time(cycles, _chain(s) + (LATENCY * _ACROSS if isinstance(s, ir.Reduce) else 0))


def widest_itemsize(nodes: list[Expr]) -> int:
    """Of the values that would be in vectors. Indices take four bytes there."""
    is_index = lambda x: x.dtype == expr.INT64 and x.op in ("var", "index", "const", "convert")
    return max([4, *(x.dtype.itemsize for x in nodes if not is_index(x))])


def _in_lanes(s: ir.Statement, target: Target, lanes: InLanes, moving: Expr | None) -> Time:
    known, count, registers = lanes.known, lanes.lane.data.count, lanes.registers
    if isinstance(s, ir.Reduce) and s.axes and has_product([s]):
        varying = [x for x in s.store.value.args if known.differs([x])]
        if len(varying) == 1 and varying[0].data.buffer in lanes.local and s.points >= 32:
            loads = 1 + registers / _PRODUCT_ROWS
            return Time(_CALL + s.points * max(ISSUE * registers, ISSUE * loads, LATENCY / _PRODUCT_ROWS))
    cycles = _arithmetic([x for x in s.nodes if known.differs([x])], count, registers) + ISSUE
    for access in s.accesses:
        if access.buffer in known.varying and not known.differs(access.terms):
            cycles += registers * _of_temporary(access.buffer.nbytes * count, access.buffer.size, target)
        elif not known.differs(access.offset.terms):
            cycles += ISSUE
        elif is_contiguous(access, lanes.lane) and not known.differs(access.offset.terms.keys() - {lanes.lane}):
            is_small = access.buffer.nbytes <= target.l1_bytes // 2
            cycles += registers * ISSUE if is_small else registers + _jump(access, moving, count)
        else:
            cycles += _scattered(access, lanes.lane) * count
    if isinstance(s, ir.Reduce):
        cycles = max(cycles, LATENCY / 2)
    return Time(s.points * cycles, _chain(s))


def _scattered(access: Access, lane: Expr) -> float:
    """Cycles for one element."""
    stride = abs(access.offset.terms.get(lane, 0)) * access.buffer.dtype.itemsize
    return _FAR_APART if stride >= _FAR_BYTES else _SCATTERED


def _jump(access: Access, moving: Expr | None, length: int) -> float:
    """For a stretch of so many elements, of which each trip of a loop takes another."""
    stride = abs(access.offset.terms.get(moving, 0)) if moving else 0
    return _JUMP if stride > length else 0


def _of_temporary(nbytes: int, size: int, target: Target) -> float:
    """Cycles to move a vector from or to it. A small one is in registers."""
    if size <= target.registers // 2:
        return 0
    return ISSUE if nbytes <= target.l1_bytes // 2 else 1 if nbytes <= target.l2_bytes // 2 else 2


def _call(s: ir.Call) -> float:
    """A guess, since what it calls is unknown."""
    return _CALL + _SCATTERED * sum(x.buffer.size for x in s.arguments)


def _matmul(s: ir.Matmul, target: Target) -> float:
    rows, columns, depth = (size.most for size in s.sizes)
    width = target.lanes(s.c.corner.buffer.dtype.itemsize)
    vectors = math.ceil(columns / width)
    per_row = max(
        ISSUE * vectors, LATENCY / min(rows, _PRODUCT_ROWS), ISSUE * 1.2 * math.ceil(vectors / target.product_vectors)
    )
    packing = depth * (2 * vectors + 8 if s.b.column_stride == 1 else _SCATTERED * columns)
    results = rows * vectors * (1 if rows * columns * 4 <= target.l1_bytes else 2)
    return _CALL + packing + rows * depth * per_row + results
