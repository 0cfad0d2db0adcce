"""Cuts short the axes along which only the first elements of some buffers exist."""

from collections.abc import Collection, Mapping

from .. import ir
from ..analysis.axis_groups import AxisGroups, free_axes
from ..analysis.independence import Stripe
from ..ir import Buffer, Expr, Index


def shorten(body: ir.Body, lengths: Mapping[tuple[Buffer, int], Index], whole: Collection[Buffer]) -> ir.Body | None:
    """`lengths` are by buffer and dimension. The `whole` buffers are read later, and must get all other elements.

    Returns None if an element that does not exist might affect one that does.
    """
    groups, used = AxisGroups(body), {buffer for s in body for buffer in s.buffers}
    shortened: dict[Expr, Index] = {}
    for (buffer, dimension), length in lengths.items():
        if buffer not in used:
            continue
        if (group := groups.along(buffer, dimension)) is None or any(map(ir.is_opaque, ir.leaves(body))):
            return None
        separation = groups.separation(group, watched=[buffer])
        if not all(map(separation.try_add, body)) or separation.stripes[buffer][0] != Stripe(dimension):
            return None
        for other in separation.divided.intersection(whole):
            stripe = separation.stripes[other][0]
            if stripe != Stripe(stripe.dimension) or lengths.get((other, stripe.dimension)) != length:
                return None
        if any(shortened.setdefault(variable, length) != length for variable in group.variables):
            return None

    def with_new_extents(s: ir.Statement) -> ir.Body:
        axes = [(variable, shortened.get(variable, extent)) for variable, extent in free_axes(s)]
        return [s.replace(axes=axes) if axes else s]

    return ir.transform_leaves(body, with_new_extents)
