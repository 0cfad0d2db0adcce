"""Estimates how many cycles a body takes on a CPU, by putting prices on the counts of analysis/cost.py.

The estimates only have to rank the options of a nest, so they are rough. Each has two parts: how long the core is busy,
and how long it would take if it only waited for results. Eight additions that each need the last one keep it busy for
4 cycles, but make a chain of 32. A loop in order pays the larger figure. Independent trips overlap, and so hide part of
the wait.
"""

import math
from collections.abc import Set
from dataclasses import dataclass
from typing import NamedTuple

from .. import ir, tuning
from ..analysis.axis_groups import free_axes
from ..analysis.cost import instructions, trips
from ..analysis.divergence import Divergence
from ..analysis.products import factors_of
from ..ir import INT64, Access, Buffer, Expr, expr
from ..ir.dtypes import is_half
from ..target import PRODUCT_ROWS, Cpu
from .matmuls import as_matmul


class Time(NamedTuple):
    busy: float = 0  # cycles in which the core's units are taken
    chain: float = 0  # cycles in the longest run of operations that each wait for the one before

    @property
    def overlapped(self) -> float:
        """Return the cycles of one of many independent trips. The shorter they are, the more of them overlap."""
        waiting = max(self.chain * min(self.busy / tuning.WINDOW, 1) - self.busy, 0)
        return self.busy + tuning.EXPOSED_WAIT * waiting


@dataclass(frozen=True)
class InLanes:
    """Describes the loop over lanes that a body is in. `local` has the buffers that only that loop uses."""

    lane: Expr
    divergence: Divergence
    local: Set[Buffer]

    @property
    def count(self) -> int:
        return int(self.lane.data.count)

    @property
    def registers_per_value(self) -> int:
        return self.count // int(self.lane.data.width)


def estimate(body: ir.Body, target: Cpu, lanes: InLanes | None = None, loop_variable: Expr | None = None) -> Time:
    """Return the time of one run of a body. `loop_variable` counts the trips of the innermost loop around it."""
    busy = chain = 0.0
    for s in body:
        if isinstance(s, ir.Loop):
            time = _loop_time(s, target, lanes)
        elif isinstance(s, ir.If):
            time = _branch_time(s, target, lanes, loop_variable)
        elif isinstance(s, ir.Matmul):
            time = Time(_matmul_cycles(s, target))
        elif isinstance(s, ir.Call):
            time = Time(_call_cycles(s) * (lanes.count if lanes else 1))
        elif lanes and not lanes.divergence.is_uniform(s):
            time = _time_in_lanes(s, target, lanes, loop_variable)
        else:
            time = _time_with_own_lanes(s, target)
        busy += time.busy
        chain += time.chain
    return Time(busy, chain)


def rough_cycles(body: ir.Body, target: Cpu, in_lanes: bool = False) -> float:
    """Return a quick, low estimate for a body without a schedule, as if every axis and independent loop had vectors."""
    lanes, cycles = target.lanes(4), 0.0
    for s in body:
        if isinstance(s, ir.Loop):
            gets_lanes = s.independent and not in_lanes
            rounds = math.ceil(trips(s.count) / lanes) if gets_lanes else trips(s.count)
            cycles += rounds * rough_cycles(s.body, target, in_lanes or gets_lanes)
        elif isinstance(s, ir.If):
            cycles += tuning.RARE_BRANCH * rough_cycles(s.body, target, in_lanes)
        else:
            cycles += tuning.ISSUE * len(s.nodes) * (s.points if in_lanes else math.ceil(s.points / lanes))
    return cycles


def widest_itemsize(nodes: list[Expr]) -> int:
    """Return the bytes of the widest value that would be in a vector, but at least four. An index takes four there."""
    is_index = lambda x: x.dtype == INT64 and x.op in ("var", "index", "const", "convert")
    return max([4, *(x.dtype.itemsize for x in nodes if not is_index(x))])


def _loop_time(loop: ir.Loop, target: Cpu, lanes: InLanes | None) -> Time:
    trip = estimate(loop.body, target, lanes, loop.variable)
    cycles = trip.overlapped if loop.independent else max(trip.busy, trip.chain)
    if not loop.independent and not any(isinstance(s, ir.Region) or s.all_axes for s in loop.body):
        cycles = max(trip.busy, _carried_chain(loop))
    if lanes:
        # The values that pass from trip to trip spill if they would fit in the registers only with fewer lanes.
        carried = sum(buffer.size for buffer in loop.reads & loop.writes if buffer in lanes.divergence.varying)
        if carried < target.registers < (carried + tuning.SPARE_VALUES) * lanes.registers_per_value:
            cycles *= tuning.SPILLING
        if lanes.divergence.diverges_at(loop):
            cycles *= 1 + tuning.SLOWEST_LANE * math.log2(lanes.count)
    return Time(trips(loop.count) * (cycles + 1))


