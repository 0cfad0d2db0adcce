"""Gives each expression a name, computes it once, and places it outside every loop that it does not depend on.

This is `lax.fori_loop(0, 100, lambda i, y: y / jnp.sqrt(x), x)`:

    let v = in[]
    tmp[] <- v
    loop i < 100
      let v1 = tmp[]
      tmp[] <- div(v1, sqrt(v))
    out[] <- tmp[]

The square root leaves the loop, and the cell `tmp` becomes the variable `c2`:

    const float v4 = t::sqrt(v3);
    for (int64_t i5 = 0; i5 < 100; ++i5) {
      const float v6 = c2;
      const float v7 = v6 / v4;
      c2 = v7;
    }

This is value numbering. An operation is looked up by its kind and the Values of its arguments, and a load also by the
version of its buffer, which each store changes. A new value goes to the outermost scope that has all of its arguments.
A load never moves above a store to its buffer. If its index may be out of range, it also stays below every branch,
check or loop test that may keep it from running. A variable that a `let` defines belongs to the scope of that `let`,
so what is computed from the variable stays there too.

A vector of the IR may take several registers, each of which is a C++ variable. Throughout, `k` numbers those registers.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from .. import tuning
from ..ir import BOOL, INT32, INT64, UNROUNDED, Access, Buffer, Expr, Index, Lanes, expr
from ..ir.dtypes import fits_in, is_half
from . import operations
from .code import Line, Name, Origin, Text, call, text
from .types import SCALAR_TYPES, literal, stored_dtype, value_type


@dataclass(eq=False)
class Scope:
    """A block of C++ that is being written."""

    depth: int
    repeats: bool = False  # whether it may run several times for one run of its parent
    is_guarded: bool = False  # whether the code that is added from now on may be skipped although its parent's runs
    is_open: bool = True  # whether its names can still be used
    lines: list[Line] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Value:
    """The C++ of an expression: a text for each register of a vector, or a single text for a scalar."""

    registers: Sequence[Text]
    scope: Scope
    is_vector: bool = False
    factors: tuple["Value", ...] = ()  # of a product that is left to the sum that uses it


def lanes_of(x: Expr) -> Lanes | None:
    return x.lane.data if x.lane else None


def register_count(lanes: Lanes | None) -> int:
    return lanes.count // lanes.width if lanes else 1


class Values:
    """Writes the expressions of one routine or kernel, and remembers the values that it has computed.

    `cells` gives the lane variable of each cell, or None for a scalar. With `calls_math`, no math function is inlined.
    """

    def __init__(self, cells: Mapping[Buffer, Expr | None], *, calls_math: bool) -> None:
        self.scopes = [Scope(0)]  # the open ones, from the outermost inwards
        self.pointers: dict[Buffer, Value] = {}  # to each array that is not a cell, once it is in scope
        self.origin: Origin | None = None  # of the statement that is being written
        self._calls_math = calls_math
        self._cells = {buffer: _cell_names(buffer, lane.data if lane else None) for buffer, lane in cells.items()}
        self._pure: dict[Expr, Value] = {}  # the variables, and the expressions that read no memory
        self._numbered: dict[Hashable, Value] = {}
        self._versions: dict[Buffer, tuple[object, Scope]] = {}  # each buffer's version, and the scope that made it

    def add(self, line: Line) -> None:
        line.origin = self.origin
        self.scopes[-1].lines.append(line)

    def bind(self, variable: Expr, registers: Sequence[Text]) -> None:
        self._pure[variable] = Value(registers, self.scopes[-1], is_vector=variable.lane is not None)

    def invalidate(self, buffers: frozenset[Buffer]) -> None:
        """Note that the buffers change here, so that a later load is neither reused nor moved above this place."""
        self._versions |= dict.fromkeys(buffers, (object(), self.scopes[-1]))

    def cell(self, buffer: Buffer) -> list[Name] | None:
        """Return the variable for each register of a cell, or None if the buffer is in memory."""
        return self._cells.get(buffer)

    def compute(self, roots: Sequence[Expr]) -> "Computed":
        """Emit code for these expressions. Loads see every store emitted so far."""
        computed = Computed(self._pure, {})
        # An expression can be too deep for recursion. Each node is visited twice: before its inputs, and after them.
        pending = [(x, False) for x in reversed(roots)]
        while pending:
            x, has_inputs = pending.pop()
            if has_inputs:
                table = computed.from_memory if x.reads else self._pure
                table[x] = self._value(x, computed)
            elif x not in computed.from_memory and not (x in self._pure and self._pure[x].scope.is_open):
                pending += [(x, True), *((arg, False) for arg in reversed(_inputs(x)))]
        return computed

    def scalar(self, x: Expr) -> Text:
        """Emit code for one scalar expression, and return its C++."""
        return self.compute([x]).register(x)

    def _value(self, x: Expr, computed: "Computed") -> Value:
        """Return the value of a node whose inputs are computed. It adds lines unless an equal value is in scope."""
        lanes = lanes_of(x)
        outermost = self.scopes[0]
        if x.op == "const":
            return Value([text(literal(x))], outermost)
        if x.op == "var":
            assert x.lane is x and lanes is not None  # every other variable has been bound
            firsts = range(0, lanes.count, lanes.width)
            numbers = [text(f"t::iota<{value_type(INT32, lanes)}>({first})") for first in firsts]
            return Value(numbers, outermost, is_vector=True)
        inputs = [computed[arg] for arg in _inputs(x)]
        scope = _innermost(outermost, *(value.scope for value in inputs))
        if x.op == UNROUNDED:
            return Value([], scope, is_vector=lanes is not None, factors=tuple(inputs))
        if x.op == "index" and lanes is None:
            return Value([text(f"{SCALAR_TYPES[x.dtype]}(", computed.index(x.data), ")")], scope)
        # The arguments' types are part of the key because `_inputs` may skip an argument, as it does a 16-bit cast.
        types = tuple(arg.dtype for arg in x.args)
        key: Hashable = (x.op, x.dtype, x.data, types, *(value.factors or value for value in inputs))
        if x.op == "load":
            version, changed_in = self._versions.get(x.data.buffer, (None, outermost))
            key = (key, version)
            scope = _innermost(scope, changed_in, self._outermost_safe_scope(x.data))
        if key not in self._numbered or not self._numbered[key].scope.is_open:
            self._numbered[key] = self._define(x, computed, self._sink(scope))
        return self._numbered[key]

    def _outermost_safe_scope(self, access: Access) -> Scope:
        """Return the outermost scope in which a load has its pointer, and cannot be out of range."""
        scopes = [self.scopes[0]]
        if access.buffer not in self._cells and not access.is_inside:
            scopes += [scope for scope in self.scopes if scope.is_guarded]
        if access.buffer in self.pointers:
            scopes.append(self.pointers[access.buffer].scope)
        return _innermost(*scopes)

    def _sink(self, scope: Scope) -> Scope:
        """Return the innermost scope that is in no more loops than `scope`. Leaving only a branch gains nothing."""
        depth = scope.depth
        while depth + 1 < len(self.scopes) and not self.scopes[depth + 1].repeats:
            depth += 1
        return self.scopes[depth]

    def _define(self, x: Expr, computed: "Computed", scope: Scope) -> Value:
        """Add a line to the scope for each register of a node."""
        lanes = lanes_of(x)
        weight = 1
        if x.op in tuning.MATH_INSTRUCTIONS and not self._calls_math:
            weight = tuning.MATH_INSTRUCTIONS[x.op]
        elif x.op == "load" and x.data.is_spread:
            weight = tuning.SPREAD_LOAD_WEIGHT
        names = [Name(value_type(x.dtype, lanes)) for _ in range(register_count(lanes))]
        may_call = (
            x.op in (*tuning.MATH_INSTRUCTIONS, "rem")
            or expr.is_lane_by_lane(x)
            or (x.op == "load" and x.data.is_spread)
        )
        origin = Origin(self.origin.statement, x.location) if self.origin and x.location else self.origin
        for k, name in enumerate(names):
            definition = text(f"const {name.type} ", name, " = ", self._formula(x, computed, k), ";")
            scope.lines.append(Line(definition, (name,), weight=weight, may_call=may_call, origin=origin))
        return Value([text(name) for name in names], scope, is_vector=lanes is not None)

    def _formula(self, x: Expr, computed: "Computed", k: int) -> Text:
        lanes = lanes_of(x)

        def register(arg: Expr) -> Text:
            return computed.register(arg, lanes, k)

        if x.op == "load":
            return self._load(x, computed, k)
        if x.op == "across":
            return self._across(x, computed[x.args[0]])
        if x.op == "index":
            assert lanes is not None
            return computed.vector_index(x.data, x.dtype, lanes, k)
        if x.op in ("add", "sub") and UNROUNDED in (x.args[0].op, x.args[1].op):
            return _multiply_add(x, computed, k)
        if _rounds_through_half(x):
            return call(f"t::round_as_{x.args[0].dtype.name}", register(x.args[0].args[0]))
        if x.op == "select" and x.args[0].lane is None:
            return text(computed.register(x.args[0]), " ? ", register(x.args[1]), " : ", register(x.args[2]))
        return operations.formula(
            x, list(map(register, x.args)), lanes, is_called=self._calls_math and x.op in tuning.MATH_INSTRUCTIONS
        )

    def _across(self, x: Expr, vector: Value) -> Text:
        """Return C++ that folds a vector to a scalar: first its registers in pairs, and then the last one's lanes."""
        registers = list(vector.registers)
        while len(registers) > 1:
            registers = [*registers[2:], call(f"t::{x.data}", *registers[:2])]
        if x.dtype != BOOL:
            return call("t::across", f"[](auto a, auto b) {{ return t::{x.data}(a, b); }}", registers[0])
        if x.data == "bit_xor":
            return text(call("t::across", "[](auto a, auto b) { return a ^ b; }", registers[0]), " != 0")
        return call("t::any" if x.data == "bit_or" else "t::all", registers[0])

    def _load(self, x: Expr, computed: "Computed", k: int) -> Text:
        if cell := self._cells.get(x.data.buffer):
            return text(cell[k])
        lanes, mask = lanes_of(x), expr.mask_of(x)
        if lanes:
            address = self.vector_address(x.data, computed, lanes, k)
            masks = [computed.register(mask, lanes, k)] if mask else []
            value = call(f"t::load<{value_type(stored_dtype(x.dtype), lanes)}>", address, *masks)
        else:
            element = self.element(x.data, computed)
            value = text("(", computed.register(mask), " ? ", element, " : 0)") if mask else element
        return operations.loaded_bool(value, lanes) if x.dtype == BOOL else value

    def element(self, access: Access, computed: "Computed") -> Text:
        """Return one element of an array, as C++ that can be read or assigned."""
        return text(self.pointers[access.buffer].registers[0], "[", computed.index(access.offset), "]")

    def vector_address(self, access: Access, computed: "Computed", lanes: Lanes, k: int) -> Text:
        """Return where the lanes of one register are in an array: side by side, at a fixed stride, or scattered."""
        pointer = self.pointers[access.buffer].registers[0]
        offset = access.offset
        varying = offset.where(lambda term: term.lane)
        if any(term.lane is not term for term in varying.terms):
            dtype = INT32 if access.buffer.size < 2**31 else INT64
            if not fits_in(varying.bounds, dtype):  # then only the whole offset is known to fit
                varying = offset
            first = text(pointer, " + (", computed.index(offset - varying), ")")
            return call("t::scattered", first, computed.vector_index(varying, dtype, lanes, k))
        stride = sum(varying.terms.values())
        first = text(pointer, " + (", computed.index(offset - varying + k * lanes.width * stride), ")")
        return first if stride == 1 else call("t::strided", first, str(stride))


