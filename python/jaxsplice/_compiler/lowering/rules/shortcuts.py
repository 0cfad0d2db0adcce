"""Imitates the rewrites that every supported XLA makes, where they change a NaN, an infinity or a zero's sign.

Programs come to depend on them. `(y * ~isnan(y)).sum()` skips the NaNs under `jax.jit`, because XLA turns a product
with a mask into a select. A mask here is an array of bools that was just cast to numbers.
"""

import dataclasses
from collections.abc import Sequence

from ... import ir, tuning
from ...ir import BOOL, Expr, apply, expr
from ...ir.expr import const
from ..builder import Builder
from ..values import LazyArray, Ref, elementwise


def as_cast_of(source: LazyArray, result: LazyArray) -> LazyArray:
    """Return the result of a cast, marked if it is a mask. XLA folds a constant mask into plain numbers first."""
    is_constant = source.constant is not None or (source.whole is not None and source.whole.value is not None)
    is_mask = (source.dtype == BOOL or (source.is_mask and source.dtype == result.dtype)) and not is_constant
    return dataclasses.replace(result, is_mask=True) if is_mask else result


def shortcut(b: Builder, name: str, operands: Sequence[LazyArray], shape: tuple[int, ...]) -> LazyArray | None:
    """Return the result of `x + 0`, `x - 0`, `x * 1` or `x * mask`, or None for any other operation."""
    if name not in ("add", "add_any", "sub", "mul"):
        return None
    if name == "add_any" and (whole := _reunited(*operands)):
        return whole
    identity = 1 if name == "mul" else 0
    orders = [operands] if name == "sub" else [operands, operands[::-1]]
    for x, other in orders:
        if other.constant is not None and other.constant.value == identity:
            return x.broadcast(shape)
        if name == "mul" and other.is_mask and other.shape == shape and x.dtype.kind not in "iub":
            return elementwise(_masked, [x if x.shape == shape else b.store_if_costly(x), other], x.dtype)
    return None


def _reunited(left: LazyArray, right: LazyArray) -> LazyArray | None:
    """Return `x` if the arrays are `where(c, x, 0)` and `where(c, 0, x)` for a large `x` in memory. Or else None.

    The gradient of a select splits its cotangent in this way, and the parts meet again if the cases were one array.
    """
    if (
        left.shape != right.shape
        or left.size < tuning.PATCHED_SIZE
        or not 0 < left.cost + right.cost <= tuning.COMPARED_COST
    ):
        return None
    _, point = ir.new_axes(left.shape)
    sides = left.at(point), right.at(point)
    # The condition may have been a constant, and is then gone.
    condition = next((side.args[0] for side in sides if side.op == "select"), expr.var(BOOL))
    condition = condition.args[0] if condition.op == "bit_not" else condition
    is_zero = lambda x: x.op == "const" and x.value == 0
    cases = [list(map(ir.Rewriter({condition: truth}).expr, sides)) for truth in (expr.TRUE, expr.FALSE)]
    terms = [[x for x in case if not is_zero(x)] for case in cases]
    if len(terms[0]) != 1 or terms[0] != terms[1] or terms[0][0].op != "load":
        return None
    whole = Ref.dense(terms[0][0].data.buffer).read()
    return whole if whole.shape == left.shape and whole.at(point) is terms[0][0] else None


def _masked(x: Expr, mask: Expr) -> Expr:
    zero = const(0, x.dtype)
    is_set = mask.args[0] if mask.op == "convert" and mask.args[0].dtype == BOOL else apply("ne", mask, zero)
    return apply("select", is_set, x, zero)
