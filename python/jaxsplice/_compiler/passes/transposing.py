"""Transposes, before a loop, each matrix that every trip would read by columns, as in a product with a vector.

This is a loop of twenty steps `x = w @ x`. Vectors run along `k`, which is not contiguous in `w`. Before:

    loop i < 20
      reduce add over j < 32 for k < 32
        tmp1[k] <- unrounded_mul(in[k, j], tmp[j])
      map l < 32
        tmp[l] <- tmp1[l]

After:

    map i < 32, j < 32
      transposed[j, i] <- in[i, j]
    loop k < 20
      reduce add over l < 32 for m < 32
        tmp1[m] <- unrounded_mul(transposed[l, m], tmp[l])
      map n < 32
        tmp[n] <- tmp1[n]

No copy is made for a loop that is independent or has few trips, or of a matrix that is very large, that the loop
writes, or of which each trip reads a different part. Nor is one made for a product of a vector with long rows, which
are summed well in vectors as they are.
"""

import functools
from collections.abc import Set

from .. import ir, tuning
from ..analysis.cost import trips
from ..ir import Buffer, Index, expr
from .layouts import moving_last, with_axis_last


def transpose_invariants(body: ir.Body) -> ir.Body:
    result: ir.Body = []
    for s in body:
        if isinstance(s, ir.Loop) and not s.independent and trips(s.count) >= tuning.MIN_TRANSPOSED_TRIPS:
            copies: dict[Buffer, tuple[Buffer, int]] = {}
            (s,) = ir.transform_leaves([s], functools.partial(_reading_copies, s.writes, copies))
            for buffer, (transposed, axis) in copies.items():
                axes, point = ir.new_axes(buffer.shape)
                store = ir.Store(transposed, with_axis_last(point, axis), expr.load(buffer, point))
                result.append(ir.Map(axes, [store], location=s.location))
        result.append(s.replace(body=transpose_invariants(s.body)) if isinstance(s, ir.Region) else s)
    return result


def _reading_copies(changing: Set[Buffer], copies: dict[Buffer, tuple[Buffer, int]], s: ir.Statement) -> ir.Body:
    """Return a statement that reads transposed copies, in place of the matrices that it would read by columns.

    `changing` has the buffers that the loop writes. `copies` collects each matrix's copy, and the axis that moves last.
    """
    if not isinstance(s, ir.Map | ir.Reduce) or not s.axes:
        return [s]
    is_contiguous = lambda axis: s.own_stores[0].targets[0].stride(axis[0]) == 1
    last_variable, extent = next(filter(is_contiguous, s.axes), s.axes[-1])
    if extent.most <= tuning.SHORT_AXIS:
        return [s]
    innermost = Index(0, {last_variable: 1})
    chosen = {}
    for buffer, point in (x.data for x in s.nodes if x.op == "load" and innermost in x.data.point[:-1]):
        is_reused = all(index.variables <= s.defines for index in point) and buffer not in changing
        is_slow = buffer.shape[-1] <= tuning.LONG_ROW or len(s.axes) > 1
        if is_reused and is_slow and point[-1] != innermost and buffer.nbytes <= tuning.MAX_TRANSPOSED_BYTES:
            axis = point.index(innermost)
            transposed = Buffer("transposed", buffer.dtype, with_axis_last(buffer.shape, axis), fixed=True)
            chosen[buffer] = copies.setdefault(buffer, (transposed, axis))
    return moving_last(chosen).statement(s) if chosen else [s]
