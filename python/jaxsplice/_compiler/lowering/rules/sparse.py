"""The product of a sparse matrix in CSR form with a dense array, for which JAX would call a handler of its own."""

from typing import Any

import numpy as np

from ... import ir
from ...ir import INT64, UNKNOWN_COUNT, Index, Point, apply, expr
from ..builder import Builder
from ..values import LazyArray, uniform

CSR_HANDLER = "cpu_csr_sparse_dense_ffi"


def csr_product(b: Builder, eqn: Any, *operands: LazyArray) -> LazyArray:
    """Return the product with a vector or a matrix. Each row is summed in order, and the rows are independent."""
    data, row_starts, columns, dense = map(b.store_if_costly, operands)
    rows, *others = shape = eqn.outvars[0].aval.shape
    zero = expr.const(0, dense.dtype)
    if not data.size or not dense.size or not rows:
        return uniform(zero, shape)
    result = b.result(eqn.outvars[0].aval)
    with b.loop(rows, independent=True) as row:
        # The indices are clamped, so that damaged ones cannot reach outside the arrays.
        first, end = (Index.of(row_starts.at((row + k,))).clamp(0, data.size) for k in (0, 1))
        start, length = b.let(first.expr()), expr.var(INT64, UNKNOWN_COUNT)
        b.body.append(ir.Let(length, (end - first).clamp(0, data.size).expr()))
        totals = b.copy(uniform(zero, others))
        with b.loop(Index.of(length)) as step:
            entry = expr.counter(data.size)
            b.body.append(ir.Let(entry, (Index.of(start) + step).expr()))
            # Without its sign, a column needs clamping at one end only.
            unsigned = expr.convert(columns.at((Index.of(entry),)), np.dtype(f"u{columns.dtype.itemsize}"))
            column = Index.of(unsigned).clamp(0, dense.shape[0] - 1)

            def add_entry(point: Point) -> list[ir.Store]:
                term = apply("mul", data.at((Index.of(entry),)), dense.at((column, *point)))
                return [ir.Store(totals.buffer, point, apply("add", totals.read().at(point), term))]

            b.each(others, add_entry)
        b.store([(result.part(0, row, []), totals.read())])
    return result.read()
