"""Reductions, and their running forms."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import ir
from ...ir import expr
from ...ir.algebra import apply, neutral
from ...ir.expr import Expr, Point
from ..builder import Builder
from ..jaxprs import lower_function, rule
from ..tile import Ref, Tile, elementwise, uniform

_GROUP = "Reductions"
# A running sum is a tree with runs of this length, as XLA's is, because its error grows with the terms added in order.
_RUN = 32
# A longer reduction is first done in parts of this length, which threads can share.
_PART = 4096
_OPS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "and": "bit_and", "or": "bit_or", "xor": "bit_xor"}


def _widened(x: Tile) -> Tile:
    return x.astype(expr.computed_in(x.dtype))


def _without(items: Sequence[Any], axes: Sequence[int]) -> tuple[Any, ...]:
    return tuple(item for k, item in enumerate(items) if k not in axes)


def reduce(b: Builder, op: str, tile: Tile, axes: Sequence[int]) -> Tile:
    x, shape = _widened(tile), _without(tile.shape, axes)
    if x.dtype == expr.BOOL:
        op = {"max": "bit_or", "min": "bit_and"}.get(op, op)
    if x.size == 0:
        return uniform(neutral(op, tile.dtype), shape)
    if math.prod(x.shape[k] for k in axes) > 4 * _PART and not b.may_shard(*(x.shape[k] for k in axes)):
        return _in_parts(b, op, x, axes).astype(tile.dtype)
    result, (loops, point) = b.temporary(shape, x.dtype, fixed=True), ir.new_axes(x.shape)
    long = dict(zip((k for k, size in enumerate(x.shape) if size > 1), loops, strict=True))
    kept, inner = [long[k] for k in long if k not in axes], [long[k] for k in long if k in axes]
    b.body.append(ir.Reduce(kept, inner, op, ir.Store(result.buffer, _without(point, axes), x.at(point))))
    return result.tile().astype(tile.dtype)


def _in_parts(b: Builder, op: str, x: Tile, axes: Sequence[int]) -> Tile:
    most = _PART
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


@rule(" ".join(f"reduce_{name}" for name in _OPS), _GROUP)
def _reduce(b: Builder, eqn: Any, x: Tile) -> Tile:
    axes = eqn.params["axes"]
    if all(x.shape[k] == 1 for k in axes):  # XLA does not start from the identity then, so -0 keeps its sign
        return x.reshape(_without(x.shape, axes))
    return reduce(b, _OPS[eqn.primitive.name.removeprefix("reduce_")], x, axes)


@rule("argmax argmin", _GROUP)
def _arg(b: Builder, eqn: Any, x: Tile) -> Tile:
    """The first place that holds the extreme, or the first NaN."""
    (axis,), x = eqn.params["axes"], b.cheap(_widened(x))
    best = reduce(b, eqn.primitive.name[3:], x, [axis])
    counter = np.dtype(np.int32 if x.shape[axis] < 2**31 else np.int64)

    def place(point: Point) -> Expr:
        value = x.at(point)
        found = apply("bit_or", apply("eq", value, best.at(_without(point, [axis]))), apply("ne", value, value))
        return apply("select", found, expr.convert(point[axis].expr(), counter), neutral("min", counter))

    return reduce(b, "min", Tile(x.shape, counter, place), [axis]).astype(eqn.outvars[0].aval.dtype)


def _logaddexp(x: Expr, y: Expr) -> Expr:
    gap = apply("sub", x, y)
    total = apply("add", apply("max", x, y), apply("log1p", apply("exp", apply("neg", apply("abs", gap)))))
    return apply("select", apply("ne", gap, gap), apply("add", x, y), total)


@rule("cumsum cumprod cummax cummin cumlogsumexp", _GROUP)
def _cumulative(b: Builder, eqn: Any, x: Tile) -> Tile:
    axis, name, terms = eqn.params["axis"], eqn.primitive.name[3:], _widened(x)
    if x.shape[axis] == 1:
        return x
    if name == "logsumexp" and x.dtype.kind == "c":  # its formula also wraps the angle
        scan = functools.partial(lax.associative_scan, jnp.logaddexp, reverse=eqn.params["reverse"], axis=axis)
        return cast(Tile, lower_function(b, eqn, scan, [x])[0])
    if name in ("sum", "logsumexp"):  # every total starts from +0, so none is -0
        terms = elementwise(lambda term: apply("add", term, expr.const(0, term.dtype)), [terms], terms.dtype)
    result = b.copy(terms)
    combine = functools.partial(apply, _OPS[name]) if name in _OPS else _logaddexp
    backwards = lambda point: (*point[:axis], point[axis] * -1 + (x.shape[axis] - 1), *point[axis + 1 :])
    ordered = result.view(x.shape, backwards) if eqn.params["reverse"] else result
    is_rounded = name not in ("max", "min") and result.dtype.kind in "fc"
    (_accumulate_by_runs if is_rounded else _accumulate)(b, ordered, axis, combine)
    return result.tile().astype(x.dtype)


def _combine_into(b: Builder, ref: Ref, before: Tile, combine: Callable[..., Expr]) -> None:
    stores = lambda point: [ir.Store(ref.buffer, ref.locate(point), combine(before.at(point), ref.tile().at(point)))]
    b.each(ref.shape, stores)


def _accumulate(b: Builder, ref: Ref, axis: int, combine: Callable[..., Expr]) -> None:
    if ref.shape[axis] > 1:
        with b.loop(ref.shape[axis] - 1) as i:
            _combine_into(b, ref.part(axis, i + 1, []), ref.tile().part(axis, i, []), combine)


def _accumulate_by_runs(b: Builder, ref: Ref, axis: int, combine: Callable[..., Expr]) -> None:
    """Within each run, and then adds to each run the total of those before it."""
    if ref.shape[axis] <= 2 * _RUN:
        return _accumulate(b, ref, axis, combine)
    count, rest = divmod(ref.shape[axis], _RUN)
    runs, last = ref.part(axis, 0, [count, _RUN]), ref.part(axis, count * _RUN, [rest])
    with b.loop(count, independent=True) as run:
        _accumulate(b, runs.part(axis, run, []), axis, combine)
    _accumulate(b, last, axis, combine)
    totals = b.copy(runs.tile().part(axis + 1, _RUN - 1, [1]))
    _accumulate_by_runs(b, totals, axis, combine)
    later = runs.part(axis, 1, [count - 1])
    _combine_into(b, later, totals.tile().part(axis, 0, [count - 1]).broadcast(later.shape), combine)
    _combine_into(b, last, totals.tile().part(axis, count - 1, []).broadcast(last.shape), combine)
