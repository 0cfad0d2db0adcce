"""Shares the points of some axes among threads or teams of them, which take turns.

The one at `place` among `width` takes the points `place`, `place + width` and so on, so that adjacent threads touch
adjacent elements. With 1000 points and 256 threads:

    map i < 1000: out[i] <- in[i]          loop k < 3
                                             out[k*256 + thread] <- in[k*256 + thread]
                                           if thread < 232
                                             out[768 + thread] <- in[768 + thread]
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from .. import ir, tuning
from ..analysis.cost import size_in_lines
from ..ir import Expr, Index, Rewriter, apply, compare, expr


class Turns(NamedTuple):
    """At each point of `axes`, if `is_inside` holds, the shared axes have the `values`."""

    axes: list[ir.Axis]
    is_inside: Expr
    values: dict[Expr, Index]

    def guarded(self, body: ir.Body) -> ir.Body:
        return body if self.is_inside is expr.TRUE else [ir.If(self.is_inside, body)]


def count_points(axes: Sequence[ir.Axis]) -> Index:
    total = Index(1)
    for _, extent in axes:
        size = extent.clamp(0, max(extent.most, 0))
        if total.terms and size.terms:
            total = Index.of(apply("mul", total.expr(), size.expr()))
        else:
            total = total * size.constant if total.terms else size * total.constant
        total = total.clamp(0, expr.FAR)
    return total


def take_turns(axes: Sequence[ir.Axis], place: Index, width: int, peels: bool) -> list[Turns]:
    total = count_points(axes)
    if peels and not total.terms:
        whole, rest = divmod(total.constant, width)
        stretches = [(0, Index(whole)), (whole * width, Index(min(rest, 1)))]
    else:
        stretches = [(0, (total + width - 1).divmod(width)[0])]
    found = []
    for first, count in stretches:
        if count.most > 0:
            turns, (turn,) = ir.new_axes([count])
            position = turn * width + place + first
            found.append(Turns(turns, compare("lt", position, total), _point_at(position, axes)))
    return found


def _point_at(position: Index, axes: Sequence[ir.Axis]) -> dict[Expr, Index]:
    values = {}
    for variable, extent in reversed(axes[1:]):
        if extent.terms:
            divide = functools.partial(_divided, position, extent.clamp(1, max(extent.most, 1)))
            position, values[variable] = divide("div"), divide("rem")
        else:
            position, values[variable] = position.divmod(extent.constant)
    return values | {variable: position for variable, _ in axes[:1]}


def _divided(position: Index, size: Index, op: str) -> Index:
    return Index.of(apply(op, position.expr(), size.expr()))


def share_out(axes: Sequence[ir.Axis], body: ir.Body, place: Index, width: int) -> ir.Body:
    """Return what the one at `place` runs, so that together they run `body` once for each point."""
    is_short = size_in_lines(body) <= tuning.MAX_PEELED_LINES and not ir.has_loop(body)
    result: ir.Body = []
    for turns in take_turns(axes, place, width, peels=is_short):
        fresh = {v: expr.var(v.dtype, v.bounds) for s in body for v in s.defines}
        result += ir.in_loops(turns.axes, turns.guarded(Rewriter({**fresh, **turns.values}).body(body)))
    return result
