"""Reductions by any function, over axes or windows, and the derivatives of a window's extreme."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .... import _compat

Combine = Callable[..., Sequence[Any]]  # takes the scalars so far, and then the next ones
_RUN = 32  # elements along each axis that XLA folds in order
_PADDING, _UNSET = -1, -2  # places that are not in the array
_LIBRARY_SUM = 4096  # elements, from which XLA gives a sum of floats to a library


def _over_arrays(combine: Combine, rank: int) -> Combine:
    for _ in range(rank):
        combine = jax.vmap(combine)
    return combine


def reduce(arrays: Sequence[Any], initial: Sequence[Any], combine: Combine, axes: Sequence[int]) -> Sequence[Any]:
    """Fold in XLA's order, since `combine` may round: one array as a tree of runs, and several in sequence."""
    if len(arrays) == 1 and arrays[0].size and any(arrays[0].shape[k] > _RUN for k in axes):
        return reduce(Windows.runs(arrays[0].shape, axes).fold_each(arrays, initial, combine), initial, combine, axes)
    shape = [size for k, size in enumerate(arrays[0].shape) if k not in axes]
    count = math.prod(arrays[0].shape[k] for k in axes)
    if count == 1:  # XLA does not use the initial values then
        return [x.reshape(shape) for x in arrays]
    rows = [jnp.moveaxis(x, sorted(axes), range(len(axes))).reshape(count, *shape) for x in arrays]
    step = lambda totals, row: (list(_over_arrays(combine, len(shape))(*totals, *row)), None)
    return lax.scan(step, [jnp.broadcast_to(x, shape) for x in initial], rows)[0]


def reduce_by_jaxpr(arrays: Sequence[Any], initial: Sequence[Any], closed: Any, axes: Sequence[int]) -> Sequence[Any]:
    """As `reduce` does. But as in XLA, a large plain sum of floats counts its initial value only once."""
    jaxpr = _compat.open_jaxpr(closed)[0]
    steps = [(_compat.name_of(eqn), set(map(id, eqn.invars))) for eqn in jaxpr.eqns]
    is_sum = len(arrays) == 1 and steps == [("add", set(map(id, jaxpr.invars)))]
    if is_sum and arrays[0].dtype in (np.float32, np.float64) and arrays[0].size >= _LIBRARY_SUM:
        return [initial[0] + lax.reduce_sum(arrays[0], axes)]
    return reduce(arrays, initial, lambda *xs: _compat.evaluate(closed, xs), axes) if arrays else []


