"""Merges neighbouring Maps over the same extents, so that what they have in common is computed once."""

from .. import ir
from ..rewrite import extents, is_pointwise, is_regular, on_axes

_MAX_STORES = 8  # more streams than this would leave too few registers


def merge_maps(body: list[ir.Statement]) -> None:
    for block in ir.blocks(body):
        merged: list[ir.Statement] = []
        for statement in block:
            if merged and (both := _merge(merged[-1], statement)):
                merged[-1] = both
            else:
                merged.append(statement)
        block[:] = merged


def _merge(first: ir.Statement, second: ir.Statement) -> ir.Map | None:
    if not (isinstance(first, ir.Map) and isinstance(second, ir.Map) and is_regular(first) and is_regular(second)):
        return None
    if not first.axes or extents(first) != extents(second) or len(first.stores) + len(second.stores) > _MAX_STORES:
        return None
    reads = set(ir.reads(second))
    if not set(ir.writes(first)).isdisjoint([*reads, *ir.writes(second)]) or reads.isdisjoint(ir.reads(first)):
        return None
    second = on_axes(second, first.axes)
    return ir.Map(first.axes, [*first.stores, *second.stores]) if is_pointwise([first, second]) else None
