"""Writes the final IR as lines of C++ for a CPU: loops on threads, polling, calls and the micro-kernels.

Mathematical functions are inlined, unless the routine has so many that the C++ compiler would take long over them.
Then all of them are called instead.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .. import ir, tuning
from ..ir import Buffer, Expr
from ..passes.buffers import Arena
from ..target import Cpu
from . import polling
from .code import Line, Name, Tasks, Text, call, text
from .functions import FAILED
from .statements import Writer, loop_head
from .types import SCALAR_TYPES
from .values import Scope, Values, lanes_of, register_count


@dataclass(frozen=True)
class Runtime:
    """Holds what the runtime gives the generated code."""

    context: Name
    routine: Name
    arrays: Mapping[Buffer, Text]  # the address of each operand, result and constant
    callees: Sequence[Any]  # in the order of the thunk's children


def to_lines(
    body: ir.Body, runtime: Runtime, cells: Mapping[Buffer, Expr | None], arena: Arena, scratch: Name, target: Cpu
) -> list[Line]:
    """Return the lines of a routine. Its temporaries are the `cells`, and what `arena` lays out in `scratch`."""
    math_nodes = {x for s in ir.nested(body) for x in s.nodes if x.op in tuning.MATH_INSTRUCTIONS}
    math_weight = sum(tuning.MATH_INSTRUCTIONS[x.op] * register_count(lanes_of(x)) for x in math_nodes)
    values = Values(cells, calls_math=math_weight > tuning.MAX_INLINED_MATH)
    writer = _CpuWriter(values, runtime, target, arena)
    writer.addresses |= {buffer: (address, values.scopes[0]) for buffer, address in runtime.arrays.items()}
    writer.place_arena(arena, scratch)
    writer.block(body)
    return values.scopes[0].lines


class _CpuWriter(Writer):
    def __init__(self, values: Values, runtime: Runtime, target: Cpu, arena: Arena) -> None:
        super().__init__(values)
        self._runtime = runtime
        self._target = target
        self._arena = arena  # of the innermost loop on threads
        self._work: Name | None = None  # the counter that `polling` describes, inside a long loop

    def place_arena(self, arena: Arena, scratch: Name) -> None:
        """Give the arena's buffers their addresses in `scratch`, from the current scope on."""
        scope = self._values.scopes[-1]
        self.addresses |= {buffer: (text(scratch, f" + {offset}"), scope) for buffer, offset in arena.offsets.items()}

    def _name_pointer(self, name: Name, scope: Scope) -> Name:
        return name  # It becomes a parameter of each function that uses it.

    def _statement(self, s: ir.Statement) -> None:
        if isinstance(s, ir.Matmul):
            self._matmul(s)
        elif isinstance(s, ir.Call):
            self._call(s)
        else:
            super()._statement(s)

    def _failure(self, check: ir.Check, arguments: Sequence[str]) -> Text:
        return text(call("t::report", text("*", self._runtime.context), *arguments), f"; return {FAILED};")

    def _loop(self, s: ir.Loop) -> None:
        outer_work, outer_arena = self._work, self._arena
        count = self._values.compute(s.roots).index(s.count) if s.count else None
        tasks = Tasks(count) if s.threaded and count else None
        start, end = (text(tasks.begin), text(tasks.end)) if tasks else (text("0"), count)
        counter = Name("int64_t", "i")
        defined = [counter]
        trip_work = None if self._target.is_standalone else polling.work_to_count(s)
        # The outermost long loop declares the counter of work, and each thread needs a counter of its own.
        if trip_work and (tasks or self._work is None):
            self._work = Name("int64_t", "work", is_cell=True)
            defined.append(self._work)
            start = text(start, ", ", self._work, " = 0")
        head = Line(loop_head(counter, start, end), tuple(defined), tasks=tasks, can_fail=s.threaded)
        with self._inside_loop(s, head, counter):
            if tasks:
                self._arena = self._arena.inner[s]
                self.place_arena(self._arena, tasks.scratch)
            self.block(s.body)
            if trip_work:
                self._poll(trip_work)
        self._work, self._arena = outer_work, outer_arena

    def _poll(self, trip_work: int) -> None:
        assert self._work is not None
        work, routine = self._work, self._runtime.routine
        is_due = text("__builtin_expect((", work, f" += {trip_work}) >= {tuning.POLL_INTERVAL}, 0)")
        asks = text(work, " = 0; if (", routine, "->should_stop(", routine, f")) return {FAILED};")
        self._values.add(Line(text("if (", is_due, ") { ", asks, " }"), assigns=(work,), can_fail=True))

    def _call(self, s: ir.Call) -> None:
        values, routine = self._values, self._runtime.routine
        addresses = [values.pointers[x.buffer].registers[0] if x.buffer.size else "nullptr" for x in s.arguments]
        # The final nullptr keeps the array from being empty.
        listed = text("{ void* const passed[] = {", *(text(address, ", ") for address in addresses), "nullptr}; ")
        child = self._runtime.callees.index(s.callee)
        invocation = call("->call", routine, str(child), "passed", str(len(addresses)))
        statement = text(listed, "if (!", routine, invocation, f") return {FAILED}; }}")
        values.add(Line(statement, weight=tuning.CALL_WEIGHT + len(addresses), can_fail=True))
        values.invalidate(s.writes)
        self._mark_possible_exit()

    def _matmul(self, s: ir.Matmul) -> None:
        terms = [*(x for m in (s.a, s.b, s.c) for x in m.corner.offset.terms), *(x for n in s.sizes for x in n.terms)]
        computed = self._values.compute(terms)
        dtype = s.c.corner.buffer.dtype
        # Integers are multiplied as unsigned, because C++ does not let signed ones wrap.
        element = f"u{dtype.name}_t" if dtype.kind == "i" else SCALAR_TYPES[dtype]

        def pointer(matrix: ir.Matrix) -> Text:
            return text(f"({element}*)&", self._values.element(matrix.corner, computed))

        a, b = (text("{", pointer(m), f", {m.row_stride}, {m.column_stride}}}") for m in (s.a, s.b))
        function = f"t::Matmul<{element}, {self._target.lanes(dtype.itemsize)}, {self._target.product_vectors}>::run"
        sizes = map(computed.index, s.sizes)
        invocation = call(function, *sizes, a, b, pointer(s.c), str(s.c.row_stride), "true" if s.adds else "false")
        self._values.add(Line(text(invocation, ";"), weight=tuning.MATMUL_WEIGHT, may_call=True))
        self._values.invalidate(s.writes)
