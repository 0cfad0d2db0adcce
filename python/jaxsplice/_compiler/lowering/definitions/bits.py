"""The Threefry and Philox generators of random bits, as Salmon and others published them in 2011.

Each generator hashes a key and a counter into a few 32-bit words. The words are laid out in the result as XLA lays them
out, so that a program gets the same random numbers with and without jaxsplice.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

_WORD = np.uint32
_THREEFRY_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_THREEFRY_PARITY = _WORD(0x1BD11BDA)
_PHILOX_FACTORS = _WORD(0xD2511F53), _WORD(0xCD9E8D57)
_PHILOX_KEY_STEPS = _WORD(0x9E3779B9), _WORD(0xBB67AE85)


def _philox(key: Sequence[Any], x: Sequence[Any]) -> Sequence[Any]:
    """Return the four words of Philox-4x32-10, for a key of two words and a counter of four."""

    def high(a: Any, b: Any) -> Any:
        return ((a.astype(np.uint64) * np.uint64(b)) >> 32).astype(_WORD)

    first, second = _PHILOX_FACTORS
    for _ in range(10):
        x = high(x[2], second) ^ x[1] ^ key[0], x[2] * second, high(x[0], first) ^ x[3] ^ key[1], x[0] * first
        key = key[0] + _PHILOX_KEY_STEPS[0], key[1] + _PHILOX_KEY_STEPS[1]
    return x


def threefry(key0: Any, key1: Any, x: Any, y: Any) -> tuple[Any, Any]:
    """Return the two words of Threefry-2x32-20 for the counter (x, y).

    It uses only Python's operators, so the words may be JAX arrays or the IR's Terms.
    """
    keys = key0, key1, key0 ^ key1 ^ _THREEFRY_PARITY
    x, y = x + keys[0], y + keys[1]
    for k in range(1, 6):
        for distance in _THREEFRY_ROTATIONS[(k - 1) % 2]:
            x = x + y
            y = ((y << _WORD(distance)) | (y >> _WORD(32 - distance))) ^ x
        x, y = x + keys[k % 3], y + (keys[(k + 1) % 3] + _WORD(k))
    return x, y


def _words(x: Any) -> list[Any]:
    """Return the low and the high word of 64-bit integers."""
    return [x.astype(_WORD), (x >> 32).astype(_WORD)]


def _joined(low: Any, high: Any) -> Any:
    return low.astype(np.uint64) | (high.astype(np.uint64) << 32)


def _philox_bits(key: Any, counter: Any, shape: Sequence[int], is_wide: bool) -> tuple[int, Any]:
    """Return how many counters were used, and an array of random bits: 64 for each element if `is_wide`, or else 32."""
    elements_per_counter = 2 if is_wide else 4
    count = -(-math.prod(shape) // elements_per_counter)
    low = counter + lax.iota(np.uint64, count)
    # Philox's counter has 128 bits. Its high half is the key, plus the carry out of the low half.
    words = _philox(_words(key), [*_words(low), *_words(key + (low < counter))])
    columns = [_joined(*words[:2]), _joined(*words[2:])] if is_wide else words
    return count, jnp.stack(columns, 1).ravel()[: math.prod(shape)].reshape(shape)


def _threefry_bits(key: Any, counter: Any, shape: Sequence[int], is_wide: bool) -> tuple[int, Any]:
    """Return what `_philox_bits` does, but from Threefry.

    A counter gives one wide element, or two narrow ones. Those two are neighbours along the first axis of even length,
    or else along the longest axis.
    """
    sizes = list(shape) or [1]
    axis = next((k for k, size in enumerate(sizes) if size % 2 == 0), int(np.argmax(sizes)))
    counter_shape = sizes if is_wide else [*sizes[:axis], -(-sizes[axis] // 2), *sizes[axis + 1 :]]
    counters = (counter + lax.iota(np.uint64, math.prod(counter_shape))).reshape(counter_shape)
    words = threefry(*_words(key), *_words(counters))
    if is_wide:
        return counters.size, _joined(*words).reshape(shape)
    paired = lax.collapse(jnp.stack(words, axis + 1), axis, axis + 2)
    return counters.size, lax.slice_in_dim(paired, 0, sizes[axis], axis=axis).reshape(shape)


def rng_bit_generator(state: Any, shape: Sequence[int], dtype: Any, is_threefry: bool) -> list[Any]:
    """Return the next state and an array of random bits. It must be traced with 64-bit types enabled.

    The state is a key and a counter, as two 64-bit integers or as four words.
    """
    key, counter = state if state.dtype == np.uint64 else _joined(state[::2], state[1::2])
    generate = _threefry_bits if is_threefry else _philox_bits
    count, values = generate(key, counter, shape, is_wide=dtype == np.uint64)
    counter = counter + np.uint64(count)
    next_state = [key, counter] if state.dtype == np.uint64 else [*_words(key), *_words(counter)]
    return [jnp.stack(next_state), values.astype(dtype)]
