"""An output of a Pallas call starts as zeros, and is cleared only if that can show."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

import jaxsplice as js
from jaxsplice._pallas.blocks import Array


def rows(count, place):
    def kernel(x, y):
        def write(t, _):
            y[place(t)] = x[place(t)]

        lax.fori_loop(0, count, write, None)

    return kernel


def whole(x, y):
    y[...] = x[...]


def added(x, y):
    y[...] += x[...]


def sometimes(x, y):
    pl.when(pl.program_id(0) > 0)(lambda: whole(x, y))


def summed_from(axis, step):
    def kernel(x, y):
        pl.when(pl.program_id(axis) == step)(lambda: whole(x, y))
        y[...] = jnp.where(y[...] == y[...], y[...], 0) + x[...]

    return kernel


# A kernel for blocks of 8 by 8, its grid, its index map, and whether the output needs clearing.
CASES = {
    "whole": (whole, (3, 2), lambda i, j: (i, j), False),
    "transposed and reversed": (whole, (2, 3), lambda i, j: (2 - j, i), False),
    "by rows": (rows(8, lambda t: t), (3, 2), lambda i, j: (i, j), False),
    "by pairs of rows": (rows(4, lambda t: pl.ds(2 * t, 2)), (3, 2), lambda i, j: (i, j), False),
    "a short grid": (whole, (2, 2), lambda i, j: (i, j), True),
    "the diagonal of blocks": (whole, (2, 3), lambda i, j: (i, i), True),
    "too few rows": (rows(7, lambda t: t), (3, 2), lambda i, j: (i, j), True),
    "every other row": (rows(4, lambda t: 2 * t + 1), (3, 2), lambda i, j: (i, j), True),
    "the diagonal": (rows(8, lambda t: (t, t)), (3, 2), lambda i, j: (i, j), True),
    "read first": (added, (3, 2), lambda i, j: (i, j), True),
    "a sum that its first step starts": (summed_from(2, 0), (3, 2, 2), lambda i, j, k: (i, j), False),
    "a sum that a later step starts": (summed_from(2, 1), (3, 2, 2), lambda i, j, k: (i, j), True),
    "a sum that one column starts": (summed_from(1, 0), (3, 2, 2), lambda i, j, k: (i, j), True),
    "in a branch": (sometimes, (3, 2), lambda i, j: (i, j), True),
}


@pytest.mark.parametrize("height", [24, 21])
@pytest.mark.parametrize("case", CASES)
def test_an_output_is_cleared_if_it_has_gaps(case, height, monkeypatch):
    kernel, grid, index_map, has_gaps = CASES[case]
    cleared, clear = [], Array.clear
    monkeypatch.setattr(Array, "clear", lambda array, b: (cleared.append(array), clear(array, b)))
    x, spec = np.ones((height, 16), np.float32), pl.BlockSpec((8, 8), index_map)
    options = {"grid": grid, "in_specs": [spec], "out_specs": spec}
    found = jax.jit(js.pallas.pallas_call(kernel, x, **options))(x)
    assert bool(cleared) == has_gaps
    # The interpreter starts an output as NaN.
    expected = x if kernel is added else np.nan_to_num(pl.pallas_call(kernel, x, interpret=True, **options)(x))
    np.testing.assert_array_equal(found, expected)
