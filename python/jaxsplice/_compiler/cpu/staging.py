"""Copies the part of an input that each trip reads, so that lanes gather it once and then find it side by side.

The copy is a temporary of the trip, so vectorise.py gives it a last axis for the lanes. In this example, each trip
multiplies by the two elements of its row in turn. Before, lanes along `i` would gather from `in` 100 times:

    each i < 64
      tmp[] <- 1.0
      loop j < 100
        tmp[] <- mul(tmp[], in[i, rem(int32(j), 2)])
      out[i] <- tmp[]

After:

    each i < 64
      map j < 2
        staged[0, j] <- in[i, j]
      tmp[] <- 1.0
      loop k < 100
        tmp[] <- mul(tmp[], staged[0, rem(int32(k), 2)])
      out[i] <- tmp[]

It does not copy a part that is large, that is seldom read, or that might reach outside the input. Nor does it copy from
a buffer that the body writes or passes to a call, or in which the elements of successive trips are already adjacent.
"""

import math
from collections.abc import Set
from typing import NamedTuple

from .. import ir, tuning
from ..analysis.cost import executions
from ..ir import Access, Buffer, Expr, Index, Point, Rewriter, expr


class _Box(NamedTuple):
    """A rectangular part of a buffer, whose first element is at `corner`."""

    corner: Point
    shape: tuple[int, ...]


def stage_inputs(body: ir.Body, variable: Expr) -> ir.Body:
    """Return the body of the independent loop over `variable`, with a copy of each input that repays one."""
    defined = {v for s in body for v in s.defines}
    passed_whole = {buffer for s in ir.leaves(body) if isinstance(s, ir.Call) for buffer in s.reads}
    excluded = ir.written(body) | passed_whole
    reads_of: dict[Buffer, list[tuple[Access, int]]] = {}  # each access, with how often one trip makes it
    for s, times in executions(body):
        for access in s.accesses:
            if access.buffer not in excluded:
                reads_of.setdefault(access.buffer, []).append((access, times * s.points))

    copying: ir.Body = []
    staged: dict[Buffer, tuple[Buffer, Point]] = {}  # each input's copy, and the corner at which that starts
    for buffer, reads in reads_of.items():
        box = _box_of_trip([access for access, _ in reads], variable, defined)
        if box is None or not _can_stage(buffer, box, variable):
            continue
        if sum(times for _, times in reads) >= tuning.MIN_STAGED_READS * math.prod(box.shape):
            copy = Buffer("staged", buffer.dtype, box.shape, fixed=True)
            staged[buffer] = copy, box.corner
            axes, point = ir.new_axes(box.shape)
            source = expr.load(buffer, tuple(map(Index.__add__, box.corner, point)))
            copying.append(ir.Map(axes, [ir.Store(copy, point, source)]))

    def move(access: Access) -> Access:
        if access.buffer not in staged:
            return access
        copy, corner = staged[access.buffer]
        return Access(copy, tuple(map(Index.__sub__, access.point, corner)))

    return [*copying, *Rewriter({}, move).body(body)] if staged else body


def _box_of_trip(accesses: list[Access], variable: Expr, defined: Set[Expr]) -> _Box | None:
    """Return a box around one trip's accesses to a buffer, or None if they do not move together from trip to trip.

    Each index is taken apart into a base, which is known when the trip starts, and a rest, whose bounds give the size.
    `defined` has the variables that get their values within the trip.
    """
    is_known_at_start = lambda term: term.variables.isdisjoint(defined) and not term.reads
    corner, shape = [], []
    for indices in zip(*(access.point for access in accesses), strict=True):
        bases = {index.where(is_known_at_start) for index in indices}
        if len(bases) > 1:
            return None
        base = bases.pop()
        rests = [index - base for index in indices]
        if any(variable in rest.variables for rest in rests):
            return None
        ends = [end for rest in rests for end in rest.bounds]
        corner.append(base + min(ends))
        shape.append(max(ends) - min(ends) + 1)
    return _Box(tuple(corner), tuple(shape))


def _can_stage(buffer: Buffer, box: _Box, variable: Expr) -> bool:
    """Return whether a box is small, is surely inside its buffer, and would have to be gathered by the lanes."""
    first = Access(buffer, box.corner)
    last = Access(buffer, tuple(start + size - 1 for start, size in zip(box.corner, box.shape, strict=True)))
    is_gathered = variable in first.offset.variables and first.offset.terms.get(variable) != 1
    return is_gathered and math.prod(box.shape) <= tuning.MAX_STAGED and first.is_inside and last.is_inside
