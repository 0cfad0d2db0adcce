"""Writes the final IR as lines of C++. This is the part that a CPU and a GPU share; cpu.py and cuda.py add the rest."""

import abc
import contextlib
from collections.abc import Iterator, Sequence

from .. import ir, tuning
from ..ir import BOOL, Buffer
from .code import Line, Name, Origin, Text, call, text
from .types import SCALAR_TYPES, quoted, stored_type
from .values import Computed, Scope, Value, Values, lanes_of, register_count


def loop_head(counter: Name, start: Text, end: Text | None) -> Text:
    if end is None:  # C++ lets a compiler assume that a loop without effects ends, so `next_trip` is an effect
        return text("for (int64_t ", counter, " = ", start, ";; t::next_trip(", counter, ")) {")
    return text("for (int64_t ", counter, " = ", start, "; ", counter, " < ", end, "; ++", counter, ") {")


def mask_guard(store: ir.Store, computed: Computed) -> Text:
    """Return the `if` that goes before a store of a scalar, or nothing if the store has no mask."""
    return text("if (", computed.register(store.mask), ") ") if store.mask else ()


class Writer(abc.ABC):
    """Writes statements into the scopes of a Values. A subclass adds loops and failures for its target.

    The caller fills `addresses` with each array's address, and the outermost scope in which that address is valid.
    """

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

    def _name_pointer(self, name: Name, scope: Scope) -> Name:
        """Return the variable for a pointer, and define it in the scope if that is needed."""
        scope.lines.append(Line(text(f"{name.type} const ", name, " = ", name.address, ";"), (name,)))
        return name

    def _declare_pointers(self, buffers: list[Buffer]) -> None:
        """Make a pointer for each array that has none yet. So a pointer is declared just before its first use."""
        for buffer in buffers:
            if buffer in self.addresses and buffer not in self._values.pointers:
                address, scope = self.addresses[buffer]
                pointer_type = f"{stored_type(buffer.dtype)}*"
                pointer = text(f"(({pointer_type})(", address, "))")
                # A constant gets no variable, because there may be thousands, too many to pass to functions.
                if buffer.value is None:
                    pointer = text(self._name_pointer(Name(pointer_type, buffer.name, address=pointer), scope))
                self._values.pointers[buffer] = Value([pointer], scope)

    @contextlib.contextmanager
    def _inside(
        self, head: Line, *, repeats: bool, is_guarded: bool, writes: frozenset[Buffer] = frozenset()
    ) -> Iterator[None]:
        """Collect what is written meanwhile as the body of `head`. That body changes the buffers in `writes`."""
        values = self._values
        scope = Scope(len(values.scopes), repeats=repeats, is_guarded=is_guarded)
        values.scopes.append(scope)
        if repeats:  # a load in one trip must see the stores of the trip before
            values.invalidate(writes)
        yield
        scope.is_open = False
        values.scopes.pop()
        # The head is added last, so that it comes after any value that was moved out of its body.
        head.body = scope.lines
        values.add(head)
        values.invalidate(writes)

    @contextlib.contextmanager
    def _inside_loop(self, s: ir.Loop, head: Line, counter: Name) -> Iterator[None]:
        may_be_skipped = s.count is None or s.count.bounds[0] < 1
        with self._inside(head, repeats=True, is_guarded=may_be_skipped, writes=s.writes):
            self._values.bind(s.variable, [text(counter)])
            yield

    def _mark_possible_exit(self) -> None:
        """Note that the rest of the current scope may not run, so that no unsafe load is moved out of the scope."""
        self._values.scopes[-1].is_guarded = True

    def block(self, body: ir.Body) -> None:
        outer_origin = self._values.origin
        for s in body:
            self._values.origin = Origin(s, s.location) if s.location else outer_origin
            self._declare_pointers([access.buffer for access in s.accesses])
            self._statement(s)
            if isinstance(s, ir.Region) and any(isinstance(inner, ir.Check | ir.Call) for inner in ir.nested(s.body)):
                self._mark_possible_exit()
        self._values.origin = outer_origin

    def _statement(self, s: ir.Statement) -> None:
        values = self._values
        if isinstance(s, ir.Map):
            self._map(s)
        elif isinstance(s, ir.Loop):
            self._loop(s)
        elif isinstance(s, ir.Let):
            lanes = lanes_of(s.variable)
            computed = values.compute([s.value])
            values.bind(s.variable, [computed.register(s.value, lanes, k) for k in range(register_count(lanes))])
        elif isinstance(s, ir.If):
            head = Line(text("if (", values.scalar(s.condition), ") {"))
            with self._inside(head, repeats=False, is_guarded=True, writes=s.writes):
                self.block(s.body)
        elif isinstance(s, ir.Check):
            self._check(s)
        else:
            assert isinstance(s, ir.Break)
            values.add(Line(text("if (!", values.scalar(s.condition), ") break;"), is_pinned=True))
            self._mark_possible_exit()

    def _check(self, s: ir.Check) -> None:
        head = Line(text("if (__builtin_expect(!", self._values.scalar(s.condition), ", 0)) {"))
        with self._inside(head, repeats=False, is_guarded=True):
            computed = self._values.compute(s.numbers)
            numbers = text(*(text("int64_t(", computed.register(x), "), ") for x in s.numbers))
            failure = self._failure(s, [quoted(s.message), "numbers", str(len(s.numbers))])
            self._values.add(Line(text("const int64_t numbers[] = {", numbers, "0}; ", failure), can_fail=True))
        self._mark_possible_exit()

    def _map(self, s: ir.Map) -> None:
        # Everything is computed before the first store, apart from an atomic update, which needs the old element.
        address_terms = [term for store in s.stores for target in store.targets for term in target.offset.terms]
        stored = [store.value for store in s.stores if not store.atomic]
        masks = [store.mask for store in s.stores if store.mask]
        computed = self._values.compute([*address_terms, *stored, *masks])
        for store in s.stores:
            if store.atomic:
                self._atomic(store, computed)
            else:
                self._store(store, computed)
        self._values.invalidate(s.writes)

    def _store(self, store: ir.Store, computed: Computed) -> None:
        values = self._values
        access = store.targets[0]
        lanes = next((lanes_of(x) for x in (store.value, store.mask, *access.offset.terms) if x and x.lane), None)
        for k in range(register_count(lanes)):
            value = computed.register(store.value, lanes, k)
            if cell := values.cell(store.buffer):
                values.add(Line(text(cell[k], " = ", value, ";"), assigns=(cell[k],)))
            elif lanes:
                if store.buffer.dtype == BOOL:  # a mask's lanes are 0 or -1, and memory holds bytes of 0 or 1
                    value = call("t::convert<uint8_t>", text(value, " & 1"))
                masks = [computed.register(store.mask, lanes, k)] if store.mask else []
                address = values.vector_address(access, computed, lanes, k)
                statement = text(call("t::store", address, value, *masks), ";")
                values.add(Line(statement, weight=tuning.VECTOR_STORE_WEIGHT, may_call=access.is_spread))
            else:
                values.add(Line(text(mask_guard(store, computed), values.element(access, computed), " = ", value, ";")))

    def _atomic(self, store: ir.Store, computed: Computed) -> None:
        """Write an atomic store as a call with a lambda, which maps the old element to the new and may be retried."""
        assert store.atomic is not None
        values = self._values
        old = Name(stored_type(store.atomic.dtype))
        target, old_to = (values.element(access, computed) for access in store.targets)
        function = self._update_function(store.buffer)
        head = text(mask_guard(store, computed), old_to, f" = {function}(&", target, f", [&]({old.type} ", old, ") {")
        with self._inside(Line(head, (old,), tail="});"), repeats=True, is_guarded=True):
            values.bind(store.atomic, [text(f"{SCALAR_TYPES[store.atomic.dtype]}(", old, ")")])
            values.add(Line(text("return ", values.scalar(store.value), ";"), is_pinned=True))
