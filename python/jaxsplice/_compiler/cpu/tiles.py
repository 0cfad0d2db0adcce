"""Makes an independent loop an axis of each statement inside it, so that its trips share their other operands."""

from collections.abc import Sequence, Set
from typing import TypeVar

from .. import ir
from ..analysis.divergence import Divergence
from ..ir import Access, Buffer, Expr, Index, Rewriter, expr
from ..ir.rewrite import with_new_axes

_Item = TypeVar("_Item")


def as_axis(variable: Expr, count: Index, body: ir.Body, local: Set[Buffer], is_last: bool) -> ir.Body | None:
    """It becomes the first axis of each temporary, or the last. Returns None if the trips may part ways."""

    def beside(new: _Item, others: Sequence[_Item]) -> tuple[_Item, ...]:
        return (*others, new) if is_last else (new, *others)

    known = Divergence(body, variable, local)
    for s in ir.nested(body):
        extents = [term for _, extent in s.all_axes for term in extent.terms]
        if known.differs(extents) or ir.is_opaque(s):
            return None
        if isinstance(s, ir.Region) and known.splits(s):
            return None
    buffers = expr.in_order(x for x in known.varying if isinstance(x, Buffer))
    wide = {buffer: buffer.reshaped(beside(count.most, buffer.shape)) for buffer in buffers}
    lets = [s.variable for s in ir.nested(body) if isinstance(s, ir.Let) and s.variable in known.varying]
    homes = {v: Buffer("tmp", v.dtype, (count.most,)) for v in lets}

    def widen(s: ir.Statement) -> ir.Body:
        if known.is_common(s):
            return [s]
        own = expr.counter(count.most)
        place, axis = Index(0, {own: 1}), (own, count)
        move = lambda x: Access(wide[x.buffer], beside(place, x.point)) if x.buffer in wide else x
        values = {v: expr.load(homes[v], (place,), bounds=v.bounds) for v in s.variables if v in homes}
        rewriter = Rewriter({variable: place, **values}, move)
        if isinstance(s, ir.Let):
            return [ir.Map([axis], [ir.Store(homes[s.variable], (place,), rewriter.expr(s.value))])]
        common: ir.Body = []
        if isinstance(s, ir.Map):
            s, common = _apart(s, known)
        widened = rewriter.statement(s)
        return [*(new.replace(axes=beside(axis, rewriter.axes(s.axes))) for new in widened), *common]  # type: ignore[attr-defined]

    return ir.transform_leaves(body, widen)


def _apart(s: ir.Map, known: Divergence) -> tuple[ir.Map, ir.Body]:
    """Its stores that differ go first, because they may read the others' old values."""
    common = [store for store in s.stores if known.is_common(ir.Map([], [store]))]
    if not common:
        return s, []
    rest = with_new_axes(s.replace(stores=common))
    return s.replace(stores=[store for store in s.stores if store not in common]), rest
