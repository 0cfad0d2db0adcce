"""Chooses the order of arrays' axes in memory, so that vectors can be loaded whole."""

import collections
from collections.abc import Mapping, Set

from .. import ir, tuning
from ..ir import Access, Buffer, Rewriter, expr


def with_last(items: tuple, axis: int) -> tuple:  # type: ignore[type-arg]
    return (*items[:axis], *items[axis + 1 :], items[axis])


def moving_last(homes: Mapping[Buffer, tuple[Buffer, int]]) -> Rewriter:
    """`homes` has each buffer's replacement, and the axis that is last in that."""

    def move(access: Access) -> Access:
        if access.buffer not in homes:
            return access
        home, axis = homes[access.buffer]
        return Access(home, with_last(access.point, axis))

    return Rewriter({}, move)


def never_passed(body: ir.Body, local: Set[Buffer]) -> set[Buffer]:
    """Return the local buffers that no Call sees, whose layout is therefore free."""
    return set(local).difference(*(s.buffers for s in ir.leaves(body) if isinstance(s, ir.Call)))


def put_long_axes_last(body: ir.Body, local: Set[Buffer]) -> ir.Body:
    """In temporaries whose last axis is too short for a vector, such as a batch of points."""
    narrow = {x for x in never_passed(body, local) if len(x.shape) > 1 and x.shape[-1] <= tuning.SHORT_AXIS}
    swept: dict[Buffer, set[int]] = collections.defaultdict(set)  # the long axes that some statement runs along
    for s in ir.leaves(body):
        for buffer, point in s.accesses if not narrow.isdisjoint(s.writes) else ():
            if buffer in narrow and buffer in s.writes:
                long = (k for k, size in enumerate(buffer.shape) if size >= tuning.LONG_AXIS)
                swept[buffer].update(k for k in long if not s.defines.isdisjoint(point[k].terms))
    axes = {x: max(sorted(swept[x]), key=x.shape.__getitem__) for x in expr.in_order(swept) if swept[x]}
    homes = {buffer: (buffer.reshaped(with_last(buffer.shape, axis)), axis) for buffer, axis in axes.items()}
    return moving_last(homes).where_used(body, homes)
