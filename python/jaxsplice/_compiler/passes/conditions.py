"""Turns the condition of each Check or Break that has axes into a reduction, which can then take lanes or threads.

This is the test of a `while_loop` under `vmap`, which goes on while any of three elements does. Before:

    over i < 3
      break unless tmp[i]

After:

    reduce bit_or over i < 3
      flag[] <- tmp[i]
    break unless flag[]

A Check becomes a reduction with `bit_and`. That cannot tell which point failed, so a failure runs the Check again in
plain loops, for the numbers in its message. A Check or a Break without axes is left alone.
"""

from .. import ir
from ..ir import BOOL, Buffer, expr, negated
from ..ir.rewrite import with_new_axes


def reduce_conditions(body: ir.Body) -> ir.Body:
    return ir.transform_leaves(body, _reduced)


def _reduced(s: ir.Statement) -> ir.Body:
    if not isinstance(s, ir.Check | ir.Break) or not s.axes:
        return [s]
    flag = Buffer("flag", BOOL, ())
    store = ir.Store(flag, (), s.condition)
    if isinstance(s, ir.Break):
        return [ir.Reduce([], s.axes, "bit_or", store), ir.Break(expr.load(flag))]
    (again,) = with_new_axes(s)
    return [ir.Reduce([], s.axes, "bit_and", store), ir.If(negated(expr.load(flag)), ir.as_plain_loops(again))]
