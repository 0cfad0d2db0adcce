"""Makes an independent loop an axis of each statement inside it, so that its trips share their other operands.

This undoes passes/axis_loops.py for the trips of one tile. A statement that is the same in all of those trips then runs
once, and sums of products grow into matrix products. This is `jnp.tanh(a @ b)`, for the column `k`. Before:

    each i < 32
      reduce add over j < 24
        tmp[] <- unrounded_mul(in[i, j], in1[j, k])
      out[i, k] <- tanh(tmp[])

After, with an element of `tmp` for each trip:

    reduce add over i < 24 for j < 32
      tmp[j] <- unrounded_mul(in[j, i], in1[i, k])
    map l < 32
      out[l, k] <- tanh(tmp[l])

It refuses a body whose trips may part ways, at a branch, in a loop or in the length of an axis. It also refuses calls
and atomic stores, whose accesses cannot be rearranged.
"""

from collections.abc import Sequence, Set
from typing import TypeVar

from .. import ir
from ..analysis.divergence import Divergence
from ..ir import Access, Buffer, Expr, Index, Rewriter, expr
from ..ir.rewrite import with_new_axes

_Item = TypeVar("_Item")


def as_axis(variable: Expr, count: Index, body: ir.Body, local: Set[Buffer], *, is_last: bool) -> ir.Body | None:
    """Return statements that do the work of `count` trips of a body at once, or None if the pass refuses the body.

    The new axis is the last of each statement and of each temporary if `is_last`, and otherwise the first.
    """
    divergence = Divergence(body, variable, local)
    if not all(_can_widen(s, divergence) for s in ir.nested(body)):
        return None

    def inserted(new: _Item, others: Sequence[_Item]) -> tuple[_Item, ...]:
        return (*others, new) if is_last else (new, *others)

    # Whatever differs between the trips needs room for all of them: a temporary grows, and a variable becomes an array.
    buffers = expr.sorted_buffers(x for x in divergence.varying if isinstance(x, Buffer))
    widened = {buffer: buffer.reshaped(inserted(count.most, buffer.shape)) for buffer in buffers}
    variables = [s.variable for s in ir.nested(body) if isinstance(s, ir.Let) and s.variable in divergence.varying]
    arrays = {v: Buffer("tmp", v.dtype, (count.most,)) for v in variables}

    def widen(s: ir.Statement) -> ir.Body:
        if divergence.is_uniform(s):
            return [s]
        counter = expr.counter(count.most)  # no two statements may share the variable of an axis
        axis = counter, count
        trip = Index(0, {counter: 1})
        move = lambda x: Access(widened[x.buffer], inserted(trip, x.point)) if x.buffer in widened else x
        loads = {v: expr.load(arrays[v], (trip,), bounds=v.bounds) for v in s.variables if v in arrays}
        rewriter = Rewriter({variable: trip, **loads}, move)
        if isinstance(s, ir.Let):
            return [ir.Map([axis], [ir.Store(arrays[s.variable], (trip,), rewriter.expr(s.value))])]
        common: ir.Body = []
        if isinstance(s, ir.Map):
            s, common = _split_off_common(s, divergence)
        axes = inserted(axis, rewriter.axes(s.axes))  # type: ignore[attr-defined]
        varying = [new.replace(axes=axes) for new in rewriter.statement(s)]
        # The stores that differ go first, because they may read the old values of the common ones.
        return [*varying, *common]

    return ir.transform_leaves(body, widen)


def _can_widen(s: ir.Statement, divergence: Divergence) -> bool:
    extents = [term for _, extent in s.all_axes for term in extent.terms]
    parts_ways = divergence.differs(extents) or (isinstance(s, ir.Region) and divergence.diverges_at(s))
    return not parts_ways and not ir.is_opaque(s)


def _split_off_common(s: ir.Map, divergence: Divergence) -> tuple[ir.Map, ir.Body]:
    """Return a Map with the stores that differ between the trips, and statements for the stores that do not."""
    common = [store for store in s.stores if divergence.is_uniform(ir.Map([], [store]))]
    if not common:
        return s, []
    varying = [store for store in s.stores if store not in common]
    return s.replace(stores=varying), with_new_axes(s.replace(stores=common))
