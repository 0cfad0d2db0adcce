"""Writes the tile IR as C++. Each expression is computed in the outermost loop that it can be."""

import contextlib
from collections.abc import Iterator, Sequence

import ml_dtypes
import numpy as np

from . import expr, ir
from .expr import Buffer, Expr, Index
from .passes import cost
from .rewrite import accesses, is_pointwise, is_regular
from .text import Names

C_TYPES = {
    np.dtype(bool): "bool",
    **{np.dtype(f"{sign}int{bits}"): f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    np.dtype(np.float16): "t::float16",
    np.dtype(ml_dtypes.bfloat16): "t::bfloat16",
    np.dtype(np.float32): "float",
    np.dtype(np.float64): "double",
}
_VECTOR_BYTES = 32
_UNNAMED = ("const", "var", "index", "unrounded_mul")  # written out where they are used
_PRIVATE_BYTES = 32_768  # of a thread's stack


def stored_dtype(dtype: np.dtype) -> np.dtype:
    """Memory that nothing has written yet is not a valid bool, and bytes vectorise better."""
    return np.dtype(np.uint8) if dtype == expr.BOOL else dtype


def stored_type(dtype: np.dtype) -> str:
    return C_TYPES[stored_dtype(dtype)]


def parameter_type(dtype: np.dtype) -> str:
    return stored_type(dtype).replace("t::", "js::")


def quoted(text: str) -> str:
    safe = lambda byte: 32 <= byte < 127 and chr(byte) not in '"\\?'
    return '"' + "".join(chr(c) if safe(c) else f"\\{c:03o}" for c in text.encode(errors="replace")) + '"'


def _literal(x: Expr) -> str:
    name = C_TYPES[x.dtype]
    if x.dtype.kind in "bi" and abs(int(x.value)) < 2**63:
        return f"{name}({int(x.value)})"
    if x.dtype.kind == "f" and x.dtype.itemsize >= 4 and np.isfinite(x.value):
        return f"{name}({float(x.value)!r})"
    return f"t::bit_cast<{name}>(uint{8 * x.dtype.itemsize}_t({int.from_bytes(x.data, 'little'):#x}u))"


def _shared_axis(statement: ir.Statement) -> ir.Axis | None:
    """Along which it can be spread over threads, if that pays."""
    axis = None
    if isinstance(statement, ir.Loop) and statement.count and statement.private is not None:
        if sum(buffer.size * buffer.dtype.itemsize for buffer in statement.private) <= _PRIVATE_BYTES:
            axis = statement.variable, Index.of(statement.count)
    elif isinstance(statement, ir.Map | ir.Reduce) and statement.axes and is_regular(statement):
        axis = statement.axes[0] if isinstance(statement, ir.Reduce) or is_pointwise([statement]) else None
    return axis if axis and cost.estimate([statement]) > 4 * cost.THREADED else None


def _reuses_short_rows(statement: ir.Statement) -> bool:
    """Whether a Map comes back to a row so short, and so often, that it should stay in registers."""
    if not isinstance(statement, ir.Map) or len(statement.axes) < 2 or not is_regular(statement):
        return False
    (row, rows), (column, columns) = statement.axes[-2:]
    is_reused = any(column in offset.terms and row not in offset.terms for _, offset in accesses(statement))
    return is_reused and columns.constant <= 32 and rows.constant * columns.constant >= 512


class Emitter:
    """With `threads`, a large statement is spread over them, through the variable `context`."""

    def __init__(self, threads: bool = False) -> None:
        self._threads = threads
        self._ranges: set[Expr] = set()  # the variables that run from `low` to `high`
        self.names = Names()
        self.lines: list[str] = []
        self._indent = 0
        self._ready: set[Expr] = set()

    def line(self, text: str) -> None:
        self.lines.append("  " * self._indent + text)

    @contextlib.contextmanager
    def block(self, head: str = "", tail: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._indent += 1
        outer = set(self._ready)
        yield
        self._ready = outer
        self._indent -= 1
        self.line("}" + tail)

    def name(self, x: Expr) -> str:
        if x.op == "index":
            return f"({self.index(x.data)})"
        return _literal(x) if x.op == "const" else self.names[x]

    def index(self, index: Index) -> str:
        wide = lambda x: self.name(x) if x.dtype == expr.INT64 else f"int64_t({self.name(x)})"
        terms = [wide(term) + f" * {factor}" * (factor != 1) for term, factor in index.terms.items()]
        return " + ".join(terms + [str(index.constant)] * bool(index.constant or not terms))

    def pointer(self, buffer: Buffer, written: bool) -> str:
        """As a parameter."""
        return f"{'const ' * (not written)}{stored_type(buffer.dtype)}* __restrict {self.names[buffer]}"

    def _element(self, buffer: Buffer, offset: Index) -> str:
        return f"{self.names[buffer]}[{self.index(offset)}]"

    def _formula(self, x: Expr) -> str:
        if x.op in ("add", "sub") and any(arg.op == "unrounded_mul" for arg in x.args):
            left, right = x.args
            sign = "-" if x.op == "sub" else ""
            if left.op == "unrounded_mul":
                return self._plus_product(sign + self.name(right), left)
            return self._plus_product(self.name(left), right, sign)
        kind, args = C_TYPES[x.dtype], list(map(self.name, x.args))
        if x.op == "load":
            element = self._element(*x.data) + " != 0" * (x.dtype == expr.BOOL)
            return f"{args[-1]} ? {element} : {kind}(0)" if expr.mask_of(x) else element
        if x.op == "convert" and x.args[0].op == "convert" and expr.is_half(x.args[0].dtype):
            return f"t::rounded<{C_TYPES[x.args[0].dtype]}>({self.name(x.args[0].args[0])})"
        return f"t::{x.op}{f'<{kind}>' * (x.op in ('convert', 'bit_cast'))}({', '.join(args)})"

    def _plus_product(self, addend: str, product: Expr, sign: str = "") -> str:
        a, b = map(self.name, product.args)
        return f"t::mul_add({sign}{a}, {b}, {addend})"

    def compute(self, roots: Sequence[Expr], unknown: Sequence[Expr | None] = ()) -> None:
        """All that does not depend on the `unknown` variables."""
        for x in expr.walk(roots):
            if x.op not in _UNNAMED and x not in self._ready and x.variables.isdisjoint(unknown):
                self.line(f"const {C_TYPES[x.dtype]} {self.names[x]} = {self._formula(x)};")
                self._ready.add(x)

    def _for(self, variable: Expr, count: str) -> str:
        i, (low, high) = self.names[variable], ("low", "high") if variable in self._ranges else ("0", count)
        return f"for (int64_t {i} = {low}; {i} < {high}; ++{i})"

    @contextlib.contextmanager
    def _loops(self, axes: list[ir.Axis], roots: list[Expr], later: list[Expr | None], simd: bool) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for k, (variable, extent) in enumerate(axes):
                # A loop that may not run at all must not have its loads moved out of it.
                needed = [*extent.terms] if any(size.bounds[0] <= 0 for _, size in axes[k:]) else roots
                self.compute(needed, [*(v for v, _ in axes[k:]), *later])
                if simd and k == len(axes) - 1:
                    self.line("#pragma omp simd")
                stack.enter_context(self.block(self._for(variable, self.index(extent))))
            self.compute(roots, later)
            yield

    def body(self, statements: list[ir.Statement]) -> None:
        for statement in statements:
            if isinstance(statement, ir.Let):
                self.line(f"{C_TYPES[statement.variable.dtype]} {self.names[statement.variable]};")
            # A block of its own, so that no later statement takes a load's value from this one.
            with self._block_for(statement):
                self._statement(statement, ir.expressions(statement))

    @contextlib.contextmanager
    def _block_for(self, statement: ir.Statement) -> Iterator[None]:
        axis = _shared_axis(statement) if self._threads and not self._ranges else None
        if axis:
            self._ranges = {axis[0]}
            head = f"context.parallel_for({axis[1].constant}, [&](int64_t low, int64_t high)"
            with self.block(head, ");"), self._function(statement, getattr(statement, "private", [])):
                yield
            self._ranges = set()
        else:
            with self._function(statement, []) if _reuses_short_rows(statement) else self.block():
                yield

    @contextlib.contextmanager
    def _function(self, statement: ir.Statement, private: list[Buffer]) -> Iterator[None]:
        """One of its own has all the registers, and knows that its buffers do not overlap."""
        written = [buffer for s in ir.nested([statement]) for buffer in ir.writes(s)]
        read = [buffer for s in ir.nested([statement]) for buffer in ir.reads(s)]
        buffers = [buffer for buffer in dict.fromkeys([*read, *written]) if buffer not in private]
        pointers = ", ".join(self.pointer(buffer, buffer in written) for buffer in buffers)
        arguments = ", ".join(self.names[buffer] for buffer in buffers)
        with self.block(f"[=]({pointers}) __attribute__((noinline))", f"({arguments});"):
            for buffer in private:
                self.line(f"alignas(64) {stored_type(buffer.dtype)} {self.names[buffer]}[{buffer.size}];")
            yield

    def _statement(self, statement: ir.Statement, roots: list[Expr]) -> None:
        if isinstance(statement, ir.Map):
            # In an ordered map, a load may depend on the store before it, and so must stay in the loop.
            movable, atomics = [] if statement.ordered else roots, [s.atomic for s in statement.stores]
            with self._loops(statement.axes, movable, atomics, not statement.ordered):
                self.compute(roots, atomics)
                for store in statement.stores:
                    self._store(store)
            return
        if isinstance(statement, ir.Reduce):
            return self._reduce(statement, roots)
        self.compute(roots)
        match statement:
            case ir.Matmul(sizes, a, b, c):
                # Integers wrap, which signed ones may not.
                kind = C_TYPES[c[0].dtype].replace("int", "uint") if c[0].dtype.kind == "i" else C_TYPES[c[0].dtype]
                pa, pb, pc = (f"({kind}*)&{self._element(m[0], m[1])}" for m in (a, b, c))
                matrices = f"{{{pa}, {a[2]}, {a[3]}}}, {{{pb}, {b[2]}, {b[3]}}}, {pc}, {c[2]}"
                threads = ", &context" * (self._threads and cost.estimate([statement]) > 16 * cost.THREADED)
                self.line(f"t::Matmul<{kind}>::run({', '.join(map(str, sizes))}, {matrices}{threads});")
            case ir.Let(variable, value):
                self.line(f"{self.names[variable]} = {self.name(value)};")
            case ir.Check(condition, message):
                self.line(f"if (!{self.name(condition)}) return {quoted(message)};")
            case ir.Break(unless):
                self.line(f"if (!{self.name(unless)}) break;")
            case ir.If(condition, body):
                self._nested(f"if ({self.name(condition)})", body)
            case ir.Loop(variable, count, body):
                # C++ lets a compiler assume that a loop without effects ends.
                endless = 'for (;; ({ __asm__ volatile(""); }))'
                self._nested(self._for(variable, self.name(count)) if count else endless, body)

    def _nested(self, head: str, body: list[ir.Statement]) -> None:
        with self.block(head):
            self._ready = set()
            self.body(body)

    def _store(self, store: ir.Store) -> None:
        target = self._element(store.buffer, store.offset)
        guard = f"if ({self.name(store.mask)}) " if store.mask else ""
        if store.atomic is None or store.old_to is None:
            return self.line(f"{guard}{target} = {self.name(store.value)};")
        update = f"t::atomic_update(&{target}, [&]({C_TYPES[store.atomic.dtype]} {self.names[store.atomic]})"
        with self.block(f"{guard}{self._element(*store.old_to)} = {update}", ");"):
            self.compute([store.value])
            self.line(f"return {self.name(store.value)};")

    def _reduce(self, statement: ir.Reduce, roots: list[Expr]) -> None:
        *middle, (last, extent) = statement.inner
        value, op, i = statement.store.value, f"t::{statement.op}", self.names[last]
        lanes = ir.reduction_lanes(extent.constant, value.dtype.itemsize)
        # What does not fill a vector is kept apart: a load that spans several earlier stores stalls.
        odd = extent.constant % min(lanes, _VECTOR_BYTES // value.dtype.itemsize)
        whole, even = extent.constant // lanes * lanes, extent.constant - odd
        with self._loops(statement.axes, roots, [v for v, _ in statement.inner], False):
            for array, width in [("lanes", lanes), ("odd", odd)][: 1 + bool(odd)]:
                self.line(f"{C_TYPES[value.dtype]} {array}[{width}];")
                self.line(f"for (int l = 0; l < {width}; ++l) {array}[l] = {self.name(statement.start)};")
            with self._loops(middle, roots, [last], False):
                for head, array, width in [
                    (f"for (int64_t first = 0; first < {whole}; first += {lanes})", "lanes", lanes),
                    (f"if (const int64_t first = {whole})", "lanes", even - whole),
                    (f"if (const int64_t first = {even})", "odd", odd),
                ]:
                    if width:
                        with self.block(head):
                            self.line("#pragma omp simd")
                            with self.block(f"for (int64_t l = 0; l < {width}; ++l)"):
                                self.line(f"const int64_t {i} = first + l;")
                                self.compute(roots)
                                if value.op == "unrounded_mul":
                                    self.line(f"{array}[l] = {self._plus_product(f'{array}[l]', value)};")
                                else:
                                    self.line(f"{array}[l] = {op}({array}[l], {self.name(value)});")
            while (lanes := lanes // 2) > 0:
                self.line("#pragma omp simd")
                self.line(f"for (int l = 0; l < {lanes}; ++l) lanes[l] = {op}(lanes[l], lanes[l + {lanes}]);")
            if odd:
                self.line(f"for (int l = 0; l < {odd}; ++l) lanes[0] = {op}(lanes[0], odd[l]);")
            self.line(f"{self._element(statement.store.buffer, statement.store.offset)} = lanes[0];")