@dataclass(frozen=True)
class Windows:
    """As the parameters of JAX's primitives describe them. `shape` is the result's."""

    shape: Sequence[int]
    sizes: Sequence[int]
    strides: Sequence[int]
    dilation: Sequence[int]
    padding: Sequence[tuple[int, int, int]]

    @staticmethod
    def of(params: dict[str, Any], shape: Sequence[int]) -> "Windows":
        ones = [1] * len(shape)
        pairs = zip(params["padding"], params.get("base_dilation", ones), strict=True)
        padding = [(int(low), int(high), int(spread) - 1) for (low, high), spread in pairs]
        sides = params["window_dimensions"], params["window_strides"], params.get("window_dilation", ones)
        sizes, strides, dilation = ([int(x) for x in side] for side in sides)
        return Windows(shape, sizes, strides, dilation, padding)

    @staticmethod
    def runs(shape: Sequence[int], axes: Sequence[int]) -> "Windows":
        """Return windows that cut these axes into runs. The first and the last run of an axis may be short."""
        sizes = [min(size, _RUN) if k in axes else 1 for k, size in enumerate(shape)]
        missing = [-size % run for size, run in zip(shape, sizes, strict=True)]
        counts = [math.ceil(size / run) for size, run in zip(shape, sizes, strict=True)]
        return Windows(counts, sizes, sizes, [1] * len(shape), [(n // 2, n - n // 2, 0) for n in missing])

    def fold(self, padded: Sequence[Any], step: Callable[[Any, list[Any]], Any], state: Any) -> Any:
        """`step` gets the state, and one element of every window, for each place in a window."""
        spans = [(size - 1) * stride + 1 for size, stride in zip(self.shape, self.strides, strict=True)]

        def along(corner: list[Any], state: Any) -> Any:
            axis = len(corner)
            if axis == len(self.sizes):
                parts = (lax.dynamic_slice(x, corner, spans, allow_negative_indices=False) for x in padded)
                return step(state, [lax.slice(x, [0] * axis, spans, self.strides) for x in parts])
            if self.sizes[axis] == 1:
                return along([*corner, np.int32(0)], state)
            further = lambda k, state: along([*corner, jnp.int32(k * self.dilation[axis])], state)
            return lax.fori_loop(np.int32(0), np.int32(self.sizes[axis]), further, state)

        return along([], state)

    def fold_each(self, arrays: Sequence[Any], initial: Sequence[Any], combine: Combine) -> Sequence[Any]:
        """Fold the elements of each window in order. Padding is skipped, so `initial` counts once."""
        padded = [lax.pad(x, value, self.padding) for x, value in zip(arrays, initial, strict=True)]
        has_padding = any(amount > 0 for amounts in self.padding for amount in amounts)
        masks = [lax.pad(jnp.ones(arrays[0].shape, bool), False, self.padding)] if has_padding else []

        def step(totals: list[Any], elements: list[Any]) -> list[Any]:
            fresh = _over_arrays(combine, len(self.shape))(*totals, *elements[: len(arrays)])
            if not has_padding:
                return list(fresh)
            return [lax.select(elements[-1], new, old) for new, old in zip(fresh, totals, strict=True)]

        return list(self.fold([*padded, *masks], step, [jnp.broadcast_to(x, self.shape) for x in initial]))

    def reduce(self, arrays: Sequence[Any], initial: Sequence[Any], combine: Combine) -> Sequence[Any]:
        """As in XLA, windows that amount to a reduction or to a running total are folded as trees."""
        shape, axes = arrays[0].shape, [k for k, size in enumerate(self.sizes) if size > 1]
        padded = {k: amounts for k, amounts in enumerate(self.padding) if any(amounts)}
        spans_axes = all(self.sizes[k] == shape[k] and self.dilation[k] == 1 for k in axes)
        if spans_axes and not padded and all(self.shape[k] == size for k, size in enumerate(shape) if k not in axes):
            return [x.reshape(self.shape) for x in reduce(arrays, initial, combine, axes)]
        if spans_axes and len(axes) == 1 and shape[axes[0]] > _RUN and tuple(self.shape) == shape:
            (axis,), on_arrays = axes, _over_arrays(combine, len(shape))
            forwards, backwards = {axis: (shape[axis] - 1, 0, 0)}, {axis: (0, shape[axis] - 1, 0)}
            if padded in (forwards, backwards):
                join = lambda xs, ys: list(on_arrays(*xs, *ys))
                totals = lax.associative_scan(join, list(arrays), reverse=padded == backwards, axis=axis)
                return join([jnp.broadcast_to(x, shape) for x in initial], totals)
        return self.fold_each(arrays, initial, combine)

    def chosen(self, x: Any, keeps: Callable[[Any, Any], Any], worst: Any, for_scatter: bool) -> Any:
        """Return each window's extreme's flat place in `x`, or a negative one. `keeps(best, next)` is a comparison.

        The details decide ties with `worst`, and what follows a NaN. JAX's scatter pads with `worst`, and starts from
        each window's first element. Its gather starts from `worst`, and skips the padding.
        """
        index = np.int32 if x.size < 2**31 else np.int64
        own = lax.iota(index, x.size).reshape(x.shape)
        padded = [lax.pad(x, worst, self.padding), lax.pad(own, index(_PADDING), self.padding)]

        def step(best: list[Any], fresh: list[Any]) -> list[Any]:
            stays = keeps(best[0], fresh[0])
            stays = stays & (best[1] != _UNSET) if for_scatter else stays | (fresh[1] == _PADDING)
            return [jnp.where(stays, old, new) for old, new in zip(best, fresh, strict=True)]

        return self.fold(padded, step, [jnp.full(self.shape, worst), jnp.full(self.shape, _UNSET, index)])[1]
