"""Writes a reduction as loops that add into cells."""

import functools
import math
from collections.abc import Callable, Sequence

from .. import tuning
from ..ir import Access, Buffer, Expr, Index, apply, expr, neutral
from ..ir import statements as ir

_Step = Callable[[Sequence[Access]], ir.Body]  # adds one point's terms to each of some cells


class Fold:
    """Its cells hold vectors if there is a `lane`, and there are several if the additions should overlap."""

    def __init__(self, s: ir.Reduce, lane: Expr | None = None, ways: int = 1) -> None:
        self._op, self._dtype, self._lane, self._ways = s.op, s.store.value.dtype, lane, ways
        self._is_rounded = s.op in ("add", "mul") and self._dtype.kind == "f"

    def new_cells(self) -> tuple[list[Access], ir.Statement]:
        shape, point = ((self._lane.data.count,), (Index(0, {self._lane: 1}),)) if self._lane else ((), ())
        cells = [Access(Buffer("partial", self._dtype, shape), point) for _ in range(self._ways)]
        return cells, ir.Map([], [ir.Store(*cell, neutral(self._op, self._dtype)) for cell in cells])

    def add(self, cells: Sequence[Access], terms: Sequence[Expr], mask: Expr | None = None) -> ir.Body:
        def updated(old: Expr, term: Expr) -> Expr:
            return apply("select", mask or expr.TRUE, apply(self._op, old, term), old)

        return [ir.Map([], [ir.Store(*x, updated(expr.load(*x), term)) for x, term in zip(cells, terms, strict=True)])]

    def total(self, cells: Sequence[Access]) -> Expr:
        return functools.reduce(functools.partial(apply, self._op), (expr.load(*cell) for cell in cells))

    def over(self, axes: Sequence[ir.Axis], step: _Step, cells: Sequence[Access]) -> ir.Body:
        if not self._is_rounded or math.prod(extent.most for _, extent in axes) <= 2 * tuning.SUM_RUN:
            return ir.in_loops(axes, step(cells))
        (variable, extent), *rest = axes
        fresh, start = self.new_cells()
        finish = self.add(cells, [expr.load(*cell) for cell in fresh])
        if extent.most <= 2 * tuning.SUM_RUN:
            return [ir.Loop(variable, extent, [start, *self.over(rest, step, fresh), *finish])]
        runs, place = expr.counter(math.ceil(extent.most / tuning.SUM_RUN)), expr.counter(tuning.SUM_RUN)
        first = Index(0, {runs: tuning.SUM_RUN})
        is_even = extent.most % tuning.SUM_RUN == 0
        length = Index(tuning.SUM_RUN) if is_even else (extent - first).clamp(0, tuning.SUM_RUN)
        placed = lambda cells: [ir.Let(variable, (first + Index(0, {place: 1})).expr()), *step(cells)]

        def one_run(cells: Sequence[Access]) -> ir.Body:
            inner = self.over([(place, length), *rest], placed, fresh)
            return [start, *inner, *self.add(cells, [expr.load(*cell) for cell in fresh])]

        return self.over([(runs, Index(math.ceil(extent.most / tuning.SUM_RUN)))], one_run, cells)


def fold_in_order(s: ir.Reduce, axes: Sequence[ir.Axis], terms: Sequence[Expr]) -> ir.Body:
    """Return loops that compute a reduction without vectors of its own. Each term has a partial result over `axes`."""
    fold = Fold(s, None, len(terms))
    cells, start = fold.new_cells()
    steps = fold.over(axes, lambda cells: fold.add(cells, terms), cells)
    return ir.in_loops(s.axes, [start, *steps, ir.assign(s.store.buffer, fold.total(cells), s.store.point)])