def _cell_names(buffer: Buffer, lanes: Lanes | None) -> list[Name]:
    return [Name(value_type(buffer.dtype, lanes), "c", is_cell=True) for _ in range(register_count(lanes))]


def _innermost(*scopes: Scope) -> Scope:
    return max(scopes, key=lambda scope: scope.depth)


def _rounds_through_half(x: Expr) -> bool:
    """Return whether `x` converts a value to a 16-bit float and straight back, which one function does."""
    return x.op == "convert" and x.args[0].op == "convert" and is_half(x.args[0].dtype)


def _inputs(x: Expr) -> Sequence[Expr]:
    """Return the expressions that must be computed before `x`. Terms that cancel in an address are left out."""
    if x.op == "load":
        return [*x.data.offset.terms, *filter(None, [expr.mask_of(x)])]
    if _rounds_through_half(x):
        return x.args[0].args
    return x.args


def _multiply_add(x: Expr, computed: "Computed", k: int) -> Text:
    """Return the C++ of a sum or a difference that has an unrounded product on one side."""
    lanes = lanes_of(x)
    left, right = x.args
    product, addend = (left, right) if left.op == UNROUNDED else (right, left)
    factors = zip(computed[product].factors, product.args, strict=True)
    a, b = (_register(value, arg, lanes, k) for value, arg in factors)
    c = computed.register(addend, lanes, k)
    sign = "-" if x.op == "sub" else ""
    if product is left:
        return call("t::mul_add", a, b, text(sign, c))
    return call("t::mul_add", text(sign, a), b, c)


