"""Indexing values with other values. As in XLA, an index out of range is clamped, filled or dropped."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from ... import ir, tuning
from ...ir import Expr, Index, Point, all_of, apply, compare, expr, is_in_range
from ..builder import Builder
from ..jaxprs import lower_jaxpr
from ..registry import InXla, rule
from ..values import LazyArray, derive

_rule = functools.partial(rule, group="Indexing values", in_xla=InXla.FUSED)


def _window(b: Builder, starts: Sequence[LazyArray], whole: Sequence[int], part: Sequence[int]) -> Any:
    origin = [b.index(start).clamp(0, a - c) for start, a, c in zip(starts, whole, part, strict=True)]
    return lambda point: [start + i for start, i in zip(origin, point, strict=True)]


@_rule("dynamic_slice", fuses=True)
def _dynamic_slice(b: Builder, eqn: Any, x: LazyArray, *starts: LazyArray) -> LazyArray:
    return x.remap(eqn.params["slice_sizes"], _window(b, starts, x.shape, eqn.params["slice_sizes"]))


@_rule("dynamic_update_slice")
def _dynamic_update(b: Builder, eqn: Any, x: LazyArray, update: LazyArray, *starts: LazyArray) -> LazyArray:
    window = _window(b, starts, x.shape, update.shape)
    result, (update,) = b.take(x, [update])
    b.store([(result.view(update.shape, window), update)])
    return result.read()


def _locate(
    point: Point, shape: Sequence[int], sizes: Sequence[int], indices: LazyArray, numbers: Sequence[Any]
) -> tuple[list[Index], Expr]:
    """For a point of a gather's result or a scatter's updates: the operand's point, and if it needed no clamping."""
    window_axes, dropped, mapped, operand_batch, indices_batch = numbers
    outer = tuple(i for k, i in enumerate(point) if k not in window_axes)
    starts = {axis: Index.of(indices.at((*outer, Index(k)))) for k, axis in enumerate(mapped)}
    inside = all_of([is_in_range(start, shape[axis] - sizes[axis] + 1) for axis, start in starts.items()])
    place = [starts[k].clamp(0, shape[k] - sizes[k]) if k in starts else Index() for k in range(len(shape))]
    kept = [k for k in range(len(shape)) if k not in (*dropped, *operand_batch)]
    for axis, i in [
        *zip(kept, (point[k] for k in window_axes), strict=True),
        *((a, outer[k]) for a, k in zip(operand_batch, indices_batch, strict=True)),
    ]:
        place[axis] += i
    return place, inside


def _by_selects(x: LazyArray, place: Sequence[Index]) -> Expr:
    """Picks among the elements along each short axis whose index depends on data."""
    is_loaded = lambda k: x.shape[k] <= tuning.MAX_SELECTED and any(term.reads for term in place[k].terms)
    if (k := next(filter(is_loaded, range(len(place))), None)) is None:
        return x.at(tuple(place))
    result, *others = (_by_selects(x, [*place[:k], Index(i), *place[k + 1 :]]) for i in range(x.shape[k]))
    for i, other in enumerate(others, 1):
        result = apply("select", compare("eq", place[k], i), other, result)
    return result


@_rule("gather", fuses=True)
def _gather(b: Builder, eqn: Any, x: LazyArray, indices: LazyArray) -> LazyArray:
    x, fills = b.cheap(x), eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP

    mapped = eqn.params["dimension_numbers"].start_index_map
    is_in_registers = b.is_computed(x) and math.prod(x.shape[k] for k in mapped) <= tuning.MAX_SELECTED

    def at(point: Point) -> Expr:
        place, inside = _locate(point, x.shape, eqn.params["slice_sizes"], indices, eqn.params["dimension_numbers"])
        value = _by_selects(x, place) if is_in_registers else x.at(tuple(place))
        return (
            apply("select", inside, value, expr.const(np.asarray(eqn.params["fill_value"]), x.dtype))
            if fills
            else value
        )

    return derive(eqn.outvars[0].aval.shape, x.dtype, at, [x, indices], tuning.GATHER_COST)


@_rule("scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max")
def _scatter(b: Builder, eqn: Any, x: LazyArray, indices: LazyArray, updates: LazyArray) -> LazyArray:
    op, numbers = eqn.primitive.name[len("scatter-") :], eqn.params["dimension_numbers"]
    result, (indices, updates) = b.take(x, [indices, updates])
    lengths = iter(updates.shape[k] for k in numbers[0])
    sizes = [1 if k in (*numbers[1], *numbers[3]) else next(lengths) for k in range(len(x.shape))]

    def stores(point: Point) -> list[ir.Store]:
        place, inside = _locate(point, x.shape, sizes, indices, numbers)
        value = apply(op, result.read().at(tuple(place)), updates.at(point)) if op else updates.at(point)
        mask = None if eqn.params["mode"] == lax.GatherScatterMode.CLIP else inside
        return [ir.Store(result.buffer, result.locate(tuple(place)), value, None if mask is expr.TRUE else mask)]

    def apply_at(point: Point) -> None:
        if len(point) < len(updates.shape):
            with b.loop(updates.shape[len(point)]) as i:
                return apply_at((*point, i))
        place, inside = _locate(point, x.shape, sizes, indices, numbers)
        with b.when(expr.TRUE if eqn.params["mode"] == lax.GatherScatterMode.CLIP else inside):
            cell = result.view((), lambda _: place)
            operands = [*(b.constant(np.asarray(c)) for c in eqn.params["update_consts"]), b.materialize(cell.read())]
            (value,) = lower_jaxpr(b, eqn.params["update_jaxpr"], [*operands, updates.remap((), lambda _: point)])
            return b.store([(cell, value)])

    if op or eqn.params["update_jaxpr"] is None:
        b.each(updates.shape, stores, ordered=True)
    elif updates.size:
        apply_at(())
    return result.read()
