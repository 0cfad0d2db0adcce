"""Runs a body for several values of one variable at once, each in a lane of the vectors.

What differs between lanes gets a last axis for them. Where they part ways, all go on under a mask.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from .. import expr, ir
from ..builder import new_axes
from ..expr import BOOL, Buffer, Expr, Index, apply
from ..rewrite import Access, Rewriter
from ..rules.indexing import all_of
from .divergence import Divergence
from .folds import as_maps

_FLAG = np.dtype(np.int32)  # all ones or all zeros, which vectorises better than bool
_SUM_BYTES = 256  # of the partial results that stay in registers
_WORTH_TWO = 8  # a Map with this many points in a lane also has a version without masks


@dataclass(frozen=True)
class _Mask:
    """Which lanes are running, and the buffers in which the others' elements must stay as they are."""

    flags: Buffer
    total: Buffer  # their sum
    active: Expr
    guarded: Collection[Buffer]


class Lockstep:
    """The runs of `body` must be independent. Each has its own copy of all that it writes, but for the `shared`."""

    def __init__(
        self, body: list[ir.Statement], variable: Expr, shared: Collection[Buffer], lasting: list[Buffer]
    ) -> None:
        self._body, self._variable, self._shared = body, variable, shared
        self._known = Divergence(body, variable, [*shared, *lasting])
        self._own = [x for x in self._known.varying if x is not variable and x not in shared]

    @property
    def is_possible(self) -> bool:
        for statement in ir.nested(self._body):
            extents = [term for _, extent in getattr(statement, "axes", ()) for term in extent.terms]
            if any(store.atomic for store in ir.stores(statement)) or self._known.differs(extents):
                return False
        return True

    @property
    def lane_bytes(self) -> int:
        return sum(x.dtype.itemsize * x.size for x in self._own if isinstance(x, Buffer))

    def widen(self, parts: list[list[ir.Statement]], first: Index, width: int) -> list[list[ir.Statement]]:
        """Parts of the body, for the values from `first` on. Afterwards `wide` has the copies."""
        self._width = width
        self._axes, (self._lane,) = new_axes([width])
        self._place = first + self._lane
        self.wide: dict[Expr | Buffer, Buffer] = {}
        for x in self._own:
            self._add(x)
        return [list(self._block(part, None)) for part in parts]

    def _add(self, x: Expr | Buffer) -> None:
        dtype, size = (x.dtype, x.size) if isinstance(x, Buffer) else (_FLAG if x.dtype == BOOL else x.dtype, 1)
        self.wide[x] = Buffer("lanes", dtype, size * self._width)
        self._known.varying.add(x)

    def _rewriter(self, mask: _Mask | None) -> Rewriter:
        def move(buffer: Buffer, offset: Index) -> Access:
            return (self.wide[buffer], offset * self._width + self._lane) if buffer in self.wide else (buffer, offset)

        def replace(old: Expr, new: Expr) -> Expr:
            if old in self.wide:
                return _as(expr.load(self.wide[old], self._lane), old.dtype)
            if mask and old.op == "load" and self._may_stray(old.data[0], old.data[1], expr.mask_of(old)):
                return expr.load(new.data[0], new.data[1], _running(mask, expr.mask_of(new)))
            return new

        return Rewriter({self._variable: self._place}, move, replace)

    def _may_stray(self, buffer: Buffer, offset: Index, mask: Expr | None) -> bool:
        """In a lane that is not running, and so has passed no check."""
        is_inside = buffer.size != expr.OPEN_SIZE and offset.is_inside(buffer.size)
        return not is_inside and self._known.differs([*offset.terms, mask])

    def _block(self, body: list[ir.Statement], mask: _Mask | None) -> Iterator[ir.Statement]:
        known, rewriter = self._known, self._rewriter(mask)
        for statement in body:
            match statement:
                case ir.Map(axes, stores, ordered):
                    # Those that differ go first, because they may read the others' old values.
                    if own := [s for s in stores if s.buffer in known.varying]:
                        yield from self._map(axes, own, mask)
                    if common := [s for s in stores if s.buffer not in known.varying]:
                        yield ir.Map(axes, common, ordered)
                case ir.Reduce() | ir.Matmul() if ir.writes(statement)[0] in known.varying:
                    yield from self._block(self._folded(statement), mask)
                case ir.Let(variable, value) if variable in self.wide:
                    yield self._set(self.wide[variable], rewriter.expr(value))
                case ir.Check(condition, message) if known.differs([condition]):
                    bad = _running(mask, apply("bit_not", rewriter.expr(condition)))
                    total = Buffer("total", _FLAG, 1)
                    yield from (self._count(total, _as(bad, _FLAG)), ir.Check(apply("bit_not", _any(total)), message))
                case ir.Break(unless) if mask and known.differs([unless]):
                    yield from self._narrow(mask, _running(mask, rewriter.expr(unless)))
                    yield ir.Break(_any(mask.total))
                case ir.Loop() | ir.If():
                    yield from self._region(statement, rewriter, mask)
                case _:
                    yield statement

    def _region(self, region: ir.Loop | ir.If, rewriter: Rewriter, mask: _Mask | None) -> Iterator[ir.Statement]:
        condition = region.condition if isinstance(region, ir.If) else expr.const(True, BOOL)
        if self._known.splits(region):
            flags, running = Buffer("active", _FLAG, self._width), _running(mask, rewriter.expr(condition))
            active = _as(expr.load(flags, self._lane), BOOL)
            mask = _Mask(flags, Buffer("total", _FLAG, 1), active, self._known.escaping(region))
            yield from self._narrow(mask, running)
            condition = _any(mask.total)
        body = list(self._block(region.body, mask))
        yield ir.If(condition, body) if isinstance(region, ir.If) else ir.Loop(region.variable, region.count, body)

    def _map(self, axes: list[ir.Axis], stores: list[ir.Store], mask: _Mask | None) -> list[ir.Statement]:
        def under(mask: _Mask | None) -> ir.Map:
            rewriter = self._rewriter(mask)
            return ir.Map([*axes, *self._axes], [self._store(store, rewriter, mask) for store in stores])

        masked, points = under(mask), math.prod(extent.bounds[1] for _, extent in axes)
        if not mask or points < _WORTH_TWO or masked == (plain := under(None)):
            return [masked]
        is_full = apply("le", expr.load(mask.total, Index()), expr.const(-self._width, _FLAG))
        return [ir.If(is_full, [plain]), ir.If(apply("bit_not", is_full), [masked], is_rare=True)]

    def _store(self, store: ir.Store, rewriter: Rewriter, mask: _Mask | None) -> ir.Store:
        new = rewriter.store(store)
        if not mask or not (store.buffer in mask.guarded or self._may_stray(store.buffer, store.offset, store.mask)):
            return new
        if store.mask or store.buffer not in self.wide or self._known.differs(store.offset.terms):
            return ir.Store(new.buffer, new.offset, new.value, _running(mask, new.mask))
        old = expr.load(new.buffer, new.offset)
        return ir.Store(new.buffer, new.offset, _blend(expr.load(mask.flags, self._lane), new.value, old))

    def _set(self, buffer: Buffer, value: Expr) -> ir.Map:
        return ir.Map(self._axes, [ir.Store(buffer, self._lane, _as(value, buffer.dtype))])

    def _count(self, total: Buffer, flag: Expr) -> ir.Reduce:
        return ir.Reduce([], self._axes, "add", expr.const(0, _FLAG), ir.Store(total, Index(), flag))

    def _narrow(self, mask: _Mask, running: Expr) -> list[ir.Statement]:
        return [self._set(mask.flags, running), self._count(mask.total, expr.load(mask.flags, self._lane))]

    def _folded(self, statement: ir.Reduce | ir.Matmul) -> list[ir.Statement]:
        body, sums = as_maps(statement, _SUM_BYTES // self._width)
        for buffer in sums:
            self._add(buffer)
        return body


def _as(x: Expr, dtype: np.dtype) -> Expr:
    """Between a bool and a flag."""
    if x.dtype == dtype:
        return x
    return apply("ne", x, expr.const(0, _FLAG)) if dtype == BOOL else apply("neg", expr.convert(x, _FLAG))


def _blend(flag: Expr, new: Expr, old: Expr) -> Expr:
    """By bits. A compiler turns a select into a branch around the store."""
    if new.dtype == BOOL:
        return _as(_blend(flag, _as(new, _FLAG), _as(old, _FLAG)), BOOL)
    whole = np.dtype(f"i{new.dtype.itemsize}")
    before = expr.bit_cast(old, whole)
    change = apply("bit_and", apply("bit_xor", expr.bit_cast(new, whole), before), expr.convert(flag, whole))
    return expr.bit_cast(apply("bit_xor", before, change), new.dtype)


def _any(total: Buffer) -> Expr:
    return _as(expr.load(total, Index()), BOOL)


def _running(mask: _Mask | None, condition: Expr | None) -> Expr:
    """Whether a lane is running, and meets the condition."""
    return all_of([*([mask.active] if mask else []), *filter(None, [condition])])
