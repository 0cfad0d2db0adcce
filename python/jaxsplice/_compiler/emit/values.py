"""Gives each expression a name, computes it once, and places it outside every loop that it does not depend on."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..ir import BOOL, INT32, INT64, MATH, UNROUNDED, Access, Buffer, Expr, Index, Lanes, expr
from . import operations
from .code import Line, Name, Text, call, text
from .types import SCALAR_TYPES, literal, stored_dtype, value_type


@dataclass(eq=False)
class Scope:
    """A block that is being written. It `is_guarded` once its code may be skipped although its parent's runs."""

    depth: int
    repeats: bool = False
    is_guarded: bool = False
    is_open: bool = True
    lines: list[Line] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Value:
    """A text for each register, or one for a scalar."""

    registers: Sequence[Text]
    scope: Scope
    is_vector: bool = False
    factors: tuple["Value", ...] = ()  # of a product that is left to the sum that uses it


def lanes_of(x: Expr) -> Lanes | None:
    return x.lane.data if x.lane else None


def register_count(lanes: Lanes | None) -> int:
    return lanes.count // lanes.width if lanes else 1


class Values:
    """`pointers` has each array that is not a cell, once it is in scope. With `calls_math`, that is not inlined."""

    def __init__(self, cells: Mapping[Buffer, Expr | None], calls_math: bool) -> None:
        self.scopes = [Scope(0)]
        self.pointers: dict[Buffer, Value] = {}
        self._calls_math = calls_math
        self._cells = {
            buffer: [Name(value_type(buffer.dtype, lanes), "c", True) for _ in range(register_count(lanes))]
            for buffer, lanes in ((buffer, lane.data if lane else None) for buffer, lane in cells.items())
        }
        self._lasting: dict[Expr, Value] = {}  # of expressions that read no memory
        self._numbered: dict[Hashable, Value] = {}
        self._changes: dict[Buffer, tuple[object, Scope]] = {}  # its present version, and where that was made

    def add(self, line: Line) -> None:
        self.scopes[-1].lines.append(line)

    def bind(self, variable: Expr, registers: Sequence[Text]) -> None:
        self._lasting[variable] = Value(registers, self.scopes[-1], variable.lane is not None)

    def changed(self, buffers: frozenset[Buffer]) -> None:
        self._changes |= dict.fromkeys(buffers, (object(), self.scopes[-1]))

    def cell(self, buffer: Buffer) -> list[Name] | None:
        return self._cells.get(buffer)

    def __contains__(self, x: object) -> bool:
        return isinstance(x, Expr) and x in self._lasting and self._lasting[x].scope.is_open

    def compute(self, roots: Sequence[Expr], fresh: dict[Expr, Value] | None = None) -> "Computed":
        """Emit code for these expressions. Loads see every store emitted so far."""
        computed = Computed(self._lasting, {} if fresh is None else fresh)
        pending = [(x, False) for x in reversed(roots)]
        while pending:
            x, is_ready = pending.pop()
            if is_ready:
                (computed.fresh if x.reads else self._lasting)[x] = self._value(x, computed)
            elif x not in computed.fresh and x not in self:
                pending += [(x, True), *((arg, False) for arg in reversed(_inputs(x)))]
        return computed

    def _value(self, x: Expr, computed: "Computed") -> Value:
        lanes, outermost = lanes_of(x), self.scopes[0]
        if x.op == "const":
            return Value([text(literal(x))], outermost)
        if x.op == "var":
            assert x.lane is x and lanes is not None
            places = [f"t::iota<{value_type(INT32, lanes)}>({k})" for k in range(0, lanes.count, lanes.width)]
            return Value(list(map(text, places)), outermost, True)
        inputs = [computed[arg] for arg in _inputs(x)]
        scope = max([outermost, *(value.scope for value in inputs)], key=lambda scope: scope.depth)
        if x.op == UNROUNDED:
            return Value([], scope, lanes is not None, tuple(inputs))
        if x.op == "index" and lanes is None:
            return Value([text(f"{SCALAR_TYPES[x.dtype]}(", computed.index(x.data), ")")], scope)
        # The arguments' types are part of the key because `_inputs` may skip an argument, as it does a 16-bit cast.
        types = tuple(arg.dtype for arg in x.args)
        key: Hashable = (x.op, x.dtype, x.data, types, *(value.factors or value for value in inputs))
        if x.op == "load":
            version, changed_in = self._changes.get(x.data.buffer, (None, outermost))
            guard = outermost if self._is_safe(x) else [outermost, *(s for s in self.scopes if s.is_guarded)][-1]
            home = self.pointers[x.data.buffer].scope if x.data.buffer in self.pointers else outermost
            key, scope = (key, version), max(scope, changed_in, guard, home, key=lambda scope: scope.depth)
        if key not in self._numbered or not self._numbered[key].scope.is_open:
            self._numbered[key] = self._define(x, computed, self._sunk(scope))
        return self._numbered[key]

    def _is_safe(self, load: Expr) -> bool:
        return load.data.buffer in self._cells or load.data.is_inside

    def _sunk(self, scope: Scope) -> Scope:
        """Leaving a branch gains nothing, unless that also leaves a loop."""
        depth = scope.depth
        while depth + 1 < len(self.scopes) and not self.scopes[depth + 1].repeats:
            depth += 1
        return self.scopes[depth]

    def _define(self, x: Expr, computed: "Computed", scope: Scope) -> Value:
        lanes, is_math = lanes_of(x), x.op in MATH
        weight = MATH[x.op] if is_math and not self._calls_math else 8 if x.op == "load" and x.data.is_spread else 1
        names = [Name(value_type(x.dtype, lanes)) for _ in range(register_count(lanes))]
        for k, name in enumerate(names):
            formula = self._formula(x, computed, k, is_math and self._calls_math)
            scope.lines.append(Line(text(f"const {name.type} ", name, " = ", formula, ";"), (name,), weight=weight))
        return Value([text(name) for name in names], scope, lanes is not None)

    def _formula(self, x: Expr, computed: "Computed", k: int, is_called: bool) -> Text:
        lanes = lanes_of(x)
        get = lambda arg: computed.register(arg, lanes, k)
        if x.op == "load":
            return self._load(x, computed, k)
        if x.op == "across":
            return self._across(x, computed[x.args[0]])
        if x.op == "index":
            assert lanes is not None
            return computed.vector_index(x.data, x.dtype, lanes, k)
        if x.op in ("add", "sub") and UNROUNDED in (x.args[0].op, x.args[1].op):
            (left, right), sign = x.args, "-" if x.op == "sub" else ""
            product, addend = (left, right) if left.op == UNROUNDED else (right, left)
            a, b = (
                _register(value, arg, lanes, k)
                for value, arg in zip(computed[product].factors, product.args, strict=True)
            )
            if product is left:
                return call("t::mul_add", a, b, text(sign, get(addend)))
            return call("t::mul_add", text(sign, a), b, get(addend))
        if x.op == "convert" and x.args[0].op == "convert" and expr.is_half(x.args[0].dtype):
            return call(f"t::round_as_{x.args[0].dtype.name}", get(x.args[0].args[0]))
        if x.op == "select" and x.args[0].lane is None:
            return text(computed.register(x.args[0], None, 0), " ? ", get(x.args[1]), " : ", get(x.args[2]))
        return operations.formula(x, list(map(get, x.args)), lanes, is_called)

    def _across(self, x: Expr, vector: Value) -> Text:
        registers = list(vector.registers)
        while len(registers) > 1:
            registers = [*registers[2:], call(f"t::{x.data}", *registers[:2])]
        if x.dtype != BOOL:
            return call("t::across", f"[](auto a, auto b) {{ return t::{x.data}(a, b); }}", registers[0])
        if x.data == "bit_xor":
            return text(call("t::across", "[](auto a, auto b) { return a ^ b; }", registers[0]), " != 0")
        return call("t::any" if x.data == "bit_or" else "t::all", registers[0])

    def _load(self, x: Expr, computed: "Computed", k: int) -> Text:
        lanes, mask = lanes_of(x), expr.mask_of(x)
        if cell := self._cells.get(x.data.buffer):
            return text(cell[k])
        place = self.place(x.data, computed, lanes, k)
        if lanes:
            masks = [computed.register(mask, lanes, k)] if mask else []
            value = call(f"t::load<{value_type(stored_dtype(x.dtype), lanes)}>", place, *masks)
        else:
            value = text("(", computed.register(mask, None, 0), " ? ", place, " : 0)") if mask else place
        return operations.is_set(value, lanes) if x.dtype == BOOL else value

    def place(self, access: Access, computed: "Computed", lanes: Lanes | None, k: int) -> Text:
        """An element, or for one register of a vector, where its lanes are."""
        pointer, offset = self.pointers[access.buffer].registers[0], access.offset
        if lanes is None:
            return text(pointer, "[", computed.index(offset), "]")
        moving = offset.where(lambda term: term.lane)
        if any(term.lane is not term for term in moving.terms):
            dtype = INT32 if access.buffer.size < 2**31 else INT64
            if not expr.within(moving.bounds, dtype):  # then only the whole offset is known to fit
                moving = offset
            first = text(pointer, " + (", computed.index(offset - moving), ")")
            return call("t::scattered", first, computed.vector_index(moving, dtype, lanes, k))
        stride = sum(moving.terms.values())
        first = text(pointer, " + (", computed.index(offset - moving + k * lanes.width * stride), ")")
        return first if stride == 1 else call("t::strided", first, str(stride))


