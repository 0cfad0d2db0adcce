"""Turns the condition of each Check or Break that has axes into a reduction, which can then take lanes or threads."""

from .. import ir
from ..ir import Buffer, expr, negated
from ..ir.rewrite import with_new_axes


def reduce_conditions(body: ir.Body) -> ir.Body:
    return ir.transform_leaves(body, _reduced)


def _reduced(s: ir.Statement) -> ir.Body:
    if not isinstance(s, ir.Check | ir.Break) or not s.axes:
        return [s]
    flag = Buffer("flag", expr.BOOL, ())
    fold = ir.Reduce([], s.axes, "bit_and" if isinstance(s, ir.Check) else "bit_or", ir.Store(flag, (), s.condition))
    if isinstance(s, ir.Break):
        return [fold, ir.Break(expr.load(flag))]
    (again,) = with_new_axes(s)  # after a failure it looks again, for the point to report
    return [fold, ir.If(negated(expr.load(flag)), ir.as_plain_loops(again))]
