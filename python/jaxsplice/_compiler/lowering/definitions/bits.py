"""The generators of random bits, as Salmon and others published them in 2011, in the layouts that XLA uses."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

_WORD = np.uint32
_THREEFRY_ROTATIONS, _THREEFRY_PARITY = ((13, 15, 26, 6), (17, 29, 16, 24)), _WORD(0x1BD11BDA)
_PHILOX_FACTORS, _PHILOX_STEPS = (_WORD(0xD2511F53), _WORD(0xCD9E8D57)), (_WORD(0x9E3779B9), _WORD(0xBB67AE85))


def _philox(key: Sequence[Any], x: Sequence[Any]) -> Sequence[Any]:
    high = lambda a, b: ((a.astype(np.uint64) * np.uint64(b)) >> 32).astype(_WORD)
    for _ in range(10):
        first, second = _PHILOX_FACTORS
        x = high(x[2], second) ^ x[1] ^ key[0], x[2] * second, high(x[0], first) ^ x[3] ^ key[1], x[0] * first
        key = key[0] + _PHILOX_STEPS[0], key[1] + _PHILOX_STEPS[1]
    return x


def threefry(key0: Any, key1: Any, x: Any, y: Any) -> tuple[Any, Any]:
    """It takes anything with Python's operators."""
    keys = key0, key1, key0 ^ key1 ^ _THREEFRY_PARITY
    x, y = x + keys[0], y + keys[1]
    for k in range(1, 6):
        for distance in _THREEFRY_ROTATIONS[(k - 1) % 2]:
            x = x + y
            y = ((y << _WORD(distance)) | (y >> _WORD(32 - distance))) ^ x
        x, y = x + keys[k % 3], y + (keys[(k + 1) % 3] + _WORD(k))
    return x, y


def _words(x: Any) -> list[Any]:
    return [x.astype(_WORD), (x >> 32).astype(_WORD)]


def _joined(low: Any, high: Any) -> Any:
    return low.astype(np.uint64) | (high.astype(np.uint64) << 32)


def _philox_bits(key: Any, counter: Any, shape: Sequence[int], is_wide: bool) -> tuple[int, Any]:
    count = -(-math.prod(shape) // (2 if is_wide else 4))
    low = counter + lax.iota(np.uint64, count)
    words = _philox(_words(key), [*_words(low), *_words(key + (low < counter))])
    columns = [_joined(*words[:2]), _joined(*words[2:])] if is_wide else words
    return count, jnp.stack(columns, 1).ravel()[: math.prod(shape)].reshape(shape)


def _threefry_bits(key: Any, counter: Any, shape: Sequence[int], is_wide: bool) -> tuple[int, Any]:
    """The two words of one counter are neighbours along the first even axis, or else along the longest."""
    sizes = list(shape) or [1]
    axis = next((k for k, size in enumerate(sizes) if size % 2 == 0), int(np.argmax(sizes)))
    halved = sizes if is_wide else [*sizes[:axis], -(-sizes[axis] // 2), *sizes[axis + 1 :]]
    counters = (counter + lax.iota(np.uint64, math.prod(halved))).reshape(halved)
    words = threefry(*_words(key), *_words(counters))
    if is_wide:
        return counters.size, _joined(*words).reshape(shape)
    paired = lax.collapse(jnp.stack(words, axis + 1), axis, axis + 2)
    return counters.size, lax.slice_in_dim(paired, 0, sizes[axis], axis=axis).reshape(shape)


def rng_bit_generator(state: Any, shape: Sequence[int], dtype: Any, is_threefry: bool) -> list[Any]:
    """It needs 64-bit types."""
    key, counter = state if state.dtype == np.uint64 else _joined(state[::2], state[1::2])
    used, values = (_threefry_bits if is_threefry else _philox_bits)(key, counter, shape, dtype == np.uint64)
    after = [key, counter + np.uint64(used)]
    words = after if state.dtype == np.uint64 else [*_words(after[0]), *_words(after[1])]
    return [jnp.stack(words), values.astype(dtype)]
