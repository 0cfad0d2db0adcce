"""Recognises matrix products. Lowering writes each as a plain sum, and this is the one place that finds them again.

    reduce add over k < 64 for i < 96, j < 128:  c[i, j] <- mul(a[i, k], b[k, j])

Here `j` numbers the columns, because it moves the result by one element and moves only one factor. The rows are the
longest axis that moves only the other factor. Any further axes are a batch.
"""

from collections.abc import Iterable

from .. import ir
from ..ir import UNROUNDED, Expr, Index, Rewriter, expr


def factors_of(s: ir.Statement) -> tuple[Expr, ...]:
    """Return the two loads whose products a statement adds up, or nothing if it does anything else."""
    if not isinstance(s, ir.Reduce) or s.op != "add" or s.store.value.op not in ("mul", UNROUNDED):
        return ()
    return s.store.value.args if all(x.op == "load" for x in s.store.value.args) else ()


def has_product(body: Iterable[ir.Statement]) -> bool:
    """Whether it multiplies matrices, at least once a loop around it has been made an axis again."""
    return any(map(factors_of, ir.leaves(body)))


def as_matrix_product(s: ir.Statement) -> tuple[list[ir.Axis], ir.Matmul] | None:
    """Return the axes of the batch, and the product at one point of them, if strides describe all three matrices."""
    loads = factors_of(s)
    if not loads or not isinstance(s, ir.Reduce) or len(s.inner) != 1 or any(map(expr.mask_of, loads)):
        return None
    left, right, result = loads[0].data, loads[1].data, s.store.targets[0]
    if any(x.stride(variable) is None for x in (left, right, result) for variable in s.defines):
        return None
    if (column := next((axis for axis in s.axes if result.stride(axis[0]) == 1), None)) is None:
        return None
    if left.stride(column[0]):
        left, right = right, left
    rows = [axis for axis in s.axes if left.stride(axis[0]) and not right.stride(axis[0])]
    if left.stride(column[0]) or not right.stride(column[0]) or not rows:
        return None
    row, depth = max(rows, key=lambda axis: axis[1].most), s.inner[0]
    corner = Rewriter({variable: Index() for variable, _ in (row, column, depth)}).access
    matrix = lambda access, *axes: ir.Matrix(corner(access), *(access.stride(variable) for variable, _ in axes))
    matrices = matrix(left, row, depth), matrix(right, depth, column), matrix(result, row, column)
    product = ir.Matmul((row[1], column[1], depth[1]), *matrices, location=s.location)
    return [axis for axis in s.axes if axis not in (row, column)], product
