"""Replaces matrix products by calls of the micro-kernels."""

import collections
import math
from collections.abc import Set

from .. import ir, tuning
from ..analysis.products import as_matrix_product
from ..ir import Buffer, Index, Rewriter, apply, expr


def as_matmul(s: ir.Statement, adds: bool = False) -> ir.Body | None:
    """Return a call of the micro-kernels, within loops over any batch, for a product that repays one."""
    if (found := as_matrix_product(s)) is None:
        return None
    batch, product = found
    sizes = [size.most for size in product.sizes]
    is_small = sizes[1] < tuning.MIN_PRODUCT_COLUMNS or math.prod(sizes) < tuning.MIN_PRODUCT_WORK
    if is_small or max(sizes) <= tuning.SHORT_AXIS_IN_LANES or product.c.corner.buffer.dtype.itemsize < 4:
        return None
    return ir.in_loops(batch, [product.replace(adds=adds)])


def with_matmuls(body: ir.Body, local: Set[Buffer]) -> ir.Body:
    """Also inside its loops. A product that is only stored, or added to something, goes straight there."""
    users = collections.Counter(buffer for s in body for buffer in s.buffers)
    result: ir.Body = []
    absorbed = None
    for (s, own), following in zip(ir.with_locals(body, local), [*body[1:], None], strict=False):
        if isinstance(s, ir.Region):
            s = s.replace(body=with_matmuls(s.body, own))
            result += _as_one_sum(s) or [s]
        elif s is not absorbed:
            is_passed_on = isinstance(s, ir.Reduce) and s.store.buffer in local and users[s.store.buffer] == 2
            if is_passed_on and isinstance(s, ir.Reduce) and (both := _with_store(s, following)):
                absorbed = following
                result += both
            else:
                result += as_matmul(s) or [s]
    return result


def _as_one_sum(loop: ir.Region) -> ir.Body | None:
    """A loop whose trips add up successive parts of one product. Anything else in it must be for its two ends."""
    if not isinstance(loop, ir.Loop) or loop.count is None or loop.count.terms or loop.count.constant < 2:
        return None
    k = next((k for k, s in enumerate(loop.body) if isinstance(s, ir.Matmul) and s.adds), None)
    if k is None or not isinstance(product := loop.body[k], ir.Matmul):
        return None
    trip, count, depth = loop.variable, loop.count.constant, product.sizes[2].constant
    steps = [matrix.corner.stride(trip) for matrix in (product.a, product.b, product.c)]
    if steps != [depth * product.a.column_stride, depth * product.b.row_stride, 0] or 0 in steps[:2]:
        return None
    at = lambda place: Rewriter({trip: place})
    others = Index(0, {expr.counter(count - 1): 1})
    before, after = loop.body[:k], loop.body[k + 1 :]
    if at(others + 1).body(before) or at(others).body(after) or any(trip in size.variables for size in product.sizes):
        return None
    whole = product.replace(sizes=(*product.sizes[:2], Index(depth * count)))
    return [*at(Index()).body([*before, whole]), *at(Index(count - 1)).body(after)]


def _with_store(s: ir.Reduce, user: ir.Statement | None) -> ir.Body | None:
    if not isinstance(user, ir.Map) or user.ordered or len(user.stores) != 1 or user.stores[0].mask:
        return None
    if [extent for _, extent in user.axes] != [extent for _, extent in s.axes] or not user.writes.isdisjoint(s.reads):
        return None
    store = Rewriter({old: new for (old, _), (new, _) in zip(user.axes, s.axes, strict=True)}).store(user.stores[0])
    product = expr.load(*s.store.targets[0])
    if store.buffer.dtype != product.dtype:
        return None
    old = expr.load(*store.targets[0])
    if store.value not in (product, apply("add", old, product), apply("add", product, old)):
        return None
    return as_matmul(s.replace(store=ir.Store(*store.targets[0], s.store.value)), adds=store.value is not product)
