"""Operations that move elements. Most only change how an index is read."""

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


def _shape(eqn: Any) -> tuple[int, ...]:
    return tuple(eqn.outvars[0].aval.shape)


@rule(
    "copy stop_gradient name stage multiple_of max_contiguous optimization_barrier pvary reshard sharding_constraint "
    "with_memory_space_constraint pallas_tangent random_wrap random_unwrap random_clone device_put",
    "Without effect on a CPU",
    in_xla=InXla.FUSED,
    fuses=True,
    takes_keys=True,
)
def _identity(b: Builder, eqn: Any, *tiles: LazyArray) -> list[LazyArray]:
    return list(tiles)


@_rule("empty empty2", fuses=True)
def _empty(b: Builder, eqn: Any) -> LazyArray:
    return uniform(expr.const(0, eqn.outvars[0].aval.dtype), _shape(eqn))


@_rule("iota", fuses=True)
def _iota(b: Builder, eqn: Any) -> LazyArray:
    dtype, axis = eqn.outvars[0].aval.dtype, eqn.params["dimension"]
    return derive(_shape(eqn), dtype, lambda point: expr.convert(point[axis].expr(), dtype), [], 0)


@_rule("broadcast_in_dim broadcast_to", fuses=True)
def _broadcast(b: Builder, eqn: Any, x: LazyArray) -> LazyArray:
    x = b.cheap(x, 0 if x.reads else tuning.RECOMPUTED_COST) if eqn.outvars[0].aval.size > x.size else x
    return x.broadcast(_shape(eqn), eqn.params.get("broadcast_dimensions"))


