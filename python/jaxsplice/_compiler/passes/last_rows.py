"""Drops the rows of a stacked result that nothing reads."""

import collections
from collections.abc import Set

from .. import ir
from ..ir import Access, Buffer, Index, Rewriter
from .layouts import never_passed


def keep_last_rows(body: ir.Body, local: Set[Buffer]) -> ir.Body:
    """A loop that stacks a result, of which only the last row is read, overwrites one row instead."""
    rows: dict[Buffer, set[Index]] = collections.defaultdict(set)
    for access in (x.data for s in ir.nested(body) for x in s.nodes if x.op == "load" and x.data.point):
        rows[access.buffer].add(access.point[0])
    chosen = {x for x in never_passed(body, local) if x.shape[:1] > (1,) and rows[x] == {Index(x.shape[0] - 1)}}
    writers = collections.Counter(x for s in ir.leaves(body) for x in s.writes & chosen)
    homes = {}
    for loop in (s for s in ir.nested(body) if isinstance(s, ir.Loop) and not s.independent and s.count):
        for store in (store for s in loop.body if isinstance(s, ir.Map) for store in s.stores if not store.mask):
            is_stacked = store.point[:1] == (Index(0, {loop.variable: 1}),) and loop.count == Index(
                store.buffer.shape[0]
            )
            if is_stacked and writers[store.buffer] == 1 and store.buffer not in loop.reads:
                homes[store.buffer] = Buffer(store.buffer.name, store.buffer.dtype, store.buffer.shape[1:])
    move = lambda access: Access(homes[access.buffer], access.point[1:]) if access.buffer in homes else access
    return Rewriter({}, move).where_used(body, homes)