def _register(value: Value, x: Expr, lanes: Lanes | None, k: int) -> Text:
    if lanes is None or value.is_vector:
        return value.registers[k]
    return operations.broadcast(value.registers[0], x, lanes)


@dataclass
class Computed:
    """Holds the values of one statement's expressions."""

    pure: Mapping[Expr, Value]
    from_memory: dict[Expr, Value]  # the expressions that read memory, which the next statement must look up afresh

    def __getitem__(self, x: Expr) -> Value:
        return self.from_memory.get(x) or self.pure[x]

    def register(self, x: Expr, lanes: Lanes | None = None, k: int = 0) -> Text:
        """Return the C++ for one register of `x`. If `lanes` are given and `x` is a scalar, it is broadcast."""
        return _register(self[x], x, lanes, k)

    def index(self, index: Index) -> Text:
        """Return the C++ of a scalar index, in 64-bit arithmetic."""
        parts: list[Text] = []
        for term, factor in index.terms.items():
            value = self.register(term) if term.dtype == INT64 else call("int64_t", self.register(term))
            parts += [text(" + "), value if factor == 1 else text(value, f" * {factor}")]
        if index.constant or not parts:
            parts += [text(" + "), text(str(index.constant))]
        return text(*parts[1:])

    def vector_index(self, index: Index, dtype: np.dtype, lanes: Lanes, k: int) -> Text:
        """Return one register of an index. Its arithmetic wraps, as lanes that are not running may hold anything."""
        type_name = value_type(dtype, lanes)
        varying = index.where(lambda term: term.lane)
        total = call(f"t::splat<{type_name}>", self.index(index - varying))
        for term, factor in varying.terms.items():
            value = call(f"t::convert<{SCALAR_TYPES[dtype]}>", self.register(term, lanes, k))
            if factor != 1:
                value = call("t::mul", value, f"t::splat<{type_name}>({factor})")
            total = call("t::add", total, value)
        return total