def _branch_time(branch: ir.If, target: Cpu, lanes: InLanes | None, loop_variable: Expr | None) -> Time:
    if all(isinstance(s, ir.Check) for s in ir.leaves(branch.body)):  # such a branch only reports a failure
        return Time(tuning.ISSUE)
    is_rare = branch.condition.op == "eq" and not (lanes and lanes.divergence.diverges_at(branch))
    share = tuning.RARE_BRANCH if is_rare else 1
    taken = estimate(branch.body, target, lanes, loop_variable)
    return Time(taken.busy * share, taken.chain * share)


def _instructions(x: Expr) -> int:
    return instructions(x, tuning.CPU_INSTRUCTIONS, tuning.HALF_INSTRUCTIONS if is_half(x.dtype) else 1)


def _chain_cycles(s: ir.Statement) -> float:
    """Return the longest wait for a value of a statement. Half of an operation's instructions are taken to overlap."""
    ready_at: dict[Expr, float] = {}
    for x in s.nodes:
        start = max((ready_at[arg] for arg in x.args), default=0)
        ready_at[x] = start + math.ceil(_instructions(x) / 2) * tuning.LATENCY
    return max(ready_at.values(), default=0)


def _carried_chain(loop: ir.Loop) -> float:
    """Return the cycles that a trip of a loop of single numbers waits for the last. The rest of it can run ahead."""
    ready_at: dict[Expr | Buffer, float] = dict.fromkeys(loop.writes & loop.reads, 0)
    for s in loop.body:
        for x in s.nodes:
            sources = [*x.args, x.data.buffer] if x.op == "load" else x.args
            if starts := [ready_at[source] for source in sources if source in ready_at]:
                ready_at[x] = max(starts) + math.ceil(_instructions(x) / 2) * tuning.LATENCY
        results = [(s.variable, s.value)] if isinstance(s, ir.Let) else [(x.buffer, x.value) for x in s.own_stores]
        ready_at |= {result: ready_at[value] for result, value in results if value in ready_at}
    return max(ready_at.values(), default=0)


def _arithmetic_cycles(nodes: list[Expr], *, lanes: int, registers: int) -> float:
    """Return the cycles of these operations, on values that have so many lanes in so many registers."""
    scalar_calls = sum(x.op in expr.SCALAR_MATH for x in nodes) * lanes
    return tuning.ISSUE * registers * sum(map(_instructions, nodes)) + scalar_calls * tuning.SCALAR_MATH_CYCLES


def _time_with_own_lanes(s: ir.Statement, target: Cpu) -> Time:
    """Return the time of a statement that has no lanes yet, if it later takes them along the best of its own axes."""
    if calls := as_matmul(s):
        return estimate(calls, target)
    cycles = s.points * (_arithmetic_cycles(s.nodes, lanes=1, registers=1) + tuning.ISSUE * len(s.accesses))
    width = target.lanes(widest_itemsize(s.nodes))
    if width > 1 and not (isinstance(s, ir.Map) and s.ordered):
        cycles = min([cycles, *(_cycles_along(s, axis, width, target) for axis in s.all_axes)])
    folding = tuning.LATENCY * tuning.ACROSS if isinstance(s, ir.Reduce) else 0
    return Time(cycles, _chain_cycles(s) + folding)


def _cycles_along(s: ir.Statement, axis: ir.Axis, width: int, target: Cpu) -> float:
    """Return the cycles of a statement with vectors of `width` lanes along one of its axes."""
    variable, extent = axis
    length = max(extent.most, 1)
    nodes = [x for x in s.nodes if variable in x.variables]
    accesses = [access for access in s.accesses if variable in access.offset.variables]
    in_cache = lambda x: tuning.ISSUE if x.buffer.nbytes <= target.l1_bytes else tuning.L2_STREAM
    memory = sum(in_cache(x) if x.stride(variable) == 1 else tuning.SCATTERED * min(width, length) for x in accesses)
    per_row = math.ceil(length / width) * (_arithmetic_cycles(nodes, lanes=width, registers=1) + memory)
    if axis not in free_axes(s):
        per_row += tuning.ACROSS
    return s.points / length * (per_row + 1)


