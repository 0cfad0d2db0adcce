"""Removes the statements and stores whose results nothing uses."""

import collections
from collections.abc import Collection

from .. import ir
from ..ir import Buffer, Expr

_Part = ir.Statement | ir.Store


def remove_dead_code(body: ir.Body, results: Collection[Buffer]) -> ir.Body:
    body = _without_overwritten(_only_needed(body, results))
    return _only_needed(body, results)


def _only_needed(body: ir.Body, results: Collection[Buffer]) -> ir.Body:
    """A Map's stores count separately. Parts are known by identity, because equal stores may be in several places."""
    sources: dict[Buffer | Expr, list[tuple[ir.Statement, _Part]]] = collections.defaultdict(list)
    around: dict[ir.Statement, ir.Region] = {}
    pending: list[tuple[ir.Statement, _Part]] = []
    for s in ir.nested(body):
        if isinstance(s, ir.Region):
            around |= dict.fromkeys(s.body, s)
        elif isinstance(s, ir.Let):
            sources[s.variable].append((s, s))
        elif isinstance(s, ir.Check) or (isinstance(s, ir.Call) and s.has_effect):
            pending.append((s, s))
        for store in s.own_stores:
            for target in store.targets:
                sources[target.buffer].append((s, store if isinstance(s, ir.Map) else s))
    pending += [source for buffer in results for source in sources.pop(buffer, ())]
    needed: set[tuple[int, int]] = set()
    while pending:
        s, part = pending.pop()
        if (id(s), id(part)) in needed:
            continue
        needed.add((id(s), id(part)))
        alone = s.replace(stores=[part]) if isinstance(s, ir.Map) and len(s.stores) > 1 else s
        for x in alone.roots:
            pending += [source for buffer in x.reads for source in sources.pop(buffer, ())]
            pending += [source for variable in x.variables for source in sources.pop(variable, ())]
        if isinstance(part, ir.Store) and part.atomic:
            pending += sources.pop(part.buffer, ())
        if s in around:
            pending.append((around[s], around[s]))
        if isinstance(s, ir.Loop):
            pending += [(inner, inner) for inner in s.body if isinstance(inner, ir.Break)]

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


def _without_overwritten(block: ir.Body) -> ir.Body:
    kept: ir.Body = []
    doomed: set[Buffer] = set()
    for s in reversed(block):
        if s.writes <= doomed and all(isinstance(part, ir.Map | ir.If) for part in ir.nested([s])):
            continue
        kept.append(s.replace(body=_without_overwritten(s.body)) if isinstance(s, ir.Region) else s)
        if isinstance(s, ir.Break):
            doomed.clear()
        doomed -= s.reads
        doomed.update(store.buffer for store in s.own_stores if ir.overwrites(store.buffer, s))
    return kept[::-1]
