"""io_callback, debug_callback and debug_print. JAX's own are the oracle."""

import functools
import logging
import signal
import subprocess
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback as jax_io_callback
from support import PRELUDE, close, f32, fails, mesh, random, run_python, sharded

import jaxsplice as js

HEAVY = np.eye(200, dtype="f4")  # enough work for XLA to run a program on a thread of its own


def recorded(program, callback):
    """What `program` passes to its `log` function."""
    seen = []
    log = functools.partial(callback, lambda *xs: seen.append([np.asarray(x).tolist() for x in xs]))
    jax.block_until_ready(program(log))
    jax.effects_barrier()
    return seen


def logged(log, x, **options):
    log(x, **options)
    return jnp.sin(x)


def in_while(log, **options):
    return lax.while_loop(lambda i: i < 3, lambda i: (log(i, **options), i + 1)[1], 0)


def in_cond(log, **options):
    return lax.map(lambda i: lax.cond(i % 2, lambda: log(i, **options), lambda: None), jnp.arange(4))


def in_shard_map(log, **options):
    body = jax.shard_map(lambda x: logged(log, x), mesh=mesh(2, 2), in_specs=jax.P("x"), out_specs=jax.P("x"))
    return jax.jit(body)(jnp.arange(4.0))


PROGRAMS = {
    "eager": lambda log, **o: logged(log, 1.0, **o),
    "unused": lambda log, **o: jax.jit(lambda x: (logged(log, x, **o), None)[1])(1.0),
    "no arguments": lambda log, **o: jax.jit(lambda: (log(**o), log(**o)))(),
    "scan": lambda log, **o: lax.scan(lambda c, x: (c, logged(log, x, **o)), 0, jnp.arange(3.0)),
    "while": in_while,
    "cond": in_cond,
    "vmap": lambda log, **o: jax.vmap(lambda x: logged(log, x), 1)(jnp.arange(6.0).reshape(2, 3)),
    "long vmap": lambda log, **o: jax.jit(jax.vmap(lambda x: log(x, 7)))(jnp.arange(40)),
    "sharded": lambda log, **o: jax.jit(lambda x: logged(log, x))(sharded(jnp.arange(8.0), mesh(4), "x")),
    "shard_map": in_shard_map,
    "disabled jit": lambda log, **o: jax.disable_jit()(lambda: in_while(log, **o))(),
}


def checkpointed(policy):
    def program(log, **options):
        function = jax.checkpoint(lambda x: jnp.sin(logged(log, x * 2, **options)), policy=policy)
        return jax.jit(jax.grad(function))(1.0)

    return program


def partly_manual(log, **options):
    body = jax.shard_map(
        lambda x: logged(log, x), mesh=mesh(2, 2), in_specs=jax.P("x"), out_specs=jax.P("x"), axis_names={"x"}
    )
    return jax.jit(body)(jnp.arange(4.0))


def partitioned(log, **options):
    x, y = sharded(jnp.arange(8.0).reshape(4, 2), mesh(2, 2), "x", "y"), sharded(jnp.arange(4), mesh(2, 2), "y")
    return jax.jit(lambda x, y: (log(x, y, 3, partitioned=True), x)[1])(x, y)


