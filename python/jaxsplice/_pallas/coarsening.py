"""Runs several neighbouring steps of a grid as one, where a single block is too small to use the CPU well.

The kernel is batched with jax.vmap. That gives a product more rows or columns, and a loop more lanes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from .. import _compat
from .._codegen import expr, ir
from .._codegen.builder import Builder
from .._codegen.expr import INT64, Expr, Index, apply
from .._codegen.lower import lower_jaxpr
from .._codegen.rewrite import Rewriter
from .._codegen.rules.indexing import all_of
from .._codegen.tile import Point, Ref, uniform
from .blocks import Block

_LANES, _ROWS, _ELEMENTS = 128, 96, 256  # wanted of a last axis, of a product's rows, and of any block
_MIN_TASKS = 4


@dataclass
class Coarse:
    """`step` does `factors[k]` steps along each axis k, from `groups[k] * factors[k]` on, provided that `applies`."""

    factors: list[int]
    groups: list[Expr]
    applies: Expr
    step: list[ir.Statement]
    scratch: list[Ref]


def choose_factors(output: Block, axes: Sequence[Expr], counts: Sequence[int | None], has_product: bool) -> list[int]:
    """From how an output's block moves. `counts` is None for an axis that must stay as it is."""
    factors, sizes = [1] * len(axes), list(output.sizes)
    tasks = math.prod(count or 1 for count in counts)
    for dim in reversed(range(len(sizes))):
        k = next(
            (k for k, axis in enumerate(axes) if counts[k] and output.starts[dim].terms.get(axis) == sizes[dim]), None
        )
        if k is None or factors[k] > 1 or 0 in sizes:
            continue
        wanted = _LANES if dim == len(sizes) - 1 else _ROWS if has_product and dim == len(sizes) - 2 else 0
        most = min(max(wanted // sizes[dim], _ELEMENTS // math.prod(sizes)), tasks // _MIN_TASKS, counts[k] or 1)
        # One that divides the grid leaves no steps over, and so needs no second version of the kernel.
        factors[k] = next((f for f in range(most, most // 2, -1) if (counts[k] or 1) % f == 0), max(most, 1))
        sizes[dim] *= factors[k]
        tasks //= factors[k]
    return factors


def coarsen(
    b: Builder,
    jaxpr: Any,
    mapping: Any,
    fixed: Sequence[Ref],
    blocks: Sequence[Block],
    axes: Sequence[Expr],
    factors: list[int],
) -> Coarse | None:
    """`fixed` are the kernel's first refs. Its scratch is cleared by statements added to `b`.

    Returns None if the kernel does not batch well.
    """
    chosen = [k for k, factor in enumerate(factors) if factor > 1]
    counts = [(axis.bounds or (0, 0))[1] + 1 for axis in axes]
    groups = [
        expr.var(bounds=(0, (n - 1) // f)) if f > 1 else axis for axis, n, f in zip(axes, counts, factors, strict=True)
    ]
    moving = {axes[k] for k in chosen}
    terms = [(term, factor) for block in blocks for start in block.starts for term, factor in start.terms.items()]
    if any(term.free() & moving and (term not in moving or factor < 0) for term, factor in terms):
        return None
    firsts = {k: Index(0, {groups[k]: factors[k]}) for k in chosen}

    def batched(block: Block) -> tuple[Ref, list[int]]:
        own = [k for k in chosen if any(axes[k] in start.terms for start in block.starts)]

        def locate(point: Point) -> Index:
            places = {axes[k]: firsts[k] + i for k, i in zip(own, point, strict=False)}
            return block.offset(list(map(Rewriter(places).index, block.starts)), point[len(own) :])

        return Ref((*(factors[k] for k in own), *block.shape), block.buffer, locate), own

    avals = [v.aval for v in jaxpr.invars]
    pairs: list[tuple[Ref, list[int]]] = [*((ref, []) for ref in fixed), *map(batched, blocks)]
    scratch = [b.temporary([*(factors[k] for k in chosen), *aval.shape], aval.dtype) for aval in avals[len(pairs) :]]
    pairs += [(ref, chosen) for ref in scratch]
    function: Any = lambda *refs: _compat.evaluate(jaxpr, refs)
    for k in reversed(chosen):
        function = jax.vmap(function, [0 if k in own else None for _, own in pairs], axis_size=factors[k])
    outer, b.body = b.body, []
    try:
        with mapping.trace_env():
            specs = (_compat.with_shape(aval, ref.shape) for aval, (ref, _) in zip(avals, pairs, strict=True))
            lower_jaxpr(b, jax.make_jaxpr(function)(*specs), [ref for ref, _ in pairs])
    except Exception:  # JAX has no rule to batch something, and says so with errors of many types
        return None
    finally:
        step, b.body = b.body, outer
    # A check might now guard a branch that a step would not have taken.
    statements = list(ir.nested(step))
    if any(isinstance(s, ir.Check) or any(x.free() & moving for x in ir.expressions(s)) for s in statements):
        return None
    for ref in scratch:
        b.store([(ref, uniform(expr.const(0, ref.dtype), ref.shape))])
    ends = [Rewriter({axes[k]: firsts[k] + last * (factors[k] - 1) for k in chosen}) for last in (0, 1)]
    conditions = [end.index(Index.of(axes[k])).test_inside(counts[k]) for k in chosen for end in ends[1:]]
    conditions += [block.is_whole(list(map(end.index, block.starts))) for block in blocks for end in ends]
    return Coarse(factors, groups, all_of(conditions), step, scratch)


def step_by_step(coarse: Coarse, axes: Sequence[Expr], body: list[ir.Statement]) -> list[ir.Statement]:
    """Runs `body` for each step of a group that is in the grid."""
    for axis, group, factor in zip(axes, coarse.groups, coarse.factors, strict=True):
        if factor > 1:
            within, count = expr.var(bounds=(0, factor - 1)), (axis.bounds or (0, 0))[1] + 1
            place = Index(0, {group: factor, within: 1})
            inside = ir.If(apply("lt", place.expr(), expr.const(count, INT64)), [ir.Let(axis, place.expr()), *body])
            body = [ir.Loop(within, expr.const(factor, INT64), [inside])]
    return body
