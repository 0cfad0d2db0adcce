"""A promise that an axis is parallel is taken, unless its steps can be seen to depend on each other."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from support import random

import jaxsplice as js
from jaxsplice._codegen.passes import cost
from jaxsplice._pallas import compiling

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
def test_which_promises_are_taken(name, monkeypatch):
    (tasks, options), kernels, translate = CASES[name], [], compiling.translate
    monkeypatch.setattr(cost, "THREADED", 1)
    monkeypatch.setattr("jaxsplice._pallas.joining.join", lambda *_: None)
    monkeypatch.setattr(compiling, "translate", lambda *a, **k: kernels.append(translate(*a, **k)) or kernels[-1])
    actual = run(js.pallas.pallas_call, **options)
    np.testing.assert_array_equal(actual, run(functools.partial(pl.pallas_call, interpret=True), **options))
    assert kernels[0][0].tasks.count.value == tasks
