"""Writes a body for a single thread: every axis becomes a loop, and every reduction a loop that adds into a cell."""

from .. import ir
from ..ir.folds import Fold


def for_one_thread(body: ir.Body) -> ir.Body:
    result: ir.Body = []
    for s in body:
        if isinstance(s, ir.Loop):
            result.append(s.replace(body=for_one_thread(s.body), independent=False))
        elif isinstance(s, ir.If):
            result.append(s.replace(body=for_one_thread(s.body)))
        elif isinstance(s, ir.Reduce):
            result += ir.in_loops(s.axes, _folded(s))
        else:
            result += ir.in_loops(s.all_axes, [s.replace(axes=())]) if s.all_axes else [s]
    return result


def _folded(s: ir.Reduce) -> ir.Body:
    fold = Fold(s)
    cells, start = fold.new_cells()
    steps = fold.over(s.inner, lambda cells: fold.add(cells, [s.store.value]), cells)
    return [start, *steps, ir.assign(s.store.buffer, fold.total(cells), s.store.point)]
