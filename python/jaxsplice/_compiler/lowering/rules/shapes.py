"""The rules for operations that move elements without changing them.

Most emit no statement, and only change the point at which their operand is read. For example, `x.T[::2]` is the lazy
array whose element `[i, j]` is `x[j, 2 * i]`.

Concatenating and padding store their results, unless most of a large result comes from one part. Then each element
selects among the parts, so a stencil that is written with rolls or pads is one pass over memory.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import tuning
from ...ir import INT64, Expr, Index, Point, all_of, apply, compare, expr, negated
from ..builder import Builder
from ..patches import Patch
from ..registry import InXla, rule
from ..updates import IDENTITIES, Array, update
from ..values import LazyArray, derive, uniform

_rule = functools.partial(rule, group="Shapes", in_xla=InXla.FUSED)


def _result_shape(eqn: Any) -> tuple[int, ...]:
    return tuple(eqn.outvars[0].aval.shape)


@rule(
    IDENTITIES,
    "Without effect on a CPU",
    in_xla=InXla.FUSED,
    fuses=True,
    takes_keys=True,
)
def _identity(b: Builder, eqn: Any, *operands: LazyArray) -> list[LazyArray]:
    return list(operands)


@_rule("empty empty2", fuses=True)
def _empty(b: Builder, eqn: Any) -> LazyArray:
    return uniform(expr.const(0, eqn.outvars[0].aval.dtype), _result_shape(eqn))


@_rule("iota", fuses=True)
def _iota(b: Builder, eqn: Any) -> LazyArray:
    dtype, axis = eqn.outvars[0].aval.dtype, eqn.params["dimension"]
    return derive(_result_shape(eqn), dtype, lambda point: expr.convert(point[axis].expr(), dtype), [], 0)


@_rule("broadcast_in_dim broadcast_to", fuses=True)
def _broadcast(b: Builder, eqn: Any, x: LazyArray) -> LazyArray:
    if eqn.outvars[0].aval.size > x.size:  # each element will be read several times
        x = b.store_if_costly(x, 0 if x.reads else tuning.RECOMPUTED_COST)
    return x.broadcast(_result_shape(eqn), eqn.params.get("broadcast_dimensions"))


@_rule("reshape squeeze", fuses=True)
def _reshape(b: Builder, eqn: Any, x: LazyArray) -> LazyArray:
    order = eqn.params["dimensions"] if eqn.primitive.name == "reshape" else None
    result = (x if order is None else x.transpose(order)).reshape(_result_shape(eqn))
    if [size for size in x.shape if size != 1] == [size for size in result.shape if size != 1]:
        return result
    # A reshape that splits or joins axes multiplies the terms of an index. Counting it as a long chain of operations
    # has the array stored after a few such reshapes.
    return dataclasses.replace(result, depth=result.depth + tuning.RESHAPE_DEPTH)


@_rule("transpose", fuses=True)
def _transpose(b: Builder, eqn: Any, x: LazyArray) -> LazyArray:
    return x.transpose(eqn.params["permutation"])


@_rule("rev", fuses=True)
def _reverse(b: Builder, eqn: Any, x: LazyArray) -> LazyArray:
    axes = eqn.params["dimensions"]
    flipped = lambda point: [i * -1 + (x.shape[k] - 1) if k in axes else i for k, i in enumerate(point)]
    return dataclasses.replace(x.remap(x.shape, flipped), permuted=x.permuted)


@_rule("slice", fuses=True)
def _slice(b: Builder, eqn: Any, x: LazyArray) -> LazyArray:
    starts = eqn.params["start_indices"]
    strides = eqn.params["strides"] or [1] * len(x.shape)
    source = lambda point: [i * int(strides[k]) + int(starts[k]) for k, i in enumerate(point)]
    return x.remap(_result_shape(eqn), source)


@_rule("tile", fuses=True)
def _tile(b: Builder, eqn: Any, x: LazyArray) -> LazyArray:
    source = lambda point: [i.divmod(size)[1] for i, size in zip(point, x.shape, strict=True)]
    return b.store_if_costly(x).remap(_result_shape(eqn), source)


@_rule("roll", fuses=True)
def _roll(b: Builder, eqn: Any, x: LazyArray, shift: LazyArray) -> LazyArray:
    """Lower a TPU's roll. With a `stride`, the shift grows by that much for each position along `stride_axis`."""
    axis, stride, stride_axis = (eqn.params[key] for key in ("axis", "stride", "stride_axis"))
    size = x.shape[axis]
    remainder = lambda index: Index.of(apply("rem", index.expr(), expr.const(size, INT64)))
    distance = remainder(b.index(shift))

    def source(point: Point) -> list[Index]:
        # A remainder has the sign of its dividend, so the sum is kept from being negative.
        moved = point[axis] - distance + size
        if stride:
            moved += point[stride_axis] * (-stride % size)
        return [*point[:axis], remainder(moved), *point[axis + 1 :]]

    return x.remap(x.shape, source)


@_rule("split unstack", fuses=True)
def _split(b: Builder, eqn: Any, x: LazyArray) -> list[LazyArray]:
    axis = int(eqn.params["axis"])
    parts = []
    start = 0
    for v, size in zip(eqn.outvars, eqn.params.get("sizes", [1] * x.shape[axis]), strict=True):
        parts.append(x.part(axis, start, [int(size)]).reshape(v.aval.shape))
        start += int(size)
    return parts


