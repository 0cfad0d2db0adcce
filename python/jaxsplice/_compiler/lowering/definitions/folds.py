"""Reductions by an arbitrary function, over axes or over windows, and the search for each window's extreme.

The user's function may round, or may not be associative, so the result depends on the order of the fold. These
definitions follow the order that XLA uses on a CPU.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .... import _compat

# A Combine takes a scalar total for each array, and then each array's next element. It returns the new totals.
Combine = Callable[..., Sequence[Any]]
_RUN = 32  # XLA folds runs of this many elements along each axis in order.
_LIBRARY_SUM = 4096  # From this many elements on, XLA gives a sum of floats to a library.
_PADDING, _UNSET = -1, -2  # These stand for the index of an element of the padding, and for no choice yet.


def _over_arrays(combine: Combine, rank: int) -> Combine:
    """Return a function that applies `combine` elementwise to arrays of this rank."""
    for _ in range(rank):
        combine = jax.vmap(combine)
    return combine


def _reduce(arrays: Sequence[Any], initial: Sequence[Any], combine: Combine, axes: Sequence[int]) -> Sequence[Any]:
    """Fold over axes in XLA's order. A single array is folded as a tree of runs, and several arrays in sequence."""
    if len(arrays) == 1 and arrays[0].size and any(arrays[0].shape[k] > _RUN for k in axes):
        run_totals = Windows.runs(arrays[0].shape, axes)._fold_in_order(arrays, initial, combine)
        return _reduce(run_totals, initial, combine, axes)
    shape = [size for k, size in enumerate(arrays[0].shape) if k not in axes]
    count = math.prod(arrays[0].shape[k] for k in axes)
    if count == 1:  # XLA does not use the initial values then.
        return [x.reshape(shape) for x in arrays]
    rows = [jnp.moveaxis(x, sorted(axes), range(len(axes))).reshape(count, *shape) for x in arrays]
    combine_rows = _over_arrays(combine, len(shape))
    step = lambda totals, row: (list(combine_rows(*totals, *row)), None)
    return lax.scan(step, [jnp.broadcast_to(x, shape) for x in initial], rows)[0]


def reduce_by_jaxpr(arrays: Sequence[Any], initial: Sequence[Any], closed: Any, axes: Sequence[int]) -> Sequence[Any]:
    """Fold over axes with a jaxpr. As in XLA, a large plain sum of floats counts its initial value only once."""
    jaxpr = _compat.open_jaxpr(closed)[0]
    operations = [(_compat.name_of(eqn), set(map(id, eqn.invars))) for eqn in jaxpr.eqns]
    is_sum = len(arrays) == 1 and operations == [("add", set(map(id, jaxpr.invars)))]
    if is_sum and arrays[0].dtype in (np.float32, np.float64) and arrays[0].size >= _LIBRARY_SUM:
        return [initial[0] + lax.reduce_sum(arrays[0], axes)]
    return _reduce(arrays, initial, lambda *xs: _compat.evaluate(closed, xs), axes) if arrays else []


