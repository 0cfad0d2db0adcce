"""Replaces matrix products by calls of the micro-kernels, which are in detail/tile/matmul.h.

This is `a @ b`. Before:

    reduce add over i < 24 for j < 32, k < 64
      out[j, k] <- unrounded_mul(in[j, i], in1[i, k])

After, with the rows, columns and depth of the product, and the first element of each matrix:

    matmul 32 x 64 x 24: out[0, 0] <- in[0, 0] @ in1[0, 0]

A product that is only stored, or added to an array, goes straight to that array. A loop that adds up successive parts
of one product becomes a single call. This Pallas kernel, which does `out += a @ b` at each step, needs both. Before:

    loop i < 4
      if eq(int32(i), 0)
        map j < 32, k < 64
          out[j, k] <- 0.0
      reduce add over l < 32 for m < 32, n < 64
        tmp[m, n] <- unrounded_mul(in[m, i*32 + l], in1[i*32 + l, n])
      map i1 < 32, j1 < 64
        out[i1, j1] <- add(out[i1, j1], tmp[i1, j1])

After:

    map i < 32, j < 64
      out[i, j] <- 0.0
    matmul 32 x 64 x 128: out[0, 0] += in[0, 0] @ in1[0, 0]

The pass leaves alone a product that costs less than a call, and a product whose results have under four bytes each.
"""

import collections
import math
from collections.abc import Set

from .. import ir, tuning
from ..analysis.products import as_matrix_product
from ..ir import Buffer, Index, Rewriter, apply, expr


def as_matmul(s: ir.Statement, *, adds: bool = False) -> ir.Body | None:
    """Return a call of the micro-kernels, within loops over any batch, or None if `s` is no product that repays one.

    With `adds`, the call adds the product to what the result already holds.
    """
    if (recognised := as_matrix_product(s)) is None:
        return None
    batch, product = recognised
    _, columns, _ = sizes = [size.most for size in product.sizes]
    is_small = columns < tuning.MIN_PRODUCT_COLUMNS or math.prod(sizes) < tuning.MIN_PRODUCT_WORK
    if is_small or max(sizes) <= tuning.SHORT_AXIS_IN_LANES or product.c.corner.buffer.dtype.itemsize < 4:
        return None
    return ir.in_loops(batch, [product.replace(adds=adds)])


def with_matmuls(body: ir.Body, local: Set[Buffer]) -> ir.Body:
    """Return the body with a call of the micro-kernels for each product that repays one, at any depth."""
    users = collections.Counter(buffer for s in body for buffer in s.buffers)
    has_one_reader = lambda buffer: buffer in local and users[buffer] == 2  # the other user is its writer
    result: ir.Body = []
    absorbed = None  # the store that the last call has taken over
    for (s, inner_local), following in zip(ir.with_locals(body, local), [*body[1:], None], strict=False):
        if s is absorbed:
            continue
        if isinstance(s, ir.Region):
            region = s.replace(body=with_matmuls(s.body, inner_local))
            result += _as_one_sum(region) or [region]
        elif isinstance(s, ir.Reduce) and has_one_reader(s.store.buffer) and (call := _into_store(s, following)):
            absorbed = following
            result += call
        else:
            result += as_matmul(s) or [s]
    return result


def _as_one_sum(loop: ir.Region) -> ir.Body | None:
    """Return one call in place of a loop whose trips add up successive parts of a product, or None for any other loop.

    What stands before the product must run in the first trip only, and what stands after it in the last trip only.
    """
    if not isinstance(loop, ir.Loop) or loop.count is None or loop.count.terms or loop.count.constant < 2:
        return None
    position = next((k for k, s in enumerate(loop.body) if isinstance(s, ir.Matmul) and s.adds), None)
    if position is None or not isinstance(product := loop.body[position], ir.Matmul):
        return None
    trip, count = loop.variable, loop.count.constant
    rows, columns, depth = product.sizes

    # Each trip must take up both factors where the last one stopped, and add to the same result.
    factor_strides = [depth.constant * product.a.column_stride, depth.constant * product.b.row_stride]
    strides = [matrix.corner.stride(trip) for matrix in (product.a, product.b, product.c)]
    if strides != [*factor_strides, 0] or 0 in factor_strides or any(trip in size.variables for size in product.sizes):
        return None

    def in_trip(number: Index, statements: ir.Body) -> ir.Body:
        """Return what is left of the statements in this trip. A branch that the trip cannot enter is dropped."""
        return Rewriter({trip: number}).body(statements)

    before, after = loop.body[:position], loop.body[position + 1 :]
    any_but_last = Index(0, {expr.counter(count - 1): 1})
    any_but_first = any_but_last + 1
    if in_trip(any_but_first, before) or in_trip(any_but_last, after):
        return None
    whole = product.replace(sizes=(rows, columns, Index(depth.constant * count)))
    return [*in_trip(Index(), [*before, whole]), *in_trip(Index(count - 1), after)]


def _into_store(s: ir.Reduce, user: ir.Statement | None) -> ir.Body | None:
    """Return a call that does the work of both statements, if `user` only stores a product or adds it to an array."""
    if (
        not isinstance(user, ir.Map)
        or user.ordered
        or len(user.stores) != 1
        or user.stores[0].mask
        or ir.is_opaque(user)
    ):
        return None
    if [extent for _, extent in user.axes] != [extent for _, extent in s.axes] or not user.writes.isdisjoint(s.reads):
        return None
    with_product_axes = Rewriter({old: new for (old, _), (new, _) in zip(user.axes, s.axes, strict=True)})
    store = with_product_axes.store(user.stores[0])
    product = expr.load(*s.store.targets[0])
    if store.buffer.dtype != product.dtype:
        return None
    old = expr.load(*store.targets[0])
    if store.value not in (product, apply("add", old, product), apply("add", product, old)):
        return None
    return as_matmul(s.replace(store=ir.Store(*store.targets[0], s.store.value)), adds=store.value is not product)