@_rule("concatenate stack")
def _concatenate(b: Builder, eqn: Any, *parts: LazyArray) -> LazyArray:
    axis, shape = eqn.params.get("dimension", eqn.params.get("axis")), _result_shape(eqn)
    if eqn.primitive.name == "stack":
        parts = tuple(part.reshape((*part.shape[:axis], 1, *part.shape[axis:])) for part in parts)
    starts = list(itertools.accumulate((part.shape[axis] for part in parts), initial=0))
    if 0 < math.prod(shape) <= tuning.MAX_SELECTED and all(
        part.constant for part in parts
    ):  # such as a scatter's index
        numbers = [np.full(part.shape, part.scalar().value) for part in parts]
        return b.constant(np.concatenate(numbers, axis))
    if _is_better_lazy(parts, axis):
        return _concatenate_lazily(
            b, [(x, start) for x, start in zip(parts, starts, strict=False) if x.size], axis, shape
        )
    result = b.temporary(shape, parts[0].dtype, fixed=True)
    for part, start in zip(parts, starts, strict=False):
        b.store([(result.part(axis, start, [part.shape[axis]]), part)])
    return result.read()


def _is_better_lazy(parts: Sequence[LazyArray], axis: int) -> bool:
    """Return whether it costs less for each element to choose among the parts than to copy them all."""
    size = sum(part.size for part in parts)
    # The coordinates of a gather or a scatter are each read by themselves, so there is nothing to choose.
    are_coordinates = (
        parts[0].dtype.kind == "i" and axis == len(parts[0].shape) - 1 and all(x.shape[axis] == 1 for x in parts)
    )
    if are_coordinates and size and len(parts) <= tuning.MAX_COORDINATES:
        return True
    if len(parts) > tuning.MAX_LAZY_PARTS or size < tuning.LAZY_PARTS:
        return False
    is_roll = len(parts) == 2 and parts[0].reads == parts[1].reads and not any(part.cost for part in parts)
    return is_roll or max(part.size for part in parts) >= (1 - tuning.SMALL_PART) * size


def _concatenate_lazily(
    b: Builder, parts: Sequence[tuple[LazyArray, int]], axis: int, shape: Sequence[int]
) -> LazyArray:
    """Return the parts joined along an axis. Each part comes with the index at which it starts."""
    largest = max(part.size for part, _ in parts)
    # Every element evaluates every part, so all but the largest must be cheap.
    parts = [(x if x.size == largest else b.store_if_costly(x), start) for x, start in parts]

    def at(point: Point) -> Expr:
        result = None
        for part, start in reversed(parts):
            # Earlier parts are chosen first, so the select needs only one of the mask's two conditions.
            is_before_end = compare("lt", point[axis], start + part.shape[axis])
            is_inside = all_of([negated(compare("lt", point[axis], start)), is_before_end])
            if is_inside is not expr.FALSE:
                index = point[axis] - start if part.shape[axis] > 1 else Index()
                element = part.at_if(is_inside, (*point[:axis], index, *point[axis + 1 :]))
                result = element if result is None else apply("select", is_before_end, element, result)
        return result or expr.const(0, parts[0][0].dtype)

    return derive(shape, parts[0][0].dtype, at, [part for part, _ in parts], cost=tuning.PART_COST)


@_rule("pad")
def _pad(b: Builder, eqn: Any, x: LazyArray, value: LazyArray) -> Array:
    padding, shape = [tuple(map(int, entry)) for entry in eqn.params["padding_config"]], _result_shape(eqn)
    if any(min(low, high) < 0 or interior for low, high, interior in padding):
        return pad(b, x, value, padding)
    # The rest is an update of one window, which is how the gradient of a slice is written.
    destination = lambda _, point: (tuple(i + low for i, (low, _, _) in zip(point, padding, strict=True)), expr.TRUE)
    filled = b.store_if_costly(value).broadcast(shape)
    return update(b, filled, Patch(x, (), destination, window_axes={k: k for k in range(len(shape))}))


def pad(b: Builder, x: LazyArray, value: LazyArray, padding: Sequence[Sequence[int]]) -> LazyArray:
    """Return `x` padded with `value`. For each axis, `padding` counts the elements before, after and between."""
    lows = [low for low, _, _ in padding]
    strides = [interior + 1 for _, _, interior in padding]
    pairs = zip(x.shape, padding, strict=True)
    shape = [max(low + size + max(size - 1, 0) * interior + high, 0) for size, (low, high, interior) in pairs]
    result = b.temporary(shape, x.dtype, fixed=True)
    b.store([(result, value.broadcast(result.shape))])
    # Element i goes to `low + i * stride`. Negative padding cuts elements off either end, so only a range is kept.
    starts = [max(0, -(low // stride)) for low, stride in zip(lows, strides, strict=True)]
    ends = [min(x.shape[k], -((lows[k] - size) // strides[k])) for k, size in enumerate(result.shape)]
    kept = [max(0, end - start) for start, end in zip(starts, ends, strict=True)]
    source = x.remap(kept, lambda point: [i + starts[k] for k, i in enumerate(point)])
    target = result.view(kept, lambda point: [(i + starts[k]) * strides[k] + lows[k] for k, i in enumerate(point)])
    b.store([(target, source)])
    return result.read()
