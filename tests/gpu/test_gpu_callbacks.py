"""Callbacks and channels."""

import ctypes
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxsplice as js

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_arrays_of_several_sizes_and_dtypes(lib):
    arrays = X, np.int8(3), np.zeros((0, 2), np.float32), np.arange(1 << 20, dtype=np.int32)
    results = jax.jit(lambda *xs: js.pure_callback(lambda *xs: tuple(x + x for x in xs), xs, *xs))(*arrays)
    for result, x in zip(results, arrays, strict=True):
        assert_array_equal(result, 2 * x)
    assert_array_equal(jax.jit(lambda x: js.host_op(np.add, "(),()->()")(lib.axpy(x, x, x), x[0]))(X), X * X + X + X[0])


def test_a_loop_waits_once_a_call_and_reuses_its_memory(simulated):
    function = jax.jit(lambda x: jax.lax.fori_loop(0, 100, lambda _, x: js.pure_callback(lambda x: x + 1, x, x), x))
    counts = lambda: np.array(
        [ctypes.c_int.in_dll(simulated, name).value for name in ("synchronisations", "pinned_blocks")]
    )
    assert_array_equal(function(X), X + 100)
    if simulated:
        before = counts()
        function(X).block_until_ready()
        assert (counts() - before).tolist() == [100, 0]


def test_a_failure_spoils_only_its_own_call():
    function = jax.jit(lambda x: js.io_callback(lambda x: x if x > 0 else 1 / 0, x, x, ordered=True))
    with pytest.raises(jax.errors.JaxRuntimeError, match="ZeroDivisionError"):
        function(np.float32(0)).block_until_ready()
    assert function(np.float32(2)) == 2


def test_a_debug_callback_is_not_waited_for():
    gate, seen = threading.Event(), []

    @jax.jit
    def function(x):
        for k in range(3):
            js.debug_callback(lambda x: gate.wait(30) and seen.append(x.sum()), x + k, ordered=True)
        return x + 1

    assert_array_equal(function(X), X + 1)
    assert seen == []
    gate.set()
    jax.effects_barrier()
    assert seen == [15, 21, 27]


def test_channels_keep_their_order():
    channel, sizes = js.Channel("gpu"), []

    @jax.jit
    def function(x):
        js.send(channel, x)
        js.send(channel, 2 * x)
        js.io_callback(lambda: sizes.append(channel.qsize()), None, ordered=True)
        return js.recv(channel, x) - js.recv(channel, x)

    assert_array_equal(function(X), -X)
    assert sizes == [2]
    channel.close()
    jax.jit(lambda x: js.send(channel, x))(X)
    with pytest.raises(jax.errors.JaxRuntimeError, match="it is closed"):
        jax.effects_barrier()


def test_buffer_callback_lends_device_memory_and_the_stream():
    kept, driver = [], ctypes.CDLL("libcuda.so.1")

    def copy(ctx, out, x):
        kept.extend(
            [
                x,
                x.__dlpack_device__(),
                type(x.__dlpack__(stream=ctx.stream)).__name__,
                x.__cuda_array_interface__["data"][1],
            ]
        )
        places = (buffer.__cuda_array_interface__["data"][0] for buffer in (out, x))
        assert driver.cuMemcpyDtoDAsync_v2(*map(ctypes.c_uint64, (*places, X.nbytes, ctx.stream))) == 0

    assert_array_equal(jax.jit(js.buffer_callback(copy, X))(X), X)
    assert kept[1:] == [(2, 0), "PyCapsule", True]
    with pytest.raises(BufferError, match="has returned"):
        kept[0].__dlpack__()


def test_cupy_in_a_buffer_callback(real_gpu):
    cupy = pytest.importorskip("cupy", reason="it is the independent reader of both protocols")

    def add(ctx, out, x):
        with cupy.cuda.ExternalStream(ctx.stream):
            cupy.add(cupy.asarray(x), cupy.from_dlpack(x), out=cupy.asarray(out))

    assert_array_equal(jax.jit(js.buffer_callback(add, X))(jnp.asarray(X)), 2 * X)
