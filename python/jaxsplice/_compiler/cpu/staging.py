"""Copies each trip's part of an input, so that lanes gather it once and then find it side by side."""

import math
from collections.abc import Set

from .. import ir, tuning
from ..analysis.cost import executions
from ..ir import Access, Buffer, Expr, Index, Rewriter, expr


def stage_inputs(body: ir.Body, variable: Expr) -> ir.Body:
    """For the body of the independent loop over `variable`."""
    written, defined = ir.written(body), {v for s in body for v in s.defines}
    written |= {buffer for s in ir.leaves(body) if isinstance(s, ir.Call) for buffer in s.reads}  # it takes them whole
    reads: dict[Buffer, list[tuple[Access, int]]] = {}

    for s, times in executions(body):
        for access in (x for x in s.accesses if x.buffer not in written):
            reads.setdefault(access.buffer, []).append((access, times * s.points))
    copies: ir.Body = []
    moves: dict[Buffer, tuple[Buffer, Access]] = {}
    for buffer, found in reads.items():
        box = _box([access for access, _ in found], variable, defined)
        if box and tuning.MIN_STAGED_READS * math.prod(box[1]) <= sum(count for _, count in found):
            corner, shape = box
            axes, point = ir.new_axes(shape)
            moves[buffer] = Buffer("staged", buffer.dtype, shape, fixed=True), corner
            source = expr.load(buffer, tuple(map(Index.__add__, corner.point, point)))
            copies.append(ir.Map(axes, [ir.Store(moves[buffer][0], point, source)]))

    def move(access: Access) -> Access:
        if access.buffer not in moves:
            return access
        copy, corner = moves[access.buffer]
        return Access(copy, tuple(map(Index.__sub__, access.point, corner.point)))

    return [*copies, *Rewriter({}, move).body(body)] if moves else body


def _box(accesses: list[Access], variable: Expr, defined: Set[Expr]) -> tuple[Access, tuple[int, ...]] | None:
    """The corner and the shape of what one trip reads, if that is small, surely inside, and apart from the next's."""
    buffer, corner, shape = accesses[0].buffer, [], []
    for indices in zip(*(access.point for access in accesses), strict=True):
        bases = {index.where(lambda term: term.variables.isdisjoint(defined) and not term.reads) for index in indices}
        if len(bases) > 1:
            return None
        base = bases.pop()
        ends = [end for index in indices for end in (index - base).bounds]
        if any(variable in (index - base).variables for index in indices):
            return None
        corner.append(base + min(ends))
        shape.append(max(ends) - min(ends) + 1)
    first = Access(buffer, tuple(corner))
    last = Access(buffer, tuple(start + size - 1 for start, size in zip(corner, shape, strict=True)))
    is_spread = variable in first.offset.variables and first.offset.terms.get(variable) != 1
    fits = math.prod(shape) <= tuning.MAX_STAGED and first.is_inside and last.is_inside
    return (first, tuple(shape)) if is_spread and fits else None
