"""A promise that an axis is parallel is taken, unless its steps can be seen to depend on each other."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from pallas_support import independent_steps, preferring
from support import random

import jaxsplice as js

ORDER = np.int32([3, 0, 5, 1, 4, 2])


def run(call, block=lambda i, j, order: (i, j), resets=lambda i, j, order: True):
    def kernel(order_ref, x_ref, _, o_ref, scratch_ref):
        @pl.when(resets(pl.program_id(0), pl.program_id(1), order_ref))
        def _():
            scratch_ref[...] = x_ref[...]

        o_ref[...] = o_ref[...] / 2 + scratch_ref[...]
        scratch_ref[...] *= 2

    out, x = pl.BlockSpec((None, None, 999), lambda *places: (*block(*places), 0)), random(6, 6, 999)
    inputs = [pl.BlockSpec((None, None, 999), lambda i, j, _: (i, j, 0)), out]
    spec = pltpu.PrefetchScalarGridSpec(1, (6, 6), inputs, out, [pltpu.VMEM((999,), jnp.float32)])
    promise = pltpu.CompilerParams(dimension_semantics=("parallel", "parallel"))
    return call(kernel, x, grid_spec=spec, compiler_params=promise, input_output_aliases={2: 0})(ORDER, x, x)


CASES = {
    "an axis that the block ignores": (6, {"block": lambda i, j, order: (0, j)}),
    "neighbours with one block": (6, {"block": lambda i, j, order: (i, j // 2)}),
    "a block for each sum": (1, {"block": lambda i, j, order: (lax.rem(i + j, 6), 0)}),
    "a permutation": (36, {"block": lambda i, j, order: ((5 * i + 2) % 6, (i + j) % 6)}),
    "blocks from a table": (36, {"block": lambda i, j, order: (order[i], order[j])}),
    "a table that ignores an axis": (6, {"block": lambda i, j, order: (order[i], order[i])}),
    "scratch for a row": (6, {"resets": lambda i, j, order: j == 0}),
    "scratch for a pair": (6, {"resets": lambda i, j, order: j % 2 == 0}),
    "scratch for the grid": (1, {"resets": lambda i, j, order: (i == 0) & (j == 0)}),
    "scratch as a table says": (36, {"resets": lambda i, j, order: order[j] >= 0}),
}


@pytest.mark.parametrize("name", CASES)
def test_which_promises_are_taken(name):
    steps, options = CASES[name]
    with preferring(lambda choice: choice.threads):
        actual = run(js.pallas.pallas_call, **options)
    np.testing.assert_array_equal(actual, run(functools.partial(pl.pallas_call, interpret=True), **options))
    assert independent_steps(lambda: run(js.pallas.pallas_call, **options)) == steps


def with_halo(i, x_ref, o_ref, scratch_ref):
    pl.when(i == 0)(lambda: scratch_ref.at[0].set(jnp.zeros(999)))
    scratch_ref[1] = x_ref[...]
    o_ref[...] = scratch_ref[...].sum(0)
    scratch_ref[0] = x_ref[...]


def with_two_buffers(i, x_ref, o_ref, scratch_ref):
    pl.when(i == 0)(lambda: scratch_ref.at[1].set(jnp.zeros(999)))
    scratch_ref[i % 2] = x_ref[...]
    o_ref[...] = x_ref[...] + scratch_ref[1 - i % 2]


def in_two_halves(i, x_ref, o_ref, scratch_ref):
    scratch_ref[0], scratch_ref[1] = x_ref[...], 2 * x_ref[...]
    o_ref[...] = scratch_ref[...].sum(0)


@pytest.mark.parametrize(("step", "steps"), [(with_halo, 1), (with_two_buffers, 1), (in_two_halves, 40)])
def test_scratch_that_is_written_in_parts(step, steps):
    def program(call):
        row, x = pl.BlockSpec((None, 999), lambda i: (i, 0)), random(40, 999)
        options = {"grid": (40,), "in_specs": [row], "out_specs": row, "scratch_shapes": [pltpu.VMEM((2, 999), "f4")]}
        promise = pltpu.CompilerParams(dimension_semantics=("parallel",))
        return call(lambda *refs: step(pl.program_id(0), *refs), x, compiler_params=promise, **options)(x)

    with preferring(lambda choice: choice.threads):
        actual = program(js.pallas.pallas_call)
    np.testing.assert_array_equal(actual, program(functools.partial(pl.pallas_call, interpret=True)))
    assert independent_steps(lambda: program(js.pallas.pallas_call)) == steps
