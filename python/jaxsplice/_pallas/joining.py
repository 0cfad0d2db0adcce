"""Chooses whether, and how, neighbouring steps of a grid run as one."""

import math
from collections.abc import Sequence

from .. import _compat
from .._codegen import expr, ir
from .._codegen.expr import Expr
from .._codegen.passes import cost
from .._codegen.tile import Ref, uniform
from . import coarsening, lanes
from .blocks import Block
from .groups import Groups, Joined, Parts

MARGIN = 0.8  # lanes must promise to take this share of the time, because the count of instructions is rough


def join(
    parts: Parts,
    output: Block,
    counts: Sequence[int | None],
    in_order: list[tuple[Expr, Expr]],
    single: list[ir.Statement],
) -> Joined | None:
    """`counts` is None for an axis that stays as it is. `single` is one step, to compare with.

    Adds to the builder what clears the result's scratch.
    """

    def is_usable(groups: Groups) -> bool:
        return groups.move_evenly and groups.is_whole.free().isdisjoint(axis for axis, _ in in_order)

    def each_step(joined: Joined) -> float:
        task = [*joined.setup, *ir.in_loops(in_order, joined.step)]
        return cost.instructions(task) / math.prod(joined.groups.factors)

    has_product = _compat.has_primitive(parts.jaxpr, "dot_general")
    groups = Groups(parts, coarsening.choose_factors(output, parts.axes, counts, has_product))
    best = coarsening.coarsen(parts, groups) if groups.moving and is_usable(groups) else None
    least = MARGIN * min(each_step(best) if best else math.inf, cost.instructions(ir.in_loops(in_order, single)))
    for k in range(len(counts)):
        other = lanes.in_lanes(parts, counts, k)
        if other and is_usable(other.groups) and (its := each_step(other)) < least:
            best, least = other, its
    for buffer in best.scratch if best else ():
        parts.b.store([(Ref.dense(buffer, [buffer.size]), uniform(expr.const(0, buffer.dtype), [buffer.size]))])
    return best
