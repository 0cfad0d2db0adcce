"""The rules for operations that move elements without changing them.

Most emit no statement, and only change the point at which their operand is read. For example, `x.T[::2]` is the lazy
array whose element `[i, j]` is `x[j, 2 * i]`. Concatenating and padding store their results.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from ... import ir, tuning
from ...ir import Expr, Index, Point, apply, compare, expr, negated
from ..builder import Builder
from ..registry import InXla, rule
from ..values import LazyArray, derive, uniform

_rule = functools.partial(rule, group="Shapes", in_xla=InXla.FUSED)


def _result_shape(eqn: Any) -> tuple[int, ...]:
    return tuple(eqn.outvars[0].aval.shape)


@rule(
    "copy stop_gradient name stage multiple_of max_contiguous optimization_barrier pvary reshard sharding_constraint "
    "with_memory_space_constraint pallas_tangent random_wrap random_unwrap random_clone device_put",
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
    return x.remap(x.shape, lambda point: [i * -1 + (x.shape[k] - 1) if k in axes else i for k, i in enumerate(point)])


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
    remainder = lambda index: Index.of(apply("rem", index.expr(), expr.const(size, expr.INT64)))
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
    axis = eqn.params.get("dimension", eqn.params.get("axis"))
    if eqn.primitive.name == "concatenate" and _is_large_roll(parts):
        return _concatenate_lazily(parts[0], parts[1], axis)
    result = b.temporary(_result_shape(eqn), parts[0].dtype, fixed=True)
    start = 0
    for part in parts:
        if eqn.primitive.name == "stack":
            part = part.reshape((*part.shape[:axis], 1, *part.shape[axis:]))
        b.store([(result.part(axis, start, [part.shape[axis]]), part)])
        start += part.shape[axis]
    return result.read()


def _is_large_roll(parts: Sequence[LazyArray]) -> bool:
    """Return whether the parts are two plain views of one array, as `jnp.roll` makes, and are too large to copy."""
    if len(parts) != 2 or parts[0].reads != parts[1].reads or any(part.cost or not part.size for part in parts):
        return False
    elements = [part.at(ir.new_axes(part.shape)[1]) for part in parts]
    is_plain = all(x.op == "load" and all(arg.op == "var" for arg in x.args) for x in elements)
    return is_plain and parts[0].size + parts[1].size >= tuning.LARGE_ROLL


def _concatenate_lazily(first: LazyArray, second: LazyArray, axis: int) -> LazyArray:
    """Return two plain views of memory joined along an axis. Each element selects between a load from each view."""
    length = first.shape[axis]

    def element(part: LazyArray, point: Point, is_chosen: Expr) -> Expr:
        # The load is masked, because the point lies outside the part that is not chosen.
        x = part.at(point)
        return expr.load(x.data.buffer, x.data.point, is_chosen) if x.op == "load" else x

    def at(point: Point) -> Expr:
        is_first = compare("lt", point[axis], length)
        in_second = (*point[:axis], point[axis] - length, *point[axis + 1 :])
        return apply("select", is_first, element(first, point, is_first), element(second, in_second, negated(is_first)))

    shape = (*first.shape[:axis], length + second.shape[axis], *first.shape[axis + 1 :])
    return derive(shape, first.dtype, at, [first, second], cost=tuning.ROLL_COST)


@_rule("pad")
def _pad(b: Builder, eqn: Any, x: LazyArray, value: LazyArray) -> LazyArray:
    return pad(b, x, value, [tuple(map(int, entry)) for entry in eqn.params["padding_config"]])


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
