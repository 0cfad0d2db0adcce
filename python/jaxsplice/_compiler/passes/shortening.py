"""Cuts short the axes along which only the first elements of some buffers exist.

The last block of a Pallas grid may overhang its array. If the kernel's axes stop where the array ends, the block needs
no padded copy. This is one step of a kernel that negates 100 elements in blocks of 32. Before:

    map i < 32
      block1[i] <- neg(block[i])

After, where `i` is now the step of the grid:

    map j < min((i*-32 + 100), 32)
      block1[j] <- neg(block[j])

The pass refuses the whole body if an element that does not exist might affect one that does, as in a sum along the
axis. It also refuses a body with a Call, a Matmul or an atomic store, and an axis that would need two lengths.
"""

from collections.abc import Collection, Mapping

from .. import ir
from ..analysis.axis_groups import AxisGroups, free_axes
from ..analysis.independence import Stripe
from ..ir import Buffer, Expr, Index


def shorten(body: ir.Body, lengths: Mapping[tuple[Buffer, int], Index], whole: Collection[Buffer]) -> ir.Body | None:
    """Return the body with its axes cut short, or None if that might change an element that exists.

    `lengths` says how many elements exist, by buffer and dimension. The `whole` buffers are read later, so every
    element of theirs that exists must still be written.
    """
    groups = AxisGroups(body)
    used = {buffer for s in body for buffer in s.buffers}
    extents: dict[Expr, Index] = {}
    for (buffer, dimension), length in lengths.items():
        if buffer not in used:
            continue
        group = groups.along(buffer, dimension)
        if group is None or any(map(ir.is_opaque, ir.leaves(body))):
            return None
        # Each trip along the axis must keep to its own elements, so that the last trips can be dropped.
        separation = groups.separation(group, watched=[buffer])
        if not all(map(separation.try_add, body)) or separation.stripes[buffer][0] != Stripe(dimension):
            return None
        # The dropped trips must write only such elements of the `whole` buffers as do not exist either.
        for other in separation.divided.intersection(whole):
            stripe = separation.stripes[other][0]
            if stripe != Stripe(stripe.dimension) or lengths.get((other, stripe.dimension)) != length:
                return None
        if any(extents.setdefault(variable, length) != length for variable in group.variables):
            return None

    def with_new_extents(s: ir.Statement) -> ir.Body:
        axes = [(variable, extents.get(variable, extent)) for variable, extent in free_axes(s)]
        return [s.replace(axes=axes) if axes else s]

    return ir.transform_leaves(body, with_new_extents)
