"""Computes a temporary in the result that it would only be copied to.

This is `jnp.concatenate([x, -x])`. Before:

    map i < 100
      tmp[i] <- in[i]
    map j < 100
      tmp[j + 100] <- neg(in[j])
    map k < 200
      out[k] <- tmp[k]

After:

    map i < 100
      out[i] <- in[i]
    map j < 100
      out[j + 100] <- neg(in[j])

It leaves alone a temporary that a loop sweeps again and again, which may yet move to registers or get a better layout.
"""

import collections
from collections.abc import Collection, Set

from .. import ir, tuning
from ..ir import Buffer, Rewriter, expr
from ..ir.rewrite import renaming


def remove_copies(body: ir.Body, local: Set[Buffer], results: Collection[Buffer]) -> ir.Body:
    users = collections.Counter(buffer for s in body for buffer in s.buffers)
    last_write = {buffer: k for k, s in enumerate(body) for buffer in s.writes}
    movable = local - _swept(body)
    replacements: dict[Buffer, Buffer] = {}
    kept: ir.Body = []
    for k, s in enumerate(body):
        remaining = []
        for store in s.own_stores:
            source = copied_whole(s, store) if store.buffer in results and users[store.buffer] == 1 else None
            if source is not None and source in movable and source not in replacements and last_write[source] < k:
                replacements[source] = store.buffer
            else:
                remaining.append(store)
        if len(remaining) == len(s.own_stores):
            kept.append(s)
        elif remaining:
            kept.append(s.replace(stores=remaining))
    return Rewriter({}, renaming(replacements)).where_used(kept, replacements)


def _swept(body: ir.Body) -> set[Buffer]:
    """Return the buffers that a sequential loop reads, and of which one statement in it writes at least half."""
    loops = [s for s in ir.nested(body) if isinstance(s, ir.Loop) and not s.independent]
    updates = ((s, x) for loop in loops for s in ir.leaves(loop.body) for x in s.writes & loop.reads)
    return {x for s, x in updates if s.points >= tuning.SWEPT_SHARE * x.size}


def copied_whole(s: ir.Statement, store: ir.Store) -> Buffer | None:
    """Return the array, of more than one element, that a store of this statement copies exactly, if there is one."""
    if store.value.op != "load":
        return None
    source: Buffer = store.value.data.buffer
    if source.shape != store.buffer.shape or source.size <= 1:
        return None
    return source if store.value is expr.load(source, store.point) and ir.overwrites(store.buffer, s) else None
