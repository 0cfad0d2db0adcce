"""Reductions, and their running forms."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import expr, ir
from ..builder import Builder, new_axes
from ..expr import Expr, apply, const
from ..lower import rule
from ..tile import Point, Ref, Tile, elementwise, uniform

_GROUP = "Reductions"
# The error of a sum grows with the number of terms that are added in order. So a long sum is a tree, with runs of
# this length, as XLA's is. Up to two runs are not worth dividing.
_RUN = 32
_OPS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "and": "bit_and", "or": "bit_or", "xor": "bit_xor"}


def _neutral(op: str, dtype: np.dtype) -> Expr:
    if op not in ("max", "min"):
        return const({"mul": 1, "bit_and": -1}.get(op, 0), dtype)
    low, high = (0, 1) if dtype == expr.BOOL else expr.var(dtype).bounds or (-np.inf, np.inf)
    return const(low if op == "max" else high, dtype)


def _widened(x: Tile) -> Tile:
    return x.astype(expr.FLOAT32) if expr.is_half(x.dtype) else x


def _without(items: Sequence[Any], axes: Sequence[int]) -> tuple[Any, ...]:
    return tuple(item for k, item in enumerate(items) if k not in axes)


def reduce(b: Builder, op: str, tile: Tile, axes: Sequence[int]) -> Tile:
    x, shape = _widened(tile), _without(tile.shape, axes)
    start, long = _neutral(op, x.dtype), [k for k, size in enumerate(x.shape) if size > 1]
    if x.size == 0:
        return uniform(start, shape).astype(tile.dtype)
    if op == "add" and x.dtype.kind == "f" and long:
        in_vectors = long[-1] in axes and not b.in_lanes
        lanes = ir.reduction_lanes(x.shape[long[-1]], x.dtype.itemsize) if in_vectors else 1
        if math.prod(x.shape[k] for k in axes) > 2 * _RUN * lanes:
            return _sum_of_sums(b, x, axes, _RUN * lanes).astype(tile.dtype)
    result = b.temporary(shape, x.dtype, fixed=True)
    if long and long[-1] in axes:
        loops, point = new_axes(x.shape)
        outer, inner = ([loop for k, loop in zip(long, loops, strict=True) if (k in axes) == side] for side in (0, 1))
        store = ir.Store(result.buffer, result.locate(_without(point, axes)), x.at(point))
        b.body.append(ir.Reduce(outer, inner, op, start, store))
    else:  # the last axis survives, and gives the lanes

        def fold(point: Point) -> list[ir.Store]:
            kept = _without(point, axes)
            return [ir.Store(result.buffer, result.locate(kept), apply(op, result.tile().at(kept), x.at(point)))]

        b.store([(result, uniform(start, shape))])
        b.each(x.shape, fold)
    return result.tile().astype(tile.dtype)


def _sum_of_sums(b: Builder, x: Tile, axes: Sequence[int], most: int) -> Tile:
    """Adds up groups of at most `most` terms, and then those sums."""
    for axis in sorted(axes, reverse=True):
        if x.shape[axis] > most:
            break
        most //= x.shape[axis]
    groups, rest = divmod(x.shape[axis], most)
    within = [k + 1 for k in axes if k >= axis]
    sums = reduce(b, "add", x.part(axis, 0, [groups, most]), within)
    total = reduce(b, "add", sums, [k for k in axes if k <= axis])
    if not rest:
        return total
    last = reduce(b, "add", x.part(axis, groups * most, [rest]), axes)
    return elementwise(functools.partial(apply, "add"), [total, last], x.dtype)


@rule(" ".join(f"reduce_{name}" for name in _OPS), _GROUP)
def _reduce(b: Builder, eqn: Any, x: Tile) -> Tile:
    return reduce(b, _OPS[eqn.primitive.name.removeprefix("reduce_")], x, eqn.params["axes"])


@rule("argmax argmin", _GROUP)
def _arg(b: Builder, eqn: Any, x: Tile) -> Tile:
    """The first place that holds the extreme, or the first NaN."""
    (axis,), x = eqn.params["axes"], b.cheap(_widened(x))
    best = reduce(b, eqn.primitive.name[3:], x, [axis])
    counter = np.dtype(np.int32 if x.shape[axis] < 2**31 else np.int64)

    def place(point: Point) -> Expr:
        value = x.at(point)
        found = apply("bit_or", apply("eq", value, best.at(_without(point, [axis]))), apply("ne", value, value))
        return apply("select", found, expr.convert(point[axis].expr(), counter), _neutral("min", counter))

    return reduce(b, "min", Tile(x.shape, counter, place), [axis]).astype(eqn.outvars[0].aval.dtype)


def _logaddexp(x: Expr, y: Expr) -> Expr:
    gap = apply("sub", x, y)
    total = apply("add", apply("max", x, y), apply("log1p", apply("exp", apply("neg", apply("abs", gap)))))
    return apply("select", apply("ne", gap, gap), apply("add", x, y), total)


@rule("cumsum cumprod cummax cummin cumlogsumexp", _GROUP)
def _cumulative(b: Builder, eqn: Any, x: Tile) -> Tile:
    axis, name, result = eqn.params["axis"], eqn.primitive.name[3:], b.copy(_widened(x))
    combine = functools.partial(apply, _OPS[name]) if name in _OPS else _logaddexp
    backwards = lambda point: (*point[:axis], point[axis] * -1 + (x.shape[axis] - 1), *point[axis + 1 :])
    ordered = result.view(x.shape, backwards) if eqn.params["reverse"] else result
    is_rounded_sum = name in ("sum", "logsumexp") and result.dtype.kind == "f"
    (_accumulate_by_runs if is_rounded_sum else _accumulate)(b, ordered, axis, combine)
    return result.tile().astype(x.dtype)


def _combine_into(b: Builder, ref: Ref, before: Tile, combine: Callable[..., Expr], ordered: bool = False) -> None:
    stores = lambda point: [ir.Store(ref.buffer, ref.locate(point), combine(before.at(point), ref.tile().at(point)))]
    b.each(ref.shape, stores, ordered)


def _accumulate(b: Builder, ref: Ref, axis: int, combine: Callable[..., Expr]) -> None:
    if (count := ref.shape[axis] - 1) > 0:
        is_last_axis = all(size == 1 for size in ref.shape[axis + 1 :])
        _combine_into(b, ref.part(axis, 1, [count]), ref.tile().part(axis, 0, [count]), combine, is_last_axis)


def _accumulate_by_runs(b: Builder, ref: Ref, axis: int, combine: Callable[..., Expr]) -> None:
    """Within each run, and then adds to each run the total of those before it."""
    if ref.shape[axis] <= 2 * _RUN:
        return _accumulate(b, ref, axis, combine)
    count, rest = divmod(ref.shape[axis], _RUN)
    runs, last = ref.part(axis, 0, [count, _RUN]), ref.part(axis, count * _RUN, [rest])
    _accumulate(b, runs, axis + 1, combine)
    _accumulate(b, last, axis, combine)
    totals = b.copy(runs.tile().part(axis + 1, _RUN - 1, [1]))
    _accumulate_by_runs(b, totals, axis, combine)
    later = runs.part(axis, 1, [count - 1])
    _combine_into(b, later, totals.tile().part(axis, 0, [count - 1]).broadcast(later.shape), combine)
    _combine_into(b, last, totals.tile().part(axis, count - 1, []).broadcast(last.shape), combine)