DEBUG_PROGRAMS = {
    **PROGRAMS,
    "grad": lambda log, **o: jax.grad(lambda x: logged(log, x, **o))(1.0),
    "grad of scan": lambda log, **o: jax.grad(lambda x: lax.fori_loop(0, 2, lambda _, x: logged(log, x, **o), x))(0.0),
    "jvp": lambda log, **o: jax.jvp(lambda x: logged(log, x, **o), (1.0,), (2.0,)),
    "ordered vmap": lambda log, **o: jax.vmap(lambda x: logged(log, x, **o))(jnp.arange(3.0)),
    "remat": checkpointed(None),
    "remat that saves": checkpointed(jax.checkpoint_policies.everything_saveable),
    "partly manual": partly_manual,
    "partitioned": partitioned,
    "reference": lambda log, **o: jax.jit(lambda: log(jax.new_ref(jnp.ones(2)), **o))(),
    "eager shard_map": lambda log, **o: jax.shard_map(
        lambda x: logged(log, x, **o), mesh=mesh(4), in_specs=jax.P("x"), out_specs=jax.P("x")
    )(jnp.arange(4.0)),
}


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_io_callback_runs_when_jaxs_does(name, ordered):
    program = functools.partial(PROGRAMS[name], ordered=ordered)
    ours = recorded(program, lambda fn, *xs, **o: js.io_callback(fn, None, *xs, **o))
    theirs = recorded(program, lambda fn, *xs, **o: jax_io_callback(fn, None, *xs, **o))
    assert sorted(ours) == sorted(theirs) != []


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("name", DEBUG_PROGRAMS)
def test_debug_callback_runs_when_jaxs_does(name, ordered):
    program = functools.partial(DEBUG_PROGRAMS[name], ordered=ordered)
    assert sorted(recorded(program, js.debug_callback)) == sorted(recorded(program, jax.debug.callback)) != []


@pytest.mark.parametrize(
    "callbacks",
    [
        [
            lambda fn, x: js.io_callback(fn, None, x, ordered=True),
            lambda fn, x: jax_io_callback(fn, None, x, ordered=True),
        ],
        [functools.partial(js.debug_callback, ordered=True), functools.partial(jax.debug.callback, ordered=True)],
    ],
    ids=["io", "debug"],
)
def test_order_holds_across_programs_and_with_jax(callbacks):
    seen = []

    def note(value):
        time.sleep(0.01 * (int(value) % 3 == 0))
        seen.append(int(value))

    @jax.jit
    def program(base, weights):
        for i in range(4):
            callbacks[i % 2](note, base + i + (weights @ weights)[0, 1] * (i == 0))

    for base in (0, 5):
        program(base, HEAVY)
        callbacks[0](note, base + 4)
    jax.effects_barrier()
    assert seen == list(range(10))


def test_io_callback_returns_fresh_values():
    counter = iter(range(100))
    draw = lambda: js.io_callback(lambda: next(counter), jnp.int32(0), ordered=True)
    assert jax.jit(lambda: jnp.stack([draw(), draw(), draw()]))().tolist() == [0, 1, 2]
    assert jax.vmap(lambda x: js.io_callback(np.negative, x, x))(jnp.arange(3)).tolist() == [0, -1, -2]
    with pytest.raises(ValueError, match="Cannot `vmap` ordered"):
        jax.vmap(lambda x: js.io_callback(np.negative, x, x, ordered=True))(jnp.arange(3))


@pytest.mark.parametrize("callback", [js.pure_callback, js.io_callback])
@pytest.mark.parametrize("explicit", [False, True])
def test_sharded_operands_reach_one_device_whole(callback, explicit):
    x, calls = sharded(random(8, 2), mesh(4, explicit=explicit), "x"), []

    def fn(x):
        calls.append(x.shape)
        return x[::-1], x.sum()

    for device in (None, jax.device_put(0, jax.devices()[2]).sharding):
        function = lambda x: callback(fn, (f32(8, 2), f32()), x, sharding=device)  # noqa: B023
        for result in (function(x), jax.jit(function)(x)):
            close(result[0], random(8, 2)[::-1])
    assert calls == [(8, 2)] * 4


@pytest.mark.parametrize("explicit", [False, True])
def test_under_a_mesh_context(explicit):
    seen, grid = [], mesh(2, 2, explicit=explicit)

    def program(x):
        js.debug_callback(lambda x: seen.append(x.shape), x)
        js.debug_callback(lambda x: seen.append(x.shape), x, partitioned=True)
        return js.io_callback(np.flip, x, js.pure_callback(np.cumsum, x, x), ordered=True) + x

    with jax.set_mesh(grid):
        for function in (program, jax.jit(program)):
            assert function(sharded(jnp.ones(4), grid, "x")).tolist() == [5, 4, 3, 2]
    jax.effects_barrier()
    assert sorted(seen) == [(2,)] * 4 + [(4,)] * 3


