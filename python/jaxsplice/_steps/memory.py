"""The memory that steps work on: variables, and contiguous views of them."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from .. import _compat
from .._module.dtypes import NUMBERS
from .._module.records import MAX_RANK

ALWAYS_FRESH = 2**31  # the `loops` of a variable that is filled anew before each use
ATTRIBUTE = "an attribute"  # the label of a constant that must stay in the module


@dataclass(frozen=True, eq=False)
class Var:
    """An argument, scratch, or with `data`, a constant."""

    shape: tuple[int, ...]
    dtype: np.dtype
    label: str = "a temporary"
    writable: bool = True
    loops: int = ALWAYS_FRESH  # how many loops it was made inside; it keeps its value across trips of any other
    data: bytes | None = field(default=None, repr=False)

    @property
    def whole(self) -> View:
        return View(self, 0, self.shape, self.dtype)


def array_type(what: str, spec: Any) -> tuple[tuple[int, ...], np.dtype]:
    if not (hasattr(spec, "shape") and hasattr(spec, "dtype")):
        raise TypeError(f"{what} needs a shape and a dtype, as jax.ShapeDtypeStruct has, but is {spec!r}")
    if not isinstance(spec.dtype, np.dtype) or spec.dtype not in NUMBERS:
        remedy = "Pass jax.random.key_data of it" if "key" in str(spec.dtype) else "Convert or bitcast it"
        raise TypeError(f"{what} has the dtype {spec.dtype}, which a buffer cannot hold. {remedy}")
    if not all(isinstance(size, int | np.integer) and size >= 0 for size in spec.shape) or len(spec.shape) > MAX_RANK:
        raise ValueError(f"{what} has the shape {spec.shape}, but needs fixed sizes, and at most {MAX_RANK} dimensions")
    return tuple(map(int, spec.shape)), spec.dtype


def argument(label: str, x: Any) -> Var:
    """Return the variable for an argument: a ref, an array, or something that has a shape and a dtype."""
    try:
        aval = jax.typeof(x)
    except TypeError:
        if not (hasattr(x, "shape") and hasattr(x, "dtype")):
            raise TypeError(f"{label} must be a ref or an array, but got {type(x).__name__}") from None
        aval = x
    return Var(*array_type(label, aval), label, writable=_compat.is_ref(x) or _compat.is_ref_aval(aval), loops=0)


def constant(value: np.ndarray) -> View:
    return Var(value.shape, value.dtype, "a constant", writable=False, data=value.tobytes()).whole


def temporary(like: Any) -> View:
    return Var(tuple(like.shape), like.dtype).whole


class View(NamedTuple):
    var: Var
    offset: int  # in bytes
    shape: tuple[int, ...]
    dtype: np.dtype

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def contents(self) -> np.ndarray:
        """The elements of a view of a constant."""
        assert self.var.data is not None
        return np.frombuffer(self.var.data, self.dtype, math.prod(self.shape), self.offset).reshape(self.shape)

    def overlaps(self, other: View) -> bool:
        end = min(self.offset + self.nbytes, other.offset + other.nbytes)
        return self.var is other.var and max(self.offset, other.offset) < end

    def select(self, key: Any) -> View:
        items = list(key) if isinstance(key, tuple) else [key]
        dots = next((k for k, item in enumerate(items) if item is Ellipsis), len(items))
        items[dots : dots + 1] = [slice(None)] * (len(self.shape) - len(items) + (dots < len(items)))
        if len(items) != len(self.shape):
            raise IndexError(f"{key!r} has too many indices for a buffer of {self}")
        spans = [_span(item, size, axis) for axis, (item, size) in enumerate(zip(items, self.shape, strict=True))]
        counts = [count for _, count, _ in spans]
        first = next((axis for axis, count in enumerate(counts) if count != 1), len(counts))
        if 0 not in counts and counts[first + 1 :] != list(self.shape[first + 1 :]):
            raise ValueError(
                f"the slice {key!r} of a buffer of {self} is not contiguous. Slice leading axes only, or index "
                "inside call_jax"
            )
        start = sum(begin * math.prod(self.shape[axis + 1 :]) for axis, (begin, _, _) in enumerate(spans))
        shape = tuple(count for _, count, kept in spans if kept)
        return self._replace(offset=self.offset + start * self.dtype.itemsize * (0 not in counts), shape=shape)

    def reshape(self, shape: Sequence[int]) -> View:
        sizes, size = list(map(operator.index, shape)), math.prod(self.shape)
        if sizes.count(-1) == 1 and 0 not in sizes:
            sizes[sizes.index(-1)] = size // -math.prod(sizes)
        if math.prod(sizes) != size or min(sizes, default=0) < 0 or len(sizes) > MAX_RANK:
            raise ValueError(f"cannot reshape a buffer of {self} to {tuple(shape)}")
        return self._replace(shape=tuple(sizes))

    def bitcast(self, dtype: np.dtype) -> View:
        """As for JAX's refs, the last axis but one takes up any change of width."""
        shape, axis = list(self.shape), max(len(self.shape) - 2, 0)
        if dtype not in NUMBERS:
            raise TypeError(f"a buffer cannot hold the dtype {dtype}")
        if dtype.itemsize != self.dtype.itemsize:
            shape = shape or [1]
            shape[axis], rest = divmod(shape[axis] * self.dtype.itemsize, dtype.itemsize)
            if rest or self.offset % dtype.itemsize:
                raise ValueError(
                    f"cannot bitcast a buffer of {self} at byte {self.offset} to {dtype}: axis {axis} and the "
                    f"offset must both come to multiples of {dtype.itemsize} bytes. Reshape or slice it first"
                )
        return self._replace(shape=tuple(shape), dtype=dtype)

    def transform(self, transform: Any) -> View:
        """By a step of one of JAX's views of a ref."""
        if isinstance(transform, _compat.Indexer):
            return self.select(tuple(transform.indices))
        if isinstance(transform, _compat.Reshape):
            return self.reshape(transform.shape)
        if isinstance(transform, _compat.Bitcast):
            return self.bitcast(np.dtype(transform.dtype))
        raise TypeError(f"a program takes slices, reshapes and bitcasts of a ref, but not a {type(transform).__name__}")


def _static(value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise ValueError(
            f"an index into a buffer must be an int that is known while tracing, but got {type(value).__name__}. "
            "For any other, index inside call_jax"
        ) from None


def _span(item: Any, size: int, axis: int) -> tuple[int, int, bool]:
    """The start, the length, and whether the axis stays. Unlike in Python, a slice is not cut to fit."""
    wrapped = lambda value: _static(value) + size * (_static(value) < 0)
    if isinstance(item, slice):
        start, stop = (
            0 if item.start is None else wrapped(item.start),
            size if item.stop is None else wrapped(item.stop),
        )
        step = 1 if item.step is None else item.step
    elif isinstance(item, _compat.Slice):
        start, step = wrapped(item.start), item.stride
        stop = start + _static(item.size)
    else:
        if not 0 <= wrapped(item) < size:
            raise IndexError(f"the index {item} is out of bounds for axis {axis}, of size {size}")
        return wrapped(item), 1, False
    if _static(step) != 1:
        raise ValueError(f"a slice of a buffer must be contiguous, with stride 1, but has stride {step}")
    if not 0 <= start <= stop <= size:
        raise ValueError(f"the slice {start}:{stop} is out of bounds for axis {axis}, of size {size}")
    return start, stop - start, True
