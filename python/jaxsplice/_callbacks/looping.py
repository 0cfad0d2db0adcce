"""Calls a host_op's function for each element of its batch, or for parts of it, perhaps on several threads."""

import itertools
import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from . import environment, results
from .convention import Convention

Shape = tuple[int, ...]
_PARTS_PER_THREAD = 4  # which evens out uneven work


class Elements:
    """What a function of one element returns for each of a batch."""

    def __init__(self, fn: Callable[..., Any], convention: Convention, *arrays: np.ndarray) -> None:
        self._convention = convention
        self._batch, cores = _split_shapes(convention, arrays)
        whole = [np.broadcast_to(x, self._batch + core) for x, core in zip(arrays, cores, strict=True)]
        indices = list(np.ndindex(self._batch))
        # As without a loop, the function may write to its arguments, and later to what it has returned.
        call = lambda index: _copied(fn(*(_copied(x[index]) for x in whole)))
        parts = _map(convention, lambda part: list(map(call, indices[part])), _parts(convention, len(indices)))
        self._returned = list(itertools.chain.from_iterable(parts))

    def conform(self, name: str, shapes: Sequence[Shape]) -> list[np.ndarray]:
        convention, leaves = self._convention, self._convention.result_leaves
        if not self._returned:
            return [np.empty(shape, leaf.host_dtype) for shape, leaf in zip(shapes, leaves, strict=True)]
        cores = [shape[len(self._batch) :] for shape in shapes]
        try:
            columns = [self._returned] if len(leaves) == 1 else list(zip(*self._returned, strict=True))
            stacked = [_stack(column, leaf.host_dtype) for column, leaf in zip(columns, leaves, strict=True)]
            is_regular = [x.shape[1:] for x in stacked] == cores and all(x.dtype != object for x in stacked)
        except (TypeError, ValueError):
            is_regular = False
        if not is_regular:  # one by one, which names what is wrong
            rows = [results.conform(name, row, convention, cores) for row in self._returned]
            stacked = list(map(np.stack, zip(*rows, strict=True)))
        arrays = (x.reshape(shape) for x, shape in zip(stacked, shapes, strict=True))
        return results.conform(name, convention.results.unflatten(arrays), convention, shapes)


class Parts:
    """What a function that broadcasts returns for each part of a batch's longest axis."""

    def __init__(self, fn: Callable[..., Any], convention: Convention, *arrays: np.ndarray) -> None:
        self._convention = convention
        batch, cores = _split_shapes(convention, arrays)
        self._axis = int(np.argmax(batch)) if math.prod(batch) > 1 else None
        if self._axis is None:
            self._returned = [fn(*arrays)]
            return
        axes = [self._axis - len(batch) - len(core) for core in cores]

        def cut(x: np.ndarray, axis: int, part: slice) -> np.ndarray:
            is_shared = x.ndim < -axis or x.shape[axis] == 1
            return x.copy() if is_shared else x.take(np.arange(part.start, part.stop), axis)

        self._parts = _parts(convention, batch[self._axis])
        call = lambda part: _copied(fn(*(cut(x, axis, part) for x, axis in zip(arrays, axes, strict=True))))
        self._returned = _map(convention, call, self._parts)

    def conform(self, name: str, shapes: Sequence[Shape]) -> list[np.ndarray]:
        if (axis := self._axis) is None:
            return results.conform(name, self._returned[0], self._convention, shapes)
        pieces = []
        for part, returned in zip(self._parts, self._returned, strict=True):
            own = [(*shape[:axis], part.stop - part.start, *shape[axis + 1 :]) for shape in shapes]
            pieces.append(results.conform(name, returned, self._convention, own))
        return [np.concatenate(column, axis) for column in zip(*pieces, strict=True)]


def _split_shapes(convention: Convention, arrays: Sequence[np.ndarray]) -> tuple[Shape, list[Shape]]:
    """The batch's shape, and each operand's core."""
    assert convention.loop is not None
    cuts = [(x.shape, x.ndim - rank) for x, rank in zip(arrays, convention.loop.ranks, strict=True)]
    return np.broadcast_shapes(*(shape[:cut] for shape, cut in cuts)), [shape[cut:] for shape, cut in cuts]


def _copied(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_copied, value))
    return value.copy() if isinstance(value, np.ndarray) else value


def _stack(values: Sequence[Any], dtype: np.dtype) -> np.ndarray:
    """Python's numbers widen as they do in Python, so that `return 0` serves for a float."""
    stacked = np.array(values)
    if jnp.issubdtype(dtype, jnp.inexact) and all(type(value) in (int, float) for value in values):
        return stacked.astype(complex if dtype.kind == "c" else float)
    return stacked


def _threads(convention: Convention) -> int:
    return len(os.sched_getaffinity(0)) if convention.loop and convention.loop.threads else 1


def _parts(convention: Convention, length: int) -> list[slice]:
    count = max(min(length, _threads(convention) * _PARTS_PER_THREAD), 1)
    return [slice(length * k // count, length * (k + 1) // count) for k in range(count)]


def _map(convention: Convention, function: Callable[[slice], Any], parts: Sequence[slice]) -> list[Any]:
    if _threads(convention) == 1 or len(parts) == 1:
        return list(map(function, parts))

    def as_a_callback(part: slice) -> Any:
        with environment.host_device(), jax.enable_x64(convention.x64):
            return function(part)

    # A pool of its own, since the function may call another such operation.
    with ThreadPoolExecutor(_threads(convention)) as pool:
        return list(pool.map(as_a_callback, parts))