@dataclass(frozen=True)
class Windows:
    """Describes the windows that slide over an array. Each field has one entry for each axis."""

    shape: Sequence[int]  # the number of windows, which is the shape of the result
    sizes: Sequence[int]  # the elements in a window
    strides: Sequence[int]  # the distance from one window to the next
    dilation: Sequence[int]  # the distance from one element of a window to the next
    padding: Sequence[tuple[int, int, int]]  # before, after and between the array's elements, as lax.pad takes it

    @staticmethod
    def of(params: dict[str, Any], shape: Sequence[int]) -> "Windows":
        """Return the windows of an equation that has these parameters, and a result of this shape."""
        ones = [1] * len(shape)
        pairs = zip(params["padding"], params.get("base_dilation", ones), strict=True)
        padding = [(int(low), int(high), int(spread) - 1) for (low, high), spread in pairs]
        sizes = [int(x) for x in params["window_dimensions"]]
        strides = [int(x) for x in params["window_strides"]]
        dilation = [int(x) for x in params.get("window_dilation", ones)]
        return Windows(shape, sizes, strides, dilation, padding)

    @staticmethod
    def runs(shape: Sequence[int], axes: Sequence[int]) -> "Windows":
        """Return windows that cut these axes into runs. The first and the last run of an axis may be short."""
        sizes = [min(size, _RUN) if k in axes else 1 for k, size in enumerate(shape)]
        missing = [-size % run for size, run in zip(shape, sizes, strict=True)]
        counts = [math.ceil(size / run) for size, run in zip(shape, sizes, strict=True)]
        return Windows(counts, sizes, sizes, [1] * len(shape), [(n // 2, n - n // 2, 0) for n in missing])

    def _sweep(self, padded: Sequence[Any], step: Callable[[Any, list[Any]], Any], state: Any) -> Any:
        """Apply `state = step(state, elements)` for each offset within a window, in row-major order.

        For each of the `padded` arrays, `elements` has an array of every window's element at that offset.
        """
        spans = [(size - 1) * stride + 1 for size, stride in zip(self.shape, self.strides, strict=True)]

        def visit(offset: list[Any], state: Any) -> Any:
            """Loop over the axes that `offset` has no index for yet."""
            axis = len(offset)
            if axis == len(self.sizes):
                parts = (lax.dynamic_slice(x, offset, spans, allow_negative_indices=False) for x in padded)
                return step(state, [lax.slice(x, [0] * axis, spans, self.strides) for x in parts])
            if self.sizes[axis] == 1:
                return visit([*offset, np.int32(0)], state)
            trip = lambda k, state: visit([*offset, jnp.int32(k * self.dilation[axis])], state)
            return lax.fori_loop(np.int32(0), np.int32(self.sizes[axis]), trip, state)

        return visit([], state)

    def _fold_in_order(self, arrays: Sequence[Any], initial: Sequence[Any], combine: Combine) -> Sequence[Any]:
        """Fold the elements of each window in order. Padding is skipped, so `initial` counts once."""
        padded = [lax.pad(x, value, self.padding) for x, value in zip(arrays, initial, strict=True)]
        has_padding = any(amount > 0 for amounts in self.padding for amount in amounts)
        if has_padding:  # One more array says which elements are real.
            padded.append(lax.pad(jnp.ones(arrays[0].shape, bool), False, self.padding))

        def step(totals: list[Any], elements: list[Any]) -> list[Any]:
            combined = _over_arrays(combine, len(self.shape))(*totals, *elements[: len(arrays)])
            if not has_padding:
                return list(combined)
            return [lax.select(elements[-1], new, old) for new, old in zip(combined, totals, strict=True)]

        return list(self._sweep(padded, step, [jnp.broadcast_to(x, self.shape) for x in initial]))

    def reduce(self, arrays: Sequence[Any], initial: Sequence[Any], combine: Combine) -> Sequence[Any]:
        """Fold each window. As in XLA, windows that amount to a reduction or to a running total are folded as trees."""
        shape = arrays[0].shape
        axes = [k for k, size in enumerate(self.sizes) if size > 1]
        padding = {k: amounts for k, amounts in enumerate(self.padding) if any(amounts)}
        spans_axes = all(self.sizes[k] == shape[k] and self.dilation[k] == 1 for k in axes)
        if spans_axes and not padding and all(self.shape[k] == size for k, size in enumerate(shape) if k not in axes):
            return [x.reshape(self.shape) for x in _reduce(arrays, initial, combine, axes)]
        if spans_axes and len(axes) == 1 and shape[axes[0]] > _RUN and tuple(self.shape) == shape:
            (axis,) = axes
            # With this padding, window k holds the elements up to k, or the elements from k on.
            forwards, backwards = {axis: (shape[axis] - 1, 0, 0)}, {axis: (0, shape[axis] - 1, 0)}
            if padding in (forwards, backwards):
                combine_arrays = _over_arrays(combine, len(shape))
                join = lambda xs, ys: list(combine_arrays(*xs, *ys))
                totals = lax.associative_scan(join, list(arrays), reverse=padding == backwards, axis=axis)
                return join([jnp.broadcast_to(x, shape) for x in initial], totals)
        return self._fold_in_order(arrays, initial, combine)

    def chosen(self, x: Any, keeps: Callable[[Any, Any], Any], worst: Any, for_scatter: bool) -> Any:
        """Return the flat index in x of each window's extreme, or a negative number if no element of x is chosen.

        `keeps(best, next)` says whether the best element so far stays, and `worst` is the value that is least extreme.
        JAX's two derivatives differ on ties with `worst`, and on what follows a NaN. Its scatter pads with `worst`, and
        starts from each window's first element. Its gather starts from `worst`, and skips the padding.
        """
        dtype = np.int32 if x.size < 2**31 else np.int64
        flat_indices = lax.iota(dtype, x.size).reshape(x.shape)
        padded = [lax.pad(x, worst, self.padding), lax.pad(flat_indices, dtype(_PADDING), self.padding)]

        def step(best: list[Any], candidate: list[Any]) -> list[Any]:
            (best_value, best_index), (value, index) = best, candidate
            stays = keeps(best_value, value)
            stays = stays & (best_index != _UNSET) if for_scatter else stays | (index == _PADDING)
            return [jnp.where(stays, old, new) for old, new in zip(best, candidate, strict=True)]

        return self._sweep(padded, step, [jnp.full(self.shape, worst), jnp.full(self.shape, _UNSET, dtype)])[1]
