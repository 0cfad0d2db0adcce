"""A stable sort of one row, and top_k.

The keys are first turned into integers that are in the same order. Then the *order* is found: for each position of the
result, the index of the element that goes there. The keys [30, 10, 20] have the order [1, 2, 0]. Finally, each row is
gathered by the order.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import tuning
from .factors import indices


def _ordinal(x: Any) -> Any:
    """Return integers of at least 32 bits that are in the same order as x. Floats are in IEEE's total order."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x if x.dtype.itemsize >= 4 else x.astype(np.int32)
    return total_order(x if x.dtype.itemsize >= 4 else x.astype(np.float32))


def total_order(x: Any) -> Any:
    """Return integers that are in the order that IEEE 754 calls total for these floats."""
    bits = lax.bitcast_convert_type(x, np.dtype(f"i{x.dtype.itemsize}"))
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def _sort_keys(x: Any) -> list[Any]:
    """Return the integer keys that sort x. Both zeros are equal, and so are all NaNs, which come last."""
    if jnp.iscomplexobj(x):
        return [*_sort_keys(x.real), *_sort_keys(x.imag)]
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return [_ordinal(x)]
    key = _ordinal(x)
    return [jnp.where(x == 0, 0, jnp.where(x != x, jnp.iinfo(key.dtype).max, key))]


def _is_before(xs: Sequence[Any], ys: Sequence[Any]) -> Any:
    """Compare two lists of keys in lexicographic order, element by element."""
    result = xs[-1] < ys[-1]
    for x, y in zip(xs[-2::-1], ys[-2::-1], strict=True):
        result = (x < y) | ((x == y) & result)
    return result


def _order_by_rank(keys: Sequence[Any]) -> Any:
    """Return the order by comparing all pairs. An element's rank is the number of elements that come before it."""
    index = indices(len(keys[0]))
    # The index is the last key, so equal elements keep their order, and no two ranks are equal.
    ranks = _is_before([x[:, None] for x in (*keys, index)], [*keys, index]).sum(0, dtype=np.int32)
    # This inverts the permutation without a scatter.
    return jnp.where(ranks[:, None] == index, index[:, None], 0).sum(0, dtype=np.int32)


def _order_by_merging(keys: Sequence[Any]) -> Any:
    """Return the order by a bottom-up merge sort, which has no branches.

    Each pass merges pairs of sorted runs of `width` elements. It moves the keys, and the original indices after them.
    """
    n = len(keys[0])

    def elements_at(arrays: list[Any], i: Any) -> list[Any]:
        return [lax.dynamic_index_in_dim(x, i, keepdims=False, allow_negative_indices=False) for x in arrays]

    def merge_runs(level: Any, arrays: list[Any]) -> list[Any]:
        width = np.int32(1) << level

        def next_element(taken: Any, k: Any) -> tuple[Any, list[Any]]:
            """Choose element k of the pass's result, when `taken` elements have come from the left run."""
            start = k & -(2 * width)  # where this pair of runs begins
            taken = jnp.where(k == start, 0, taken)
            j = k + width - taken  # the next element of the right run
            left, right = elements_at(arrays, start + taken), elements_at(arrays, j)
            # The left run wins if the right run is used up, and wins ties, which makes the sort stable.
            is_left = (taken < width) & ((j - start >= 2 * width) | (j >= n) | ~_is_before(right[:-1], left[:-1]))
            return taken + is_left, [jnp.where(is_left, x, y) for x, y in zip(left, right, strict=True)]

        return lax.scan(next_element, np.int32(0), indices(n))[1]

    passes = (n - 1).bit_length()
    return lax.fori_loop(np.int32(0), np.int32(passes), merge_runs, [*keys, indices(n)])[-1]


def _order(keys: Sequence[Any]) -> Any:
    return _order_by_rank(keys) if len(keys[0]) <= tuning.SORT_BY_RANK else _order_by_merging(keys)


def _gather(x: Any, order: Any) -> Any:
    return x.at[order].get(mode="promise_in_bounds", wrap_negative_indices=False)


def sort(*rows: Any, num_keys: int) -> list[Any]:
    """Sort the rows together. The first `num_keys` rows are the keys, with the most significant first."""
    order = _order([key for row in rows[:num_keys] for key in _sort_keys(row)])
    return [_gather(row, order) for row in rows]


def top_k(row: Any, k: int, largest: bool = True) -> list[Any]:
    """Return the k largest or smallest elements, and their indices. A few are found by one pass each, with no sort."""
    key = ~_ordinal(row) if largest else _ordinal(row)
    index = indices(len(row))
    limits = jnp.iinfo(key.dtype)

    def find_next(previous: tuple[Any, Any], _: None) -> tuple[Any, Any]:
        """Find the least pair of a key and an index that comes after the previous pair."""
        remains = _is_before(previous, [key, index])
        least = jnp.where(remains, key, np.array(limits.max, key.dtype)).min()
        position = jnp.where(remains & (key == least), index, len(row)).min()
        return (least, position), position

    if k <= tuning.TOP_K_BY_PASSES and tuning.TOP_K_ROW_RATIO * k <= len(row):
        before_all = np.array(limits.min, key.dtype), np.int32(-1)
        order = lax.scan(find_next, before_all, length=k)[1]
    else:
        order = _order([key])[:k]
    return [_gather(row, order), order]
