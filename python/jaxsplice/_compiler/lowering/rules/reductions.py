"""Reductions, and their running forms."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import ir, tuning
from ...ir import Expr, Point, apply, expr, neutral
from ..builder import Builder
from ..expansion import defined_as
from ..registry import InXla, Plan, Setting, rule
from ..values import LazyArray, Ref, elementwise, uniform

_GROUP = "Reductions"
_OPS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "and": "bit_and", "or": "bit_or", "xor": "bit_xor"}


def _widened(x: LazyArray) -> LazyArray:
    return x.astype(expr.computed_in(x.dtype))


def _without(items: Sequence[Any], axes: Sequence[int]) -> tuple[Any, ...]:
    return tuple(item for k, item in enumerate(items) if k not in axes)


def reduce(b: Builder, op: str, tile: LazyArray, axes: Sequence[int]) -> LazyArray:
    x, shape = _widened(tile), _without(tile.shape, axes)
    if x.dtype == expr.BOOL:
        op = {"max": "bit_or", "min": "bit_and"}.get(op, op)
    if x.size == 0:
        return uniform(neutral(op, tile.dtype), shape)
    sizes = [x.shape[k] for k in axes]
    if math.prod(sizes) > tuning.MIN_REDUCTION_PARTS * tuning.REDUCTION_PART and not b.may_shard(*sizes):
        return _in_parts(b, op, x, axes).astype(tile.dtype)
    result, (loops, point) = b.temporary(shape, x.dtype, fixed=True), ir.new_axes(x.shape)
    long = dict(zip((k for k, size in enumerate(x.shape) if size > 1), loops, strict=True))
    kept, inner = [long[k] for k in long if k not in axes], [long[k] for k in long if k in axes]
    b.body.append(ir.Reduce(kept, inner, op, ir.Store(result.buffer, _without(point, axes), x.at(point))))
    return result.read().astype(tile.dtype)


def _in_parts(b: Builder, op: str, x: LazyArray, axes: Sequence[int]) -> LazyArray:
    most = tuning.REDUCTION_PART
    for axis in sorted(axes, reverse=True):
        if x.shape[axis] > most:
            break
        most //= x.shape[axis]
    count, rest = divmod(x.shape[axis], most)
    parts = reduce(b, op, x.part(axis, 0, [count, most]), [k + 1 for k in axes if k >= axis])
    total = reduce(b, op, parts, [k for k in axes if k <= axis])
    if not rest:
        return total
    last = reduce(b, op, x.part(axis, count * most, [rest]), axes)
    return elementwise(functools.partial(apply, op), [total, last], x.dtype)


@rule(" ".join(f"reduce_{name}" for name in _OPS), _GROUP, in_xla=InXla.FUSED)
def _reduce(b: Builder, eqn: Any, x: LazyArray) -> LazyArray:
    axes = eqn.params["axes"]
    if all(x.shape[k] == 1 for k in axes):  # XLA does not start from the identity then, so -0 keeps its sign
        return x.reshape(_without(x.shape, axes))
    return reduce(b, _OPS[eqn.primitive.name.removeprefix("reduce_")], x, axes)


@rule("argmax argmin", _GROUP)
def _arg(b: Builder, eqn: Any, x: LazyArray) -> LazyArray:
    """The first place that holds the extreme, or the first NaN."""
    (axis,), x = eqn.params["axes"], b.cheap(_widened(x))
    best = reduce(b, eqn.primitive.name[3:], x, [axis])
    counter = np.dtype(np.int32 if x.shape[axis] < 2**31 else np.int64)

    def place(point: Point) -> Expr:
        value = x.at(point)
        found = apply("bit_or", apply("eq", value, best.at(_without(point, [axis]))), apply("ne", value, value))
        return apply("select", found, expr.convert(point[axis].expr(), counter), neutral("min", counter))

    return reduce(b, "min", LazyArray(x.shape, counter, place), [axis]).astype(eqn.outvars[0].aval.dtype)


def _logaddexp(x: Expr, y: Expr) -> Expr:
    gap = apply("sub", x, y)
    total = apply("add", apply("max", x, y), apply("log1p", apply("exp", apply("neg", apply("abs", gap)))))
    return apply("select", apply("ne", gap, gap), apply("add", x, y), total)


def _plan_cumulative(setting: Setting, eqn: Any) -> Plan | None:
    """The formula of a complex logsumexp also wraps the angle, so JAX's own is used."""
    aval, axis = eqn.invars[0].aval, eqn.params["axis"]
    if eqn.primitive.name != "cumlogsumexp" or aval.dtype.kind != "c" or aval.shape[axis] == 1:
        return None
    return defined_as(setting, eqn, lambda x: lax.associative_scan(jnp.logaddexp, x, eqn.params["reverse"], axis))


@rule("cumsum cumprod cummax cummin cumlogsumexp", _GROUP, plan=_plan_cumulative)
def _cumulative(b: Builder, eqn: Any, x: LazyArray) -> LazyArray:
    axis, name, terms = eqn.params["axis"], eqn.primitive.name[3:], _widened(x)
    if x.shape[axis] == 1:
        return x
    if name in ("sum", "logsumexp"):  # every total starts from +0, so none is -0
        terms = elementwise(lambda term: apply("add", term, expr.const(0, term.dtype)), [terms], terms.dtype)
    result = b.copy(terms)
    combine = functools.partial(apply, _OPS[name]) if name in _OPS else _logaddexp
    backwards = lambda point: (*point[:axis], point[axis] * -1 + (x.shape[axis] - 1), *point[axis + 1 :])
    ordered = result.view(x.shape, backwards) if eqn.params["reverse"] else result
    is_rounded = name not in ("max", "min") and result.dtype.kind in "fc"
    (_accumulate_by_runs if is_rounded else _accumulate)(b, ordered, axis, combine)
    return result.read().astype(x.dtype)


def _combine_into(b: Builder, ref: Ref, before: LazyArray, combine: Callable[..., Expr]) -> None:
    stores = lambda point: [ir.Store(ref.buffer, ref.locate(point), combine(before.at(point), ref.read().at(point)))]
    b.each(ref.shape, stores)


def _accumulate(b: Builder, ref: Ref, axis: int, combine: Callable[..., Expr]) -> None:
    if ref.shape[axis] > 1:
        with b.loop(ref.shape[axis] - 1) as i:
            _combine_into(b, ref.part(axis, i + 1, []), ref.read().part(axis, i, []), combine)


def _accumulate_by_runs(b: Builder, ref: Ref, axis: int, combine: Callable[..., Expr]) -> None:
    """Within each run, and then adds to each run the total of those before it."""
    if ref.shape[axis] <= 2 * tuning.SUM_RUN:
        return _accumulate(b, ref, axis, combine)
    count, rest = divmod(ref.shape[axis], tuning.SUM_RUN)
    runs, last = ref.part(axis, 0, [count, tuning.SUM_RUN]), ref.part(axis, count * tuning.SUM_RUN, [rest])
    with b.loop(count, independent=True) as run:
        _accumulate(b, runs.part(axis, run, []), axis, combine)
    _accumulate(b, last, axis, combine)
    totals = b.copy(runs.read().part(axis + 1, tuning.SUM_RUN - 1, [1]))
    _accumulate_by_runs(b, totals, axis, combine)
    later = runs.part(axis, 1, [count - 1])
    _combine_into(b, later, totals.read().part(axis, 0, [count - 1]).broadcast(later.shape), combine)
    _combine_into(b, last, totals.read().part(axis, count - 1, []).broadcast(last.shape), combine)
