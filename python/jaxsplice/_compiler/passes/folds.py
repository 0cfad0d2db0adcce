"""Writes a reduction as loops that accumulate its terms in cells. The schedules of all targets build on this.

The rounding error of a sum grows with the number of terms that are added in order. So a long sum or product of floats
is cut into *runs* of `tuning.SUM_RUN` terms, each with fresh cells. The runs' totals are combined in the same way,
which makes a tree. This is `x.sum()` for 256 floats. Before:

    reduce add over i < 256
      tmp[] <- in[i]

After:

    partial[] <- 0.0
    loop i < 8
      partial1[] <- 0.0
      loop j < 32
        let v = (i*32 + j)
        partial1[] <- add(partial1[], in[v])
      partial[] <- add(partial[], partial1[])
    tmp[] <- partial[]

A reduction that does not round, or has no more terms than two runs, becomes plain loops.
"""

import functools
import math
from collections.abc import Callable, Sequence

from .. import tuning
from ..ir import Access, Buffer, Expr, Index, apply, expr, neutral
from ..ir import statements as ir

_Step = Callable[[Sequence[Access]], ir.Body]  # returns code that adds one point's terms to the given cells


class Fold:
    """Builds the code of one reduction, whose partial results are kept in cells.

    The cells hold vectors if there is a `lane`. There are `ways` of them, so that several additions can overlap.
    """

    def __init__(self, s: ir.Reduce, lane: Expr | None = None, ways: int = 1) -> None:
        self._op = s.op
        self._dtype = s.store.value.dtype
        self._lane = lane
        self._ways = ways
        self._is_rounded = s.op in ("add", "mul") and self._dtype.kind == "f"

    def new_cells(self) -> tuple[list[Access], ir.Statement]:
        """Return fresh cells, and the statement that sets them to the reduction's neutral value."""
        shape = (self._lane.data.count,) if self._lane else ()
        point = (Index(0, {self._lane: 1}),) if self._lane else ()
        cells = [Access(Buffer("partial", self._dtype, shape), point) for _ in range(self._ways)]
        return cells, ir.Map([], [ir.Store(*cell, neutral(self._op, self._dtype)) for cell in cells])

    def add(self, cells: Sequence[Access], terms: Sequence[Expr], mask: Expr | None = None) -> ir.Body:
        """Return code that combines each term into its cell, where the mask holds."""

        def updated(old: Expr, term: Expr) -> Expr:
            return apply("select", mask or expr.TRUE, apply(self._op, old, term), old)

        return [ir.Map([], [ir.Store(*x, updated(expr.load(*x), term)) for x, term in zip(cells, terms, strict=True)])]

    def total(self, cells: Sequence[Access]) -> Expr:
        return functools.reduce(functools.partial(apply, self._op), (expr.load(*cell) for cell in cells))

    def over(self, axes: Sequence[ir.Axis], step: _Step, cells: Sequence[Access]) -> ir.Body:
        """Return loops that run `step` at each point of the axes, and leave the totals added to `cells`."""
        if not self._is_rounded or math.prod(extent.most for _, extent in axes) <= tuning.MAX_UNSPLIT_SUM:
            return ir.in_loops(axes, step(cells))
        (variable, extent), *inner_axes = axes
        subtotals, start = self.new_cells()
        loaded = [expr.load(*cell) for cell in subtotals]
        if extent.most <= tuning.MAX_UNSPLIT_SUM:  # Each trip along the first axis gets a subtotal.
            finish = self.add(cells, loaded)
            return [ir.Loop(variable, extent, [start, *self.over(inner_axes, step, subtotals), *finish])]

        run_count = math.ceil(extent.most / tuning.SUM_RUN)
        run = expr.counter(run_count)
        offset = expr.counter(tuning.SUM_RUN)
        first = Index(0, {run: tuning.SUM_RUN})
        is_even = extent.most % tuning.SUM_RUN == 0
        length = Index(tuning.SUM_RUN) if is_even else (extent - first).clamp(0, tuning.SUM_RUN)

        def one_point(cells: Sequence[Access]) -> ir.Body:
            return [ir.Let(variable, (first + Index(0, {offset: 1})).expr()), *step(cells)]

        def one_run(cells: Sequence[Access]) -> ir.Body:
            return [start, *self.over([(offset, length), *inner_axes], one_point, subtotals), *self.add(cells, loaded)]

        return self.over([(run, Index(run_count))], one_run, cells)


def fold_in_order(s: ir.Reduce, axes: Sequence[ir.Axis], terms: Sequence[Expr]) -> ir.Body:
    """Return loops that compute a reduction without vectors of its own.

    `axes` and `terms` stand in for the reduction's inner axes and its value. Each term gets its own partial result.
    """
    fold = Fold(s, ways=len(terms))
    cells, start = fold.new_cells()
    steps = fold.over(axes, lambda cells: fold.add(cells, terms), cells)
    return ir.in_loops(s.axes, [start, *steps, ir.assign(s.store.buffer, fold.total(cells), s.store.point)])
