"""Shares the points of some axes among *workers*, which are the threads of a team or the teams of a grid.

The workers take *turns*. Worker `w` of `n` takes the points `w`, `w + n` and so on, so that adjacent threads touch
adjacent elements. This is the division in `x / x.sum()`, for a team of 256 threads. Before:

    each i < 1000
      out[i] <- div(in[i], tmp[])

After, where `j` numbers the threads:

    loop i < 3
      out[i*256 + j] <- div(in[i*256 + j], tmp[])
    if lt((j + 768), 1000)
      out[j + 768] <- div(in[j + 768], tmp[])

The last turn has been peeled off, so that the full turns need no test. A body that is long or holds a loop is not
written twice like this, nor is one whose number of points depends on the data. Every turn then makes the test.
"""

from collections.abc import Sequence
from typing import NamedTuple

from .. import ir, tuning
from ..analysis.cost import size_in_lines
from ..ir import Expr, Index, Rewriter, apply, compare, expr


class Turns(NamedTuple):
    """A run of turns that one worker takes."""

    axes: list[ir.Axis]  # one axis that counts the turns, or none for a single turn
    has_point: Expr  # whether a point is left for this worker in this turn
    point: dict[Expr, Index]  # the value that each shared axis has in this turn

    def guarded(self, body: ir.Body) -> ir.Body:
        return body if self.has_point is expr.TRUE else [ir.If(self.has_point, body)]


def share_out(axes: Sequence[ir.Axis], body: ir.Body, worker: Index, workers: int) -> ir.Body:
    """Return what one worker runs, so that all of them together run `body` once for each point of the axes."""
    is_short = size_in_lines(body) <= tuning.MAX_PEELED_LINES and not ir.has_loop(body)
    result: ir.Body = []
    for turns in take_turns(axes, worker, workers, peels=is_short):
        # The body may be written twice, and each copy needs variables of its own.
        renamed = {v: expr.var(v.dtype, v.bounds) for s in body for v in s.defines}
        one_turn = Rewriter({**renamed, **turns.point}).body(body)
        result += ir.in_loops(turns.axes, turns.guarded(one_turn))
    return result


def take_turns(axes: Sequence[ir.Axis], worker: Index, workers: int, *, peels: bool) -> list[Turns]:
    """Return a worker's turns. With `peels`, a last turn that is known to be partial comes apart from the full ones."""
    total = count_points(axes)
    if peels and not total.terms:
        full_turns, left_over = divmod(total.constant, workers)
        runs = [(0, Index(full_turns))]
        if left_over:
            runs.append((full_turns * workers, Index(1)))
    else:
        all_turns, _ = (total + workers - 1).divmod(workers)
        runs = [(0, all_turns)]
    result = []
    for first_point, count in runs:
        if count.most > 0:
            turn_axes, (turn,) = ir.new_axes([count])
            position = turn * workers + worker + first_point
            result.append(Turns(turn_axes, compare("lt", position, total), _point_at(position, axes)))
    return result


def count_points(axes: Sequence[ir.Axis]) -> Index:
    """Return the product of the extents, where a negative extent counts as zero."""
    total = Index(1)
    for _, extent in axes:
        size = extent.clamp(0, max(extent.most, 0))
        if total.terms and size.terms:
            total = _apply_to_indices("mul", total, size)
        else:
            total = total * size.constant if total.terms else size * total.constant
        total = total.clamp(0, expr.FAR)
    return total


def _point_at(position: Index, axes: Sequence[ir.Axis]) -> dict[Expr, Index]:
    """Return the value of each axis at a position in row-major order."""
    point = {}
    for variable, extent in reversed(axes[1:]):
        if extent.terms:
            size = extent.clamp(1, max(extent.most, 1))  # an empty axis must not cause a division by zero
            quotient = _apply_to_indices("div", position, size)
            point[variable] = _apply_to_indices("rem", position, size)
            position = quotient
        else:
            position, point[variable] = position.divmod(extent.constant)
    return point | {variable: position for variable, _ in axes[:1]}


def _apply_to_indices(op: str, a: Index, b: Index) -> Index:
    return Index.of(apply(op, a.expr(), b.expr()))
