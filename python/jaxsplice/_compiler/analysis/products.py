"""Recognises matrix products. Lowering writes each as a plain sum, and this is the one place that finds them again.

    reduce add over i < 64 for j < 96, k < 128
      c[j, k] <- mul(a[j, i], b[i, k])

Here `k` numbers the columns, because it moves the result by one element and moves only one factor. The rows are the
longest axis that moves only the other factor, which is `j`. Any further axes are a batch.
"""

from collections.abc import Iterable

from .. import ir
from ..ir import UNROUNDED, Access, Expr, Index, Rewriter, expr


def factors_of(s: ir.Statement) -> tuple[Expr, ...]:
    """Return the two loads whose products a statement adds up, or nothing if it does anything else."""
    if not isinstance(s, ir.Reduce) or s.op != "add" or s.store.value.op not in ("mul", UNROUNDED):
        return ()
    return s.store.value.args if all(x.op == "load" for x in s.store.value.args) else ()


def has_product(body: Iterable[ir.Statement]) -> bool:
    """Return whether a body has a sum of products of two loads.

    Such a sum is a matrix product, or may become one when a loop around it is made an axis again.
    """
    return any(map(factors_of, ir.leaves(body)))


def as_matrix_product(s: ir.Statement) -> tuple[list[ir.Axis], ir.Matmul] | None:
    """Return the axes of a statement's batch, and the Matmul at one point of those axes.

    Return None unless the statement is a matrix product, and strides describe all three of its matrices.
    """
    loads = factors_of(s)
    if not loads or not isinstance(s, ir.Reduce) or len(s.inner) != 1 or any(map(expr.mask_of, loads)):
        return None
    left, right, result = loads[0].data, loads[1].data, s.store.targets[0]
    if any(x.stride(variable) is None for x in (left, right, result) for variable in s.defines):
        return None
    if (column := next((axis for axis in s.axes if result.stride(axis[0]) == 1), None)) is None:
        return None
    if left.stride(column[0]):  # The right factor is the one that has the columns.
        left, right = right, left
    rows = [axis for axis in s.axes if left.stride(axis[0]) and not right.stride(axis[0])]
    if left.stride(column[0]) or not right.stride(column[0]) or not rows:
        return None
    row = max(rows, key=lambda axis: axis[1].most)
    (depth,) = s.inner
    at_origin = Rewriter({variable: Index() for variable, _ in (row, column, depth)})

    def matrix(access: Access, *axes: ir.Axis) -> ir.Matrix:
        row_stride, column_stride = (access.stride(variable) or 0 for variable, _ in axes)
        return ir.Matrix(at_origin.access(access), row_stride, column_stride)

    matrices = matrix(left, row, depth), matrix(right, depth, column), matrix(result, row, column)
    product = ir.Matmul((row[1], column[1], depth[1]), *matrices, location=s.location)
    return [axis for axis in s.axes if axis not in (row, column)], product