def _inputs(x: Expr) -> Sequence[Expr]:
    """What must be computed first. Terms that cancel in an address need not be."""
    if x.op == "load":
        return [*x.data.offset.terms, *filter(None, [expr.mask_of(x)])]
    if x.op == "convert" and x.args[0].op == "convert" and expr.is_half(x.args[0].dtype):
        return x.args[0].args
    return x.args


def _register(value: Value, x: Expr, lanes: Lanes | None, k: int) -> Text:
    if lanes is None or value.is_vector:
        return value.registers[k]
    return operations.broadcast(value.registers[0], x, lanes)


@dataclass
class Computed:
    """The values of one statement's expressions."""

    lasting: Mapping[Expr, Value]
    fresh: dict[Expr, Value]

    def __getitem__(self, x: Expr) -> Value:
        return self.fresh.get(x) or self.lasting[x]

    def register(self, x: Expr, lanes: Lanes | None = None, k: int = 0) -> Text:
        return _register(self[x], x, lanes, k)

    def index(self, index: Index) -> Text:
        parts: list[Text] = []
        for term, factor in index.terms.items():
            value = self.register(term) if term.dtype == INT64 else call("int64_t", self.register(term))
            parts += [text(" + "), value if factor == 1 else text(value, f" * {factor}")]
        if index.constant or not parts:
            parts += [text(" + "), text(str(index.constant))]
        return text(*parts[1:])

    def vector_index(self, index: Index, dtype: np.dtype, lanes: Lanes, k: int) -> Text:
        """In arithmetic that wraps, because lanes that are not running may hold anything."""
        kind, moving = value_type(dtype, lanes), index.where(lambda term: term.lane)
        total = call(f"t::splat<{kind}>", self.index(index - moving))
        for term, factor in moving.terms.items():
            value = call(f"t::convert<{SCALAR_TYPES[dtype]}>", self.register(term, lanes, k))
            total = call(
                "t::add", total, value if factor == 1 else call("t::mul", value, f"t::splat<{kind}>({factor})")
            )
        return total
