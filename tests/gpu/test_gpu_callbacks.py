"""Callbacks and channels."""

import contextlib
import ctypes
import threading
import time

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
            js.debug_callback(lambda x: gate.wait(30) and seen.append(x.sum()), x + k)
        return x + 1

    assert_array_equal(function(X), X + 1)
    assert seen == []
    gate.set()
    jax.effects_barrier()
    assert sorted(seen) == [15, 21, 27]


def test_callbacks_keep_their_order_beside_jaxs_own():
    seen = []
    slowly = lambda x: time.sleep(0.05) or seen.append("ours")

    @jax.jit
    def function(x):
        js.debug_callback(slowly, x, ordered=True)
        jax.debug.callback(lambda x: seen.append("JAX's"), x, ordered=True)

    function(X)
    jax.effects_barrier()
    assert seen == ["ours", "JAX's"]


def test_a_buffer_callback_with_an_effect_waits_for_those_before_it():
    seen = []
    jax.jit(lambda x: js.debug_callback(lambda x: time.sleep(0.2) or seen.append("first"), x))(X)
    jax.jit(js.buffer_callback(lambda ctx, out, x: seen.append("second"), X, has_side_effect=True))(X)
    jax.effects_barrier()
    assert seen == ["first", "second"]


@pytest.mark.parametrize("capacity", [2, 1000])
def test_what_was_sent_before_closing_arrives(capacity):
    gate = threading.Event()

    @jax.jit
    def count(x):
        js.debug_callback(lambda: gate.wait(30))  # holds back all that follows
        return jax.lax.fori_loop(0, 100, lambda _, x: (js.send(channel, x), x + 1)[1], x)

    with js.Channel("counted", capacity) as channel:
        assert count(0) == 100
    assert channel.qsize() == 100
    with pytest.raises(js.ChannelClosedError):
        channel.put(0)
    threading.Timer(0.1, gate.set).start()
    assert list(map(int, channel)) == list(range(100))
    jax.effects_barrier()


def test_a_recv_that_nobody_could_feed_fails_early():
    channel, start = js.Channel("unfed"), time.monotonic()
    with pytest.raises(jax.errors.JaxRuntimeError, match="would wait for ever.*on a thread that starts before"):
        jax.jit(lambda: js.recv(channel, X))().block_until_ready()
    assert time.monotonic() - start < 30
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # it may report the same failure
        jax.effects_barrier()


@pytest.mark.parametrize(("timeout", "message"), [(0.5, "timed out after 0.5 s"), (300, "would wait for ever")])
def test_sends_that_nobody_takes_fail_together(timeout, message):
    channel = js.Channel("unread", 4, timeout=timeout)
    count = jax.jit(lambda n: jax.lax.fori_loop(0, n, lambda i, x: (js.send(channel, i), x + 1)[1], 0))
    start = time.monotonic()
    assert count(200) == 200
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        jax.effects_barrier()
    assert time.monotonic() - start < 30
    assert [int(channel.get()) for _ in range(channel.qsize())] == [0, 1, 2, 3]
    count(2)
    jax.effects_barrier()
    assert channel.qsize() == 2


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


@pytest.mark.parametrize(("dtype", "code"), [(np.float16, 2), (jnp.bfloat16, 4), (jnp.float8_e5m2, 12)])
def test_the_types_that_a_buffer_is_exported_as(dtype, code):
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    seen = []

    def look(ctx, out, x):
        capsule = x.__dlpack__(stream=ctx.stream)
        seen.append(ctypes.c_uint8.from_address(pointer_of(capsule, b"dltensor") + 20).value)
        if dtype == np.float16:
            assert (x.__cuda_array_interface__["typestr"], x.__cuda_array_interface__["stream"]) == ("<f2", None)
        else:
            with pytest.raises(BufferError, match="Use DLPack"):
                _ = x.__cuda_array_interface__
            assert not hasattr(x, "__cuda_array_interface__")

    jax.jit(js.buffer_callback(look, X))(X.astype(dtype)).block_until_ready()
    assert seen == [code]


def test_cupy_in_a_buffer_callback(real_gpu):
    cupy = pytest.importorskip("cupy", reason="it is the independent reader of both protocols")

    def add(ctx, out, x):
        with cupy.cuda.ExternalStream(ctx.stream):
            cupy.add(cupy.asarray(x), cupy.from_dlpack(x), out=cupy.asarray(out))

    assert_array_equal(jax.jit(js.buffer_callback(add, X))(jnp.asarray(X)), 2 * X)
