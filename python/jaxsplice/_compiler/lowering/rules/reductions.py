"""The rules for reductions, for argmax and argmin, and for cumulative reductions such as cumsum.

A reduction is one Reduce statement, into which its operand is fused. Floats of 16 bits or fewer are widened first, so
that only the total is rounded to their type.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import ir, tuning
from ...ir import BOOL, Expr, Point, apply, expr, neutral
from ...ir.dtypes import compute_dtype
from ..builder import Builder
from ..expansion import defined_as
from ..registry import InXla, Plan, Setting, rule
from ..values import LazyArray, Ref, elementwise, uniform

_GROUP = "Reductions"
_OPS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "and": "bit_and", "or": "bit_or", "xor": "bit_xor"}
_Combine = Callable[[Expr, Expr], Expr]


def _widened(x: LazyArray) -> LazyArray:
    return x.astype(compute_dtype(x.dtype))


def _without(items: Sequence[Any], axes: Sequence[int]) -> tuple[Any, ...]:
    return tuple(item for k, item in enumerate(items) if k not in axes)


def reduce(b: Builder, op: str, operand: LazyArray, axes: Sequence[int]) -> LazyArray:
    """Return the operand folded over these axes, in any order, with `op`, which names an operation of the IR."""
    x = _widened(operand)
    shape = _without(x.shape, axes)
    if x.dtype == BOOL:
        op = {"max": "bit_or", "min": "bit_and"}.get(op, op)
    if x.size == 0:
        return uniform(neutral(op, operand.dtype), shape)
    sizes = [x.shape[k] for k in axes]
    if math.prod(sizes) > tuning.MIN_REDUCTION_PARTS * tuning.REDUCTION_PART and not b.may_shard(*sizes):
        return _reduce_in_parts(b, op, x, axes).astype(operand.dtype)
    result = b.temporary(shape, x.dtype, fixed=True)
    ir_axes, point = ir.new_axes(x.shape)
    positions = [k for k, size in enumerate(x.shape) if size > 1]  # the IR has no axis for a length of one
    kept = [axis for k, axis in zip(positions, ir_axes, strict=True) if k not in axes]
    reduced = [axis for k, axis in zip(positions, ir_axes, strict=True) if k in axes]
    b.body.append(ir.Reduce(kept, reduced, op, ir.Store(result.buffer, _without(point, axes), x.at(point))))
    return result.read().astype(operand.dtype)


def _reduce_in_parts(b: Builder, op: str, x: LazyArray, axes: Sequence[int]) -> LazyArray:
    """Reduce each part of a long reduction, which threads can share, and then reduce the parts' totals.

    A part covers as many of the last reduced axes as fit in REDUCTION_PART elements, and a stretch of the axis before
    them. What that axis has left over is reduced by itself. For example, with parts of 4096, a sum of 20,000 elements
    is `x[:16384].reshape(4, 4096).sum(1).sum() + x[16384:].sum()`.
    """
    length = tuning.REDUCTION_PART
    for axis in sorted(axes, reverse=True):
        if x.shape[axis] > length:
            break
        length //= x.shape[axis]
    count, leftover = divmod(x.shape[axis], length)
    parts = reduce(b, op, x.part(axis, 0, [count, length]), [k + 1 for k in axes if k >= axis])
    total = reduce(b, op, parts, [k for k in axes if k <= axis])
    if not leftover:
        return total
    last = reduce(b, op, x.part(axis, count * length, [leftover]), axes)
    return elementwise(functools.partial(apply, op), [total, last], x.dtype)


@rule(" ".join(f"reduce_{name}" for name in _OPS), _GROUP, in_xla=InXla.FUSED)
def _reduce(b: Builder, eqn: Any, x: LazyArray) -> LazyArray:
    axes = eqn.params["axes"]
    if all(x.shape[k] == 1 for k in axes):  # XLA does not start from the identity then, so -0 keeps its sign
        return x.reshape(_without(x.shape, axes))
    return reduce(b, _OPS[eqn.primitive.name.removeprefix("reduce_")], x, axes)


@rule("argmax argmin", _GROUP)
def _arg_extreme(b: Builder, eqn: Any, x: LazyArray) -> LazyArray:
    """Find the extreme with one reduction. A second one finds the first index that holds the extreme or a NaN."""
    (axis,) = eqn.params["axes"]
    x = b.store_if_costly(_widened(x))
    extreme = reduce(b, eqn.primitive.name.removeprefix("arg"), x, [axis])
    index_dtype = np.dtype(np.int32 if x.shape[axis] < 2**31 else np.int64)

    def index_if_extreme(point: Point) -> Expr:
        value = x.at(point)
        matches = apply("bit_or", apply("eq", value, extreme.at(_without(point, [axis]))), apply("ne", value, value))
        return apply("select", matches, expr.convert(point[axis].expr(), index_dtype), neutral("min", index_dtype))

    candidates = LazyArray(x.shape, index_dtype, index_if_extreme)
    return reduce(b, "min", candidates, [axis]).astype(eqn.outvars[0].aval.dtype)


def _logaddexp(x: Expr, y: Expr) -> Expr:
    gap = apply("sub", x, y)
    total = apply("add", apply("max", x, y), apply("log1p", apply("exp", apply("neg", apply("abs", gap)))))
    # The gap is NaN if an operand is, or if both are the same infinity. Their sum is the answer in either case.
    return apply("select", apply("ne", gap, gap), apply("add", x, y), total)


def _plan_cumulative(setting: Setting, eqn: Any) -> Plan | None:
    """Use JAX's own formula for a complex logsumexp, because that one also wraps the angle."""
    aval, axis = eqn.invars[0].aval, eqn.params["axis"]
    if eqn.primitive.name != "cumlogsumexp" or aval.dtype.kind != "c" or aval.shape[axis] == 1:
        return None
    return defined_as(setting, eqn, lambda x: lax.associative_scan(jnp.logaddexp, x, eqn.params["reverse"], axis))


