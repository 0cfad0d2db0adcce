import ctypes
import queue
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import f32, fails, mesh, run_python, sharded

import jaxsplice as js

I32 = jax.ShapeDtypeStruct((), np.int32)


@pytest.fixture
def channel():
    with js.Channel("test", capacity=4, timeout=20) as channel:
        yield channel
    jax.effects_barrier()


def sender(channel, count):
    return jax.jit(lambda: lax.fori_loop(0, count, lambda i, _: (js.send(channel, i), i)[1], 0))


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_one_thread_can_start_a_program_and_then_drain_it(channel):
    result = sender(channel, 1000)()
    wait_until(lambda: channel.qsize() == 4)
    assert not result.is_ready()
    assert [channel.get(timeout=20) for _ in range(1000)] == list(range(1000))
    assert result == 999


def test_one_thread_can_start_a_program_and_then_feed_it(channel):
    function = jax.jit(lambda: js.recv(channel, I32) * 10 + js.recv(channel, I32))
    for i in (1, 3):
        result = function()
        channel.put(i)
        channel.put(i + 1)
        assert result == 11 * i + 1


def test_host_may_use_jax_while_a_program_waits(channel):
    result = jax.jit(lambda: lax.fori_loop(0, 50, lambda _, x: x + js.recv(channel, f32()), 0.0))()
    with js.host_device():
        for i in range(50):
            channel.put((jnp.eye(300) @ jnp.full((300, 300), i, float))[0, 0], timeout=20)
    assert result == sum(range(50))


def test_pytrees_both_ways(channel):
    replies = js.Channel("replies")

    @jax.jit
    def serve():
        def step(_, total):
            item = js.recv(channel, {"x": f32(2), "n": I32})
            js.send(replies, (total, [item["x"] * item["n"]], None))
            return total + item["n"]

        return lax.fori_loop(0, 20, step, 0)

    def feed():
        x = np.zeros(4)
        for i in range(20):
            x[:] = i
            channel.put({"n": 2, "x": x[::2]})

    thread = threading.Thread(target=feed)
    thread.start()
    assert serve() == 40
    thread.join()
    replies.close()
    assert [(total, x.tolist(), none) for total, [x], none in replies] == [
        (2 * i, [2 * i] * 2, None) for i in range(20)
    ]


def test_sends_need_no_gil():
    channel = js.Channel("gil", capacity=10_000, timeout=10)
    gate = js.Channel("gate")
    function = sender(channel, 10_000)
    jax.jit(lambda: (js.recv(gate, I32), function()))()
    gate.put(0)
    ctypes.PyDLL(None).usleep(1_000_000)  # PyDLL keeps the GIL
    assert channel.qsize() == 10_000


def test_order_with_callbacks(channel):
    sizes = []

    @jax.jit
    def program():
        for _ in range(3):
            js.send(channel, 0)
            js.io_callback(lambda: sizes.append(channel.qsize()), None, ordered=True)

    program()
    jax.effects_barrier()
    assert sizes == [1, 2, 3]


def test_eager_and_under_grad(channel):
    js.send(channel, 1.5)
    assert js.recv(channel, f32()) == 1.5
    assert jax.grad(lambda x: (js.send(channel, x * 2), x * x)[1])(3.0) == 6
    assert (channel.get(timeout=0), channel.qsize()) == (6, 0)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_every_step_of_a_differentiated_scan_happens(channel, transform):
    sent, ticks = js.Channel("sent"), []

    def step(x, _):
        js.send(sent, x)
        js.io_callback(lambda: ticks.append(1), None)
        return x * jax.jit(lambda: js.recv(channel, f32()))(), None

    for value in (2.0, 3.0, 5.0):
        channel.put(value)
    assert transform(jax.value_and_grad(lambda x: lax.scan(step, x, length=3)[0]))(1.0) == (30, 30)
    jax.effects_barrier()
    sent.close()
    assert (list(sent), ticks) == ([1, 2, 6], [1] * 3)


def test_program_on_several_devices_does_not_hold_its_caller(channel):
    result = jax.jit(lambda x: x + js.recv(channel, I32))(sharded(jnp.arange(4), mesh(4), "x"))
    channel.put(1)
    assert result.tolist() == [1, 2, 3, 4]


def test_several_devices(channel):
    x = sharded(jnp.arange(4), mesh(4), "x")
    channel.put(np.arange(4) * 10)
    assert jax.jit(lambda x: (js.send(channel, x), x + js.recv(channel, x))[1])(x).tolist() == [0, 11, 22, 33]
    assert channel.get(timeout=0).tolist() == [0, 1, 2, 3]
    jax.jit(jax.shard_map(lambda x: js.send(channel, x), mesh=mesh(4), in_specs=jax.P("x"), out_specs=None))(x)
    assert sorted(channel.get(timeout=20).item() for _ in range(4)) == [0, 1, 2, 3]


