"""Moves out of a loop the statements that every trip would repeat. Single expressions move later, in cpp/values.py."""

import collections
from collections.abc import Set

from .. import ir
from ..ir.expr import Buffer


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
    writers = collections.Counter(buffer for s in loop.body for buffer in s.writes)
    changing, defined = set(writers), {loop.variable}
    before: ir.Body = []
    inside: ir.Body = []
    for s in loop.body:
        is_invariant = s.variables.isdisjoint(defined) and s.reads.isdisjoint(changing)
        is_only_writer = all(buffer in local and writers[buffer] == 1 for buffer in s.writes)
        if isinstance(s, ir.Map | ir.Reduce | ir.Let) and is_invariant and is_only_writer and _is_safe(s):
            before.append(s)
            changing -= s.writes
        else:
            inside.append(s)
            defined |= s.defines
    return before, loop.replace(body=inside)


def _is_safe(s: ir.Statement) -> bool:
    """Even if the loop never runs, or a check in it would have failed."""
    return all(access.is_inside for access in s.accesses)
