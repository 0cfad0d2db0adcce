"""Proves that a kernel writes every element of an output before it reads any, so that the output needs no clearing."""

from collections.abc import Mapping, Sequence

from .._compiler import ir
from .._compiler.ir.expr import Buffer, Expr, Index
from .blocks import Block

_Counts = Mapping[Expr, int]  # by the variable of a loop, how many values it is sure to take


def is_covered(block: Block, kernel: ir.Body, grid: Sequence[ir.Axis]) -> bool:
    """Whether each step begins by writing its whole block, and the blocks of all steps cover the array."""
    counts = _counts(grid)
    if counts is None or not block.has_fixed_size or block.array.rows is not None:
        return False
    buffer = block.stand_in or block.array.buffer
    origin = [Index()] * len(block.sizes) if block.stand_in else block.starts
    first = next((s for s in kernel if buffer in s.buffers), None)
    if first is None or buffer in first.reads or not _fills(first, buffer, origin, block.sizes, {}):
        return False
    return _covers(block.starts, block.sizes, block.array.shape, counts)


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
