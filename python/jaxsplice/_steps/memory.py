"""Defines the memory that steps work on: variables, and contiguous views of them."""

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
    """An array of a program: an argument, scratch, or if it has `data`, a constant. Errors call it by its `label`."""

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
    """Return the shape and the dtype of `spec`. If no variable can have them, raise an error that calls it `what`."""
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
    """Return all of a new scratch variable that has the shape and the dtype of `like`."""
    return Var(tuple(like.shape), like.dtype).whole


class View(NamedTuple):
    """A contiguous range of a variable's bytes, seen as an array of any shape and dtype."""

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
        """Return the view's elements. Its variable must be a constant."""
        assert self.var.data is not None
        return np.frombuffer(self.var.data, self.dtype, math.prod(self.shape), self.offset).reshape(self.shape)

    def overlaps(self, other: View) -> bool:
        end = min(self.offset + self.nbytes, other.offset + other.nbytes)
        return self.var is other.var and max(self.offset, other.offset) < end

    def select(self, key: Any) -> View:
        """Return `self[key]`, for a key of static ints, slices and an ellipsis. The result must be contiguous."""
        items = list(key) if isinstance(key, tuple) else [key]
        # The ellipsis, or else the end of the key, stands for all the axes that the key does not mention.
        ellipsis = next((k for k, item in enumerate(items) if item is Ellipsis), len(items))
        before, after = items[:ellipsis], items[ellipsis + 1 :]
        items = before + [slice(None)] * (len(self.shape) - len(before) - len(after)) + after
        if len(items) != len(self.shape):
            raise IndexError(f"{key!r} has too many indices for a buffer of {self}")
        spans = [_span(item, size, axis) for axis, (item, size) in enumerate(zip(items, self.shape, strict=True))]
        lengths = [span.length for span in spans]
        is_empty = 0 in lengths
        # The selection is contiguous if, after the first axis of which it takes several elements, it takes everything.
        first = next((axis for axis, length in enumerate(lengths) if length != 1), len(lengths))
        if not is_empty and lengths[first + 1 :] != list(self.shape[first + 1 :]):
            raise ValueError(
                f"the slice {key!r} of a buffer of {self} is not contiguous. Slice leading axes only, or index "
                "inside call_jax"
            )
        shape = tuple(span.length for span in spans if span.keeps_axis)
        if is_empty:  # Its start may be past the end of the variable.
            return self._replace(shape=shape)
        start = sum(span.start * math.prod(self.shape[axis + 1 :]) for axis, span in enumerate(spans))
        return self._replace(offset=self.offset + start * self.dtype.itemsize, shape=shape)

    def reshape(self, shape: Sequence[int]) -> View:
        """Return the same elements in another shape. As in NumPy, one size may be -1."""
        sizes = list(map(operator.index, shape))
        size = math.prod(self.shape)
        if sizes.count(-1) == 1 and 0 not in sizes:
            sizes[sizes.index(-1)] = size // -math.prod(sizes)
        if math.prod(sizes) != size or min(sizes, default=0) < 0 or len(sizes) > MAX_RANK:
            raise ValueError(f"cannot reshape a buffer of {self} to {tuple(shape)}")
        return self._replace(shape=tuple(sizes))

    def bitcast(self, dtype: np.dtype) -> View:
        """Return the same bytes as another dtype. As for JAX's refs, the last axis but one absorbs a new width."""
        shape = list(self.shape)
        axis = max(len(shape) - 2, 0)
        if dtype not in NUMBERS:
            raise TypeError(f"a buffer cannot hold the dtype {dtype}")
        if dtype.itemsize != self.dtype.itemsize:
            shape = shape or [1]
            shape[axis], remainder = divmod(shape[axis] * self.dtype.itemsize, dtype.itemsize)
            if remainder or self.offset % dtype.itemsize:
                raise ValueError(
                    f"cannot bitcast a buffer of {self} at byte {self.offset} to {dtype}: axis {axis} and the "
                    f"offset must both come to multiples of {dtype.itemsize} bytes. Reshape or slice it first"
                )
        return self._replace(shape=tuple(shape), dtype=dtype)

    def transform(self, transform: Any) -> View:
        """Apply one of the transforms that make up JAX's view of a ref: an indexer, a reshape or a bitcast."""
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


class _Span(NamedTuple):
    start: int
    length: int
    keeps_axis: bool  # An int drops its axis, and a slice keeps it.


def _span(item: Any, size: int, axis: int) -> _Span:
    """Return the elements that an int or a slice picks along one axis. Unlike in Python, a slice is not cut to fit."""

    def wrapped(value: Any) -> int:
        index = _static(value)
        return index + size if index < 0 else index

    if isinstance(item, slice):
        start = 0 if item.start is None else wrapped(item.start)
        stop = size if item.stop is None else wrapped(item.stop)
        step = 1 if item.step is None else item.step
    elif isinstance(item, _compat.Slice):
        start = wrapped(item.start)
        stop = start + _static(item.size)
        step = item.stride
    else:
        if not 0 <= wrapped(item) < size:
            raise IndexError(f"the index {item} is out of bounds for axis {axis}, of size {size}")
        return _Span(wrapped(item), 1, keeps_axis=False)
    if _static(step) != 1:
        raise ValueError(f"a slice of a buffer must be contiguous, with stride 1, but has stride {step}")
    if not 0 <= start <= stop <= size:
        raise ValueError(f"the slice {start}:{stop} is out of bounds for axis {axis}, of size {size}")
    return _Span(start, stop - start, keeps_axis=True)
