"""Gives each of several neighbouring steps of a grid one lane of the vectors.

Unlike coarsening, this takes any kernel, whatever its steps' loops, branches and checks.
"""

import math
from collections.abc import Sequence

from .._codegen import ir
from .._codegen.builder import Builder
from .._codegen.expr import Expr, Index
from .._codegen.lower import lower_jaxpr
from .._codegen.passes import reorder
from .._codegen.passes.dead_code import remove_dead_code
from .._codegen.passes.lockstep import Lockstep
from .._codegen.passes.products import fuse_products
from .._codegen.tile import Ref
from .blocks import Block
from .groups import MIN_TASKS, Groups, Joined, Parts

_WIDTHS = 32, 16, 8
_GROUP_BYTES = 98_304  # of the temporaries of the widest group
_MAX_LANE_BYTES = 16_384
_MAX_COPIED = 1024  # elements of a block


def in_lanes(parts: Parts, counts: Sequence[int | None], k: int) -> Joined | None:
    """Along axis k. `counts` is None for an axis that stays as it is."""
    b, axis = parts.b, parts.axes[k]
    most = min(counts[k] or 0, math.prod(count or 1 for count in counts) // MIN_TASKS)
    if most < _WIDTHS[-1]:
        return None
    inner = {other for other, count in zip(parts.axes, counts, strict=True) if count is None}
    setup, step, refs = list[ir.Statement](), list[ir.Statement](), []
    for block in parts.blocks:
        with b.apart(step if any(start.expr().free() & inner for start in block.starts) else setup):
            refs.append(_adjacent(b, block, axis))
    with b.apart(step), b.for_lanes():
        lower_jaxpr(b, parts.jaxpr, [*parts.scalars, *refs, *parts.scratch])
    remove_dead_code(step, parts.outputs)
    fuse_products(step)
    lockstep = Lockstep([*setup, *step], axis, parts.outputs, [ref.buffer for ref in parts.scratch])
    if not lockstep.is_possible or lockstep.lane_bytes > _MAX_LANE_BYTES:
        return None
    is_large = _WIDTHS[0] * lockstep.lane_bytes > _GROUP_BYTES
    width = next(width for width in _WIDTHS[is_large:] if width <= most)
    groups = Groups(parts, [width if other is axis else 1 for other in parts.axes])
    setup, step = lockstep.widen([setup, step], groups.firsts[k], width)
    reorder(step, parts.outputs)
    return Joined(groups, setup, step, [lockstep.wide[ref.buffer] for ref in parts.scratch])


def _adjacent(b: Builder, block: Block, axis: Expr) -> Ref:
    """A copy of a small input, if the steps' elements would otherwise be far apart."""
    ref = block.in_place
    distance = block.offset(block.starts, (Index(),) * len(block.shape)).terms.get(axis, 0)
    if distance <= 1 or not block.buffer.fixed or not 0 < math.prod(block.shape) <= _MAX_COPIED:
        return ref
    copy = b.temporary(ref.shape, ref.dtype, fixed=True)
    b.store([(copy, ref.tile())])
    return copy
