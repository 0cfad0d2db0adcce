"""Moves out of a loop the statements that every trip would repeat. Single expressions move later, in emit/values.py."""

import collections
from collections.abc import Set

from .. import ir
from ..ir import Buffer


def hoist_invariants(body: ir.Body, local: Set[Buffer]) -> ir.Body:
    result: ir.Body = []
    for s, own in ir.with_locals(body, local):
        if isinstance(s, ir.Region):
            s = s.replace(body=hoist_invariants(s.body, own))
        # An independent loop may yet join those around it, and what left a threaded one would lose its threads.
        if isinstance(s, ir.Loop) and not s.independent:
            before, s = _split(s, own)
            result += before
        result.append(s)
    return result


def _split(loop: ir.Loop, local: Set[Buffer]) -> tuple[ir.Body, ir.Loop]:
    writers: dict[Buffer, list[int]] = collections.defaultdict(list)
    first_reader: dict[Buffer, int] = {}
    for k, s in enumerate(loop.body):
        for buffer in s.writes:
            writers[buffer].append(k)
        for buffer in s.reads:
            first_reader.setdefault(buffer, k)
    changing, defined = set(writers), {loop.variable, *(v for s in loop.body for v in s.defines)}

    def is_invariant(s: ir.Statement) -> bool:
        is_same = s.variables.isdisjoint(defined) and s.reads.isdisjoint(changing)
        return isinstance(s, ir.Map | ir.Reduce | ir.Let) and is_same and s.writes <= local and _is_safe(s)

    moved: list[int] = []
    for k, s in enumerate(loop.body):
        # A temporary that is written in parts, as by a concatenation, moves when its last part is reached.
        parts = sorted({k, *(other for buffer in s.writes for other in writers[buffer])})
        is_whole = parts[-1] == k and all(loop.body[part].writes == s.writes for part in parts)
        is_unread = all(first_reader.get(buffer, k + 1) > k for buffer in s.writes)
        if is_whole and is_unread and all(is_invariant(loop.body[part]) for part in parts):
            moved += parts
            changing -= s.writes
            defined -= s.defines
    inside = [s for k, s in enumerate(loop.body) if k not in moved]
    return [loop.body[k] for k in moved], loop.replace(body=inside)


def _is_safe(s: ir.Statement) -> bool:
    """Even if the loop never runs, or a check in it would have failed."""
    return all(access.is_inside for access in s.accesses)
