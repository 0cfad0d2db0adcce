"""When a buffer's contents matter: from which statement to which, and whether they are overwritten before any use."""

from collections.abc import Collection, Mapping, Sequence, Set
from typing import NamedTuple

from .. import ir
from ..ir import Buffer, Expr, Index, expr

_Counts = Mapping[Expr, int]  # by the variable of a loop, how many values it is sure to take


class Life(NamedTuple):
    """The times of the first and the last use of some memory."""

    first: int
    last: int


def lifetimes(body: ir.Body, local: Set[Buffer], enters_regions: bool) -> dict[Buffer, Life]:
    """A buffer lives from the first to the last statement that uses it, in the innermost body that has all its uses.

    Without `enters_regions`, it lives through the whole of a loop or a branch that uses it.
    """
    lives, now = dict[Buffer, Life](), 0

    def visit(block: ir.Body, buffers: Set[Buffer]) -> None:
        nonlocal now
        for s, own in ir.with_locals(block, buffers):
            start = now = now + 1
            used = s.buffers & buffers
            if isinstance(s, ir.Region) and enters_regions:
                visit(s.body, own)
                used -= own
            for buffer in expr.in_order(used):
                lives[buffer] = Life(lives[buffer].first if buffer in lives else start, now)

    visit(body, local)
    return lives


def axes_without_carry(scratch: Buffer, step: ir.Body, axes: Sequence[Expr]) -> int:
    """How many of the leading axes `scratch` carries nothing along.

    All, if each step overwrites it first. If a step does so whenever one axis is at zero, those before that.
    """
    free = 0
    for statement in step:
        if ir.overwrites(scratch, statement):
            return len(axes)
        if isinstance(statement, ir.If) and ir.overwrites(scratch, ir.first_use(scratch, statement.body)):
            if any(scratch in x.reads for x in statement.roots):
                return free
            free = max([free, *(k for k, axis in enumerate(axes) if _is_zero_test(statement.condition, axis))])
        elif scratch in statement.reads:
            return free
    return len(axes)


def _is_zero_test(condition: Expr, axis: Expr) -> bool:
    if condition.op != "eq" or condition.args[0].dtype.kind not in "iu":
        return False
    left, right = map(Index.of, condition.args)
    return left - right in (Index(0, {axis: 1}), Index(0, {axis: -1}))


def fills_block(
    body: ir.Body, buffer: Buffer, corner: Sequence[Index], sizes: Sequence[int], revisiting: Collection[Expr] = ()
) -> bool:
    """Whether the body's first use of a buffer writes all of a block of it, and reads none of the buffer.

    The loops over the `revisiting` variables come back to the same block, so only their first trip need fill it.
    """
    first = ir.first_use(buffer, body)
    if isinstance(first, ir.If) and any(_is_zero_test(first.condition, variable) for variable in revisiting):
        return fills_block(first.body, buffer, corner, sizes, revisiting)
    return first is not None and buffer not in first.reads and _fills(first, buffer, corner, sizes, {})


def blocks_cover(corner: Sequence[Index], sizes: Sequence[int], shape: Sequence[int], loops: Sequence[ir.Axis]) -> bool:
    """Whether a block leaves no element of the shape out, as the loops move its corner."""
    counts = _counts(loops)
    return counts is not None and _covers(corner, sizes, shape, counts)


def _counts(axes: Sequence[ir.Axis]) -> _Counts | None:
    """Return None if there may be no point at all."""
    counts = {variable: count.bounds[0] for variable, count in axes}
    return counts if all(count > 0 for count in counts.values()) else None


def _fills(
    statement: ir.Statement, buffer: Buffer, origin: Sequence[Index], sizes: Sequence[int], outer: _Counts
) -> bool:
    if isinstance(statement, ir.Loop):
        may_leave = any(isinstance(s, ir.Break) for s in ir.nested(statement.body))
        own = None if may_leave or statement.count is None else _counts([(statement.variable, statement.count)])
        return own is not None and any(_fills(s, buffer, origin, sizes, {**outer, **own}) for s in statement.body)
    own = _counts(statement.axes) if isinstance(statement, ir.Map | ir.Reduce) else None
    return own is not None and any(
        _covers(list(map(Index.__sub__, store.point, origin)), [1] * len(sizes), sizes, {**outer, **own})
        for store in statement.own_stores
        if store.buffer is buffer and store.mask is None
    )


def _covers(starts: Sequence[Index], widths: Sequence[int], shape: Sequence[int], counts: _Counts) -> bool:
    """Whether boxes of these widths leave no gap in the shape, as the loops move their starts.

    That holds if each start counts in a mixed radix with loops of its own, as 128 * i + 8 * j does for a width of 8
    when j takes 16 values.
    """
    unused = dict(counts)
    for start, width, extent in zip(starts, widths, shape, strict=True):
        low, reach = start.constant, width
        for variable, factor in sorted(start.terms.items(), key=lambda term: abs(term[1])):
            if variable not in unused or abs(factor) > reach:
                return False
            span = factor * (unused.pop(variable) - 1)
            low, reach = low + min(span, 0), reach + abs(span)
        if low > 0 or low + reach < extent:
            return False
    return True