@pytest.mark.parametrize("callback", [js.pure_callback, js.io_callback])
def test_failure_on_one_device_fails_them_all(callback):
    def fn(x):
        return np.full(2, -0.0 / int(x[0]), "f4"), np.complex64(1j), np.bool_(True)

    declared = (f32(2), jnp.complex64(0), jnp.array(False))
    function = jax.jit(lambda x: (x.sum(), callback(fn, declared, x))[1])
    with fails("ZeroDivisionError"):
        jax.block_until_ready(function(sharded(jnp.zeros(4), mesh(4), "x")))
    zeros, z, flag = function(sharded(jnp.ones(4), mesh(4), "x"))
    assert (np.signbit(zeros.addressable_data(3)).all(), z, flag) == (True, 1j, True)


def test_shard_map_over_some_axes():
    def function(ordered):
        body = lambda x: js.io_callback(np.flip, x, x, ordered=ordered)
        return jax.shard_map(body, mesh=mesh(2, 2), in_specs=jax.P("x"), out_specs=jax.P("x"), axis_names={"x"})

    assert jax.jit(function(False))(jnp.arange(4)).tolist() == [1, 0, 3, 2]
    with pytest.raises(js.UnsupportedError, match="Map over all of them"):
        jax.jit(function(True))(jnp.arange(4))


@pytest.mark.parametrize("devices", [1, 4])
def test_ordered_loop_in_a_jit_without_arguments(devices):
    seen = []
    note = lambda i: js.io_callback(lambda i: seen.append(int(i)), None, i, ordered=True)
    inner = jax.jit(lambda: lax.fori_loop(0, 3, lambda i, _: (note(i), i)[1], 0))
    middle = jax.jit(lambda: inner() + inner())
    first = lambda: js.io_callback(lambda: 1, jnp.int32(0), ordered=True)
    assert jax.jit(lambda x: x.sum() + first() + middle())(sharded(jnp.ones(4), mesh(devices), "x")) == 9
    jax.effects_barrier()
    assert seen == [0, 1, 2] * 2


def test_eager_result_stays_on_its_operands_device():
    device = jax.devices()[1]
    assert js.pure_callback(np.sin, f32(), jax.device_put(1.0, device)).devices() == {device}


@pytest.mark.parametrize("wait", [True, False], ids=["waited for", "queued"])
@pytest.mark.parametrize("mapped", [False, True], ids=["plain", "shard_map"])
def test_only_the_failed_ordered_call_fails(mapped, wait):
    def check(x):
        time.sleep(0.02)
        if x[0] < 0:
            raise ArithmeticError("negative")
        return x

    body = lambda x: js.io_callback(check, x, x, ordered=True)
    if mapped:
        body = jax.shard_map(body, mesh=mesh(4), in_specs=jax.P("x"), out_specs=jax.P("x"))
    function = jax.jit(lambda x, weights: body(x * (weights @ weights)[0, 0]))

    def start(value):
        try:
            result = function(np.full(4, value, "f4"), HEAVY)
            return result.block_until_ready() if wait else result
        except jax.errors.JaxRuntimeError as error:
            return error

    first, bad, second, third = map(start, (1, -1, 2, 3))
    assert [x[0] for x in (first, second, third)] == [1, 2, 3]
    with fails("(?s)ArithmeticError: negative.*in check"):
        raise bad if isinstance(bad, Exception) else bad.block_until_ready()
    jax.effects_barrier()


def test_failure_without_results_is_logged_and_raised_once(caplog):
    function = jax.jit(lambda x, w: js.debug_callback(lambda x: 1 / int(x), x * (w @ w)[0, 0], ordered=True))
    with caplog.at_level(logging.ERROR, "jaxsplice"), fails("ZeroDivisionError"):
        function(0, HEAVY)
        jax.effects_barrier()
    assert "ZeroDivisionError" in caplog.text
    jax.effects_barrier()


