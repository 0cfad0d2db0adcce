"""Kernels that were written for Triton. conftest.py leaves this file out on a JAX without that module."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas import triton as plgpu
from jax.experimental.pallas.ops.gpu import attention, decode_attention, layer_norm, paged_attention, rms_norm, softmax
from pallas_support import attend, check_library_kernel
from support import random

import jaxsplice as js

compiled = js.pallas.pallas_call
Spec = pl.BlockSpec


def test_atomics_on_parallel_steps():
    def kernel(x_ref, _, counts_ref, old_ref):
        plgpu.atomic_add(counts_ref, (x_ref[...],), jnp.ones(5000, jnp.int32), mask=x_ref[...] != 2)
        plgpu.atomic_max(counts_ref, (2,), pl.program_id(0))
        old_ref[...] = plgpu.atomic_add(counts_ref, (7,), 1)

    x, counts = np.random.default_rng(0).integers(7, size=320_000).astype("i4"), jnp.zeros(8, jnp.int32)
    specs = {"in_specs": [Spec((5000,), lambda i: (i,)), Spec()], "out_specs": [Spec(), Spec((None,), lambda i: (i,))]}
    options = {"input_output_aliases": {1: 0}, "compiler_params": js.pallas.CompilerParams([pltpu.PARALLEL])}
    counts, old = compiled(kernel, [counts, jnp.zeros(64, jnp.int32)], grid=(64,), **specs, **options)(x, counts)
    assert counts.tolist() == [63 if k == 2 else n for k, n in enumerate(np.bincount(x))] + [64]
    assert sorted(old.tolist()) == list(range(64))

    def swap_once(_, lock_ref, old_ref):
        old_ref[...] = plgpu.atomic_cas(lock_ref, 0, 5) + 10 * plgpu.atomic_cas(lock_ref, 0, 6)

    assert compiled(swap_once, [jnp.int32(0)] * 2, input_output_aliases={0: 0})(jnp.int32(0)) == (5, 50)


def normalised(x, centred):
    x = x - x.mean(-1, keepdims=True) * centred
    return x / jnp.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)


def test_softmax():
    check_library_kernel(softmax.softmax, jax.nn.softmax, 30 * random(300, 1000))


@pytest.mark.parametrize(("kernel", "centred"), [(layer_norm.layer_norm, True), (rms_norm.rms_norm, False)])
def test_norms(kernel, centred):
    reference = lambda x, weight, bias: normalised(x, centred) * weight + bias
    check_library_kernel(kernel, reference, random(4, 64, 300) + 3, random(300), random(300, seed=1), gradient=True)


@pytest.mark.parametrize("causal", [False, True])
def test_attention(causal):
    def reference(*arrays):
        return attend(*(x.swapaxes(1, 2) for x in arrays), np.tri(256, dtype=bool) | (not causal)).swapaxes(1, 2)

    arrays = [random(2, 256, 4, 32, seed=seed) for seed in range(3)]
    check_library_kernel(lambda *xs: attention.mha(*xs, None, causal=causal), reference, *arrays, gradient=True)


def test_decode_attention():
    kernel = lambda *xs: decode_attention.mqa(*xs, sm_scale=1.0, k_splits=4)
    check_library_kernel(kernel, attend, random(3, 16, 32), random(3, 512, 32), random(3, 512, 32, seed=1))


def test_paged_attention():
    pages, lengths = np.random.default_rng(0).permutation(48).reshape(3, 16).astype("i4"), np.int32([256, 100, 17])

    def reference(q, *paged):
        k, v = (x[:, pages].reshape(2, 3, 256, 32).swapaxes(0, 1) for x in paged)
        return attend(q.reshape(3, 2, 16, 32), k, v, np.arange(256) < lengths[:, None, None, None]).reshape(q.shape)

    kernel = lambda *xs: paged_attention.paged_attention(*xs, pages, lengths, pages_per_compute_block=4, k_splits=2)
    check_library_kernel(kernel, reference, random(3, 32, 32), random(2, 48, 16, 32), random(2, 48, 16, 32, seed=1))
