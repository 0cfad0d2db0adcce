"""Rewrites a program so that it has only *plain* types, which are those that C++ has.

A complex value becomes two *parts*, real and imaginary. A complex temporary becomes two arrays, which suits vectors.
This is `z - z.sum()`. Before:

    reduce add over i < 100
      tmp[] <- in[i]
    map j < 100
      out[j] <- sub(in[j], tmp[])

After:

    reduce add over i < 100
      tmp[] <- in[i, 0]
    reduce add over j < 100
      tmp1[] <- in[j, 1]
    map k < 100
      out[k, 0] <- sub(in[k, 0], tmp[])
      out[k, 1] <- sub(in[k, 1], tmp1[])

An input, a result or an array that a Call sees is never split, since others rely on its layout. It gains a last axis
of two instead.

A narrow number, which is a float or an integer of a few bits as in ir/narrow.py, has one part: the byte that holds it.
Its conversions become arithmetic on that byte.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from .. import ir
from ..ir import Access, Buffer, Expr, Index, Program, Rewriter, apply, complexes, expr, narrow, neutral
from ..ir.dtypes import is_narrow
from ..ir.rewrite import with_new_axes
from ..ir.terms import Term

_BYTE = np.dtype(np.uint8)


def _is_plain(dtype: np.dtype) -> bool:
    return dtype.kind != "c" and not is_narrow(dtype)


def _part_dtypes(dtype: np.dtype) -> list[np.dtype]:
    if dtype.kind == "c":
        return [complexes.part_dtype(dtype)] * 2
    return [_BYTE if is_narrow(dtype) else dtype]


def to_plain_types(program: Program) -> Program:
    statements = list(ir.nested(program.body))
    dtypes = {x.dtype for s in statements for x in s.nodes} | {x.dtype for s in statements for x in s.writes}
    if all(map(_is_plain, dtypes)):
        return program
    passed = (buffer for s in statements if isinstance(s, ir.Call) for buffer in s.buffers)
    splitter = _Splitter({*program.read, *program.written, *passed})
    read = [splitter.plain_buffers(buffer)[0] for buffer in program.read]
    written = [splitter.plain_buffers(buffer)[0] for buffer in program.written]
    return dataclasses.replace(program, body=splitter.body(program.body), read=read, written=written)


class _Splitter(Rewriter):
    """A Rewriter that splits values into plain parts. Its `expr` and `access` suit only values with one part."""

    def __init__(self, seen_outside: set[Buffer]) -> None:
        super().__init__({})
        self._seen_outside = seen_outside
        self._plain_buffers: dict[Buffer, list[Buffer]] = {}
        self._parts: dict[Expr, Sequence[Expr]] = {}

    def plain_buffers(self, buffer: Buffer) -> list[Buffer]:
        """Return what replaces a buffer: two buffers for a complex temporary or constant, and otherwise one."""
        if buffer not in self._plain_buffers:
            self._plain_buffers[buffer] = [buffer] if _is_plain(buffer.dtype) else self._new_buffers(buffer)
        return self._plain_buffers[buffer]

    def _new_buffers(self, buffer: Buffer) -> list[Buffer]:
        dtype = _part_dtypes(buffer.dtype)[0]
        is_complex = buffer.dtype.kind == "c"
        value = buffer.value
        if is_complex and buffer not in self._seen_outside:
            values = (None, None) if value is None else (value.real.copy(), value.imag.copy())
            return [Buffer(buffer.name, dtype, buffer.shape, buffer.fixed, part) for part in values]
        shape = (*buffer.shape, 2) if is_complex else buffer.shape
        value = None if value is None else np.frombuffer(value.tobytes(), dtype).reshape(shape)
        return [Buffer(buffer.name, dtype, shape, buffer.fixed, value)]

    def _part_accesses(self, access: Access) -> list[Access]:
        buffers = self.plain_buffers(access.buffer)
        point = tuple(map(self.index, access.point))
        if len(buffers[0].shape) > len(point):  # The parts lie along a new last axis.
            return [Access(buffers[0], (*point, Index(k))) for k in range(2)]
        return [Access(buffer, point) for buffer in buffers]

    def access(self, access: Access) -> Access:
        return self._part_accesses(access)[0]

    def expr(self, root: Expr) -> Expr:
        return self.parts(root)[0]

    def parts(self, root: Expr) -> Sequence[Expr]:
        """Return the plain expressions that stand for an expression of any type."""
        for x in expr.walk([root], self._parts):
            is_untouched = _is_plain(x.dtype) and all(_is_plain(arg.dtype) for arg in x.args)
            self._parts[x] = [self._rebuilt(x)] if is_untouched else self._split(x)
            for part in self._parts[x]:
                expr.locate(part, x.location)
            self._done[x] = self._parts[x][0]
        return self._parts[root]

    def _split(self, x: Expr) -> Sequence[Expr]:
        """Return the parts of one operation whose result or operands are not plain. Its operands are split already."""
        dtypes = _part_dtypes(x.dtype)
        args = [self._parts[arg] for arg in x.args]
        match x.op:
            case "const":
                return [expr.const(part, dtypes[0]) for part in np.frombuffer(x.data, dtypes[0])]
            case "var":
                return [expr.var(dtype) for dtype in dtypes]
            case "load":
                mask = expr.mask_of(x)
                return [expr.load(*access, mask and self.expr(mask)) for access in self._part_accesses(x.data)]
            case "select":
                return [apply("select", args[0][0], *pair) for pair in zip(args[1], args[2], strict=True)]
            case "bit_cast":
                return [expr.bit_cast(args[0][0], dtypes[0])]
            case "complex":
                return [args[0][0], args[1][0]]
            case "convert":
                return self._converted(args[0], x.args[0].dtype, x.dtype)
        result = complexes.FUNCTIONS[x.op](*(tuple(map(Term, arg)) for arg in args))
        return [term.x for term in (result if isinstance(result, tuple) else [result])]

    def _converted(self, parts: Sequence[Expr], old: np.dtype, new: np.dtype) -> Sequence[Expr]:
        if is_narrow(old):
            return [narrow.decode(Term(parts[0]), old).x]
        if is_narrow(new):
            return [narrow.encode(Term(parts[0]), new).x]
        # A real number gains an imaginary part of zero, and a conversion to a real type drops the imaginary part.
        dtypes = _part_dtypes(new)
        padded = [*parts, expr.const(0, dtypes[0])]
        return [expr.convert(part, dtype) for part, dtype in zip(padded, dtypes, strict=False)]

    def _stores(self, store: ir.Store) -> list[ir.Store]:
        if store.atomic:
            return [self.store(store)]
        mask = store.mask and self.expr(store.mask)
        pairs = zip(self._part_accesses(store.targets[0]), self.parts(store.value), strict=True)
        return [ir.Store(*access, part, mask) for access, part in pairs]

    def _statement(self, s: ir.Statement) -> ir.Body:
        if isinstance(s, ir.Map):
            return [ir.Map(self.axes(s.axes), [new for store in s.stores for new in self._stores(store)], s.ordered)]
        if isinstance(s, ir.Let):
            return list(map(ir.Let, self.parts(s.variable), self.parts(s.value)))
        if not isinstance(s, ir.Reduce) or s.store.value.dtype.kind != "c":
            return super()._statement(s)
        if s.op != "add":  # Only a sum can take each part by itself.
            return self.body(_as_sequential_loops(s))
        axes, inner = self.axes(s.axes), self.axes(s.inner)
        return [new for store in self._stores(s.store) for new in with_new_axes(ir.Reduce(axes, inner, "add", store))]


def _as_sequential_loops(s: ir.Reduce) -> ir.Body:
    """Return a reduction as loops that combine one term at a time into its result."""
    target = s.store.targets[0]
    start = ir.Map(s.axes, [ir.Store(*target, neutral(s.op, s.store.value.dtype))])
    step = ir.Map(s.axes, [ir.Store(*target, apply(s.op, expr.load(*target), s.store.value))])
    return [*with_new_axes(start), *ir.in_loops(s.inner, [step])]
