"""The rules for convolutions, and for the sums and extremes of windows.

Both pad their operand, and view it as a lazy array with further axes for the position within a window. In one
dimension that view is

    windows[i, tap] = padded[i * stride + tap * dilation]

`reduce_window` reduces over the taps. A convolution multiplies by its kernel first.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import ir, tuning
from ...ir import Expr, Index, Point, expr, neutral
from ...ir.algebra import product_for_sum
from ..builder import Builder
from ..definitions.folds import Windows
from ..registry import InXla, rule
from ..values import LazyArray, elementwise, uniform
from .dot import accumulator_dtype, dot
from .reductions import reduce
from .shapes import pad

_GROUP = "Convolutions and windows"


def _padded(b: Builder, x: LazyArray, value: Expr, padding: Sequence[tuple[int, int, int]]) -> LazyArray:
    """Return `x` with its padding. The result is always cheap to read, because windows overlap."""
    return pad(b, x, uniform(value), padding) if any(map(any, padding)) else b.store_if_costly(x)


@rule("reduce_window_sum reduce_window_max reduce_window_min", _GROUP, in_xla=InXla.LIBRARY)
def _reduce_window(b: Builder, eqn: Any, x: LazyArray) -> LazyArray:
    op = eqn.primitive.name.removeprefix("reduce_window_").replace("sum", "add")
    rank = len(x.shape)
    layout = Windows.of(eqn.params, eqn.outvars[0].aval.shape)

    def source(point: Point) -> list[Index]:
        return [point[k] * layout.strides[k] + point[rank + k] * layout.dilation[k] for k in range(rank)]

    windows = _padded(b, x, neutral(op, x.dtype), layout.padding).remap([*layout.shape, *layout.sizes], source)
    if math.prod(layout.sizes) == 1:
        return windows.reshape(layout.shape)
    return reduce(b, op, windows, range(rank, 2 * rank))


@rule("conv_general_dilated", _GROUP, in_xla=InXla.LIBRARY)
def _convolve(b: Builder, eqn: Any, x: LazyArray, kernel: LazyArray) -> LazyArray:
    """Lower a convolution in a layout that has the features last, whatever the user's layout is.

    The windows have the axes (batch, *positions, group, *taps, channel), the kernel has (*taps, channel, group,
    filter), and their product has (batch, *positions, group, filter).
    """
    params, result = eqn.params, eqn.outvars[0].aval
    if kernel.size == 0 or x.size == 0:
        return uniform(expr.const(0, result.dtype), result.shape)
    _, (filter_axis, channel_axis, *tap_axes), (batch_axis, feature_axis, *spatial_axes) = params["dimension_numbers"]
    result_axes = [batch_axis, *spatial_axes, feature_axis]
    *outer_shape, features = (result.shape[k] for k in result_axes)
    groups = params["feature_group_count"] * params["batch_group_count"]
    filters = features // groups

    kernel = kernel.transpose([*tap_axes, channel_axis, filter_axis])
    windows = _windows_of(b, x, params, [*outer_shape, groups], kernel.shape[:-1])
    kernel = kernel.part(len(kernel.shape) - 1, 0, [groups, filters])
    multiply = (
        _multiply_as_matrices if filters >= tuning.MIN_FILTERS or result.dtype.kind == "c" else _multiply_directly
    )
    total = multiply(b, windows, kernel, result.dtype).reshape([*outer_shape, features])
    return total.transpose([result_axes.index(k) for k in range(len(result_axes))])


def _windows_of(b: Builder, x: LazyArray, params: Any, counts: Sequence[int], sizes: Sequence[int]) -> LazyArray:
    """Return the windows of a convolution. `counts` are (batch, *positions, group), and `sizes` (*taps, channel)."""
    batch_axis, feature_axis, *spatial_axes = params["dimension_numbers"].lhs_spec
    pairs = zip(params["padding"], params["lhs_dilation"], strict=True)
    padding = [(0, 0, 0), *((int(low), int(high), int(dilation) - 1) for (low, high), dilation in pairs), (0, 0, 0)]
    x = _padded(b, x.transpose([batch_axis, *spatial_axes, feature_axis]), expr.const(0, x.dtype), padding)

    def source(point: Point) -> list[Index]:
        n, *positions, group = point[: len(counts)]
        *taps, channel = point[len(counts) :]
        axes = zip(positions, params["window_strides"], taps, params["rhs_dilation"], strict=True)
        spatial = [i * int(stride) + tap * int(dilation) for i, stride, tap, dilation in axes]
        if params["batch_group_count"] > 1:
            return [n + group * counts[0], *spatial, channel]
        return [n, *spatial, channel + group * sizes[-1]]

    return x.remap([*counts, *sizes], source)


def _multiply_as_matrices(b: Builder, windows: LazyArray, kernel: LazyArray, dtype: np.dtype) -> LazyArray:
    """Copy each window to a row of a matrix, and multiply that by the kernel. This is known as im2col.

    The schedule later copies a few rows at a time, just before their use, so the whole matrix need not exist.
    """
    *sizes, groups, filters = kernel.shape
    rows = math.prod(windows.shape[: -len(sizes) - 1])
    depth = math.prod(sizes)
    windows = windows.reshape([rows, groups, *sizes])
    if depth > sizes[-1]:
        copy = b.temporary([rows, groups, depth], windows.dtype, fixed=True)
        flattened = lambda point: (*point[:2], expr.flatten(point[2:], sizes))
        b.each(windows.shape, lambda point: [ir.Store(copy.buffer, flattened(point), windows.at(point))])
        matrix = copy.read()
    else:  # a window with one tap is a row already
        matrix = windows.reshape([rows, groups, depth])
    kernel = kernel.reshape([depth, groups, filters])
    return dot(b, matrix, kernel, summed=([2], [0]), batch=([1], [1]), dtype=dtype).transpose([1, 0, 2])


def _multiply_directly(b: Builder, windows: LazyArray, kernel: LazyArray, dtype: np.dtype) -> LazyArray:
    """Sum the products over the taps and the channels, reading the windows where they are."""
    accumulator = accumulator_dtype(windows.dtype, kernel.dtype, dtype)
    shape = [*windows.shape, kernel.shape[-1]]
    filter_axis = len(windows.shape)
    summed_axes = range(filter_axis - len(kernel.shape[:-2]), filter_axis)
    group_axis = summed_axes[0] - 1
    left = windows.astype(accumulator).broadcast(shape, range(filter_axis))
    right = b.store_if_costly(kernel.astype(accumulator)).broadcast(shape, [*summed_axes, group_axis, filter_axis])
    return reduce(b, "add", elementwise(product_for_sum, [left, right], accumulator), summed_axes).astype(dtype)