def expect_failure(function, message):
    with fails(message):
        jax.block_until_ready(function())
    with fails(message):
        jax.effects_barrier()


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (np.ones(3, "i4"), r"expects int32\[\] as array 0, but the next item has int32\[3\]"),
        (1.0, r"has float64\[\]"),
        (2**40, "does not fit"),
        ({"a": 1}, "expects array, but the next item is {'a': array}"),
    ],
)
def test_wrong_item_fails_and_stays(channel, item, message):
    function = jax.jit(lambda: js.recv(channel, I32))
    channel.put(item)
    with fails(message):
        function().block_until_ready()
    np.testing.assert_equal(channel.get(timeout=0), item)
    channel.put(5)
    assert function() == 5


def test_close_wakes_a_sender_and_loses_nothing(channel):
    result = sender(channel, 10)()
    wait_until(lambda: channel.qsize() == 4)
    channel.close()
    expect_failure(lambda: result, "send on the channel 'test' failed: it is closed")
    assert list(channel) == [0, 1, 2, 3]
    for operation in (channel.get, lambda: channel.put(1)):
        with pytest.raises(js.ChannelClosedError, match="'test' is closed"):
            operation()


def test_close_wakes_receivers(channel):
    ended = queue.Queue()
    threading.Thread(target=lambda: ended.put(list(channel))).start()
    threading.Timer(0.1, channel.close).start()
    expect_failure(jax.jit(lambda: js.recv(channel, I32)), "closed and empty")
    assert ended.get(timeout=20) == []


def test_timeouts():
    channel = js.Channel("slow", capacity=1, timeout=0.05)
    expect_failure(jax.jit(lambda: js.recv(channel, I32)), "recv on the channel 'slow' timed out after 0.05 s")
    with pytest.raises(TimeoutError, match="still empty after 0.01 s"):
        channel.get(timeout=0.01)
    expect_failure(sender(channel, 2), "send .* timed out")
    with pytest.raises(js.ChannelTimeoutError, match="still full"):
        channel.put(1, timeout=0.01)


def test_channels_of_one_name_stay_apart():
    channels = [js.Channel("same") for _ in range(2)]
    for count, channel in enumerate(channels, 1):
        sender(channel, count)()
    jax.effects_barrier()
    assert [channel.qsize() for channel in channels] == [1, 2]


def test_mistakes(channel):
    for error, message, action in [
        (ValueError, "capacity", lambda: js.Channel("a", 0)),
        (ValueError, "timeout", lambda: channel.get(timeout=-1)),
        (TypeError, "numeric arrays, but got str", lambda: channel.put("text")),
        (TypeError, "use jaxsplice.send", lambda: jax.jit(channel.put)(1)),
        (TypeError, "must be a jaxsplice.Channel", lambda: js.send("test", 1)),
        (ValueError, "cannot vmap a send", lambda: jax.vmap(lambda x: js.send(channel, x))(jnp.ones(2))),
    ]:
        with pytest.raises(error, match=message):
            action()


def test_ctrl_c_and_exit_while_waiting():
    code = """
        import os, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        jax.config.update("jax_cpu_enable_async_dispatch", sys.argv[1] == "async")
        channel = js.Channel("never", timeout=None)
        threading.Thread(target=lambda: list(channel), daemon=True).start()
        program = jax.jit(lambda: js.recv(channel, jnp.zeros(()))).lower().compile()
        for wait in (channel.get, lambda: program().block_until_ready()):
            try:
                threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
                wait()
            except KeyboardInterrupt:
                print("interrupted")
    """
    for mode in ("async", "inline"):
        assert run_python(code, mode, timeout=60) == "interrupted\n" * 2


def test_an_interrupted_recv_leaves_the_next_item():
    code = """
        import os, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        channel = js.Channel("late")
        program = jax.jit(lambda: js.recv(channel, jnp.zeros(()))).lower().compile()
        try:
            result = program()
            threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
            result.block_until_ready()
        except KeyboardInterrupt:
            channel.put(1.0), channel.put(2.0)
            print(program(), program())
    """
    assert run_python(code, timeout=60) == "1.0 2.0\n"


@pytest.mark.parametrize("waits", ["js.recv(channel, np.int32(0))", "[js.send(channel, 1) for _ in range(2)]"])
def test_exit_closes_a_channel_that_only_the_computation_holds(waits):
    code = f"""
        import gc
        def main():
            channel = js.Channel("local", 1)
            jax.jit(lambda: {waits})()
        main()
        jax.clear_caches()
        gc.collect()
        print("ended")
    """
    assert run_python(code, timeout=40) == "ended\n"
