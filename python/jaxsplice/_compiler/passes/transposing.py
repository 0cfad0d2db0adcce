"""Transposes, before a loop, each matrix that the loop would read by columns."""

import functools
from collections.abc import Set

from .. import ir, tuning
from ..analysis.cost import trips
from ..ir import Buffer, Index, expr
from .layouts import moving_last, with_last


def transpose_invariants(body: ir.Body) -> ir.Body:
    """A loop gets a transposed copy of each matrix that it would read by columns, as for a product with a vector."""
    result: ir.Body = []
    for s in body:
        if isinstance(s, ir.Loop) and not s.independent and trips(s.count) >= tuning.MIN_TRANSPOSED_TRIPS:
            homes: dict[Buffer, tuple[Buffer, int]] = {}
            (s,) = ir.transform_leaves([s], functools.partial(_reading_copies, s.writes, homes))
            for buffer, (home, axis) in homes.items():
                axes, point = ir.new_axes(buffer.shape)
                copy = ir.Store(home, with_last(point, axis), expr.load(buffer, point))
                result.append(ir.Map(axes, [copy], location=s.location))
        result.append(s.replace(body=transpose_invariants(s.body)) if isinstance(s, ir.Region) else s)
    return result


def _reading_copies(changing: Set[Buffer], homes: dict[Buffer, tuple[Buffer, int]], s: ir.Statement) -> ir.Body:
    if not isinstance(s, ir.Map | ir.Reduce) or not s.axes or s.axes[-1][1].most <= tuning.SHORT_AXIS:
        return [s]
    column, chosen = Index(0, {s.axes[-1][0]: 1}), {}
    for buffer, point in (x.data for x in s.nodes if x.op == "load" and column in x.data.point[:-1]):
        is_reused = all(index.variables <= s.defines for index in point) and buffer not in changing
        is_slow = buffer.shape[-1] <= tuning.LONG_ROW or len(s.axes) > 1
        if is_reused and is_slow and point[-1] != column and buffer.nbytes <= tuning.MAX_TRANSPOSED_BYTES:
            axis = point.index(column)
            home = Buffer("transposed", buffer.dtype, with_last(buffer.shape, axis), fixed=True)
            chosen[buffer] = homes.setdefault(buffer, (home, axis))
    return moving_last(chosen).statement(s) if chosen else [s]
