"""Finds when a buffer's contents matter.

`lifetimes` says from which statement to which each buffer is in use, so that buffers can share memory. The other
functions prove that a buffer is overwritten before it is read. Then a Pallas kernel's scratch carries nothing from one
trip of the grid to the next, or its output need not be cleared first.
"""

from collections.abc import Collection, Mapping, Sequence, Set
from typing import NamedTuple

from .. import ir
from ..ir import Buffer, Expr, Index, expr

_Counts = Mapping[Expr, int]  # how many values the variable of each loop or axis is sure to take


class Life(NamedTuple):
    """The times of the first and the last use of some memory."""

    first: int
    last: int


def lifetimes(body: ir.Body, local: Set[Buffer], enters_regions: bool) -> dict[Buffer, Life]:
    """Return the life of each local buffer. Time counts the statements, in the order that they are written.

    A buffer lives from the first to the last statement that uses it, in the innermost body that has all its uses.
    Without `enters_regions`, it lives through the whole of any loop or branch that uses it.
    """
    lives: dict[Buffer, Life] = {}
    now = 0

    def visit(statements: ir.Body, buffers: Set[Buffer]) -> None:
        nonlocal now
        for s, used_only_here in ir.with_locals(statements, buffers):
            now += 1
            start = now
            used = s.buffers & buffers
            if isinstance(s, ir.Region) and enters_regions:
                visit(s.body, used_only_here)
                used -= used_only_here
            for buffer in expr.sorted_buffers(used):
                lives[buffer] = Life(lives[buffer].first if buffer in lives else start, now)

    visit(body, local)
    return lives


def count_axes_without_carry(scratch: Buffer, step: ir.Body, axes: Sequence[Expr]) -> int:
    """Return the number of leading axes of a grid along which `scratch` carries nothing from one trip to the next.

    `step` is the body of one trip. If it always overwrites the scratch before reading it, all of the axes count. If it
    does so whenever one axis is at zero, as an accumulator's reset does, the axes before that one count.
    """
    count = 0
    for statement in step:
        if ir.overwrites(scratch, statement):
            return len(axes)
        if isinstance(statement, ir.If) and ir.overwrites(scratch, ir.first_use(scratch, statement.body)):
            if any(scratch in x.reads for x in statement.roots):
                return count
            reset_axes = [k for k, axis in enumerate(axes) if _is_zero_test(statement.condition, axis)]
            count = max([count, *reset_axes])
        elif scratch in statement.reads:
            return count
    return len(axes)


def _is_zero_test(condition: Expr, axis: Expr) -> bool:
    """Return whether the condition is `axis == 0`, in any arrangement of its two sides."""
    if condition.op != "eq" or condition.args[0].dtype.kind not in "iu":
        return False
    left, right = map(Index.of, condition.args)
    return left - right in (Index(0, {axis: 1}), Index(0, {axis: -1}))


def fills_block(
    body: ir.Body, buffer: Buffer, corner: Sequence[Index], sizes: Sequence[int], revisiting: Collection[Expr] = ()
) -> bool:
    """Return whether the body's first use of a buffer writes all of a block of it, and reads none of the buffer.

    The loops over the `revisiting` variables come back to the same block, so only their first trip need fill it.
    """
    first = ir.first_use(buffer, body)
    if isinstance(first, ir.If) and any(_is_zero_test(first.condition, variable) for variable in revisiting):
        return fills_block(first.body, buffer, corner, sizes, revisiting)
    return first is not None and buffer not in first.reads and _fills(first, buffer, corner, sizes, {})


def blocks_cover(corner: Sequence[Index], sizes: Sequence[int], shape: Sequence[int], loops: Sequence[ir.Axis]) -> bool:
    """Return whether a block of these sizes reaches every element of the shape, as the loops move its corner."""
    counts = _least_counts(loops)
    return counts is not None and _covers(corner, sizes, shape, counts)


def _least_counts(axes: Sequence[ir.Axis]) -> _Counts | None:
    """Return how many values each axis is sure to take, or None if the axes may have no point at all."""
    counts = {variable: count.bounds[0] for variable, count in axes}
    return counts if all(count > 0 for count in counts.values()) else None


def _fills(s: ir.Statement, buffer: Buffer, corner: Sequence[Index], sizes: Sequence[int], outer: _Counts) -> bool:
    """Return whether a statement is sure to write all of a block, over all trips of the `outer` loops around it."""
    if isinstance(s, ir.Loop):
        if s.count is None or any(isinstance(inner, ir.Break) for inner in ir.nested(s.body)):
            return False
        counts = _least_counts([(s.variable, s.count)])
        return counts is not None and any(_fills(inner, buffer, corner, sizes, {**outer, **counts}) for inner in s.body)
    if not isinstance(s, ir.Map | ir.Reduce) or (counts := _least_counts(s.axes)) is None:
        return False
    points = (store.point for store in s.own_stores if store.buffer is buffer and store.mask is None)
    in_block = (list(map(Index.__sub__, point, corner)) for point in points)
    return any(_covers(point, [1] * len(sizes), sizes, {**outer, **counts}) for point in in_block)


def _covers(starts: Sequence[Index], widths: Sequence[int], shape: Sequence[int], counts: _Counts) -> bool:
    """Return whether boxes of these widths leave no gap in the shape, as the loops in `counts` move their starts.

    That holds if each start counts in a mixed radix, with loops that no other start uses. For a width of 8, the start
    `i*128 + j*8` does so if `j` takes 16 values.
    """
    unused = dict(counts)
    for start, width, extent in zip(starts, widths, shape, strict=True):
        # The loops so far cover `reach` elements from `low` without a gap. The next must not jump further than that.
        low, reach = start.constant, width
        for variable, factor in sorted(start.terms.items(), key=lambda term: abs(term[1])):
            if variable not in unused or abs(factor) > reach:
                return False
            span = factor * (unused.pop(variable) - 1)
            low += min(span, 0)
            reach += abs(span)
        if low > 0 or low + reach < extent:
            return False
    return True