@_rule("reshape squeeze", fuses=True)
def _reshape(b: Builder, eqn: Any, x: LazyArray) -> LazyArray:
    order = eqn.params["dimensions"] if eqn.primitive.name == "reshape" else None
    result = (x if order is None else x.transpose(order)).reshape(_shape(eqn))
    if [size for size in x.shape if size != 1] == [size for size in result.shape if size != 1]:
        return result
    # Each such reshape multiplies the terms of an index, so only a few may follow each other unstored.
    return dataclasses.replace(result, depth=result.depth + tuning.MAX_LAZY_DEPTH // 3)


@_rule("transpose", fuses=True)
def _transpose(b: Builder, eqn: Any, x: LazyArray) -> LazyArray:
    return x.transpose(eqn.params["permutation"])


@_rule("rev", fuses=True)
def _reverse(b: Builder, eqn: Any, x: LazyArray) -> LazyArray:
    axes = eqn.params["dimensions"]
    return x.remap(x.shape, lambda point: [i * -1 + (x.shape[k] - 1) if k in axes else i for k, i in enumerate(point)])


@_rule("slice", fuses=True)
def _slice(b: Builder, eqn: Any, x: LazyArray) -> LazyArray:
    starts, strides = eqn.params["start_indices"], eqn.params["strides"] or [1] * len(x.shape)
    return x.remap(_shape(eqn), lambda point: [i * int(strides[k]) + int(starts[k]) for k, i in enumerate(point)])


@_rule("tile", fuses=True)
def _tile(b: Builder, eqn: Any, x: LazyArray) -> LazyArray:
    return b.cheap(x).remap(
        _shape(eqn), lambda point: [i.divmod(size)[1] for i, size in zip(point, x.shape, strict=True)]
    )


@_rule("roll", fuses=True)
def _roll(b: Builder, eqn: Any, x: LazyArray, shift: LazyArray) -> LazyArray:
    axis, stride, across = (eqn.params[key] for key in ("axis", "stride", "stride_axis"))
    size = x.shape[axis]
    by = Index.of(apply("rem", b.index(shift).expr(), expr.const(size, expr.INT64)))

    def source(point: Any) -> list[Index]:
        moved = point[axis] - by + size + (point[across] * (-stride % size) if stride else 0)
        return [
            *point[:axis],
            Index.of(apply("rem", moved.expr(), expr.const(size, expr.INT64))),
            *point[axis + 1 :],
        ]

    return x.remap(x.shape, source)


@_rule("split unstack", fuses=True)
def _split(b: Builder, eqn: Any, x: LazyArray) -> list[LazyArray]:
    axis, start, parts = int(eqn.params["axis"]), 0, []
    for v, size in zip(eqn.outvars, eqn.params.get("sizes", [1] * x.shape[axis]), strict=True):
        parts.append(x.part(axis, start, [int(size)]).reshape(v.aval.shape))
        start += int(size)
    return parts


@_rule("concatenate stack")
def _concatenate(b: Builder, eqn: Any, *parts: LazyArray) -> LazyArray:
    axis, start = eqn.params.get("dimension", eqn.params.get("axis")), 0
    if eqn.primitive.name == "concatenate" and _is_large_roll(parts):
        return _joined(parts[0], parts[1], axis)
    result = b.temporary(_shape(eqn), parts[0].dtype, fixed=True)
    for part in parts:
        if eqn.primitive.name == "stack":
            part = part.reshape((*part.shape[:axis], 1, *part.shape[axis:]))
        b.store([(result.part(axis, start, [part.shape[axis]]), part)])
        start += part.shape[axis]
    return result.read()


def _is_large_roll(parts: Sequence[LazyArray]) -> bool:
    """Whether they are two pieces of one array, as `jnp.roll` makes, and copying them would cost more than choosing."""
    if len(parts) != 2 or parts[0].reads != parts[1].reads or any(part.cost or not part.size for part in parts):
        return False
    elements = [part.at(ir.new_axes(part.shape)[1]) for part in parts]
    is_plain = all(x.op == "load" and all(arg.op == "var" for arg in x.args) for x in elements)
    return is_plain and parts[0].size + parts[1].size >= tuning.LARGE_ROLL


def _joined(first: LazyArray, second: LazyArray, axis: int) -> LazyArray:
    length = first.shape[axis]

    def element(part: LazyArray, point: Point, is_chosen: Expr) -> Expr:
        x = part.at(point)
        return expr.load(x.data.buffer, x.data.point, is_chosen) if x.op == "load" else x

    def at(point: Point) -> Expr:
        is_first, later = compare("lt", point[axis], length), (*point[:axis], point[axis] - length, *point[axis + 1 :])
        return apply("select", is_first, element(first, point, is_first), element(second, later, negated(is_first)))

    shape = (*first.shape[:axis], length + second.shape[axis], *first.shape[axis + 1 :])
    return derive(shape, first.dtype, at, [first, second], 2)


@_rule("pad")
def _pad(b: Builder, eqn: Any, x: LazyArray, value: LazyArray) -> LazyArray:
    return pad(b, x, value, [tuple(map(int, entry)) for entry in eqn.params["padding_config"]])


def pad(b: Builder, x: LazyArray, value: LazyArray, padding: Sequence[Sequence[int]]) -> LazyArray:
    """`padding` has the numbers of elements before, after and between, for each axis."""
    lows, steps = [low for low, _, _ in padding], [interior + 1 for _, _, interior in padding]
    pairs = zip(x.shape, padding, strict=True)
    shape = [max(low + size + max(size - 1, 0) * interior + high, 0) for size, (low, high, interior) in pairs]
    result = b.temporary(shape, x.dtype, fixed=True)
    b.store([(result, value.broadcast(result.shape))])
    # Negative padding cuts elements off either end.
    firsts = [max(0, -(low // step)) for low, step in zip(lows, steps, strict=True)]
    ends = [min(x.shape[k], -((lows[k] - size) // steps[k])) for k, size in enumerate(result.shape)]
    kept = [max(0, end - first) for first, end in zip(firsts, ends, strict=True)]
    source = x.remap(kept, lambda point: [i + firsts[k] for k, i in enumerate(point)])
    b.store(
        [(result.view(kept, lambda point: [(i + firsts[k]) * steps[k] + lows[k] for k, i in enumerate(point)]), source)]
    )
    return result.read()
