"""dot_general."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import expr, ir
from ..builder import Builder, new_axes
from ..expr import Index
from ..lower import rule
from ..tile import Tile, elementwise
from .reductions import reduce

_MAX_PARTS = 16
# A deeper product is added up in parts of this depth, to stay as accurate as XLA's. A lane adds its terms in order.
_DEPTH, _LANES_DEPTH = 4096, 128
_PANEL_BYTES = 256  # the widest row that matmul.h writes at once, on any target


def _working_dtype(*dtypes: np.dtype) -> np.dtype:
    """What products are added up in."""
    wide = any(dtype.itemsize == 8 for dtype in dtypes)
    if all(dtype.kind in "iub" for dtype in dtypes):
        return np.dtype(np.int64 if wide else np.int32)
    return np.dtype(np.float64 if wide else np.float32)


def _exact_depth(left: np.dtype, right: np.dtype) -> int:
    """How many products of bytes a float32 can add up without rounding."""
    largest = {np.dtype(np.int8): 128, np.dtype(np.uint8): 255}
    return 2**24 // (largest[left] * largest[right]) if left in largest and right in largest else 0


def _grouped(x: Tile, *groups: Sequence[int]) -> Tile:
    return x.transpose([axis for group in groups for axis in group]).reshape(
        [math.prod(x.shape[axis] for axis in group) for group in groups]
    )


def _in_place(element: expr.Expr, row: Index, column: Index) -> ir.Matrix | None:
    """If the matrix with this element at each place is already in memory, with any strides."""
    if element.op != "load" or expr.mask_of(element):
        return None
    buffer, offset = element.data
    variables = [*row.terms, *column.terms]
    strides = [offset.terms.get(variable, 0) for variable in variables]
    rest = offset - row * strides[0] - column * strides[1]
    return (buffer, rest, strides[0], strides[1]) if rest.expr().free().isdisjoint(variables) else None


def _matrix(b: Builder, x: Tile, batch: Index, row: Index, column: Index) -> ir.Matrix:
    if found := _in_place(x.at((batch, row, column)), row, column):
        return found
    copy = b.copy(x.remap(x.shape[1:], lambda point: (batch, *point)))
    return _matrix(b, copy.tile().broadcast((1, *copy.shape)), Index(), row, column)


@rule("dot_general", "Products")
def _dot(b: Builder, eqn: Any, left: Tile, right: Tile) -> Tile:
    result = eqn.outvars[0].aval
    dtype, depth = _working_dtype(left.dtype, right.dtype, result.dtype), _exact_depth(left.dtype, right.dtype)
    summed, batched = eqn.params["dimension_numbers"]
    free = [[k for k in range(len(x.shape)) if k not in (*summed[i], *batched[i])] for i, x in enumerate((left, right))]
    left, right = _grouped(left, batched[0], free[0], summed[0]), _grouped(right, batched[1], summed[1], free[1])
    (_, m, k), n = left.shape, right.shape[2]
    if dtype.kind == "i" and min(m, n, k) > 1 and k <= _MAX_PARTS * depth:
        parts = [_part(b, left, right, start, min(depth, k - start)).astype(dtype) for start in range(0, k, depth)]
        product = _sum(parts)
    else:
        product = _product(b, left.astype(dtype), right.astype(dtype))
    return product.reshape(result.shape).astype(result.dtype)


def _part(b: Builder, left: Tile, right: Tile, start: int, depth: int) -> Tile:
    """Of the sum, in floats, which a CPU multiplies twice as fast as integers."""
    left, right = left.part(2, start, [depth]), right.part(1, start, [depth])
    return _product(b, left.astype(expr.FLOAT32), right.astype(expr.FLOAT32))


def _product(b: Builder, left: Tile, right: Tile) -> Tile:
    (count, m, k), n, dtype = left.shape, right.shape[2], left.dtype
    is_shallow = 0 < k <= (16 if b.in_lanes else 8 if min(m, n) >= 16 else 0)
    if is_shallow or min(m, n, k) <= 1 or (max(m, k) <= 8 and n < 16):  # too little to pay for a call and a copy
        left, right = (b.cheap(x) if reused > 1 else x for x, reused in [(left, n), (right, m)])
        sides = [left.broadcast((count, m, k, n), (0, 1, 2)), right.broadcast((count, m, k, n), (0, 2, 3))]
        product = (
            _spelled_out(*sides) if is_shallow else reduce(b, "add", elementwise(expr.term_of_sum, sides, dtype), [2])
        )
    elif dtype.kind == "f" and k > 2 * (run := _LANES_DEPTH if b.in_lanes else _DEPTH):
        product = _sum_of_products(b, left, right, run)
    else:
        stride = -(-n * dtype.itemsize // _PANEL_BYTES) * _PANEL_BYTES // dtype.itemsize
        product = b.temporary((count, m, stride), dtype, fixed=True).view((count, m, n), lambda point: point).tile()
        axes, (i, j, p) = new_axes((m, n, k))
        with b.loop(count) as batch:
            matrices = _matrix(b, left, batch, i, p), _matrix(b, right, batch, p, j), _matrix(b, product, batch, i, j)
            b.body.append(ir.Matmul((m, n, k), *matrices, tuple(variable for variable, _ in axes)))
    return product


def _sum_of_products(b: Builder, left: Tile, right: Tile, depth: int) -> Tile:
    (count, m, k), n = left.shape, right.shape[2]
    parts, rest = divmod(k, depth)
    lefts, rights = left.part(2, 0, [parts, depth]).transpose((0, 2, 1, 3)), right.part(1, 0, [parts, depth])
    products = _product(b, lefts.reshape((count * parts, m, depth)), rights.reshape((count * parts, depth, n)))
    total = reduce(b, "add", products.part(0, 0, [count, parts]), [1])
    if not rest:
        return total
    return _sum([total, _product(b, left.part(2, k - rest, [rest]), right.part(1, k - rest, [rest]))])


def _spelled_out(left: Tile, right: Tile) -> Tile:
    """The sum of their products over axis 2 as one expression, which fuses with whatever uses it."""
    factors = [side.part(2, p, []) for p in range(left.shape[2]) for side in (left, right)]

    def total(*xs: expr.Expr) -> expr.Expr:
        # Adding to zero rounds the first product, and leaves no product for a later sum to fuse.
        terms = map(expr.term_of_sum, xs[::2], xs[1::2])
        return functools.reduce(functools.partial(expr.apply, "add"), terms, expr.const(0, left.dtype))

    return elementwise(total, factors, left.dtype, len(factors))


def _sum(parts: Sequence[Tile]) -> Tile:
    add = functools.partial(expr.apply, "add")
    return elementwise(lambda *xs: functools.reduce(add, xs), parts, parts[0].dtype, len(parts))
