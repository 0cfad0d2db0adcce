"""Runs a series of statements a few rows at a time, so that what passes between them stays in the L1 cache."""

import collections
import math
from collections.abc import Collection

from .. import expr, ir
from ..expr import Buffer, Expr, Index
from ..rewrite import Access, Rewriter, accesses, is_regular

_GROUP_BYTES = 12_288  # of all that the series touches for one group of rows
Rowwise = ir.Map | ir.Reduce


def fuse_rows(body: list[ir.Statement], outside: Collection[Buffer]) -> None:
    """The buffers `outside` must keep their layout."""
    users = collections.Counter(buffer for s in ir.nested(body) for buffer in {*ir.reads(s), *ir.writes(s)})
    users.update(set(outside))
    for block in ir.blocks(body):
        result: list[ir.Statement] = []
        series = _Series()
        for statement in block:
            if not series.accepts(statement):
                result += series.fused(users)
                series = _Series()
                result += [statement] * (not series.accepts(statement))
        block[:] = [*result, *series.fused(users)]


class _Series:
    """Statements whose first axes have one extent, and in which each row keeps to its own part of what is written."""

    def __init__(self) -> None:
        self._statements: list[Rowwise] = []
        self._written: set[Buffer] = set()
        self._accesses: dict[Buffer, list[tuple[Expr, set[Expr], Index]]] = {}  # with its row, and all its variables

    def accepts(self, statement: ir.Statement) -> bool:
        if not isinstance(statement, Rowwise) or not is_regular(statement) or not statement.axes:
            return False
        row, count = statement.axes[0]
        if self._statements and count != self._statements[0].axes[0][1]:
            return False
        own = {variable for variable, _ in ir.axes_of(statement)}
        added: dict[Buffer, list[tuple[Expr, set[Expr], Index]]] = {}
        for buffer, offset in accesses(statement):
            added.setdefault(buffer, list(self._accesses.get(buffer, ()))).append((row, own, offset))
        written = self._written | set(ir.writes(statement))
        if not all(_row_layout(uses) for buffer, uses in added.items() if buffer in written):
            return False
        self._statements.append(statement)
        self._written = written
        self._accesses |= added
        return True

    def fused(self, users: collections.Counter[Buffer]) -> list[ir.Statement]:
        if len(self._statements) < 2:
            return list(self._statements)
        rows = self._statements[0].axes[0][1].constant
        row_bytes = sum(buffer.dtype.itemsize * _row_size(uses) for buffer, uses in self._accesses.items())
        if rows * row_bytes <= 2 * _GROUP_BYTES:
            return list(self._statements)
        size = max(k for k in range(1, max(min(_GROUP_BYTES // row_bytes, rows), 1) + 1) if rows % k == 0)
        group = expr.var(bounds=(0, rows // size - 1))
        counts = collections.Counter(buffer for s in self._statements for buffer in {*ir.reads(s), *ir.writes(s)})
        shrunk = {}
        for buffer in self._written:
            stride, low, base = _row_layout(self._accesses[buffer]) or (0, 0, Index())
            is_fresh = buffer.fixed or ir.overwrites(buffer, ir.first_use(buffer, list(self._statements)))
            if is_fresh and users[buffer] == counts[buffer] and stride > 0 and low >= 0 and not base.terms:
                shrunk[buffer] = Buffer(buffer.name, buffer.dtype, low + size * stride, buffer.fixed), size * stride

        def move(buffer: Buffer, offset: Index) -> Access:
            return (
                (shrunk[buffer][0], offset - Index(0, {group: shrunk[buffer][1]}))
                if buffer in shrunk
                else (buffer, offset)
            )

        loop = ir.Loop(group, expr.const(rows // size, expr.INT64))
        # Other temporaries that live only in the loop may share their memory with each other.
        if all(buffer in shrunk or users[buffer] > counts[buffer] for buffer in self._written):
            in_order = dict.fromkeys(buffer for s in self._statements for buffer in ir.writes(s))
            loop.private = [shrunk[buffer][0] for buffer in in_order if buffer in shrunk]
        for statement in self._statements:
            within = expr.var(bounds=(0, size - 1))
            rewriter = Rewriter({statement.axes[0][0]: Index(0, {group: size}) + Index.of(within)}, move)
            loop.body.append(rewriter.statement(statement, [(within, Index(size))] * (size > 1) + statement.axes[1:]))
        return [loop]


def _row_layout(uses: list[tuple[Expr, set[Expr], Index]]) -> tuple[int, int, Index] | None:
    """If rows keep to separate stretches: their stride, where the first starts, and the part that all offsets share."""
    strides, bases, ends = set(), set(), list[int]()
    for row, own, offset in uses:
        within = Index(offset.constant, {t: f for t, f in offset.terms.items() if t is not row and t.free() & own})
        strides.add(offset.terms.get(row, 0))
        bases.add(Index(0, {term: factor for term, factor in offset.terms.items() if term.free().isdisjoint(own)}))
        ends += within.bounds
    # A base that is loaded from memory might change between statements.
    is_steady = not any(x.op == "load" for base in bases for x in expr.walk(base.terms))
    if len(strides) > 1 or len(bases) > 1 or not is_steady or max(ends) - min(ends) >= abs(stride := strides.pop()):
        return None
    return stride, min(ends), bases.pop()


def _row_size(uses: list[tuple[Expr, set[Expr], Index]]) -> int:
    """How many elements one more row touches."""
    inner = lambda row, own, offset: (
        Index(0, {term: 1}).bounds[1] + 1 for term in offset.terms if term in own and term is not row
    )
    return max(math.prod(inner(*use)) * (use[0] in use[2].terms) for use in uses)
