"""Imitates the rewrites that every supported XLA makes, where they change a NaN, an infinity or a zero's sign.

Programs come to depend on them. `(y * ~isnan(y)).sum()` skips the NaNs under `jax.jit`, because XLA turns a product
with a mask into a select. A mask here is an array of bools that was just cast to numbers.
"""

import dataclasses
from collections.abc import Sequence

from ...ir import BOOL, Expr, apply
from ...ir.expr import const
from ..builder import Builder
from ..values import LazyArray, elementwise


def as_cast_of(source: LazyArray, result: LazyArray) -> LazyArray:
    """Return the result of a cast, marked if it is a mask. XLA folds a constant mask into plain numbers first."""
    is_constant = source.constant is not None or (source.whole is not None and source.whole.value is not None)
    is_mask = (source.dtype == BOOL or (source.is_mask and source.dtype == result.dtype)) and not is_constant
    return dataclasses.replace(result, is_mask=True) if is_mask else result


def shortcut(b: Builder, name: str, operands: Sequence[LazyArray], shape: tuple[int, ...]) -> LazyArray | None:
    """Return the result of `x + 0`, `x - 0`, `x * 1` or `x * mask`, or None for any other operation."""
    if name not in ("add", "add_any", "sub", "mul"):
        return None
    identity = 1 if name == "mul" else 0
    orders = [operands] if name == "sub" else [operands, operands[::-1]]
    for x, other in orders:
        if other.constant is not None and other.constant.value == identity:
            return x.broadcast(shape)
        if name == "mul" and other.is_mask and other.shape == shape and x.dtype.kind not in "iub":
            return elementwise(_masked, [x if x.shape == shape else b.store_if_costly(x), other], x.dtype)
    return None


def _masked(x: Expr, mask: Expr) -> Expr:
    zero = const(0, x.dtype)
    is_set = mask.args[0] if mask.op == "convert" and mask.args[0].dtype == BOOL else apply("ne", mask, zero)
    return apply("select", is_set, x, zero)
