"""Moves out of a loop the statements that every trip would repeat. Single expressions move later, in emit/values.py.

This is a loop of ten steps `x = x / w.sum()`. Before:

    tmp[] <- in[]
    loop i < 10
      reduce add over j < 100
        tmp1[] <- in1[j]
      tmp[] <- div(tmp[], tmp1[])
    out[] <- tmp[]

After:

    tmp[] <- in[]
    reduce add over i < 100
      tmp1[] <- in1[i]
    loop j < 10
      tmp[] <- div(tmp[], tmp1[])
    out[] <- tmp[]

A statement stays if it writes a buffer that is used outside the loop, or if one of its accesses may be out of bounds.
Nothing leaves a branch. Nothing leaves an independent loop either: such a loop may yet join those around it, and what
left a threaded one would lose its threads.
"""

import collections
from collections.abc import Set

from .. import ir
from ..ir import Buffer


def hoist_invariants(body: ir.Body, local: Set[Buffer]) -> ir.Body:
    result: ir.Body = []
    for s, private in ir.with_locals(body, local):
        if isinstance(s, ir.Region):
            s = s.replace(body=hoist_invariants(s.body, private))
        if isinstance(s, ir.Loop) and not s.independent:
            hoisted, s = _split(s, private)
            result += hoisted
        result.append(s)
    return result


def _split(loop: ir.Loop, local: Set[Buffer]) -> tuple[ir.Body, ir.Loop]:
    """Return the invariant statements of a loop, and the loop without them."""
    writers: dict[Buffer, list[int]] = collections.defaultdict(list)
    first_reader: dict[Buffer, int] = {}
    for k, s in enumerate(loop.body):
        for buffer in s.writes:
            writers[buffer].append(k)
        for buffer in s.reads:
            first_reader.setdefault(buffer, k)
    varying_buffers = set(writers)
    varying_variables = {loop.variable, *(v for s in loop.body for v in s.defines)}

    def is_invariant(s: ir.Statement) -> bool:
        is_same = s.variables.isdisjoint(varying_variables) and s.reads.isdisjoint(varying_buffers)
        return isinstance(s, ir.Map | ir.Reduce | ir.Let) and is_same and s.writes <= local and _can_always_run(s)

    moved: list[int] = []
    for k, s in enumerate(loop.body):
        # A temporary that is written in parts, as by a concatenation, moves when its last part is reached.
        parts = sorted({k, *(other for buffer in s.writes for other in writers[buffer])})
        is_whole = parts[-1] == k and all(loop.body[part].writes == s.writes for part in parts)
        is_unread_so_far = all(first_reader.get(buffer, k + 1) > k for buffer in s.writes)
        if is_whole and is_unread_so_far and all(is_invariant(loop.body[part]) for part in parts):
            moved += parts
            varying_buffers -= s.writes
            varying_variables -= s.defines
    inside = [s for k, s in enumerate(loop.body) if k not in moved]
    return [loop.body[k] for k in moved], loop.replace(body=inside)


def _can_always_run(s: ir.Statement) -> bool:
    """Return whether a statement is safe even if its loop makes no trip, or a check in that loop would fail."""
    return all(access.is_inside for access in s.accesses)
