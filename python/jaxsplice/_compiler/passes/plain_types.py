"""Rewrites a program so that it has only the types that C++ has.

A complex temporary becomes two arrays, which suits vectors. A complex array that others see gains a last axis of two.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from .. import ir
from ..ir import Access, Buffer, Expr, Index, Program, Rewriter, apply, complexes, expr, narrow, neutral
from ..ir.rewrite import with_new_axes
from ..ir.terms import Term

_BYTE = np.dtype(np.uint8)


def _is_plain(dtype: np.dtype) -> bool:
    return dtype.kind != "c" and not expr.is_narrow(dtype)


def _parts_of(dtype: np.dtype) -> list[np.dtype]:
    if dtype.kind == "c":
        return [complexes.part_dtype(dtype)] * 2
    return [_BYTE if expr.is_narrow(dtype) else dtype]


def to_plain_types(program: Program) -> Program:
    statements = list(ir.nested(program.body))
    dtypes = {x.dtype for s in statements for x in s.nodes} | {x.dtype for s in statements for x in s.writes}
    if all(map(_is_plain, dtypes)):
        return program
    passed = (buffer for s in statements if isinstance(s, ir.Call) for buffer in s.buffers)
    splitter = _Splitter({*program.read, *program.written, *passed})
    read, written = ([splitter.homes(buffer)[0] for buffer in side] for side in (program.read, program.written))
    return dataclasses.replace(program, body=splitter.body(program.body), read=read, written=written)


class _Splitter(Rewriter):
    """`expr` gives the copy of a plain expression. `parts` takes any."""

    def __init__(self, seen_outside: set[Buffer]) -> None:
        super().__init__({})
        self._seen_outside = seen_outside
        self._homes: dict[Buffer, list[Buffer]] = {}
        self._parts: dict[Expr, Sequence[Expr]] = {}

    def homes(self, buffer: Buffer) -> list[Buffer]:
        if buffer not in self._homes:
            dtypes, value = _parts_of(buffer.dtype), buffer.value
            if _is_plain(buffer.dtype):
                self._homes[buffer] = [buffer]
            elif len(dtypes) == 2 and buffer not in self._seen_outside:
                values = (None, None) if value is None else (value.real.copy(), value.imag.copy())
                self._homes[buffer] = [Buffer(buffer.name, dtypes[0], buffer.shape, buffer.fixed, x) for x in values]
            else:
                shape = (*buffer.shape, 2) if len(dtypes) == 2 else buffer.shape
                value = None if value is None else np.frombuffer(value.tobytes(), dtypes[0]).reshape(shape)
                self._homes[buffer] = [Buffer(buffer.name, dtypes[0], shape, buffer.fixed, value)]
        return self._homes[buffer]

    def _places(self, access: Access) -> list[Access]:
        homes, point = self.homes(access.buffer), tuple(map(self.index, access.point))
        if len(homes[0].shape) > len(point):
            return [Access(homes[0], (*point, Index(k))) for k in range(2)]
        return [Access(home, point) for home in homes]

    def access(self, access: Access) -> Access:
        return self._places(access)[0]

    def expr(self, root: Expr) -> Expr:
        return self.parts(root)[0]

    def parts(self, root: Expr) -> Sequence[Expr]:
        for x in expr.walk([root], self._parts):
            is_untouched = _is_plain(x.dtype) and all(_is_plain(arg.dtype) for arg in x.args)
            self._parts[x] = [self._rebuilt(x)] if is_untouched else self._split(x)
            for part in self._parts[x]:
                expr.locate(part, x.location)
            self._done[x] = self._parts[x][0]
        return self._parts[root]

    def _split(self, x: Expr) -> Sequence[Expr]:
        dtypes, args = _parts_of(x.dtype), [self._parts[arg] for arg in x.args]
        match x.op:
            case "const":
                return [expr.const(part, dtypes[0]) for part in np.frombuffer(x.data, dtypes[0])]
            case "var":
                return [expr.var(dtype) for dtype in dtypes]
            case "load":
                mask = expr.mask_of(x)
                return [expr.load(*place, mask and self.expr(mask)) for place in self._places(x.data)]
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
        if expr.is_narrow(old):
            return [narrow.decode(Term(parts[0]), old).x]
        if expr.is_narrow(new):
            return [narrow.encode(Term(parts[0]), new).x]
        dtypes = _parts_of(new)
        padded = [*parts, expr.const(0, dtypes[0])]
        return [expr.convert(part, dtype) for part, dtype in zip(padded, dtypes, strict=False)]

    def _stores(self, store: ir.Store) -> list[ir.Store]:
        if store.atomic:
            return [self.store(store)]
        mask = store.mask and self.expr(store.mask)
        pairs = zip(self._places(store.targets[0]), self.parts(store.value), strict=True)
        return [ir.Store(*place, part, mask) for place, part in pairs]

    def _statement(self, s: ir.Statement) -> ir.Body:
        if isinstance(s, ir.Map):
            return [ir.Map(self.axes(s.axes), [new for store in s.stores for new in self._stores(store)], s.ordered)]
        if isinstance(s, ir.Let):
            return list(map(ir.Let, self.parts(s.variable), self.parts(s.value)))
        if not isinstance(s, ir.Reduce) or s.store.value.dtype.kind != "c":
            return super()._statement(s)
        if s.op != "add":
            return self.body(_step_by_step(s))
        axes, inner = self.axes(s.axes), self.axes(s.inner)
        return [new for store in self._stores(s.store) for new in with_new_axes(ir.Reduce(axes, inner, "add", store))]


def _step_by_step(s: ir.Reduce) -> ir.Body:
    target = s.store.targets[0]
    start = ir.Map(s.axes, [ir.Store(*target, neutral(s.op, s.store.value.dtype))])
    step = ir.Map(s.axes, [ir.Store(*target, apply(s.op, expr.load(*target), s.store.value))])
    return [*with_new_axes(start), *ir.in_loops(s.inner, [step])]
