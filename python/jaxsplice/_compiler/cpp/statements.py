"""Writes the final IR as lines of C++."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .. import ir
from ..ir.algebra import MATH
from ..ir.expr import BOOL, Buffer, Expr
from ..target import Target
from . import polling
from .code import Line, Name, Tasks, Text, call, text
from .functions import FAILED
from .memory import Arena
from .types import SCALAR_TYPES, quoted, stored_dtype, stored_type, value_type
from .values import Computed, Scope, Value, Values, lanes_of, register_count

_MAX_INLINED_MATH = 1500  # instructions; beyond that, calls take far less time to compile and little more to run


@dataclass(frozen=True)
class Outside:
    """What the runtime gives the code."""

    context: Name
    routine: Name
    arrays: Mapping[Buffer, Text]  # their addresses
    callees: Sequence[Any]


def to_lines(
    body: ir.Body, outside: Outside, cells: Mapping[Buffer, Expr | None], arena: Arena, scratch: Name, target: Target
) -> list[Line]:
    math = {x for s in ir.nested(body) for x in s.nodes if x.op in MATH}
    values = Values(cells, sum(MATH[x.op] * register_count(lanes_of(x)) for x in math) > _MAX_INLINED_MATH)
    writer = _Writer(values, outside, target)
    writer.addresses |= {buffer: (address, values.scopes[0]) for buffer, address in outside.arrays.items()}
    writer.enter(arena, scratch)
    writer.block(body, arena)
    return values.scopes[0].lines


class _Writer:
    def __init__(self, values: Values, outside: Outside, target: Target) -> None:
        self._values, self._outside, self._target = values, outside, target
        self.addresses: dict[Buffer, tuple[Text, Scope]] = {}
        self._work: Name | None = None  # the counter that `polling` describes, inside a long loop

    def enter(self, arena: Arena, scratch: Name) -> None:
        scope = self._values.scopes[-1]
        self.addresses |= {buffer: (text(scratch, f" + {offset}"), scope) for buffer, offset in arena.offsets.items()}

    def _declare(self, buffers: list[Buffer]) -> None:
        """Each pointer just before its first use."""
        for buffer in buffers:
            if buffer in self.addresses and buffer not in self._values.pointers:
                (address, scope), name = self.addresses[buffer], Name(f"{stored_type(buffer.dtype)}*", buffer.name)
                pointer = text(f"(({name.type})(", address, "))")
                if buffer.value is None:  # there may be thousands of constants, too many to pass to functions
                    scope.lines.append(Line(text(f"{name.type} const ", name, " = ", pointer, ";"), (name,)))
                    pointer = text(name)
                self._values.pointers[buffer] = Value([pointer], scope)

    @contextlib.contextmanager
    def _inside(self, line: Line, repeats: bool, is_guarded: bool, writes: frozenset[Buffer]) -> Iterator[None]:
        values = self._values
        values.scopes.append(scope := Scope(len(values.scopes), repeats, is_guarded))
        if repeats:
            values.changed(writes)
        yield
        scope.is_open, line.body = False, scope.lines
        values.scopes.pop()
        values.add(line)
        values.changed(writes)

    def _may_leave(self) -> None:
        self._values.scopes[-1].is_guarded = True

    def block(self, body: ir.Body, arena: Arena) -> None:
        values = self._values
        for s in body:
            self._declare([access.buffer for access in s.accesses])
            if isinstance(s, ir.Map):
                self._map(s)
            elif isinstance(s, ir.Matmul):
                self._matmul(s)
            elif isinstance(s, ir.Call):
                self._call(s)
            elif isinstance(s, ir.Loop):
                self._loop(s, arena)
            elif isinstance(s, ir.Let):
                lanes, computed = lanes_of(s.variable), values.compute([s.value])
                values.bind(s.variable, [computed.register(s.value, lanes, k) for k in range(register_count(lanes))])
            else:
                assert isinstance(s, ir.If | ir.Check | ir.Break)
                self._test(s, values.compute([s.condition]).register(s.condition), arena)
            if isinstance(s, ir.Region) and any(isinstance(inner, ir.Check | ir.Call) for inner in ir.nested(s.body)):
                self._may_leave()

    def _test(self, s: ir.Statement, condition: Text, arena: Arena) -> None:
        if isinstance(s, ir.If):
            with self._inside(Line(text("if (", condition, ") {")), False, True, s.writes):
                self.block(s.body, arena)
            return
        if isinstance(s, ir.Check):
            with self._inside(Line(text("if (__builtin_expect(!", condition, ", 0)) {")), False, True, frozenset()):
                computed = self._values.compute(s.numbers)
                numbers = text(*(text("int64_t(", computed.register(x), "), ") for x in s.numbers))
                arguments = text("*", self._outside.context), quoted(s.message), "numbers", str(len(s.numbers))
                report = text("const int64_t numbers[] = {", numbers, "0}; ", call("t::report", *arguments))
                self._values.add(Line(text(report, f"; return {FAILED};"), can_fail=True))
        else:
            self._values.add(Line(text("if (!", condition, ") break;"), stays=True))
        self._may_leave()

    def _loop(self, s: ir.Loop, arena: Arena) -> None:
        values, counter, outer_work = self._values, Name("int64_t", "i"), self._work
        count = values.compute(s.roots).index(s.count) if s.count else None
        tasks = Tasks(count) if s.threaded and count else None
        defined, start = [counter], text("int64_t ", counter, " = ", tasks.begin if tasks else "0")
        trip_work = None if self._target.is_standalone else polling.work_to_count(s)
        if trip_work and (tasks or outer_work is None):
            self._work = Name("int64_t", "work", is_cell=True)
            defined, start = [counter, self._work], text(start, ", ", self._work, " = 0")
        if count is None:  # C++ lets a compiler assume that a loop without effects ends
            head = text("for (", start, ";; t::next_trip(", counter, ")) {")
        else:
            head = text("for (", start, "; ", counter, " < ", tasks.end if tasks else count, "; ++", counter, ") {")
        line = Line(head, tuple(defined), tasks=tasks, can_fail=s.threaded)
        with self._inside(line, True, s.count is None or s.count.bounds[0] < 1, s.writes):
            values.bind(s.variable, [text(counter)])
            if tasks:
                self.enter(arena.inner[s], tasks.scratch)
            self.block(s.body, arena.inner.get(s, arena))
            if trip_work:
                self._poll(trip_work)
        self._work = outer_work

    def _poll(self, trip_work: int) -> None:
        assert self._work is not None
        work, routine = self._work, self._outside.routine
        is_due = text("__builtin_expect((", work, f" += {trip_work}) >= {polling.BETWEEN}, 0)")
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

    def _map(self, s: ir.Map) -> None:
        places = [term for store in s.stores for target in store.targets for term in target.offset.terms]
        plain = [store.value for store in s.stores if not store.atomic]
        computed = self._values.compute([*places, *plain, *(store.mask for store in s.stores if store.mask)])
        for store in s.stores:
            if store.atomic:
                self._atomic(store, computed)
            else:
                self._store(store, computed)
        self._values.changed(s.writes)

    def _store(self, store: ir.Store, computed: Computed) -> None:
        values, access = self._values, store.targets[0]
        lanes = next((lanes_of(x) for x in (store.value, store.mask, *access.offset.terms) if x and x.lane), None)
        for k in range(register_count(lanes)):
            value = computed.register(store.value, lanes, k)
            if cell := values.cell(store.buffer):
                values.add(Line(text(cell[k], " = ", value, ";"), assigns=(cell[k],)))
            elif lanes:
                if store.buffer.dtype == BOOL:
                    value = call("t::convert<uint8_t>", text(value, " & 1"))
                masks = [computed.register(store.mask, lanes, k)] if store.mask else []
                place = values.place(access, computed, lanes, k)
                values.add(Line(text(call("t::store", place, value, *masks), ";"), weight=2))
            else:
                guard = text("if (", computed.register(store.mask), ") ") if store.mask else ()
                values.add(Line(text(guard, values.place(access, computed, None, 0), " = ", value, ";")))

    def _atomic(self, store: ir.Store, computed: Computed) -> None:
        assert store.atomic is not None
        values, old = self._values, Name(value_type(stored_dtype(store.atomic.dtype), None))
        target, old_to = (values.place(access, computed, None, 0) for access in store.targets)
        guard = text("if (", computed.register(store.mask), ") ") if store.mask else ()
        head = text(guard, old_to, " = t::atomic_update(&", target, f", [&]({old.type} ", old, ") {")
        with self._inside(Line(head, (old,), tail="});"), True, True, frozenset()):
            values.bind(store.atomic, [text(f"{SCALAR_TYPES[store.atomic.dtype]}(", old, ")")])
            values.add(Line(text("return ", values.compute([store.value]).register(store.value), ";"), stays=True))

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
