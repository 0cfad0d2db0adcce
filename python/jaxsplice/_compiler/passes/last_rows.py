"""Has a loop overwrite one row, in place of stacking a result of which only the last row is read.

This is a `scan` that doubles its carry, followed by `[-1]`. Before:

    map i < 100
      tmp[i] <- in[i]
    loop j < 10
      map k < 100
        tmp[k] <- mul(tmp[k], 2.0)
        tmp1[j, k] <- neg(tmp[k])
    map l < 100
      out[l] <- tmp1[9, l]

After:

    map i < 100
      tmp[i] <- in[i]
    loop j < 10
      map k < 100
        tmp[k] <- mul(tmp[k], 2.0)
        tmp1[k] <- neg(tmp[k])
    map l < 100
      out[l] <- tmp1[l]

A buffer keeps its rows if a Call sees it, if the loop reads it, or if anything but one unmasked statement writes it.
An independent loop is left alone, since its last trip need not run last.
"""

import collections
from collections.abc import Iterator, Set

from .. import ir
from ..ir import Access, Buffer, Index, Rewriter
from .layouts import with_free_layout


def keep_last_rows(body: ir.Body, local: Set[Buffer]) -> ir.Body:
    candidates = _read_at_last_row_only(body, local)
    writers = collections.Counter(buffer for s in ir.leaves(body) for buffer in s.writes & candidates)
    rows: dict[Buffer, Buffer] = {}
    for loop in (s for s in ir.nested(body) if isinstance(s, ir.Loop) and not s.independent and s.count):
        for buffer in _stacked_by(loop):
            if writers[buffer] == 1 and buffer not in loop.reads:
                rows[buffer] = Buffer(buffer.name, buffer.dtype, buffer.shape[1:])

    def move(access: Access) -> Access:
        return Access(rows[access.buffer], access.point[1:]) if access.buffer in rows else access

    return Rewriter({}, move).where_used(body, rows)


def _read_at_last_row_only(body: ir.Body, local: Set[Buffer]) -> set[Buffer]:
    rows_read: dict[Buffer, set[Index]] = collections.defaultdict(set)
    for access in (x.data for s in ir.nested(body) for x in s.nodes if x.op == "load" and x.data.point):
        rows_read[access.buffer].add(access.point[0])
    with_rows = (buffer for buffer in with_free_layout(body, local) if buffer.shape and buffer.shape[0] > 1)
    return {buffer for buffer in with_rows if rows_read[buffer] == {Index(buffer.shape[0] - 1)}}


def _stacked_by(loop: ir.Loop) -> Iterator[Buffer]:
    """Yield the buffers that have a row for each trip of a loop, which that trip writes without a mask."""
    trip = Index(0, {loop.variable: 1})
    for store in (store for s in loop.body if isinstance(s, ir.Map) for store in s.stores):
        if not store.mask and store.point[:1] == (trip,) and loop.count == Index(store.buffer.shape[0]):
            yield store.buffer
