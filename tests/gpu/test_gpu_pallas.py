"""Pallas kernels as generated CUDA. The tests that are imported are the CPU's, which here run on the GPU."""

import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import test_pallas_random
from jax import lax
from jax.experimental import pallas as pl
from numpy.testing import assert_array_equal
from pallas_support import as_kernel, at_random, preferring
from support import close, f32, fails, random
from test_pallas_calls import (  # noqa: F401
    test_a_grid_that_is_too_long_for_an_overhanging_block,
    test_accumulating_into_one_element,
    test_captured_tracers_and_constants,
    test_debug_print,
    test_masked_lanes_are_never_touched,
    test_matches_the_interpreter,
    test_named_grid_under_vmap,
    test_out_of_bounds_is_an_error_with_the_line,
    test_padding_on_both_axes_reads_as_nan,
)
from test_pallas_joining import interpreted, random_kernel
from test_pallas_tpu import test_double_buffering, test_quantised_weights  # noqa: F401

import jaxsplice as js

compiled = js.pallas.pallas_call
needs_atomics = pytest.mark.skipif(
    importlib.util.find_spec("jax.experimental.pallas.triton") is None,
    reason="a GPU test: this JAX has no atomics in Pallas",
)


@pytest.fixture(params=["thread", "block"])
def team(request):
    """Has each element run by a thread, or by a block."""
    with preferring(lambda choice: (choice.team == 1) == (request.param == "thread")):
        yield


def test_random_kernel(seed):
    test_pallas_random.check(seed)


def test_random_kernel_on_independent_steps(seed):
    with at_random(seed):
        assert_array_equal(*(random_kernel(call, seed) for call in (compiled, interpreted)))


def by_rows(function, x, rows=8):
    spec = pl.BlockSpec((rows, x.shape[1]), lambda i: (i, 0))
    kernel = lambda x_ref, o_ref: o_ref.set(function(x_ref[...]))
    return compiled(kernel, x, grid=(pl.cdiv(len(x), rows),), in_specs=[spec], out_specs=spec)(x)


@pytest.mark.parametrize("shape", [(21, 100), (5, 3000), (3, 20_011)])
def test_rows_in_registers_in_shared_memory_and_in_global_memory(shape, team):
    mixed = lambda x, np: (y := np.exp(x - x.max(1, keepdims=True))) / y.sum(1, keepdims=True) + y[:, ::-1]
    x = random(*shape)
    close(by_rows(lambda x: mixed(x, jnp), x), mixed(x.astype("f8"), np))


def test_every_kind_of_reduction(team):
    x = np.random.default_rng(0).integers(-99, 99, (9, 40, 70), np.int32)

    def reductions(x, np):
        small = x.astype(np.int8)
        return [x.sum(0), x.max((0, 2)), (x > 97).any(1), small.min(), x.astype(np.float32).sum(2), x.argmax(2)]

    for actual, expected in zip(as_kernel(lambda x: reductions(x, jnp), x), reductions(x, np), strict=True):
        assert_array_equal(actual, expected)


def test_a_grid_that_is_larger_than_the_gpu():
    x = np.arange(1_000_003, dtype=np.int32)
    assert_array_equal(as_kernel(lambda x: [3 * x + 1], x)[0], 3 * x + 1)


def test_two_dynamic_axes_of_a_grid():
    def kernel(_, o_ref):
        o_ref[...] = 10 * pl.program_id(0) + pl.program_id(1)

    def call(rows, columns):
        specs = {"in_specs": [spec := pl.BlockSpec((None, None), lambda i, j: (i, j))], "out_specs": spec}
        return compiled(kernel, full, grid=(rows, columns), **specs, input_output_aliases={0: 0})(full)

    full, call = np.full((4, 5), -1, np.int32), jax.jit(call)
    for rows, columns in (3, 4), (0, 2), (4, 0):
        expected = full.copy()
        expected[:rows, :columns] = 10 * np.arange(rows)[:, None] + np.arange(columns)
        assert_array_equal(call(rows, columns), expected)


def test_a_failure_stops_the_later_launches_and_the_gpu_stays_usable(team):
    def kernel(x_ref, i_ref, o_ref):
        picked = x_ref[i_ref[...]]
        o_ref[...] = picked - picked.mean()

    x, call, places = random(100), compiled(kernel, f32(40_000)), np.arange(40_000, dtype=np.int32) % 100
    with fails(r"the index 123 is out of bounds for a ref of shape \(100,\)"):
        call(x, np.where(np.arange(40_000) == 31_000, 123, places)).block_until_ready()
    close(call(x, places), x[places] - x.mean())


@needs_atomics
@pytest.mark.parametrize("dtype", [np.int32, np.float32, np.float16])
def test_atomics(dtype, team):
    from jax.experimental.pallas import triton

    def kernel(x_ref, _, counts_ref, old_ref):
        triton.atomic_add(counts_ref, (x_ref[...],), jnp.ones(50, dtype), mask=x_ref[...] != 2)
        if dtype != np.float16:  # which Pallas refuses
            triton.atomic_max(counts_ref, (2,), pl.program_id(0).astype(dtype))
        old_ref[...] = triton.atomic_add(counts_ref, (7,), jnp.ones((), dtype))

    x, counts = np.random.default_rng(0).integers(7, size=5000, dtype=np.int32), np.zeros(8, dtype)
    whole, row, one = pl.BlockSpec(), pl.BlockSpec((50,), lambda i: (i,)), pl.BlockSpec((None,), lambda i: (i,))
    options = {"input_output_aliases": {1: 0}, "compiler_params": js.pallas.CompilerParams(["parallel"])}
    call = compiled(
        kernel, [counts, np.zeros(100, dtype)], grid=(100,), in_specs=[row, whole], out_specs=[whole, one], **options
    )
    counts, old = call(x, counts)
    assert counts.tolist() == [99 * (dtype != np.float16) if k == 2 else n for k, n in enumerate(np.bincount(x))] + [
        100
    ]
    assert sorted(old.tolist()) == list(range(100))


def test_platform_dependent_takes_the_gpus_branch():
    pick = lambda x: [lax.platform_dependent(x, cpu=lambda x: x + 1, cuda=lambda x: x + 2)]
    assert as_kernel(pick, jnp.zeros(3))[0].tolist() == [2, 2, 2]


def test_subnormal_numbers_are_kept(real_gpu):
    x = np.float32([1e-40, 1e-44, 1])
    close(as_kernel(lambda x: [jnp.log(x)], x)[0], np.log(x.astype("f8")))


def test_one_kernel_and_one_export_on_both_platforms(real_gpu, tmp_path):
    x, function = random(37, 300), lambda x: by_rows(jax.nn.softmax, x)
    js.export.save(tmp_path / "f", function, x, platforms=["cpu", "cuda"])
    for platform in ("cpu", "cuda"):
        placed = jax.device_put(x, jax.devices(platform)[0])
        for call in jax.jit(function), js.export.load(tmp_path / "f", trust=True):
            assert call(placed).devices() == placed.devices()
            close(call(placed), jax.nn.softmax(x), 1e-6)
