"""Removes the statements and stores whose results nothing uses.

This is `x + 0 * x.sum()` for integers, where the product has been folded away. Before:

    reduce add over i < 100
      tmp[] <- in[i]
    map j < 100
      out[j] <- in[j]

After:

    map i < 100
      out[i] <- in[i]

A store is also dead if a later statement of the same body overwrites its whole buffer before anything reads it.

Checks, and calls that have effects, always stay. Buffers are followed whole, so a store stays if any element of its
buffer is needed.
"""

import collections
from collections.abc import Collection, Iterable

from .. import ir
from ..ir import Buffer, Expr

# What is kept or removed as one: a store of a Map, or any other statement whole. Each comes with its statement.
_Part = tuple[ir.Statement, ir.Statement | ir.Store]


def remove_dead_code(body: ir.Body, results: Collection[Buffer]) -> ir.Body:
    body = _without_overwritten(_only_needed(body, results))
    # An overwritten store may have been the only user of other statements.
    return _only_needed(body, results)


def _only_needed(body: ir.Body, results: Collection[Buffer]) -> ir.Body:
    needed = _needed_parts(body, results)

    def keep(block: ir.Body) -> ir.Body:
        kept: ir.Body = []
        for s in block:
            if isinstance(s, ir.Map):
                if stores := [store for store in s.stores if (id(s), id(store)) in needed]:
                    kept.append(s if len(stores) == len(s.stores) else s.replace(stores=stores))
            elif (id(s), id(s)) in needed:
                kept.append(s.replace(body=keep(s.body)) if isinstance(s, ir.Region) else s)
        return kept

    return keep(body)


def _needed_parts(body: ir.Body, results: Collection[Buffer]) -> set[tuple[int, int]]:
    """Return the ids of the parts that results or effects depend on. Equal stores may be in several places."""
    producers: dict[Buffer | Expr, list[_Part]] = collections.defaultdict(list)
    parents: dict[ir.Statement, ir.Region] = {}
    pending: list[_Part] = []
    for s in ir.nested(body):
        if isinstance(s, ir.Region):
            parents |= dict.fromkeys(s.body, s)
        elif isinstance(s, ir.Let):
            producers[s.variable].append((s, s))
        elif isinstance(s, ir.Check) or (isinstance(s, ir.Call) and s.has_effect):
            pending.append((s, s))
        for store in s.own_stores:
            for target in store.targets:
                producers[target.buffer].append((s, store if isinstance(s, ir.Map) else s))

    def need(values: Iterable[Buffer | Expr]) -> None:
        pending.extend(part for value in values for part in producers.pop(value, ()))

    need(results)
    needed: set[tuple[int, int]] = set()
    while pending:
        s, part = pending.pop()
        if (id(s), id(part)) in needed:
            continue
        needed.add((id(s), id(part)))
        alone = s.replace(stores=[part]) if isinstance(s, ir.Map) and len(s.stores) > 1 else s
        for x in alone.roots:
            need(x.reads)
            need(x.variables)
        if isinstance(part, ir.Store) and part.atomic:
            need([part.buffer])
        if s in parents:
            pending.append((parents[s], parents[s]))
        if isinstance(s, ir.Loop):
            pending += [(inner, inner) for inner in s.body if isinstance(inner, ir.Break)]
    return needed


def _without_overwritten(block: ir.Body) -> ir.Body:
    kept: ir.Body = []
    overwritten: set[Buffer] = set()  # the buffers that later statements overwrite before they read them
    for s in reversed(block):
        if s.writes <= overwritten and all(isinstance(inner, ir.Map | ir.If) for inner in ir.nested([s])):
            continue
        kept.append(s.replace(body=_without_overwritten(s.body)) if isinstance(s, ir.Region) else s)
        if isinstance(s, ir.Break):  # The later statements may never run.
            overwritten.clear()
        overwritten -= s.reads
        overwritten.update(store.buffer for store in s.own_stores if ir.overwrites(store.buffer, s))
    return kept[::-1]
