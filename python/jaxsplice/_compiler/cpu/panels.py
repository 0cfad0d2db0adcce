"""Copies, before a loop, a large matrix that every trip reads in panels of columns. Each panel then lies in one piece.

A processor fetches ahead well only along consecutive addresses. This is the product in a loop of `x = x @ w`, within
loops over its panels and their lanes. Before:

    reduce add over i < 256
      tmp[turn[]*-1 + 1, j*32 + lane] <- unrounded_mul(tmp[turn[], i], in[i, j*32 + lane])

After:

    reduce add over i < 256
      tmp[turn[]*-1 + 1, j*32 + lane] <- unrounded_mul(tmp[turn[], i], panels[j, i, lane])

No copy is made for a loop with few trips, or of a matrix that fits in the first cache, that is very large, that the
loop writes, or of which each trip reads a different part.
"""

import functools

from .. import ir, tuning
from ..analysis.cost import trips
from ..ir import Access, Buffer, Index, Lanes, Rewriter, expr
from ..target import Cpu

_Panels = dict[tuple[Buffer, Lanes], Buffer]  # each matrix's copy, for lanes of one width


def pack_panels(body: ir.Body, target: Cpu) -> ir.Body:
    def rewrite(s: ir.Statement) -> ir.Body:
        if not isinstance(s, ir.Region):
            return [s]
        panels: _Panels = {}
        if isinstance(s, ir.Loop) and not s.independent and trips(s.count) >= tuning.MIN_TRANSPOSED_TRIPS:
            s = s.replace(body=ir.transform_leaves(s.body, functools.partial(_reading_panels, s, panels, target)))
        copies = [new for (matrix, lanes), packed in panels.items() for new in _packing(matrix, lanes, packed)]
        return [*copies, s.replace(body=ir.transform(s.body, rewrite))]

    return ir.transform(body, rewrite)


def _reading_panels(loop: ir.Loop, panels: _Panels, target: Cpu, s: ir.Statement) -> ir.Body:
    """Return a statement of the loop that reads packed copies of its matrices, which are added to `panels`."""
    if not isinstance(s, ir.Reduce) or s.axes or len(s.inner) != 1:
        return [s]
    ((row_variable, rows),) = s.inner

    def move(access: Access) -> Access:
        matrix, point = access
        is_large = target.l1_bytes < matrix.nbytes <= tuning.MAX_TRANSPOSED_BYTES
        if len(point) != 2 or not is_large or matrix in loop.writes or rows != Index(matrix.shape[0]):
            return access
        row, column = point
        lane = next((term for term in column.terms if term.lane is term), None)
        if lane is None or row != Index(0, {row_variable: 1}) or loop.variable in column.variables:
            return access
        panel, place = column.divmod(count := lane.data.count)
        if place != Index(0, {lane: 1}) or matrix.shape[1] <= count or not column.variables <= loop.defines:
            return access
        shape = (-(-matrix.shape[1] // count), matrix.shape[0], count)
        return Access(
            panels.setdefault((matrix, lane.data), Buffer("panels", matrix.dtype, shape)), (panel, row, place)
        )

    return Rewriter({}, move).statement(s)


def _packing(matrix: Buffer, lanes: Lanes, packed: Buffer) -> ir.Body:
    axes, (row, panel) = ir.new_axes([matrix.shape[0], packed.shape[0]])
    lane = expr.lane_counter(lanes)
    place = Index(0, {lane: 1})
    copy = ir.assign(packed, expr.load(matrix, (row, panel * lanes.count + place)), (panel, row, place))
    count = (Index(matrix.shape[1]) - panel * lanes.count).clamp(0, lanes.count)
    return ir.in_loops(axes, [ir.Loop(lane, count, [copy], independent=True)])
