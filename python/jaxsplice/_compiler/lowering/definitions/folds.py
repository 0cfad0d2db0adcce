"""Reductions by any function, over axes or windows, and the derivatives of a window's extreme."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Combine = Callable[..., Sequence[Any]]  # takes the scalars so far, and then the next ones


def _over_arrays(combine: Combine, rank: int) -> Combine:
    for _ in range(rank):
        combine = jax.vmap(combine)
    return combine


def reduce(arrays: Sequence[Any], initial: Sequence[Any], combine: Combine, axes: Sequence[int]) -> Sequence[Any]:
    shape = [size for k, size in enumerate(arrays[0].shape) if k not in axes]
    count = math.prod(arrays[0].shape[k] for k in axes)
    rows = [jnp.moveaxis(x, sorted(axes), range(len(axes))).reshape(count, *shape) for x in arrays]
    step = lambda totals, row: (list(_over_arrays(combine, len(shape))(*totals, *row)), None)
    return lax.scan(step, [jnp.broadcast_to(x, shape) for x in initial], rows)[0]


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
            further = lambda k, state: along([*corner, k * self.dilation[axis]], state)
            return lax.fori_loop(np.int32(0), np.int32(self.sizes[axis]), further, state)

        return along([], state)

    def reduce(self, arrays: Sequence[Any], initial: Sequence[Any], combine: Combine) -> Sequence[Any]:
        padded = [lax.pad(x, value, self.padding) for x, value in zip(arrays, initial, strict=True)]
        step = lambda totals, elements: list(_over_arrays(combine, len(self.shape))(*totals, *elements))
        return self.fold(padded, step, [jnp.broadcast_to(x, self.shape) for x in initial])  # type: ignore[no-any-return]

    def chosen(self, x: Any, keeps: Callable[[Any, Any], Any]) -> Any:
        """The flat place in `x` of each window's extreme, or -1. `keeps(best, next)` is a comparison."""
        index = np.int32 if x.size < 2**31 else np.int64
        own = lax.iota(index, x.size).reshape(x.shape)
        padded = [lax.pad(x, np.zeros((), x.dtype), self.padding), lax.pad(own, index(-1), self.padding)]

        def step(best: list[Any], fresh: list[Any]) -> list[Any]:
            stays = (fresh[1] < 0) | ((best[1] >= 0) & keeps(best[0], fresh[0]))
            return [jnp.where(stays, old, new) for old, new in zip(best, fresh, strict=True)]

        return self.fold(padded, step, [jnp.zeros(self.shape, x.dtype), jnp.full(self.shape, -1, index)])[1]
