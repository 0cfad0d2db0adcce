"""Writes the final IR as lines of C++ for a CPU: loops on threads, polling, calls and the micro-kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .. import ir, tuning
from ..ir import MATH, Buffer, Expr
from ..passes.buffers import Arena
from ..target import Cpu
from . import polling
from .code import Line, Name, Tasks, Text, call, text
from .functions import FAILED
from .statements import Writer, loop_head
from .types import SCALAR_TYPES
from .values import Values, lanes_of, register_count


@dataclass(frozen=True)
class Outside:
    """What the runtime gives the code."""

    context: Name
    routine: Name
    arrays: Mapping[Buffer, Text]  # their addresses
    callees: Sequence[Any]


def to_lines(
    body: ir.Body, outside: Outside, cells: Mapping[Buffer, Expr | None], arena: Arena, scratch: Name, target: Cpu
) -> list[Line]:
    math = {x for s in ir.nested(body) for x in s.nodes if x.op in MATH}
    values = Values(cells, sum(MATH[x.op] * register_count(lanes_of(x)) for x in math) > tuning.MAX_INLINED_MATH)
    writer = _CpuWriter(values, outside, target, arena)
    writer.addresses |= {buffer: (address, values.scopes[0]) for buffer, address in outside.arrays.items()}
    writer.enter(arena, scratch)
    writer.block(body)
    return values.scopes[0].lines


class _CpuWriter(Writer):
    def __init__(self, values: Values, outside: Outside, target: Cpu, arena: Arena) -> None:
        super().__init__(values)
        self._outside, self._target = outside, target
        self._arena = arena  # of the innermost loop on threads
        self._work: Name | None = None  # the counter that `polling` describes, inside a long loop

    def enter(self, arena: Arena, scratch: Name) -> None:
        scope = self._values.scopes[-1]
        self.addresses |= {buffer: (text(scratch, f" + {offset}"), scope) for buffer, offset in arena.offsets.items()}

    def _statement(self, s: ir.Statement) -> None:
        if isinstance(s, ir.Matmul):
            self._matmul(s)
        elif isinstance(s, ir.Call):
            self._call(s)
        else:
            super()._statement(s)

    def _failure(self, check: ir.Check, arguments: Sequence[str]) -> Text:
        return text(call("t::report", text("*", self._outside.context), *arguments), f"; return {FAILED};")

    def _loop(self, s: ir.Loop) -> None:
        values, counter, outer = self._values, Name("int64_t", "i"), (self._work, self._arena)
        count = values.compute(s.roots).index(s.count) if s.count else None
        tasks = Tasks(count) if s.threaded and count else None
        defined, start = [counter], text(tasks.begin if tasks else "0")
        trip_work = None if self._target.is_standalone else polling.work_to_count(s)
        if trip_work and (tasks or self._work is None):
            self._work = Name("int64_t", "work", is_cell=True)
            defined, start = [counter, self._work], text(start, ", ", self._work, " = 0")
        head = loop_head(counter, start, text(tasks.end) if tasks else count)
        with self._inside_loop(s, Line(head, tuple(defined), tasks=tasks, can_fail=s.threaded), counter):
            if tasks:
                self._arena = self._arena.inner[s]
                self.enter(self._arena, tasks.scratch)
            self.block(s.body)
            if trip_work:
                self._poll(trip_work)
        self._work, self._arena = outer

    def _poll(self, trip_work: int) -> None:
        assert self._work is not None
        work, routine = self._work, self._outside.routine
        is_due = text("__builtin_expect((", work, f" += {trip_work}) >= {tuning.POLL_INTERVAL}, 0)")
        asks = text(work, " = 0; if (", routine, "->should_stop(", routine, f")) return {FAILED};")
        self._values.add(Line(text("if (", is_due, ") { ", asks, " }"), assigns=(work,), can_fail=True))

    def _call(self, s: ir.Call) -> None:
        values, routine = self._values, self._outside.routine
        addresses = [values.pointers[x.buffer].registers[0] if x.buffer.size else "nullptr" for x in s.arguments]
        listed = text("{ void* const passed[] = {", *(text(address, ", ") for address in addresses), "nullptr}; ")
        invocation = call("->call", routine, str(self._outside.callees.index(s.callee)), "passed", str(len(addresses)))
        statement = text(listed, "if (!", routine, invocation, f") return {FAILED}; }}")
        values.add(Line(statement, weight=4 + len(addresses), can_fail=True))
        values.changed(s.writes)
        self._may_leave()

    def _matmul(self, s: ir.Matmul) -> None:
        terms = [*(x for m in (s.a, s.b, s.c) for x in m.corner.offset.terms), *(x for n in s.sizes for x in n.terms)]
        computed, dtype = self._values.compute(terms), s.c.corner.buffer.dtype
        kind = f"u{dtype.name}_t" if dtype.kind == "i" else SCALAR_TYPES[dtype]  # signed integers may not wrap
        a, b, c = (text(f"({kind}*)&", self._values.place(m.corner, computed, None, 0)) for m in (s.a, s.b, s.c))
        a, b = (text("{", x, f", {m.row_stride}, {m.column_stride}}}") for x, m in [(a, s.a), (b, s.b)])
        function = f"t::Matmul<{kind}, {self._target.lanes(dtype.itemsize)}, {self._target.product_vectors}>::run"
        invocation = call(function, *map(computed.index, s.sizes), a, b, c, str(s.c.row_stride), str(s.adds).lower())
        self._values.add(Line(text(invocation, ";"), weight=30))
        self._values.changed(s.writes)
