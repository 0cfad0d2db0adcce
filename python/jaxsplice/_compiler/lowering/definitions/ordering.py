"""Sorting one row. Keys are first made integers in the same order, and equal ones keep theirs."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import tuning
from .factors import places


def _ordinal(x: Any) -> Any:
    """For floats, the order is IEEE's total one."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x if x.dtype.itemsize >= 4 else x.astype(np.int32)
    return total_order(x if x.dtype.itemsize >= 4 else x.astype(np.float32))


def total_order(x: Any) -> Any:
    """Return integers that are in the order that IEEE 754 calls total for these floats."""
    bits = lax.bitcast_convert_type(x, np.dtype(f"i{x.dtype.itemsize}"))
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def _sort_keys(x: Any) -> list[Any]:
    """In a sort, all zeros are equal, and so are all NaNs, which come last."""
    if jnp.iscomplexobj(x):
        return [*_sort_keys(x.real), *_sort_keys(x.imag)]
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return [_ordinal(x)]
    key = _ordinal(x)
    return [jnp.where(x == 0, 0, jnp.where(x != x, jnp.iinfo(key.dtype).max, key))]


def _is_before(xs: Sequence[Any], ys: Sequence[Any]) -> Any:
    result = xs[-1] < ys[-1]
    for x, y in zip(xs[-2::-1], ys[-2::-1], strict=True):
        result = (x < y) | ((x == y) & result)
    return result


def _by_rank(keys: Sequence[Any]) -> Any:
    own = places(len(keys[0]))
    ranks = _is_before([x[:, None] for x in (*keys, own)], [*keys, own]).sum(0, dtype=np.int32)
    return jnp.where(ranks[:, None] == own, own[:, None], 0).sum(0, dtype=np.int32)


def _by_merging(keys: Sequence[Any]) -> Any:
    """Each pass merges runs of twice the length, without a branch."""
    n = len(keys[0])
    at = lambda arrays, i: [
        lax.dynamic_index_in_dim(x, i, keepdims=False, allow_negative_indices=False) for x in arrays
    ]

    def merge(level: Any, arrays: list[Any]) -> list[Any]:
        width = np.int32(1) << level

        def take(i: Any, k: Any) -> tuple[Any, list[Any]]:
            """So many have been taken from the first run."""
            start = k & -(2 * width)
            i = jnp.where(k == start, 0, i)
            j = k + width - i
            left, right = at(arrays, start + i), at(arrays, j)
            is_left = (i < width) & ((j - start >= 2 * width) | (j >= n) | ~_is_before(right[:-1], left[:-1]))
            return i + is_left, [jnp.where(is_left, x, y) for x, y in zip(left, right, strict=True)]

        return lax.scan(take, np.int32(0), places(n))[1]

    return lax.fori_loop(np.int32(0), np.int32((n - 1).bit_length()), merge, [*keys, places(n)])[-1]


def _order(keys: Sequence[Any]) -> Any:
    return _by_rank(keys) if len(keys[0]) <= tuning.SORT_BY_RANK else _by_merging(keys)


def _taken(x: Any, order: Any) -> Any:
    return x.at[order].get(mode="promise_in_bounds", wrap_negative_indices=False)


def sort(*rows: Any, num_keys: int) -> list[Any]:
    order = _order([key for row in rows[:num_keys] for key in _sort_keys(row)])
    return [_taken(row, order) for row in rows]


def top_k(row: Any, k: int, largest: bool = True) -> list[Any]:
    key = ~_ordinal(row) if largest else _ordinal(row)
    own, limit = places(len(row)), np.array(jnp.iinfo(key.dtype).max, key.dtype)

    def following(last: tuple[Any, Any], _: None) -> tuple[Any, Any]:
        is_left = _is_before(last, [key, own])
        least = jnp.where(is_left, key, limit).min()
        place = jnp.where(is_left & (key == least), own, len(row)).min()
        return (least, place), place

    if k <= tuning.TOP_K_BY_PASSES and 4 * k <= len(row):
        order = lax.scan(following, (np.array(jnp.iinfo(key.dtype).min, key.dtype), np.int32(-1)), length=k)[1]
    else:
        order = _order([key])[:k]
    return [_taken(row, order), order]
