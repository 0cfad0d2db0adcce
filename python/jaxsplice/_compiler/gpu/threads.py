"""Rewrites a body for a single thread: every axis becomes a loop, and every reduction a loop that adds into a cell.

This is `x / x.sum()`. Before:

    reduce add over i < 20
      tmp[] <- in[i]
    each j < 20
      out[j] <- div(in[j], tmp[])

After:

    partial[] <- 0.0
    loop i < 20
      partial[] <- add(partial[], in[i])
    tmp[] <- partial[]
    loop j < 20
      out[j] <- div(in[j], tmp[])

It does not add a long sum of floats in one run, because the error would grow with its length; see passes/folds.py.
"""

from .. import ir
from ..passes.folds import fold_in_order


def for_one_thread(body: ir.Body) -> ir.Body:
    return ir.transform(body, _serialise)


def _serialise(s: ir.Statement) -> ir.Body:
    if isinstance(s, ir.Loop):
        return [s.replace(body=for_one_thread(s.body), independent=False)]
    if isinstance(s, ir.If):
        return [s.replace(body=for_one_thread(s.body))]
    if isinstance(s, ir.Reduce):
        return fold_in_order(s, s.inner, [s.store.value])
    return ir.as_plain_loops(s)
