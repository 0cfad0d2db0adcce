"""Versions of a kernel for the ragged edges of its grid, which work in place and leave out the overhang."""

import itertools
from collections.abc import Collection

from .._codegen import expr, ir
from .._codegen.expr import INT64, Expr, Index, apply
from .._codegen.lower import lower_jaxpr
from .._codegen.passes.trim import Dimension, trim
from .._codegen.rules.indexing import all_of
from .groups import Parts, last_step

_MAX_AXES = 2  # each one doubles the number of versions


def trimmed_edges(parts: Parts, independent: Collection[Expr]) -> list[ir.Statement] | None:
    """For the steps at which a block overhangs. None if the overhang might affect the rest."""
    edges = _edges(parts)
    axes = [axis for axis in parts.axes if edges and any(axis is other for other, _ in edges.values())]
    if not edges or len(axes) > _MAX_AXES:
        return None
    # Scratch must stay whole if it might pass from a short step to a long one.
    whole = [*parts.outputs, *(ref.buffer for ref in parts.scratch if not set(axes) <= set(independent))]
    b, versions = parts.b, list[ir.Statement]()
    for choice in itertools.product([False, True], repeat=len(axes)):
        at_end = dict(zip(axes, choice, strict=True))
        if lengths := {dimension: length for dimension, (axis, length) in edges.items() if not axis or at_end[axis]}:
            tests = [apply("eq" if at_end[axis] else "ne", axis, expr.const(last_step(axis), INT64)) for axis in axes]
            versions.append(version := ir.If(all_of(tests)))
            b.visits = []
            with b.apart(version.body):
                lower_jaxpr(b, parts.jaxpr, [*parts.scalars, *(x.in_place for x in parts.blocks), *parts.scratch])
            visits, b.visits = b.visits, None
            if not trim(version.body, visits, lengths, whole, [ref.buffer for ref in parts.scratch]):
                return None
    return versions


def _edges(parts: Parts) -> dict[Dimension, tuple[Expr | None, int]] | None:
    """For each ragged dimension: the axis at whose last step it is short, or None for always, and its length then."""
    edges: dict[Dimension, tuple[Expr | None, int]] = {}
    for block in parts.blocks:
        for k in block.ragged:
            start, size, extent = block.starts[k], block.sizes[k], block.extents[k]
            axis = next((axis for axis in parts.axes if start == Index(0, {axis: size})), None)
            if not isinstance(extent, int) or (axis is None and start != Index()) or start.bounds[1] >= extent:
                return None
            edges[block, k] = axis, extent - start.bounds[1]
    return edges
