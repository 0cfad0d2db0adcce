"""Buffer programs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxsplice import thunks

PTX = (
    """
.version 7.0
.target sm_75
.address_size 64
.visible .entry geometry(.param .u64 out) {
  .reg .u64 %a;
  .reg .u32 %r<7>;
  ld.param.u64 %a, [out];
  cvta.to.global.u64 %a, %a;
"""
    + "".join(
        f"  mov.u32 %r{k}, %{name};\n  st.global.u32 [%a + {4 * k}], %r{k};\n"
        for k, name in enumerate(
            ["nctaid.x", "nctaid.y", "nctaid.z", "ntid.x", "ntid.y", "ntid.z", "dynamic_smem_size"]
        )
    )
    + "  ret;\n}\n"
)


def after(body, *arrays, scratch=()):
    refs = [jax.new_ref(jnp.asarray(x)) for x in arrays]
    thunks.jit(body, scratch_shapes=scratch)(*refs)
    return [np.asarray(ref[...]) for ref in refs]


@pytest.mark.parametrize("value", [np.int8(-3), np.float16(2), np.float32(7), np.complex64(1 + 2j), np.complex64(0)])
def test_fills_and_copies(value):
    def body(x):
        thunks.memset(x.at[1:500], value)
        thunks.copy(x.at[:-1], x.at[1:])
        thunks.copy(np.full(2, 5, value.dtype), x.at[-2:])

    assert_array_equal(after(body, np.ones(1000, value.dtype))[0], [1, 1, *[value] * 499, *[1] * 497, 5, 5])


def test_loops_and_branches(lib):
    def body(x, flags, index):
        def step():
            thunks.switch(index, [lambda k=k: thunks.kernel(lib.axpy, k, x, 1, x) for k in (2, 3)])
            thunks.kernel(lib.axpy, 1, index, 1, index)
            thunks.copy(flags.at[1:], flags.at[:-1])

        thunks.while_loop(flags.at[0], lambda: None, step)

    x, *_ = after(body, np.arange(5000, dtype=np.int32), np.array([True, True, True, False]), np.int32(0))
    assert_array_equal(x, 18 * np.arange(5000) + 13)


def test_async_regions_wait_and_are_waited_for(lib):
    def body(x, y, z):
        thunks.memset(x, np.float32(2))
        first = thunks.async_start(lambda: thunks.kernel(lib.axpy, x, x, x, y))
        second = thunks.async_start(lambda: thunks.kernel(lib.axpy, x, x, 1, z))
        thunks.async_done(first)
        thunks.kernel(lib.axpy, y, y, y, y)
        thunks.async_done(second)
        thunks.kernel(lib.axpy, y, z, 0, x)

    for _ in range(3):
        assert_array_equal(after(body, *np.zeros((3, 100_000), np.float32))[0], np.full(100_000, 210))


def test_callback_and_call_jax(lib):
    def body(x):
        thunks.kernel(lib.axpy, x, x, x, x)
        thunks.callback(lambda x: x.__iadd__(1), x)
        thunks.kernel(lib.axpy, x, 2, 0, x)
        thunks.callback(lambda x: x.__imul__(-1), x)
        thunks.call_jax(lambda x: x.set(jnp.sort(x[...])), x)

    assert after(body, np.float32([1, 2]))[0].tolist() == [-14, -6]


def test_ptx():
    def launch(x, ptx=PTX, name="geometry"):
        options = {"grid_dim": (2, 3, 4), "block_dim": (5, 6, 7), "shmem_bytes": 50_176}
        thunks.ptx_kernel(x.at[1:], written=[True], kernel_name=name, ptx=ptx, **options)

    assert after(launch, np.zeros(8, np.uint32))[0].tolist() == [0, 2, 3, 4, 5, 6, 7, 50_176]
    with pytest.raises(jax.errors.JaxRuntimeError, match="cuModuleLoadData failed.*ptxas"):
        after(lambda x: launch(x, ptx=".entry geometry(.param .u64 a) {"), np.zeros(8, np.uint32))
    with pytest.raises(ValueError, match="no .entry named 'geo'"):
        after(lambda x: launch(x, name="geo"), np.zeros(8, np.uint32))
    with pytest.raises(ValueError, match="each a 64-bit address, but it has 2"):
        after(lambda x: launch(x, ptx=PTX.replace("out)", "out, .param .u32 n)")), np.zeros(8, np.uint32))
