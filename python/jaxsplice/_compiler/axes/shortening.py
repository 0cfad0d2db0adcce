"""Cuts short the axes along which only the first elements of some buffers exist."""

from collections.abc import Collection, Mapping

from .. import ir
from ..ir.expr import Buffer, Expr, Index
from .families import Families, Placement, free_axes


def shorten(body: ir.Body, lengths: Mapping[tuple[Buffer, int], Index], whole: Collection[Buffer]) -> ir.Body | None:
    """`lengths` are by buffer and dimension. The `whole` buffers are read later, and must get all other elements.

    Returns None if an element that does not exist might affect one that does.
    """
    families, used = Families(body), {buffer for s in body for buffer in s.buffers}
    shortened: dict[Expr, Index] = {}
    for (buffer, dimension), length in lengths.items():
        if buffer not in used:
            continue
        if (family := families.along(buffer, dimension)) is None:
            return None
        separation = families.separation(family, watched=[buffer])
        if not all(map(separation.try_add, body)) or separation.placement(buffer) != Placement(dimension, Index()):
            return None
        for other in separation.divided.intersection(whole):
            placement = separation.placement(other)
            if placement.base != Index() or lengths.get((other, placement.dimension)) != length:
                return None
        if any(shortened.setdefault(variable, length) != length for variable in family.variables):
            return None
    return _with_extents(body, shortened)


def _with_extents(body: ir.Body, extents: Mapping[Expr, Index]) -> ir.Body:
    def changed(s: ir.Statement) -> ir.Statement:
        if isinstance(s, ir.Region):
            return s.replace(body=_with_extents(s.body, extents))
        axes = [(variable, extents.get(variable, extent)) for variable, extent in free_axes(s)]
        return s.replace(axes=axes) if axes else s

    return list(map(changed, body))
