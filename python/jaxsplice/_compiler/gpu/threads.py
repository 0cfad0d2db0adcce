"""Writes a body for a single thread: every axis becomes a loop, and every reduction a loop that adds into a cell."""

from .. import ir
from ..passes.folds import fold_in_order


def for_one_thread(body: ir.Body) -> ir.Body:
    return ir.transform(body, _in_order)


def _in_order(s: ir.Statement) -> ir.Body:
    if isinstance(s, ir.Loop):
        return [s.replace(body=for_one_thread(s.body), independent=False)]
    if isinstance(s, ir.If):
        return [s.replace(body=for_one_thread(s.body))]
    return fold_in_order(s, s.inner, [s.store.value]) if isinstance(s, ir.Reduce) else ir.as_plain_loops(s)
