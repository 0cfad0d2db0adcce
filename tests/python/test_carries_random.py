"""Random steps that compute two arrays from other elements of their own, which tempts the compiler to work in place.

The numbers are integers, which wrap alike everywhere, so the results must be NumPy's exactly.
"""

import contextlib
import functools
import math
import random as chance

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from pallas_support import at_random
from support import seeds

import jaxsplice as js

TRIPS = 3


def random_shape(rng):
    while True:
        shape = tuple(rng.choices([2, 3, 5, 8, 9, 12, 16, 20, 33, 64, 256], k=rng.choice([1, 2, 2, 2, 3, 3])))
        if math.prod(shape) < 70_000:
            return shape


def updated(xp, x, index, value):
    if xp is jnp:
        return x.at[index].set(value)
    x = x.copy()
    x[index] = value
    return x


def repeated(xp, count, step, start):
    if xp is jnp:
        return lax.fori_loop(0, count, step, start)
    return functools.reduce(lambda x, i: step(i, x), range(count), start)


def random_reading(rng, shape):
    """Returns a function of `xp`, an array and the trip, whose result broadcasts to the array's shape."""
    axis, other = rng.randrange(len(shape)), rng.randrange(len(shape))
    size = shape[axis]
    k, order = rng.randrange(1, size), np.array(rng.sample(range(size), size))
    at = lambda index: (slice(None),) * axis + (index,)
    part = lambda x, *ends: x[at(slice(*ends))]
    widths = [(k % 3, 0) if a == axis else (0, 0) for a in range(len(shape))]
    return rng.choice(
        [
            lambda xp, x, i: x,
            lambda xp, x, i: xp.roll(x, 1, axis),
            lambda xp, x, i: xp.roll(x, -k, axis),
            lambda xp, x, i: xp.roll(x, i, axis),
            lambda xp, x, i: xp.flip(x, axis),
            lambda xp, x, i: part(x, k - 1, k),
            lambda xp, x, i: xp.expand_dims(xp.take(x, i % size, axis), axis),
            lambda xp, x, i: x.ravel()[k],
            lambda xp, x, i: x.sum(axis, x.dtype, keepdims=True),
            lambda xp, x, i: x.max((axis, *{other} - {axis}), keepdims=True),
            lambda xp, x, i: xp.cumsum(x, axis, x.dtype),
            lambda xp, x, i: xp.take(x, order, axis),
            lambda xp, x, i: xp.take_along_axis(x, x % size, axis),
            lambda xp, x, i: part(xp.pad(x, widths, "edge"), size),
            lambda xp, x, i: xp.concatenate([part(x, k), 3 * part(x, size - k)], axis),
            lambda xp, x, i: updated(xp, x, at(slice(k, None)), part(x, size - k) + 1),
            lambda xp, x, i: updated(xp, x, at(i % size), x[at(k)] - x[at(0)]),
            lambda xp, x, i: updated(xp, x, at(order[:k]), part(x, k)),
            lambda xp, x, i: xp.swapaxes(x, axis, other).reshape(shape),
            lambda xp, x, i: x @ xp.resize(x, (shape[-1],) * 2) if shape[-1] <= 20 else x * x,
        ]
    )


def random_term(rng, shape, depth):
    """Returns a function of `xp`, the two arrays and the trip, whose result has their shape."""
    if depth == 0:
        which = rng.choice([0, 0, 1])
        return lambda xp, arrays, i: arrays[which]
    left, right = (random_term(rng, shape, rng.randrange(depth)) for _ in range(2))
    read, join = random_reading(rng, shape), rng.choice(["add", "add", "subtract", "bitwise_xor", "maximum"])
    term = lambda xp, arrays, i: getattr(xp, join)(left(xp, arrays, i), read(xp, right(xp, arrays, i), i))

    def in_a_branch(xp, arrays, i):
        ways = (lambda: term(xp, arrays, i)), (lambda: arrays[0])
        return lax.switch(arrays[1].ravel()[0] % 2, ways) if xp is jnp else ways[arrays[1].ravel()[0] % 2]()

    def in_an_uneven_loop(xp, arrays, i):
        return repeated(xp, arrays[1].ravel()[-1] % 3, lambda j, x: term(xp, (x, arrays[1]), j), arrays[0])

    return rng.choice([term] * 8 + [in_a_branch, in_an_uneven_loop])


def random_step(rng, shape):
    first, second = random_term(rng, shape, rng.randint(1, 4)), random_term(rng, shape, rng.randrange(3))
    return lambda xp, arrays, i: (first(xp, arrays, i), second(xp, arrays[::-1], i))


def in_a_loop(step, xp=jnp):
    return lambda *arrays: repeated(xp, TRIPS, lambda i, arrays: step(xp, arrays, i), arrays)


def integers(seed, *shape):
    return tuple(np.random.default_rng(seed).integers(-99, 99, (2, *shape), np.int32))


@pytest.mark.parametrize("seed", seeds(20))
def test_random_step(seed):
    rng = chance.Random(seed)
    shape, way = random_shape(rng), rng.choice(["loop", "loop", "batch", "donated"])
    step, arrays = random_step(rng, shape), integers(seed, *shape)
    with at_random(seed) if seed % 2 else contextlib.nullcontext():
        if way == "loop":
            actual = js.fuse(in_a_loop(step), strict=True)(*arrays)
        elif way == "batch":
            batches = [np.stack([x + k for k in reversed(range(17))]) for x in arrays]
            actual = [x[-1] for x in js.fuse(jax.vmap(in_a_loop(step)), strict=True)(*batches)]
        else:
            fused, actual = js.fuse(lambda *xs: step(jnp, *xs), donate_argnums=0), tuple(map(jnp.array, arrays))
            for i in range(TRIPS):
                actual = fused(actual, i)
    np.testing.assert_array_equal(actual, in_a_loop(step, np)(*arrays))


def test_what_the_trips_of_an_inner_loop_share_is_read_before_any_of_them_writes():
    step = lambda xp, arrays, i: (arrays[0] + xp.roll(arrays[0], 1, 0) + xp.roll(arrays[0], 1, 1), arrays[1])
    arrays = integers(0, 12, 256)
    np.testing.assert_array_equal(js.fuse(in_a_loop(step))(*arrays), in_a_loop(step, np)(*arrays))
