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
from .factors import indices, take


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


def _order_by_radix(keys: Sequence[Any]) -> Any:
    """Return the order by a radix sort. Each pass is stable, so the least significant key and digit go first."""
    order = indices(len(keys[0]))
    for k, key in enumerate(reversed(keys)):
        order = _sort_by_digits(_gather(key, order) if k else key, order)
    return order


def _sort_by_digits(key: Any, order: Any) -> Any:
    """Return `order` sorted stably by the key. Only the digits in which the keys can differ take a pass."""
    n, unsigned = len(key), np.dtype(f"u{key.dtype.itemsize}")
    bits = tuning.LONG_DIGIT_BITS if n >= tuning.LONG_SORT else tuning.DIGIT_BITS
    key = lax.bitcast_convert_type(key - key.min(), unsigned)
    largest = key.max()

    def one_pass(state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        shift, key, order = state
        digit = lambda x: ((x >> shift) & unsigned.type(2**bits - 1)).astype(np.int32)
        counts = (
            jnp.zeros(2**bits, np.int32).at[digit(key)].add(1, mode="promise_in_bounds", wrap_negative_indices=False)
        )

        def place(placed: tuple[Any, Any, Any], element: tuple[Any, Any]) -> tuple[Any, None]:
            """Put an element in the next free place for its digit."""
            places, *arrays = placed
            d = digit(element[0])
            position = take(places, d)
            return (
                _put(places, d, position + 1),
                *(_put(x, position, y) for x, y in zip(arrays, element, strict=True)),
            ), None

        empty = jnp.cumsum(counts) - counts, jnp.zeros_like(key), jnp.zeros_like(order)
        (_, key, order), _ = lax.scan(place, empty, (key, order))
        return shift + unsigned.type(bits), key, order

    # A shift by the whole width gives zero.
    return lax.while_loop(lambda state: largest >> state[0] != 0, one_pass, (unsigned.type(0), key, order))[2]


def _put(x: Any, i: Any, value: Any) -> Any:
    return lax.dynamic_update_index_in_dim(x, value, i, 0, allow_negative_indices=False)


def is_short(length: int) -> bool:
    """Return whether rows of this length are sorted without a loop, so that a batch of them can share vectors."""
    return length <= tuning.SORT_BY_RANK


def _order(keys: Sequence[Any]) -> Any:
    return _order_by_rank(keys) if is_short(len(keys[0])) else _order_by_radix(keys)


def _gather(x: Any, order: Any) -> Any:
    return x.at[order].get(mode="promise_in_bounds", wrap_negative_indices=False)


def sort(*rows: Any, num_keys: int) -> list[Any]:
    """Sort the rows together. The first `num_keys` rows are the keys, with the most significant first."""
    order = _order([key for row in rows[:num_keys] for key in _sort_keys(row)])
    return [_gather(row, order) for row in rows]


def top_k(row: Any, k: int, largest: bool = True) -> list[Any]:
    """Return the k largest or smallest elements, and their indices."""
    order = _least(~_ordinal(row) if largest else _ordinal(row), k)
    return [_gather(row, order), order]


def _least(key: Any, k: int) -> Any:
    """Return the indices of the k least keys, in order. Of equal keys, the first comes first."""
    for size in tuning.TOP_K_CHUNKS:
        if len(key) >= tuning.TOP_K_ROW_RATIO * size * k:
            return _least_in_chunks(key, k, size)
    if k <= tuning.TOP_K_BY_PASSES and tuning.TOP_K_ROW_RATIO * k <= len(key):
        return _least_by_passes(key, k)
    return _order([key])[:k]


def _least_in_chunks(key: Any, k: int, size: int) -> Any:
    """Cut a long row into chunks, and search only the k chunks with the least minima. No other can have a result."""
    padding = -len(key) % size
    chunks = lax.pad(key, np.array(jnp.iinfo(key.dtype).max, key.dtype), [(0, padding, 0)]).reshape(-1, size)
    best = _least(chunks.min(1), k)
    best = _gather(best, _order([best]))  # They keep their order in the row, which decides between equal keys.
    found = _least(_gather(chunks, best).ravel(), k)
    return _gather(best, lax.div(found, np.int32(size))) * size + lax.rem(found, np.int32(size))


def _least_by_passes(key: Any, k: int) -> Any:
    index, limits = indices(len(key)), jnp.iinfo(key.dtype)

    def find_next(previous: tuple[Any, Any], _: None) -> tuple[Any, Any]:
        """Find the least pair of a key and an index that comes after the previous pair."""
        remains = _is_before(previous, [key, index])
        least = jnp.where(remains, key, np.array(limits.max, key.dtype)).min()
        position = jnp.where(remains & (key == least), index, len(key)).min()
        return (least, position), position

    return lax.scan(find_next, (np.array(limits.min, key.dtype), np.int32(-1)), length=k)[1]
