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

from collections.abc import Collection, Set

from .. import ir
from ..ir import Buffer, Rewriter, expr
from ..ir.rewrite import renaming


def remove_copies(body: ir.Body, local: Set[Buffer], results: Collection[Buffer]) -> ir.Body:
    places: dict[Buffer, list[int]] = {}
    last_write: dict[Buffer, int] = {}
    for k, s in enumerate(body):
        for buffer in s.buffers:
            places.setdefault(buffer, []).append(k)
        last_write |= dict.fromkeys(s.writes, k)
    # What a loop sweeps again and again may yet move to registers, or get another layout, unless it is a result.
    loops = [s for s in ir.nested(body) if isinstance(s, ir.Loop) and not s.independent]
    swept = {x for loop in loops for s in ir.leaves(loop.body) for x in s.writes & loop.reads if 2 * s.points >= x.size}
    homes: dict[Buffer, Buffer] = {}
    kept: ir.Body = []
    for k, s in enumerate(body):
        rest = []
        for store in s.own_stores:
            source = store.value.data.buffer if store.value.op == "load" else None
            if (
                source is not None
                and source in local
                and source not in homes
                and source not in swept
                and last_write[source] < k
                and store.buffer in results
                and places[store.buffer] == [k]
                and source.shape == store.buffer.shape
                and source.size > 1
                and store.value is expr.load(source, store.point)
                and ir.overwrites(store.buffer, s)
            ):
                homes[source] = store.buffer
            else:
                rest.append(store)
        if len(rest) == len(s.own_stores):
            kept.append(s)
        elif rest:
            kept.append(s.replace(stores=rest))
    return Rewriter({}, renaming(homes)).where_used(kept, homes)
