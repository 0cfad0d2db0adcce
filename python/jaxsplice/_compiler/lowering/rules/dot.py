"""dot_general, as a sum of products. The schedule decides whether that becomes a call of the micro-kernels."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import ir, tuning
from ...ir import apply, complexes, expr
from ...ir.algebra import term_of_sum
from ..builder import Builder
from ..registry import InXla, rule
from ..values import LazyArray, elementwise
from .reductions import reduce

_Axes = tuple[Sequence[int], Sequence[int]]  # of the left side, and of the right


def working_dtype(*dtypes: np.dtype) -> np.dtype:
    """What products are added up in."""
    wide = any(dtype.itemsize == 8 for dtype in dtypes)
    if all(dtype.kind in "iub" or dtype in expr.NARROW_INTEGERS for dtype in dtypes):
        return np.dtype(np.int64 if wide else np.int32)
    return np.dtype(np.float64 if wide else np.float32)


def _exact_depth(left: np.dtype, right: np.dtype) -> int:
    """How many products of bytes a float32 can add up without rounding."""
    largest = {np.dtype(np.int8): 128, np.dtype(np.uint8): 255}
    return 2**24 // (largest[left] * largest[right]) if left in largest and right in largest else 0


def _arranged(x: LazyArray, batch: Sequence[int], summed: Sequence[int]) -> LazyArray:
    """With the batch axes first, and one last axis to sum over."""
    kept = [*batch, *(k for k in range(len(x.shape)) if k not in (*batch, *summed))]
    return x.transpose([*kept, *summed]).reshape([*(x.shape[k] for k in kept), math.prod(x.shape[k] for k in summed)])


@rule("dot_general", "Products", in_xla=InXla.FUSED)
def _dot(b: Builder, eqn: Any, left: LazyArray, right: LazyArray) -> LazyArray:
    summed, batch = eqn.params["dimension_numbers"]
    return dot(b, left, right, summed, batch, eqn.outvars[0].aval.dtype)


def _complex_dot(
    b: Builder, left: LazyArray, right: LazyArray, summed: _Axes, batch: _Axes, result: np.dtype
) -> LazyArray:
    """As four real products, which the micro-kernels can take."""
    part = complexes.part_dtype(result)

    def parts(x: LazyArray) -> list[LazyArray]:
        x = b.cheap(x.astype(result))
        return [elementwise(functools.partial(apply, name), [x], part) for name in ("real", "imag")]

    products = [dot(b, x, y, summed, batch, part) for x, y in itertools.product(parts(left), parts(right))]
    combine = lambda rr, ri, ir, ii: apply("complex", apply("sub", rr, ii), apply("add", ri, ir))
    return elementwise(combine, products, result)


def dot(b: Builder, left: LazyArray, right: LazyArray, summed: _Axes, batch: _Axes, result: np.dtype) -> LazyArray:
    if result.kind == "c":
        return _complex_dot(b, left, right, summed, batch, result)
    dtype, exact = working_dtype(left.dtype, right.dtype, result), _exact_depth(left.dtype, right.dtype)
    depth = math.prod(left.shape[k] for k in summed[0])
    size = math.prod(n for k, n in enumerate(left.shape) if k not in summed[0])
    size *= math.prod(n for k, n in enumerate(right.shape) if k not in (*summed[1], *batch[1]))

    def product(working: np.dtype, start: int, length: int) -> LazyArray:
        sides = []
        for x, own_batch, own_summed in zip((left, right), batch, summed, strict=True):
            x = x.astype(working)
            if length < depth:
                x = x.part(own_summed[0], start, [length])
            is_reused = x.size < size * length
            x = _stored(b, x) if is_reused else x
            sides.append(_arranged(x, own_batch, own_summed))
        return _sum_of_products(b, sides[0], sides[1], shared=len(batch[0]))

    if dtype.kind == "i" and len(summed[0]) == 1 and tuning.SHALLOW_DOT < depth <= tuning.MAX_EXACT_PARTS * exact:
        # In floats, which a CPU multiplies twice as fast as integers.
        parts = [product(expr.FLOAT32, k, min(exact, depth - k)).astype(dtype) for k in range(0, depth, exact)]
        return functools.reduce(lambda x, y: elementwise(_add, [x, y], dtype), parts).astype(result)
    return product(dtype, 0, depth).astype(result)


def _stored(b: Builder, x: LazyArray) -> LazyArray:
    """As it is, if that is a matter of strides in memory."""
    element = x.at(ir.new_axes(x.shape)[1])
    is_strided = (
        element.op == "load" and not expr.mask_of(element) and not element.data.offset.where(_is_computed).terms
    )
    return x if is_strided or element.op in ("const", "var") else b.materialize(x)


def _is_computed(term: expr.Expr) -> bool:
    return term.op != "var" and (term.op in ("div", "rem") or bool(term.reads))


def _add(x: expr.Expr, y: expr.Expr) -> expr.Expr:
    return apply("add", x, y)


def _sum_of_products(b: Builder, left: LazyArray, right: LazyArray, shared: int) -> LazyArray:
    """Over their last axes. The first `shared` axes are common to both."""
    shape, depth = (*left.shape[:-1], *right.shape[shared:]), left.shape[-1]
    last, columns = len(shape) - 1, len(left.shape) - 1
    left = left.broadcast(shape, [*range(columns), last])
    right = right.broadcast(shape, [*range(shared), *range(columns, last + 1)])
    shallow = tuning.SHALLOW_COMPUTED_DOT if b.is_computed(left) or b.is_computed(right) else tuning.SHALLOW_DOT
    if not 0 < depth <= shallow or b.may_shard(depth):
        return reduce(b, "add", elementwise(term_of_sum, [left, right], left.dtype), [last])

    def total(*xs: expr.Expr) -> expr.Expr:
        if depth == 1:  # nothing is added, so a product of -0 keeps its sign
            return apply("mul", *xs)
        return functools.reduce(_add, map(term_of_sum, xs[::2], xs[1::2]), expr.const(0, left.dtype))

    factors = [side.part(last, k, []) for k in range(depth) for side in (left, right)]
    return elementwise(total, factors, left.dtype, len(factors))
