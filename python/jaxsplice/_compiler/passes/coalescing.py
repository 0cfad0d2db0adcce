"""Joins two independent loops that walk one axis between them, such as the blocks of a grid and their rows.

The schedule is then free of the block size that the user chose. This is a Pallas kernel that negates 128 elements in
blocks of 32, once its own axis has become a loop. Before:

    each i < 4
      each j < 32
        out[i*32 + j] <- neg(in[i*32 + j])

After:

    each i < 128
      out[i] <- neg(in[i])

Two loops stay apart if any block but the last may be short, or if another loop's count depends on the outer one. They
also stay apart unless they make up one dimension of a result, or walk every array as a single loop would.
"""

from collections.abc import Set

from .. import ir
from ..ir import Buffer, Index, Rewriter, expr


def coalesce(nest: list[ir.Loop], local: Set[Buffer]) -> list[ir.Loop]:
    """Return the nest with its last loop joined to an outer one, or else unchanged.

    A nest is a list of loops, outermost first. Only the last loop's body is meaningful, in the argument and the result.
    """
    *outer, inner = nest
    for k in reversed(range(len(outer))):
        others = [*outer[:k], *outer[k + 1 :]]
        sets_no_count = all(outer[k].variable not in x.variables for loop in others for x in loop.roots)
        if sets_no_count and (joined := _joined(outer[k], inner, local)):
            loops = [*outer[:k], joined, *outer[k + 1 :]]
            return [*loops[:-1], loops[-1].replace(body=joined.body)]
    return nest


def _total_trips(outer: ir.Loop, inner: ir.Loop) -> Index | None:
    """Return how many trips two loops make together, or None if a block before the last may be short."""
    assert outer.count is not None and inner.count is not None
    if not inner.count.terms:
        return outer.count * inner.count.constant
    if outer.count.terms or inner.count.variables != {outer.variable}:
        return None
    last = outer.count.constant - 1
    earlier_count = Rewriter({outer.variable: expr.counter(last)}).index(inner.count)
    last_count = Rewriter({outer.variable: Index(last)}).index(inner.count)
    return last_count + last * inner.count.most if earlier_count.bounds[0] == inner.count.most else None


def _joined(outer: ir.Loop, inner: ir.Loop, local: Set[Buffer]) -> ir.Loop | None:
    """Return one loop that does the work of both, or None if they should stay apart."""
    assert inner.count is not None
    block_size = inner.count.most
    total = _total_trips(outer, inner)
    if total is None or block_size < 1 or total.most > expr.FAR:
        return None

    def walks_as_one(index: Index) -> bool:
        return index.terms.get(outer.variable, 0) == index.terms.get(inner.variable, 0) * block_size

    accesses = [access for s in ir.nested(inner.body) for access in s.accesses]
    to_results = (access for access in accesses if access.buffer in inner.writes and access.buffer not in local)
    indices = (index for access in to_results for index in access.point)
    is_one_dimension = any(inner.variable in index.terms and walks_as_one(index) for index in indices)
    if not is_one_dimension and not all(walks_as_one(access.offset) for access in accesses):
        return None
    variable = expr.counter(total.most)
    block, row = Index(0, {variable: 1}).divmod(block_size)
    body = Rewriter({outer.variable: block, inner.variable: row}).body(inner.body)
    return ir.Loop(variable, total, body, independent=True)
