"""Writes a reduction or a product as Maps, which add up a few single values side by side."""

import functools

from .. import expr, ir
from ..builder import new_axes
from ..expr import Buffer, Index, apply, term_of_sum
from ..rewrite import Rewriter


def as_maps(statement: ir.Reduce | ir.Matmul, sum_bytes: int) -> tuple[list[ir.Statement], list[Buffer]]:
    """Also returns the running sums, which take up to `sum_bytes`. With several, no add waits for the last."""
    reduction = statement if isinstance(statement, ir.Reduce) else _as_reduction(statement)
    combine, start = functools.partial(apply, reduction.op), reduction.start
    most = max(sum_bytes // start.dtype.itemsize, 1)
    outer, results = _unrolled(reduction.axes, most)
    inner, shares = _unrolled(reduction.inner, most // len(results))
    sums, steps, ends = list[Buffer](), list[ir.Store](), list[ir.Store]()
    for store in (result.store(reduction.store) for result in results):
        own = [Buffer("sum", start.dtype, 1) for _ in shares]
        so_far = [expr.load(buffer, Index()) for buffer in own]
        for buffer, old, share in zip(own, so_far, shares, strict=True):
            steps.append(ir.Store(buffer, Index(), combine(old, share.expr(store.value))))
        ends.append(ir.Store(store.buffer, store.offset, functools.reduce(combine, so_far)))
        sums += own
    starts = [ir.Store(buffer, Index(), start) for buffer in sums]
    body: list[ir.Statement] = [ir.Map([], starts), ir.Map(inner, steps), ir.Map([], ends)]
    return ir.in_loops([(variable, extent.expr()) for variable, extent in outer], body), sums


def _unrolled(axes: list[ir.Axis], most: int) -> tuple[list[ir.Axis], list[Rewriter]]:
    """Axes that take up to `most` points of the last one at a time, and what gives each of those points."""
    if not axes:
        return axes, [Rewriter({})]
    last, extent = axes[-1]
    count = max(k for k in range(1, most + 1) if extent.constant % k == 0)
    groups, (group,) = new_axes([extent.constant // count])
    return [*axes[:-1], *groups], [Rewriter({last: group * count + k}) for k in range(count)]


def _as_reduction(product: ir.Matmul) -> ir.Reduce:
    (rows, columns, depth), (i, j, p) = ir.axes_of(product), map(Index.of, product.variables)
    at = lambda matrix, row, column: (matrix[0], matrix[1] + row * matrix[2] + column * matrix[3])
    term = term_of_sum(expr.load(*at(product.a, i, p)), expr.load(*at(product.b, p, j)))
    return ir.Reduce([rows, columns], [depth], "add", expr.const(0, term.dtype), ir.Store(*at(product.c, i, j), term))
