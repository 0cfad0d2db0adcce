"""Runs several neighbouring steps of a grid as one, where a single block is too small to use the CPU well.

The kernel is batched with jax.vmap. That gives a product more rows or columns, and a loop more lanes.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from .. import _compat
from .._codegen import ir, passes
from .._codegen.expr import Expr, Index
from .._codegen.lower import lower_jaxpr
from .._codegen.rewrite import Rewriter
from .._codegen.tile import Point, Ref
from .blocks import Block
from .groups import MIN_TASKS, Groups, Joined, Parts

_LANES, _ROWS, _ELEMENTS = 128, 96, 256  # wanted of a last axis, of a product's rows, and of any block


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
        most = min(max(wanted // sizes[dim], _ELEMENTS // math.prod(sizes)), tasks // MIN_TASKS, counts[k] or 1)
        # The steps that are left over, and one that overhangs, run singly and so are slow.
        whole = (counts[k] or 1) - (dim in output.ragged)
        factors[k] = min(range(most, most // 2, -1), key=whole.__mod__, default=1)
        sizes[dim] *= factors[k]
        tasks //= factors[k]
    return factors


def coarsen(parts: Parts, groups: Groups) -> Joined | None:
    """Returns None if the kernel does not batch well."""
    b, jaxpr = parts.b, parts.jaxpr
    if _may_hang(jaxpr):
        return None
    axes, factors, firsts, chosen = groups.axes, groups.factors, groups.firsts, list(groups.firsts)

    def batched(block: Block) -> tuple[Ref, list[int]]:
        own = [k for k in chosen if any(axes[k] in start.terms for start in block.starts)]

        def locate(point: Point) -> Index:
            places = {axes[k]: firsts[k] + i for k, i in zip(own, point, strict=False)}
            return block.offset(list(map(Rewriter(places).index, block.starts)), point[len(own) :])

        return Ref((*(factors[k] for k in own), *block.shape), block.buffer, locate), own

    avals = [v.aval for v in jaxpr.invars]
    pairs: list[tuple[Ref, list[int]]] = [*((ref, []) for ref in parts.scalars), *map(batched, groups.blocks)]
    scratch = [b.temporary([*(factors[k] for k in chosen), *aval.shape], aval.dtype) for aval in avals[len(pairs) :]]
    pairs += [(ref, chosen) for ref in scratch]

    def function(*refs: Any) -> Any:
        return _compat.evaluate(jaxpr.replace(eqns=list(map(_batchable, jaxpr.eqns))), refs)

    for k in reversed(chosen):
        function = jax.vmap(function, [0 if k in own else None for _, own in pairs], axis_size=factors[k])
    step: list[ir.Statement] = []
    try:
        with b.apart(step), parts.mapping.trace_env():
            specs = (_compat.with_shape(aval, ref.shape) for aval, (ref, _) in zip(avals, pairs, strict=True))
            lower_jaxpr(b, jax.make_jaxpr(function)(*specs), [ref for ref, _ in pairs])
    except Exception:  # JAX has no rule to batch something, and says so with errors of many types
        return None
    # A check might now guard a branch that a step would not have taken.
    statements = list(ir.nested(step))
    if any(isinstance(s, ir.Check) or any(x.free() & groups.moving for x in ir.expressions(s)) for s in statements):
        return None
    passes.optimise(step, parts.outputs)
    return Joined(groups, [], step, [ref.buffer for ref in scratch])


def _may_hang(jaxpr: Any) -> bool:
    """A batch takes every branch and trip that any step takes. A loop in one need not end for the other steps."""
    is_risky = lambda eqn, inner: eqn.primitive.name in ("cond", "while") and _compat.has_primitive(inner, "while")
    return any(is_risky(eqn, inner) or _may_hang(inner) for eqn in jaxpr.eqns for inner in _compat.jaxprs_in(eqn))


def _batchable(eqn: Any) -> Any:
    """JAX batches no branch that uses a ref, as pl.when's do. It does batch a loop of one trip or none."""
    if eqn.primitive.name != "cond" or eqn.outvars:
        return eqn

    def as_loops(index: Any, *operands: Any) -> None:
        for k, branch in enumerate(eqn.params["branches"]):
            if branch.effects:
                lax.while_loop(lambda due: due, functools.partial(once, branch, operands), index == k)

    def once(branch: Any, operands: Any, _: Any) -> bool:
        _compat.evaluate(branch, operands)
        return False

    (call,) = jax.make_jaxpr(jax.jit(as_loops))(*(v.aval for v in eqn.invars)).eqns
    return call.replace(invars=eqn.invars)
