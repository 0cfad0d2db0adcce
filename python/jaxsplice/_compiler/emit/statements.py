"""Writes the final IR as lines of C++. This is the part that a CPU and a GPU share; cpu.py and cuda.py add the rest."""

import abc
import contextlib
from collections.abc import Iterator, Sequence

from .. import ir
from ..ir import BOOL, Buffer
from .code import Line, Name, Text, call, text
from .types import SCALAR_TYPES, quoted, stored_dtype, stored_type, value_type
from .values import Computed, Scope, Value, Values, lanes_of, register_count


def loop_head(counter: Name, start: Text, end: Text | None) -> Text:
    if end is None:  # C++ lets a compiler assume that a loop without effects ends
        return text("for (int64_t ", counter, " = ", start, ";; t::next_trip(", counter, ")) {")
    return text("for (int64_t ", counter, " = ", start, "; ", counter, " < ", end, "; ++", counter, ") {")


class Writer(abc.ABC):
    """`addresses` has each array's address, and the scope from which on that is known."""

    def __init__(self, values: Values) -> None:
        self._values = values
        self.addresses: dict[Buffer, tuple[Text, Scope]] = {}

    @abc.abstractmethod
    def _loop(self, s: ir.Loop) -> None: ...

    @abc.abstractmethod
    def _failure(self, check: ir.Check, arguments: Sequence[str]) -> Text:
        """Return statements that report a failed check and leave. `arguments` are those of `write_message`."""

    def _update_function(self, buffer: Buffer) -> str:
        """Return the name of the function that changes one element of the buffer atomically."""
        return "t::atomic_update"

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

    @contextlib.contextmanager
    def _inside_loop(self, s: ir.Loop, head: Line, counter: Name) -> Iterator[None]:
        with self._inside(head, True, s.count is None or s.count.bounds[0] < 1, s.writes):
            self._values.bind(s.variable, [text(counter)])
            yield

    def _may_leave(self) -> None:
        self._values.scopes[-1].is_guarded = True

    def block(self, body: ir.Body) -> None:
        for s in body:
            self._declare([access.buffer for access in s.accesses])
            self._statement(s)
            if isinstance(s, ir.Region) and any(isinstance(inner, ir.Check | ir.Call) for inner in ir.nested(s.body)):
                self._may_leave()

    def _statement(self, s: ir.Statement) -> None:
        values = self._values
        if isinstance(s, ir.Map):
            self._map(s)
        elif isinstance(s, ir.Loop):
            self._loop(s)
        elif isinstance(s, ir.Let):
            lanes, computed = lanes_of(s.variable), values.compute([s.value])
            values.bind(s.variable, [computed.register(s.value, lanes, k) for k in range(register_count(lanes))])
        else:
            assert isinstance(s, ir.If | ir.Check | ir.Break)
            self._test(s, values.compute([s.condition]).register(s.condition))

    def _test(self, s: ir.Statement, condition: Text) -> None:
        if isinstance(s, ir.If):
            with self._inside(Line(text("if (", condition, ") {")), False, True, s.writes):
                self.block(s.body)
            return
        if isinstance(s, ir.Check):
            with self._inside(Line(text("if (__builtin_expect(!", condition, ", 0)) {")), False, True, frozenset()):
                computed = self._values.compute(s.numbers)
                numbers = text(*(text("int64_t(", computed.register(x), "), ") for x in s.numbers))
                failure = self._failure(s, [quoted(s.message), "numbers", str(len(s.numbers))])
                self._values.add(Line(text("const int64_t numbers[] = {", numbers, "0}; ", failure), can_fail=True))
        else:
            self._values.add(Line(text("if (!", condition, ") break;"), stays=True))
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
        function = self._update_function(store.buffer)
        head = text(guard, old_to, f" = {function}(&", target, f", [&]({old.type} ", old, ") {")
        with self._inside(Line(head, (old,), tail="});"), True, True, frozenset()):
            values.bind(store.atomic, [text(f"{SCALAR_TYPES[store.atomic.dtype]}(", old, ")")])
            values.add(Line(text("return ", values.compute([store.value]).register(store.value), ";"), stays=True))
