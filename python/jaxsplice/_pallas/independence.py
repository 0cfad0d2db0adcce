"""Proves that the steps along an axis of the grid can run in any order."""

from collections.abc import Sequence

from .._compiler import ir
from .._compiler.ir.expr import Buffer, Expr, Index
from .blocks import Array


def is_independent(axis: Expr, written: Sequence[Array]) -> bool:
    """If in each array that is written, some dimension is cut into a separate stretch for each step."""
    return all(
        not array.touched or any(_separates(axis, indices) for indices in zip(*array.touched, strict=True))
        for array in written
    )


def _separates(axis: Expr, indices: Sequence[Index]) -> bool:
    stride = indices[0].terms.get(axis, 0)
    if stride == 0 or any(index.terms.get(axis) != stride for index in indices):
        return False
    bounds = [(index - Index(0, {axis: stride})).bounds for index in indices]
    return max(high for _, high in bounds) - min(low for low, _ in bounds) < abs(stride)


def axes_without_carry(scratch: Buffer, step: ir.Body, axes: Sequence[Expr]) -> int:
    """How many of the leading axes `scratch` carries nothing along.

    All, if each step overwrites it first. If a step does so whenever one axis is at zero, those before that.
    """
    free = 0
    for statement in step:
        if ir.overwrites(scratch, statement):
            return len(axes)
        if isinstance(statement, ir.If) and ir.overwrites(scratch, ir.first_use(scratch, statement.body)):
            if any(scratch in x.reads for x in statement.roots):
                return free
            free = max([free, *(k for k, axis in enumerate(axes) if _is_zero_test(statement.condition, axis))])
        elif scratch in statement.reads:
            return free
    return len(axes)


def _is_zero_test(condition: Expr, axis: Expr) -> bool:
    if condition.op != "eq" or condition.args[0].dtype.kind not in "iu":
        return False
    left, right = map(Index.of, condition.args)
    return left - right in (Index(0, {axis: 1}), Index(0, {axis: -1}))
