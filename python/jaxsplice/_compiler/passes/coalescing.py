"""Joins two independent loops that walk one axis, such as blocks and their rows."""

from collections.abc import Set

from .. import ir
from ..ir import Buffer, Index, Rewriter, expr


def coalesce(nest: list[ir.Loop], local: Set[Buffer]) -> list[ir.Loop]:
    """Joins the last loop with an outer one, if it can. Only the last loop's body counts, before and after."""
    *outer, inner = nest
    for k in reversed(range(len(outer))):
        others = [*outer[:k], *outer[k + 1 :]]
        is_free = all(outer[k].variable not in x.variables for loop in others for x in loop.roots)
        if is_free and (joined := _joined(outer[k], inner, local)):
            loops = [*outer[:k], joined, *outer[k + 1 :]]
            return [*loops[:-1], loops[-1].replace(body=joined.body)]
    return nest


def _total(outer: ir.Loop, inner: ir.Loop) -> Index | None:
    """How many trips they make together, if only the last block can be short."""
    assert outer.count is not None and inner.count is not None
    if not inner.count.terms:
        return outer.count * inner.count.constant
    if outer.count.terms or inner.count.variables != {outer.variable}:
        return None
    last = outer.count.constant - 1
    earlier = Rewriter({outer.variable: expr.counter(last)}).index(inner.count)
    final = Rewriter({outer.variable: Index(last)}).index(inner.count)
    return final + last * inner.count.most if earlier.bounds[0] == inner.count.most else None


def _joined(outer: ir.Loop, inner: ir.Loop, local: Set[Buffer]) -> ir.Loop | None:
    """If they make up one dimension of a result, or if they walk every array as one loop would."""
    assert inner.count is not None
    size, total = inner.count.most, _total(outer, inner)
    if total is None or size < 1 or total.most > expr.FAR:
        return None

    def walks_as_one(index: Index) -> bool:
        return index.terms.get(outer.variable, 0) == index.terms.get(inner.variable, 0) * size

    accesses = [access for s in ir.nested(inner.body) for access in s.accesses]
    indices = (index for x in accesses if x.buffer in inner.writes and x.buffer not in local for index in x.point)
    is_one_dimension = any(inner.variable in index.terms and walks_as_one(index) for index in indices)
    if not is_one_dimension and not all(walks_as_one(access.offset) for access in accesses):
        return None
    variable = expr.counter(total.most)
    block, place = Index(0, {variable: 1}).divmod(size)
    body = Rewriter({outer.variable: block, inner.variable: place}).body(inner.body)
    return ir.Loop(variable, total, body, independent=True)
