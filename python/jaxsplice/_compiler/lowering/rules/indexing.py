"""The rules that index arrays with other arrays: dynamic slices, gathers and scatters.

As in XLA, an index out of range is clamped, gives a fill value, or drops its update. No code is generated for that
where the index is known to be in range. Each update is described as a patch, and updates.py writes it.

registry.py explains the arguments of `rule`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from ... import tuning
from ...ir import Expr, Index, Point, all_of, apply, compare, expr, is_in_range, neutral
from ..builder import Builder
from ..jaxprs import lower_jaxpr
from ..patches import Patch
from ..registry import InXla, rule
from ..updates import Array, takes_patches, unpatched, update
from ..values import LazyArray, derive, elementwise
from .reductions import reduce

# XLA treats all of these as plain array code. A rule that `fuses` emits no statement, and only returns a lazy array.
_rule = functools.partial(rule, group="Indexing values", in_xla=InXla.FUSED)


def _window(
    b: Builder, starts: Sequence[LazyArray], shape: Sequence[int], sizes: Sequence[int]
) -> Callable[[Point], list[Index]]:
    """Return the map from a point of a window to that of the array. The window is moved to lie within `shape`."""
    origin = [b.index(start).clamp(0, length - size) for start, length, size in zip(starts, shape, sizes, strict=True)]
    return lambda point: [start + i for start, i in zip(origin, point, strict=True)]


@_rule("dynamic_slice", fuses=True)
def _dynamic_slice(b: Builder, eqn: Any, x: LazyArray, *starts: LazyArray) -> LazyArray:
    return x.remap(eqn.params["slice_sizes"], _window(b, starts, x.shape, eqn.params["slice_sizes"]))


@_rule("dynamic_update_slice")
@takes_patches(slice(1))
def _dynamic_update_slice(b: Builder, eqn: Any, x: Array, values: LazyArray, *starts: LazyArray) -> Array:
    def destination(indices: Sequence[LazyArray], point: Point) -> tuple[Point, Expr]:
        limits = (length - size for length, size in zip(x.shape, values.shape, strict=True))
        origin = (Index.of(start.scalar()).clamp(0, limit) for start, limit in zip(indices, limits, strict=True))
        return tuple(start + i for start, i in zip(origin, point, strict=True)), expr.TRUE

    indices = tuple(b.materialize(start) if start.reads else start for start in starts)
    return update(b, x, Patch(values, indices, destination, window_axes={k: k for k in range(len(x.shape))}))


def _operand_point(
    point: Point, shape: Sequence[int], sizes: Sequence[int], indices: LazyArray, numbers: Sequence[Any]
) -> tuple[Point, Expr]:
    """Return the operand's point for a point of a gather's result or a scatter's updates, and whether it was in range.

    The point that is returned is clamped. `shape` is the operand's, and `sizes` are those of one window of it.
    `numbers` are the dimension numbers, whose five fields have the same meanings for a gather and a scatter.
    """
    window_axes, collapsed_axes, indexed_axes, operand_batch, indices_batch = numbers
    row = tuple(i for k, i in enumerate(point) if k not in window_axes)  # of `indices`, where the window starts
    starts = {axis: Index.of(indices.at((*row, Index(k)))) for k, axis in enumerate(indexed_axes)}
    in_range = all_of([is_in_range(start, shape[axis] - sizes[axis] + 1) for axis, start in starts.items()])
    result = [starts[k].clamp(0, shape[k] - sizes[k]) if k in starts else Index() for k in range(len(shape))]
    sliced_axes = [k for k in range(len(shape)) if k not in (*collapsed_axes, *operand_batch)]
    for axis, k in zip(sliced_axes, window_axes, strict=True):
        result[axis] += point[k]
    for axis, k in zip(operand_batch, indices_batch, strict=True):
        result[axis] += row[k]
    return tuple(result), in_range


def _by_selects(x: LazyArray, point: Point) -> Expr:
    """Return `x.at(point)`, with selects in place of each index that depends on data and whose axis is short.

    For three elements, `x[i]` becomes `select(i == 2, x[2], select(i == 1, x[1], x[0]))`. All addresses are then known,
    so `x` can stay in registers.
    """
    is_selected = lambda k: x.shape[k] <= tuning.MAX_SELECTED and any(term.reads for term in point[k].terms)
    if (axis := next(filter(is_selected, range(len(point))), None)) is None:
        return x.at(point)
    result, *others = (_by_selects(x, (*point[:axis], Index(i), *point[axis + 1 :])) for i in range(x.shape[axis]))
    for i, other in enumerate(others, 1):
        result = apply("select", compare("eq", point[axis], i), other, result)
    return result


@_rule("gather", fuses=True)
def _gather(b: Builder, eqn: Any, x: LazyArray, indices: LazyArray) -> LazyArray:
    numbers = eqn.params["dimension_numbers"]
    if eqn.outvars[0].aval.size > tuning.SMALL_PART * x.size or x.size < tuning.PATCHED_SIZE:
        x = b.store_if_costly(x)  # Otherwise only the few elements that are read are computed.
    choices = math.prod(x.shape[k] for k in numbers.start_index_map)
    uses_selects = b.reads_temporary(x) and choices <= tuning.MAX_SELECTED

    def at(point: Point) -> Expr:
        source, in_range = _operand_point(point, x.shape, eqn.params["slice_sizes"], indices, numbers)
        value = _by_selects(x, source) if uses_selects else x.at(source)
        if eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            return apply("select", in_range, value, expr.const(np.asarray(eqn.params["fill_value"]), x.dtype))
        return value

    return derive(eqn.outvars[0].aval.shape, x.dtype, at, [x, indices], tuning.GATHER_COST)


@_rule("scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max")
@takes_patches(slice(1))
def _scatter(b: Builder, eqn: Any, x: Array, indices: LazyArray, updates: LazyArray) -> Array:
    _, _, op = eqn.primitive.name.partition("-")
    numbers = eqn.params["dimension_numbers"]
    window_axes, collapsed_axes, _, operand_batch, indices_batch = numbers
    sliced_axes = [k for k in range(len(x.shape)) if k not in (*collapsed_axes, *operand_batch)]
    row_axes = [k for k in range(len(updates.shape)) if k not in window_axes]
    lengths = {axis: updates.shape[k] for k, axis in zip(window_axes, sliced_axes, strict=True)}
    sizes = [lengths.get(axis, 1) for axis in range(len(x.shape))]

    def destination(arrays: Sequence[LazyArray], point: Point) -> tuple[Point, Expr]:
        target, in_range = _operand_point(point, x.shape, sizes, arrays[0], numbers)
        return target, expr.TRUE if eqn.params["mode"] == lax.GatherScatterMode.CLIP else in_range

    windows = dict(zip(window_axes, sliced_axes, strict=True))
    batch = {row_axes[k]: axis for k, axis in zip(indices_batch, operand_batch, strict=True)}
    patch = Patch(updates, (indices,), destination, windows, batch, op)
    if not op and eqn.params["update_jaxpr"] is not None:
        return _apply_in_loops(b, eqn, x, patch)
    bins = math.prod(size for axis, size in enumerate(x.shape) if axis not in operand_batch)
    is_histogram = op in ("add", "max", "min") and bins <= tuning.MAX_BINS and patch.rows >= tuning.LONG_AXIS * bins
    if is_histogram and all(updates.shape[k] == 1 for k in window_axes) and not b.may_shard(patch.rows):
        return _reduce_into_bins(b, x, patch)
    return update(b, x, patch)


def _reduce_into_bins(b: Builder, x: Array, patch: Patch) -> LazyArray:
    """Lower a long scatter into a few elements. Each of those is a reduction of all values, under a mask."""
    bins, *arrays = unpatched(b, [x, *patch.arrays])
    values, indices = (b.store_if_costly(array, tuning.RECOMPUTED_INDEX_COST) for array in arrays)
    others = [k for k in range(len(values.shape)) if k not in patch.batch_axes]

    def term(point: Point) -> Expr:
        """Return what one of the values gives to one bin. The point has the bin's axes, and then the `others`."""
        own = point[: len(bins.shape)]
        source = dict(zip(others, point[len(own) :], strict=True)) | {
            k: own[axis] for k, axis in patch.batch_axes.items()
        }
        here = tuple(source[k] for k in range(len(values.shape)))
        target, is_made = patch.destination([indices], here)
        is_hit = all_of([is_made, *(compare("eq", i, j) for i, j in zip(target, own, strict=True) if i != j)])
        return apply("select", is_hit, values.at(here), neutral(patch.op, values.dtype))

    shape = (*bins.shape, *(values.shape[k] for k in others))
    totals = reduce(
        b, patch.op, derive(shape, values.dtype, term, [values, indices]), range(len(bins.shape), len(shape))
    )
    return elementwise(functools.partial(apply, patch.op), [bins, totals], bins.dtype)


def _apply_in_loops(b: Builder, eqn: Any, x: Array, patch: Patch) -> LazyArray:
    """Lower `x.at[i].apply(function)`, whose function of one element is a jaxpr."""
    stored, *arrays = unpatched(b, [x, *patch.arrays])
    result, (updates, indices) = b.writable(stored, arrays)

    def update_from(point: Point) -> None:
        """Open a loop for each axis that `point` lacks, and lower the function in them."""
        if len(point) < len(updates.shape):
            with b.loop(updates.shape[len(point)]) as i:
                update_from((*point, i))
            return
        target, condition = patch.destination([indices], point)
        with b.when(condition):
            element = result.view((), lambda _: target)
            consts = [b.constant(np.asarray(c)) for c in eqn.params["update_consts"]]
            operands = [*consts, b.materialize(element.read()), updates.remap((), lambda _: point)]
            (value,) = lower_jaxpr(b, eqn.params["update_jaxpr"], operands)
            b.store([(element, value)])

    if updates.size:
        update_from(())
    return result.read()
