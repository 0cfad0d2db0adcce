"""Recognises the sums of products that the micro-kernels can take."""

import collections
from collections.abc import Set

from .. import ir
from ..ir import expr
from ..ir.algebra import apply
from ..ir.expr import Access, Buffer, Expr, Index
from ..ir.rewrite import Rewriter
from ..simplifying.scalars import SHORT_AXIS_IN_LANES

_MIN_COLUMNS = 8
_MIN_WORK = 512  # multiplications; fewer cost less than the call


def as_matmul(s: ir.Statement, adds: bool = False) -> ir.Body | None:
    """Within loops over any other axes."""
    if not isinstance(s, ir.Reduce) or s.op != "add" or len(s.inner) != 1 or s.store.value.dtype.itemsize < 4:
        return None
    product, result = s.store.value, s.store.targets[0]
    if not product.op.endswith("mul") or any(x.op != "load" or expr.mask_of(x) for x in product.args):
        return None
    own = s.defines
    strides = [_strides(access, own) for access in (*(x.data for x in product.args), result)]
    if None in strides:
        return None
    left, right, out = (found or {} for found in strides)
    operands: list[Access] = [x.data for x in product.args]
    column = next((axis for axis in s.axes if out.get(axis[0]) == 1), None)
    if column is not None and column[0] in left:
        left, right, operands = right, left, operands[::-1]
    rows = [axis for axis in s.axes if axis[0] in left and axis[0] not in right]
    if column is None or column[0] in left or column[0] not in right or not rows:
        return None
    row, depth = max(rows, key=lambda axis: axis[1].most), s.inner[0]
    if column[1].most < _MIN_COLUMNS or row[1].most * column[1].most * depth[1].most < _MIN_WORK:
        return None
    if max(row[1].most, column[1].most, depth[1].most) <= SHORT_AXIS_IN_LANES:  # it will be unrolled
        return None
    (i, _), (j, _), (k, _) = row, column, depth
    corner = Rewriter(dict.fromkeys([i, j, k], Index())).access
    a = ir.Matrix(corner(operands[0]), left[i], left.get(k, 0))
    b = ir.Matrix(corner(operands[1]), right.get(k, 0), right[j])
    call = ir.Matmul((row[1], column[1], depth[1]), a, b, ir.Matrix(corner(result), out[i], 1), adds)
    return ir.in_loops([axis for axis in s.axes if axis not in (row, column)], [call])


def _strides(access: Access, variables: Set[Expr]) -> dict[Expr, int] | None:
    terms = access.offset.terms
    if any(term not in variables and not term.variables.isdisjoint(variables) for term in terms):
        return None
    return {term: factor for term, factor in terms.items() if term in variables}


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
    steps = [_strides(matrix.corner, {trip}) for matrix in (product.a, product.b, product.c)]
    if steps != [{trip: depth * product.a.column_stride}, {trip: depth * product.b.row_stride}, {}]:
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
