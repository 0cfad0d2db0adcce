"""JAX's own kernels for a TPU, unmodified. Plain JAX in float64 is the oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import example_kernel, flash_attention, matmul, megablox, paged_attention
from jax.experimental.pallas.ops.tpu import ragged_paged_attention as ragged
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.experimental.pallas.ops.tpu.random import philox, threefry
from pallas_support import attend, check_library_kernel
from support import random

import jaxsplice as js


def test_example():
    check_library_kernel(example_kernel.double, lambda x: 2 * x, random(8, 128))


def test_matmul():
    kernel = functools.partial(matmul.matmul, block_shape=(128, 128), block_k=128)
    check_library_kernel(kernel, jnp.matmul, random(512, 384), random(384, 256))


@pytest.mark.parametrize("causal", [False, True])
def test_flash_attention(causal):
    arrays = [random(2, 4, 256, 128, seed=seed) / 3 for seed in range(3)]
    reference = functools.partial(attend, visible=np.tri(256, dtype=bool) | (not causal))
    kernel = functools.partial(flash_attention.flash_attention, causal=causal)
    check_library_kernel(kernel, reference, *arrays, gradient=True)


MASKS = {"causal": splash.CausalMask((384, 384)), "local": splash.LocalMask((384, 384), (100, 30), 0)}


@pytest.mark.parametrize(("mask", "shares_keys"), [("causal", False), ("local", False), ("causal", True)])
def test_splash_attention(mask, shares_keys):
    """It calls the axis of its heads parallel, but keeps the running sums of all heads in one block."""
    make = splash.make_splash_mqa_single_device if shares_keys else splash.make_splash_mha_single_device
    kernel = make(splash.MultiHeadMask([MASKS[mask]] * 8), block_sizes=splash.BlockSizes.get_default())
    q, k, v = (random(8, 384, 128, seed=seed) / 3 for seed in range(3))
    arrays = (q, k[0], v[0]) if shares_keys else (q, k, v)
    check_library_kernel(kernel, functools.partial(attend, visible=MASKS[mask][:, :]), *arrays, gradient=True)


def test_grouped_matmul():
    sizes = np.int32([100, 0, 300, 112])
    reference = lambda a, b: jnp.einsum("mk,mg,gkn->mn", a, np.repeat(np.eye(4), sizes, 0), b)
    kernel = lambda a, b: megablox.gmm(a, b, jnp.asarray(sizes))
    check_library_kernel(kernel, reference, random(512, 256), random(4, 256, 384), gradient=True)


@pytest.mark.parametrize("bits", [philox.philox_random_bits, threefry.plthreefry_random_bits])
def test_random_bits(bits):
    draw = lambda: jax.jit(lambda key: bits(key, 32, (2, 512, 512)))
    key = np.uint32([7, 11])
    with pltpu.force_tpu_interpret_mode():
        expected = draw()(key)
    jax.clear_caches()
    with js.pallas.enable():
        compiled = draw().lower(key).compile()
    assert "jaxsplice.module" in compiled.as_text()
    for _ in range(20):
        np.testing.assert_array_equal(compiled(key), expected)


@pytest.mark.parametrize(
    "options", [{}, {"inline_seq_dim": False, "megacore_mode": "kv_head"}], ids=["inline", "cores"]
)
def test_paged_attention(options):
    lengths, pages = np.int32([5, 64, 33]), np.random.default_rng(0).permutation(12).reshape(3, 4).astype(np.int32)

    def reference(q, k, v):
        k, v = (x[:, pages].reshape(2, 3, 64, 128).swapaxes(0, 1) for x in (k, v))
        return attend(q.reshape(3, 2, 4, 128), k, v, np.arange(64) < lengths[:, None, None, None]).reshape(q.shape)

    kernel = lambda *xs: paged_attention.paged_attention(*xs, lengths, pages, pages_per_compute_block=2, **options)
    k, v = (
        random(2, 12, 16, 128, dtype=jnp.bfloat16, seed=seed).astype(np.float32) for seed in (0, 1)
    )  # it rounds them
    check_library_kernel(kernel, reference, random(3, 8, 128) / 9, k, v)


def test_ragged_paged_attention():
    q, kv = (jnp.asarray(x, jnp.bfloat16) for x in (random(32, 4, 128) / 9, random(8, 16, 4, 128)))
    tables = np.int32([40, 9]), np.int32([[3, 1, 0, 0], [5, 0, 0, 0]]), np.int32([0, 23, 32]), np.int32([2])
    with js.pallas.enable():
        actual = ragged.ragged_paged_attention(q, kv, *tables, num_kv_pages_per_block=2, num_queries_per_block=16)
    expected = ragged.ref_ragged_paged_attention(q.astype(np.float32), kv.astype(np.float32), *tables)
    np.testing.assert_allclose(actual.astype(np.float32), expected, atol=2e-2)
