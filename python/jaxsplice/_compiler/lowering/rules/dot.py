"""The rule for dot_general, which becomes a sum of products.

Each operand is arranged as (batch axes, other axes, depth), where the depth is one axis that stands for all the summed
ones. Both are then broadcast to one shape, and their product is reduced over the depth. So `x @ y` becomes this, and
the schedule decides later whether to call the micro-kernels for it:

    result[i, j] = sum over k of x[i, k] * y[k, j]

A shallow product needs no reduction. It is the one expression `x[i, 0] * y[0, j] + x[i, 1] * y[1, j] + ...`, which
fuses with its users.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import ir, tuning
from ...ir import Expr, apply, complexes, expr
from ...ir.algebra import product_for_sum
from ...ir.dtypes import FLOAT32, NARROW_INTEGERS
from ..builder import Builder
from ..registry import InXla, rule
from ..values import LazyArray, elementwise
from .reductions import reduce

_Axes = tuple[Sequence[int], Sequence[int]]  # those of the left operand, and those of the right
_add = functools.partial(apply, "add")


@rule("dot_general", "Products", in_xla=InXla.FUSED)
def _dot_general(b: Builder, eqn: Any, left: LazyArray, right: LazyArray) -> LazyArray:
    summed, batch = eqn.params["dimension_numbers"]
    return dot(b, left, right, summed, batch, eqn.outvars[0].aval.dtype)


def dot(b: Builder, left: LazyArray, right: LazyArray, summed: _Axes, batch: _Axes, dtype: np.dtype) -> LazyArray:
    """Return what `lax.dot_general` would, as an array of `dtype`."""
    if dtype.kind == "c":
        return _complex_dot(b, left, right, summed, batch, dtype)
    depth = math.prod(left.shape[k] for k in summed[0])
    result_size = math.prod(n for k, n in enumerate(left.shape) if k not in summed[0])
    result_size *= math.prod(n for k, n in enumerate(right.shape) if k not in (*summed[1], *batch[1]))

    def partial_sum(working: np.dtype, start: int, length: int) -> LazyArray:
        """Return the sum of `length` products along the depth, from `start` on, computed in the `working` type."""
        sides = []
        for x, batch_axes, summed_axes in zip((left, right), batch, summed, strict=True):
            x = x.astype(working)
            if length < depth:
                x = x.part(summed_axes[0], start, [length])
            if x.size < result_size * length:  # each element is in several products
                x = _strided(b, x)
            sides.append(_arranged(x, batch_axes, summed_axes))
        return _sum_of_products(b, sides[0], sides[1], batch_rank=len(batch[0]))

    accumulator = accumulator_dtype(left.dtype, right.dtype, dtype)
    exact = _exact_depth(left.dtype, right.dtype)
    if accumulator.kind == "i" and len(summed[0]) == 1 and tuning.SHALLOW_DOT < depth <= tuning.MAX_EXACT_PARTS * exact:
        # A CPU multiplies floats twice as fast as integers, so bytes use float32, in parts short enough to be exact.
        starts = range(0, depth, exact)
        parts = [partial_sum(FLOAT32, k, min(exact, depth - k)).astype(accumulator) for k in starts]
        return functools.reduce(lambda x, y: elementwise(_add, [x, y], accumulator), parts).astype(dtype)
    return partial_sum(accumulator, 0, depth).astype(dtype)


def _complex_dot(
    b: Builder, left: LazyArray, right: LazyArray, summed: _Axes, batch: _Axes, dtype: np.dtype
) -> LazyArray:
    """Return a complex product that is made of four real ones, which the micro-kernels can take."""
    real_dtype = complexes.part_dtype(dtype)

    def real_and_imag(x: LazyArray) -> list[LazyArray]:
        x = b.store_if_costly(x.astype(dtype))
        return [elementwise(functools.partial(apply, name), [x], real_dtype) for name in ("real", "imag")]

    pairs = itertools.product(real_and_imag(left), real_and_imag(right))
    products = [dot(b, x, y, summed, batch, real_dtype) for x, y in pairs]
    combine = lambda rr, ri, ir, ii: apply("complex", apply("sub", rr, ii), apply("add", ri, ir))
    return elementwise(combine, products, dtype)


def accumulator_dtype(*dtypes: np.dtype) -> np.dtype:
    """Return the type in which products are added up, given the types of the operands and of the result."""
    is_wide = any(dtype.itemsize == 8 for dtype in dtypes)
    if all(dtype.kind in "iub" or dtype in NARROW_INTEGERS for dtype in dtypes):
        return np.dtype(np.int64 if is_wide else np.int32)
    return np.dtype(np.float64 if is_wide else np.float32)


def _exact_depth(left: np.dtype, right: np.dtype) -> int:
    """Return how many products of bytes a float32 can add up without rounding, or 0 for any other types."""
    largest = {np.dtype(np.int8): 128, np.dtype(np.uint8): 255}
    return 2**24 // (largest[left] * largest[right]) if left in largest and right in largest else 0


def _arranged(x: LazyArray, batch: Sequence[int], summed: Sequence[int]) -> LazyArray:
    """Return `x` with its batch axes first, and with its summed axes joined into one last axis."""
    kept = [*batch, *(k for k in range(len(x.shape)) if k not in (*batch, *summed))]
    depth = math.prod(x.shape[k] for k in summed)
    return x.transpose([*kept, *summed]).reshape([*(x.shape[k] for k in kept), depth])


def _strided(b: Builder, x: LazyArray) -> LazyArray:
    """Return `x` if it is a scalar, or a view of memory with a stride for each axis. Otherwise return a stored copy."""
    _, point = ir.new_axes(x.shape)
    element = x.at(point)
    is_view = element.op == "load" and not expr.mask_of(element) and not element.data.offset.where(_is_irregular).terms
    return x if is_view or element.op in ("const", "var") else b.materialize(x)


def _is_irregular(term: Expr) -> bool:
    """Return whether a term of an address divides or depends on data, so that no stride describes it."""
    return term.op != "var" and (term.op in ("div", "rem") or bool(term.reads))


def _sum_of_products(b: Builder, left: LazyArray, right: LazyArray, batch_rank: int) -> LazyArray:
    """Return the product of two arrays that `_arranged` gave, whose first `batch_rank` axes are the batch."""
    # The axes of this shape are the batch, the left's other axes (rows), the right's (columns), and the depth.
    shape = (*left.shape[:-1], *right.shape[batch_rank:])
    first_column_axis = len(left.shape) - 1
    depth_axis = len(shape) - 1
    depth = left.shape[-1]
    left = left.broadcast(shape, [*range(first_column_axis), depth_axis])
    right = right.broadcast(shape, [*range(batch_rank), *range(first_column_axis, depth_axis + 1)])
    shallow = tuning.SHALLOW_COMPUTED_DOT if b.reads_temporary(left) or b.reads_temporary(right) else tuning.SHALLOW_DOT
    if not 0 < depth <= shallow or b.may_shard(depth):
        return reduce(b, "add", elementwise(product_for_sum, [left, right], left.dtype), [depth_axis])

    def total(*xs: Expr) -> Expr:
        if depth == 1:  # nothing is added, so a product of -0 keeps its sign
            return apply("mul", *xs)
        return functools.reduce(_add, map(product_for_sum, xs[::2], xs[1::2]), expr.const(0, left.dtype))

    factors = [side.part(depth_axis, k, []) for k in range(depth) for side in (left, right)]
    return elementwise(total, factors, left.dtype, cost=len(factors))