@rule("cumsum cumprod cummax cummin cumlogsumexp", _GROUP, plan=_plan_cumulative)
def _cumulative(b: Builder, eqn: Any, x: LazyArray) -> LazyArray:
    axis = eqn.params["axis"]
    if x.shape[axis] == 1:
        return x
    name = eqn.primitive.name.removeprefix("cum")
    terms = _widened(x)
    if name in ("sum", "logsumexp"):  # every total starts from +0, so none is -0
        terms = elementwise(lambda term: apply("add", term, expr.const(0, term.dtype)), [terms], terms.dtype)
    result = b.copy(terms)
    combine = functools.partial(apply, _OPS[name]) if name in _OPS else _logaddexp
    backwards = lambda point: (*point[:axis], point[axis] * -1 + (x.shape[axis] - 1), *point[axis + 1 :])
    in_order = result.view(x.shape, backwards) if eqn.params["reverse"] else result
    if name in ("max", "min") or result.dtype.kind not in "fc":  # nothing is rounded
        _accumulate(b, in_order, axis, combine)
    else:
        _accumulate_by_runs(b, in_order, axis, combine)
    return result.read().astype(x.dtype)


def _combine_into(b: Builder, ref: Ref, before: LazyArray, combine: _Combine) -> None:
    """Emit `ref[...] = combine(before, ref[...])`. `before` must read none of the elements that this writes."""
    stores = lambda point: [ir.Store(ref.buffer, ref.locate(point), combine(before.at(point), ref.read().at(point)))]
    b.each(ref.shape, stores)


def _accumulate(b: Builder, ref: Ref, axis: int, combine: _Combine) -> None:
    """Replace the elements along an axis by their running totals, one after another."""
    if ref.shape[axis] > 1:
        with b.loop(ref.shape[axis] - 1) as i:
            _combine_into(b, ref.part(axis, i + 1, []), ref.read().part(axis, i, []), combine)


def _accumulate_by_runs(b: Builder, ref: Ref, axis: int, combine: _Combine) -> None:
    """Do as `_accumulate` does, but with a rounding error that grows only with the logarithm of the length.

    The axis is cut into runs of SUM_RUN elements, and each run is accumulated by itself. The runs' totals are then
    accumulated in the same way, and each run is combined with the total of those before it. With runs of two,
    `[1 2 | 3 4 | 5]` becomes `[1 3 | 3 7 | 5]`, the totals become `[3 10]`, and the result is `[1 3 | 6 10 | 15]`.
    """
    if ref.shape[axis] <= tuning.MAX_UNSPLIT_SUM:
        _accumulate(b, ref, axis, combine)
        return
    count, leftover = divmod(ref.shape[axis], tuning.SUM_RUN)
    runs = ref.part(axis, 0, [count, tuning.SUM_RUN])
    last_run = ref.part(axis, count * tuning.SUM_RUN, [leftover])
    with b.loop(count, independent=True) as run:
        _accumulate(b, runs.part(axis, run, []), axis, combine)
    _accumulate(b, last_run, axis, combine)
    totals = b.copy(runs.read().part(axis + 1, tuning.SUM_RUN - 1, [1]))
    _accumulate_by_runs(b, totals, axis, combine)
    later_runs = runs.part(axis, 1, [count - 1])
    _combine_into(b, later_runs, totals.read().part(axis, 0, [count - 1]).broadcast(later_runs.shape), combine)
    _combine_into(b, last_run, totals.read().part(axis, count - 1, []).broadcast(last_run.shape), combine)
