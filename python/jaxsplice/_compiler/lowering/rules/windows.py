"""Convolutions, and the sums and extremes of windows."""

import math
from collections.abc import Sequence
from typing import Any

from ... import ir, tuning
from ...ir import Index, Point, expr, neutral
from ...ir.algebra import term_of_sum
from ..builder import Builder
from ..definitions.folds import Windows
from ..registry import InXla, rule
from ..values import LazyArray, elementwise, uniform
from .dot import dot, working_dtype
from .reductions import reduce
from .shapes import pad

_GROUP = "Convolutions and windows"


def _padded(b: Builder, x: LazyArray, value: expr.Expr, padding: Sequence[tuple[int, int, int]]) -> LazyArray:
    """Its elements are cheap, since windows overlap."""
    return pad(b, x, uniform(value), padding) if any(map(any, padding)) else b.cheap(x)


@rule("reduce_window_sum reduce_window_max reduce_window_min", _GROUP, in_xla=InXla.LIBRARY)
def _reduce_window(b: Builder, eqn: Any, x: LazyArray) -> LazyArray:
    op, rank = eqn.primitive.name.rpartition("_")[2].replace("sum", "add"), len(x.shape)
    windows = Windows.of(eqn.params, eqn.outvars[0].aval.shape)

    def source(point: Point) -> list[Index]:
        return [point[k] * windows.strides[k] + point[rank + k] * windows.dilation[k] for k in range(rank)]

    spread = _padded(b, x, neutral(op, x.dtype), windows.padding).remap([*windows.shape, *windows.sizes], source)
    if math.prod(windows.sizes) == 1:
        return spread.reshape(windows.shape)
    return reduce(b, op, spread, range(rank, 2 * rank))


@rule("conv_general_dilated", _GROUP, in_xla=InXla.LIBRARY)
def _convolve(b: Builder, eqn: Any, x: LazyArray, kernel: LazyArray) -> LazyArray:
    """Inside, features come last. The result's axes are the batch, the places, the group and the filter."""
    params, result = eqn.params, eqn.outvars[0].aval
    (batch, feature, *space), (filters, inputs, *taps), (result_batch, result_feature, *places) = params[
        "dimension_numbers"
    ]
    groups, rank = params["feature_group_count"] * params["batch_group_count"], len(space)
    kernel = kernel.transpose([*taps, inputs, filters])
    *sizes, depth, width = kernel.shape
    outer = [result.shape[k] for k in (result_batch, *places)]
    if kernel.size == 0 or x.size == 0:
        return uniform(expr.const(0, result.dtype), result.shape)

    pairs = zip(params["padding"], params["lhs_dilation"], strict=True)
    padding = [(0, 0, 0), *((int(low), int(high), int(spread) - 1) for (low, high), spread in pairs), (0, 0, 0)]
    x = _padded(b, x.transpose([batch, *space, feature]), expr.const(0, x.dtype), padding)

    def source(point: Point) -> list[Index]:
        (n, *place, group), (*tap, channel) = point[: rank + 2], point[rank + 2 :]
        steps = zip(place, params["window_strides"], tap, params["rhs_dilation"], strict=True)
        moved = [i * int(stride) + j * int(dilation) for i, stride, j, dilation in steps]
        if params["batch_group_count"] > 1:
            return [n + group * outer[0], *moved, channel]
        return [n, *moved, channel + group * depth]

    windows = x.remap([*outer, groups, *sizes, depth], source)
    kernel = kernel.part(rank + 1, 0, [groups, width // groups])
    multiply = _as_matrices if width // groups >= tuning.MIN_FILTERS or result.dtype.kind == "c" else _directly
    total = multiply(b, windows, kernel, result.dtype).reshape([*outer, width])
    order = [result_batch, *places, result_feature]
    return total.transpose([order.index(k) for k in range(rank + 2)])


def _as_matrices(b: Builder, windows: LazyArray, kernel: LazyArray, dtype: Any) -> LazyArray:
    """Each window is copied to a row. The schedule then does that for a few rows at a time, just before their use."""
    *inner, groups, width = kernel.shape
    rows, depth = math.prod(windows.shape[: -len(inner) - 1]), math.prod(inner)
    windows, matrix = windows.reshape([rows, groups, *inner]), b.temporary([rows, groups, depth], windows.dtype, True)
    if depth > inner[-1]:
        place = lambda point: (*point[:2], expr.flatten(point[2:], inner))
        b.each(windows.shape, lambda point: [ir.Store(matrix.buffer, place(point), windows.at(point))])
    left = matrix.read() if depth > inner[-1] else windows.reshape(matrix.shape)
    return dot(b, left, kernel.reshape([depth, groups, width]), ([2], [0]), ([1], [1]), dtype).transpose([1, 0, 2])


def _directly(b: Builder, windows: LazyArray, kernel: LazyArray, dtype: Any) -> LazyArray:
    count, working = len(kernel.shape) - 2, working_dtype(windows.dtype, kernel.dtype, dtype)
    shape, kept = [*windows.shape, kernel.shape[-1]], len(windows.shape) - count
    left = windows.astype(working).broadcast(shape, range(len(windows.shape)))
    right = b.cheap(kernel.astype(working)).broadcast(shape, [*range(kept, kept + count), kept - 1, len(shape) - 1])
    return reduce(b, "add", elementwise(term_of_sum, [left, right], working), range(kept, kept + count)).astype(dtype)