def _time_in_lanes(s: ir.Statement, target: Cpu, lanes: InLanes, loop_variable: Expr | None) -> Time:
    """Return the time of a statement that differs between the lanes of the loop around it."""
    registers = lanes.registers_per_value
    if _has_lanes_as_columns(s, lanes):
        loads_per_point = 1 + registers / PRODUCT_ROWS  # one broadcast, and a share of a row of the right side
        per_point = max(tuning.ISSUE * max(registers, loads_per_point), tuning.LATENCY / PRODUCT_ROWS)
        return Time(tuning.CALL + s.points * per_point)
    vectors = [x for x in s.nodes if lanes.divergence.differs([x])]
    cycles = _arithmetic_cycles(vectors, lanes=lanes.count, registers=registers) + tuning.ISSUE
    for access in s.accesses:
        cycles += _access_cycles(access, target, lanes, loop_variable)
    for store in s.own_stores:  # No instruction scatters quickly, and the loads that follow must wait.
        if lanes.divergence.differs(store.targets[0].offset.terms.keys() - {lanes.lane}):
            cycles += lanes.count * tuning.GATHERED
    if isinstance(s, ir.Reduce):
        cycles = max(cycles, tuning.LATENCY / 2)
    return Time(s.points * cycles, _chain_cycles(s))


def _has_lanes_as_columns(s: ir.Statement, lanes: InLanes) -> bool:
    """Return whether a statement multiplies one matrix by a vector of each lane, which the micro-kernels will do."""
    if not isinstance(s, ir.Reduce) or not s.axes:
        return False
    varying = [x for x in factors_of(s) if lanes.divergence.differs([x])]
    return len(varying) == 1 and varying[0].data.buffer in lanes.local and s.points >= tuning.MIN_LANE_PRODUCT


def _access_cycles(access: Access, target: Cpu, lanes: InLanes, loop_variable: Expr | None) -> float:
    """Return the cycles to load or store one element for each lane."""
    divergence, registers, terms = lanes.divergence, lanes.registers_per_value, access.offset.terms
    if access.buffer in divergence.varying and not divergence.differs(access.terms):
        return registers * _temporary_cycles(access.buffer, target, lanes)
    if not divergence.differs(terms):  # one element serves all lanes
        return tuning.ISSUE
    if access.stride(lanes.lane) == 1 and not divergence.differs(terms.keys() - {lanes.lane}):
        if access.buffer.nbytes <= target.l1_bytes * tuning.USABLE_SHARE:
            return registers * tuning.ISSUE
        skips_elements = loop_variable is not None and abs(terms.get(loop_variable, 0)) > lanes.count
        return registers + (tuning.JUMP if skips_elements else 0)
    if divergence.differs(terms.keys() - {lanes.lane}):  # each lane has an index of its own, and often a mask too
        return lanes.count * tuning.GATHERED
    bytes_apart = abs(terms.get(lanes.lane, 0)) * access.buffer.dtype.itemsize
    return lanes.count * (tuning.FAR_APART if bytes_apart >= tuning.FAR_BYTES else tuning.SCATTERED)


def _temporary_cycles(buffer: Buffer, target: Cpu, lanes: InLanes) -> float:
    """Return the cycles to move a register from or to a temporary of which each lane has a copy."""
    if buffer.size <= target.registers * tuning.USABLE_SHARE:  # so small a temporary stays in registers
        return 0
    nbytes = buffer.nbytes * lanes.count
    if nbytes <= target.l1_bytes * tuning.USABLE_SHARE:
        return tuning.ISSUE
    return tuning.L2_ACCESS if nbytes <= target.l2_bytes * tuning.USABLE_SHARE else tuning.MEMORY_ACCESS


def _call_cycles(s: ir.Call) -> float:
    """Return a guess from the sizes of the arguments, since the compiler knows little or nothing of the callee."""
    return tuning.CALL + s.operations + tuning.SCATTERED * sum(x.buffer.size for x in s.arguments)


def _matmul_cycles(s: ir.Matmul, target: Cpu) -> float:
    """Return the cycles in which the micro-kernels pack the right side, multiply, and store the results."""
    rows, columns, depth = (size.most for size in s.sizes)
    width = target.lanes(s.c.corner.buffer.dtype.itemsize)
    vectors = math.ceil(columns / width)
    broadcasts = tuning.BROADCAST * math.ceil(vectors / target.product_vectors)
    per_row = max(tuning.ISSUE * vectors, tuning.LATENCY / min(rows, PRODUCT_ROWS), broadcasts)
    packed_row = tuning.PACKING_PER_VECTOR * vectors + tuning.PACKING_PER_ROW
    packing = depth * (packed_row if s.b.column_stride == 1 else tuning.SCATTERED * columns)
    if rows <= tuning.UNPACKED_ROWS and s.b.column_stride == 1 and columns >= width * target.product_vectors:
        packing = depth * max(tuning.L2_STREAM * vectors - rows * per_row, 0)  # It is streamed during the arithmetic.
    storing = rows * vectors * (tuning.L2_ACCESS if rows * columns * 4 <= target.l1_bytes else tuning.MEMORY_ACCESS)
    return tuning.CALL + packing + rows * depth * per_row + storing