def test_debug_callback_passes_other_leaves_through():
    seen = []
    function = lambda x: js.debug_callback(lambda *a, **k: seen.append((a, k)) or 5, "text", [x, None], kind=int)
    jax.jit(function)(2)
    js.debug_callback(ordered=True)(lambda ordered: seen.append(ordered), ordered=3)
    jax.effects_barrier()
    assert seen == [(("text", [2, None]), {"kind": int}), 3]
    with pytest.raises(ZeroDivisionError):
        js.debug_callback(lambda: 1 / 0)


@pytest.mark.parametrize(
    ("fmt", "args", "kwargs"),
    [
        ("plain", (), {}),
        ("{} and {y:.2f} {{}}", (np.arange(3),), {"y": 1.2345}),
        ("{0[a]} {1!r} 🪐", ({"a": np.float32([1 / 3, 2])}, "it's"), {}),
        ("{}", (np.int8(3),), {}),
        ("values:", (1, 2.5), {"skip_format_check": True}),
    ],
)
def test_debug_print_prints_what_jax_does(capsys, fmt, args, kwargs):
    outputs = []
    for printer in (js.debug_print, jax.debug.print):
        with np.printoptions(precision=2):
            jax.jit(lambda w: (printer(fmt, *args, **kwargs), w @ w)[1])(HEAVY)  # noqa: B023
        jax.effects_barrier()
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1] != ""


def test_debug_print_checks_its_format():
    for args, kwargs, message in [
        (("{}",), {}, "no such argument"),
        (("a", 1), {}, "Unused positional"),
        (("a",), {"x": 1}, "f-string"),
    ]:
        with pytest.raises(ValueError, match=message):
            js.debug_print(*args, **kwargs)


def test_pending_effects_happen_before_exit():
    code = """
        import time
        say = lambda x: (time.sleep(0.1), print(int(x)))[1]
        function = jax.jit(lambda i, w: js.io_callback(say, None, i * (w @ w)[0, 0]))
        for i in range(3):
            function(i, jnp.eye(200))
    """
    assert run_python(code, timeout=60) == "0\n1\n2\n"


@pytest.mark.parametrize("how", ["signal.raise_signal(signal.SIGINT); time.sleep(0.5)", "raise KeyboardInterrupt"])
def test_ctrl_c_reaches_the_main_thread(how):
    code = f"""
        import signal, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def fn(x):
            if x[0, 0]:
                {how}
            return x
        for callback in (js.pure_callback, lambda *args: js.io_callback(*args, ordered=True)):
            for size in (2, 200):
                function = jax.jit(lambda x: callback(fn, x, x @ x))
                zeros, ones = jnp.zeros((size, size)), jnp.ones((size, size))
                for _ in range(2):
                    function(zeros).block_until_ready()
                    try:
                        function(ones).block_until_ready()
                    except KeyboardInterrupt:
                        print("interrupted")
                print(function(zeros).sum(), sys.gettrace())
    """
    assert run_python(code, timeout=90) == "interrupted\ninterrupted\n0.0 None\n" * 4


@pytest.mark.parametrize("ordered", [functools.partial(js.io_callback, result_shape_dtypes=None), js.debug_callback])
def test_a_compiled_function_with_ordered_effects_runs_again(ordered):
    seen = []
    compiled = jax.jit(lambda x: ordered(lambda x: seen.append(int(x)), x=x, ordered=True)).lower(0).compile()
    for x in range(3):
        compiled(x)
    jax.effects_barrier()
    assert seen == [0, 1, 2]


def test_ctrl_c_exits_without_the_pending_effects():
    code = """
import os, signal
signal.signal(signal.SIGINT, signal.default_int_handler)
presses = iter([os.getpid()])
def step(x):
    for pid in presses:
        os.kill(pid, signal.SIGINT)
    return x
loop = jax.jit(lambda x: jax.lax.fori_loop(0, 10**9, lambda _, x: js.io_callback(step, x, x), x @ x))
loop(jnp.ones((64, 64))).block_until_ready()
"""
    done = subprocess.run([sys.executable, "-c", PRELUDE + code], capture_output=True, text=True, timeout=60)
    assert done.returncode == -signal.SIGINT
    assert "KeyboardInterrupt" in done.stderr
