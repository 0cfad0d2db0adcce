"""Buffer programs on one device."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from support import close, f32, fails, only_xla, random, run_python

import jaxsplice as js
from jaxsplice import thunks

pytestmark = pytest.mark.filterwarnings("ignore:.*only_xla:jaxsplice.FallbackWarning")

FLAG = jax.ShapeDtypeStruct((), bool)


def after(body, *arrays, scratch=()):
    """The arrays after a program has had them as refs."""
    refs = [jax.new_ref(jnp.asarray(x)) for x in arrays]
    thunks.jit(body, scratch_shapes=scratch)(*refs)
    return [np.asarray(ref[...]) for ref in refs]


def functional(program):
    def function(*arrays):
        refs = list(map(jax.new_ref, arrays))
        program(*refs)
        return [jax.freeze(ref) for ref in refs]

    return function


def custom_calls(function, *args):
    return jax.jit(function).lower(*args).as_text().count("stablehlo.custom_call")


def increment(ref):
    ref[...] += 1


@pytest.mark.parametrize("dtype", [bool, np.int8, np.float16, jnp.bfloat16, np.uint32, np.complex64])
def test_fills(dtype):
    value = np.ones((), dtype)[()]
    (x,) = after(lambda x: (thunks.memset(x, value), thunks.memzero(x.at[1:3])), np.zeros(5, dtype))
    np.testing.assert_array_equal(x, np.array([1, 0, 0, 1, 1]).astype(dtype))


def test_memset_writes_bits():
    assert after(lambda x: thunks.memset(x, np.uint32(0x3F800000)), np.float32(0)) == [1]


def test_views_and_overlap():
    def body(x, y):
        thunks.copy(x.reshape(-1).at[:-1], x.reshape(12).at[pl.ds(1, 11)])
        thunks.copy(x.at[2, 1:3], y.bitcast(np.float32).at[0])
        y.bitcast(np.uint8).reshape(2, 8)[1] = x.at[0, 2:].bitcast(np.uint8)[...]

    x, y = after(body, np.arange(12, dtype=np.float32).reshape(3, 4), np.zeros((2, 2), np.int32))
    np.testing.assert_array_equal(x.ravel(), [0, *range(11)])
    np.testing.assert_array_equal(y.view(np.float32), [[8, 9], [1, 2]])


def test_views_of_refs_as_arguments():
    ref = jax.new_ref(jnp.arange(8.0))
    jax.jit(lambda ref: thunks.jit(thunks.copy)(ref.at[:3], ref.at[2:5]))(ref)
    np.testing.assert_array_equal(ref[...], [0, 1, 0, 1, 2, 5, 6, 7])


def test_a_value_outlives_a_write():
    def swap(x, y):
        x[...], y[...] = y[...], x[...]

    assert after(swap, np.int32(1), np.int32(2)) == [2, 1]


@pytest.mark.parametrize("scratch", [f32(3), (f32(3),), [f32(3)], {"tmp": f32(3)}], ids=lambda x: type(x).__name__)
def test_scratch_and_nesting(scratch):
    @thunks.jit(scratch_shapes=scratch)
    def swap(x, y, tmp):
        for source, target in [(x, tmp), (y, x), (tmp, y)]:
            thunks.copy(source, target)

    (x,) = after(
        lambda x: (swap(x.at[0], x.at[1]), swap(x.at[1], x.at[2])), np.arange(9, dtype=np.float32).reshape(3, 3)
    )
    np.testing.assert_array_equal(x[:, 0], [3, 6, 0])


@pytest.mark.parametrize("index, chosen", [(0, 0), (1, 1), (2, 2), (3, 2), (-1, 2)])
@pytest.mark.parametrize("cut", [False, True])
def test_switch(index, chosen, cut):
    def body(i, x):
        branch = lambda k: thunks.call_jax(lambda x: x.set(only_xla(jnp.sort(x[...])) + k if cut else x[...] + k), x)
        thunks.switch(i.at[1], [lambda k=k: branch(k) for k in range(3)])

    assert after(body, np.int32([9, index]), np.zeros(2, np.float32))[1][0] == chosen


@pytest.mark.parametrize("cut", [False, True])
def test_loop_with_a_branch(cut):
    def collatz(n, count, going, even):
        def step():
            thunks.call_jax(lambda n, even: even.set(n[...] % 2 == 0), n, even)
            halve = lambda n: n.set(only_xla(n[...] // 2) if cut else n[...] // 2)
            thunks.cond(
                even, lambda: thunks.call_jax(halve, n), lambda: thunks.call_jax(lambda n: n.set(3 * n[...] + 1), n)
            )
            thunks.call_jax(increment, count)

        thunks.while_loop(going, lambda: thunks.copy(thunks.call_jax(lambda n: n[...] != 1, n), going), step)

    assert after(collatz, np.int32(27), np.int32(0), scratch=(FLAG, FLAG)) == [1, 111]
    text = js.describe(functional(thunks.jit(collatz, scratch_shapes=(FLAG, FLAG))), np.int32(27), np.int32(0))
    assert ("Module 1" in text, "the primitive only_xla, at" in text) == (cut, cut)


def test_under_jit_scan_and_vmap(steps):
    step = functional(thunks.jit(lambda x, y: thunks.kernel(steps.axpy, 2.0, x, y, y)))
    xs = random(5, 3)
    close(jax.jit(lambda xs: lax.scan(lambda y, x: (step(x, y)[1], None), xs[0], xs)[0])(xs), xs[0] + 2 * xs.sum(0))
    close(jax.vmap(step)(xs, xs)[1], 3 * xs)


@pytest.mark.parametrize("size", [3, 5000, 1_000_003])
def test_kernels_in_place(steps, size):
    def body(x, y, z):
        thunks.kernel(steps.axpy, x.at[1], x, y, y)
        thunks.kernel(steps.axpy, 1, x.at[:-1], x.at[1:], x.at[1:])
        thunks.kernel(steps.reversed, z, z)

    x = np.arange(size, dtype=np.uint32) * 3
    got = after(body, x, x + 1, x)
    for actual, expected in zip(got, [np.r_[0, x[1:] + x[:-1]], 4 * x + 1, x[::-1]], strict=True):
        np.testing.assert_array_equal(actual, expected)


def test_kernel_attributes_and_free_dimensions(steps):
    def body(x, y, counts):
        thunks.kernel(steps.bump, x, by=1)
        thunks.kernel(steps.bump, x, y, by=10)
        thunks.kernel(steps.count_up, counts)

    x, y, counts = after(body, np.zeros(2, np.float32), np.zeros(2, np.float32), np.zeros(3, np.int32))
    assert (x.tolist(), y.tolist(), counts.tolist()) == ([1, 1], [11, 11], [0, 1, 2])


def test_callback():
    seen = []

    def fn(x, y, z):
        seen.append((x, y.flags.writeable, z.flags.writeable))
        x *= y + z

    ref = jax.new_ref(jnp.ones(2))
    thunks.jit(lambda x, y: thunks.callback(fn, x, y, x[...]))(ref, jnp.full(2, 4.0))
    assert ref[...].tolist() == seen[0][0].tolist() == [5, 5] and seen[0][1:] == (False, False)
    with fails("returned an array, which goes nowhere"):
        after(lambda x: thunks.callback(lambda x: x + 1, x), np.zeros(2, np.float32))


def test_callbacks_stay_in_order_across_cuts():
    seen = []

    def body(x):
        for k in range(6):
            thunks.callback(lambda k=k: seen.append(k))
            thunks.call_jax(lambda x: x.set(only_xla(jnp.sort(x[...]))), x)

    after(body, random(4))
    jax.effects_barrier()
    assert seen == list(range(6))


def test_call_jax_splices_kernels_pallas_and_programs(steps):
    inner = thunks.jit(lambda x, tmp: (thunks.copy(x.at[0], tmp), thunks.copy(tmp, x.at[1])), scratch_shapes=f32(4))
    double = js.pallas.pallas_call(lambda x, o: o.set(2 * x[...]), f32(3, 4), grid=(3,), **ROWS)
    weights, negate = random(400, 4), js.linear(lambda x: steps.axpy(-1.0, x, 0.0), lambda x: -x)

    def function(x):
        def step(carry, row):
            a, b = carry
            return (b, steps.axpy(0.5, a, row)), steps.bump(a, by=1)

        (a, b), rows = lax.scan(step, (x[0], x[1]), double(x), reverse=True)
        ref = jax.new_ref(lax.cond(a.sum() > 0, negate, jnp.tanh, rows))
        inner(ref)
        return {"product": ref[...] @ weights.T, "pair": (a, b)}

    def body(x, product, pair):
        results = thunks.call_jax(lambda x: function(x[...]), x)
        product[...] = results["product"][...]
        for k in (0, 1):
            thunks.copy(results["pair"][k], pair.at[k])

    for x in (random(3, 4), -random(3, 4)):
        arrays = x, np.zeros((3, 400), np.float32), np.zeros((2, 4), np.float32)
        _, product, pair = after(body, *arrays)
        close(product, function(x)["product"])
        close(pair, np.stack(function(x)["pair"]))
    assert custom_calls(functional(thunks.jit(body)), *arrays) == 1


ROWS = {"in_specs": [pl.BlockSpec((1, 4), lambda i: (i, 0))], "out_specs": pl.BlockSpec((1, 4), lambda i: (i, 0))}


def test_call_jax_with_many_arrays_and_a_repeated_ref():
    def body(x):
        parts = thunks.call_jax(lambda x: [x[...] * k for k in range(70)], x)
        total = thunks.call_jax(lambda parts: sum(part[...] for part in parts), parts)
        thunks.call_jax(lambda a, b, total: (a.set(total), b.set(b[...] + a[...][::-1]))[0], x, x, total[...])

    np.testing.assert_array_equal(after(body, np.int32([1, 2]))[0], [3 * 2415] * 2)
    assert custom_calls(functional(thunks.jit(body)), np.int32([1, 2])) == 1


def test_async_overlaps():
    meeting = threading.Barrier(2, timeout=20)

    def meet(x):
        meeting.wait()
        x += 1

    def body(x):
        token = thunks.async_start(lambda: thunks.callback(meet, x.at[0]))
        thunks.callback(meet, x.at[1])
        thunks.async_done(token)
        thunks.copy(x.at[0], x.at[2])

    assert after(body, np.float32([1, 2, 3]))[0].tolist() == [2, 3, 2]


@pytest.mark.parametrize("in_background", [False, True])
def test_a_failure_ends_overlapping_work(steps, in_background):
    def body(x, flag):
        endless = lambda: thunks.while_loop(flag, lambda: None, lambda: None)
        first, second = (lambda: thunks.kernel(steps.checked, x, x), endless)[:: 1 if in_background else -1]
        token = thunks.async_start(first)
        second()
        thunks.async_done(token)

    with fails("kernel 'checked' failed: negative\\b"):
        after(body, np.float32(-1), np.True_)


def test_lapack_handler():
    a = random(4, 4) @ random(4, 4).T + np.eye(4, dtype=np.float32)
    call = lambda a, info: thunks.custom_call("lapack_spotrf_ffi", [a], [a, info], {"uplo": np.uint8(ord("U"))})
    factor, info = after(call, a, np.int32(9))
    close(np.tril(factor), np.linalg.cholesky(a))
    assert info == 0


def test_a_handler_with_state_is_refused():
    with fails("has state"):
        after(lambda x: thunks.custom_call("jaxsplice.module", [], [x]), np.float32(0))


def test_updates_in_place_and_shares_scratch(steps):
    @thunks.jit(scratch_shapes=(f32(1000),) * 8)
    def program(x, *scratch):
        thunks.call_jax(increment, x)
        thunks.kernel(steps.axpy, 2.0, x, x, x)
        for tmp in scratch:
            thunks.copy(x.at[:1000], tmp)
            thunks.copy(tmp, x.at[-1000:])

    x = jnp.zeros(1 << 20)
    compiled = jax.jit(functional(program), donate_argnums=0).lower(x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8000
    address, (y,) = x.unsafe_buffer_pointer(), compiled(x)
    assert y.unsafe_buffer_pointer() == address and y.min() == y.max() == 3


def in_flight(x, then):
    token = thunks.async_start(lambda: thunks.copy(x.at[0:2], x.at[2:4]))
    then()
    thunks.async_done(token)


def nested(x, depth):
    thunks.async_done(thunks.async_start(lambda: nested(x, depth - 1))) if depth else None


def flag_in(x):
    return x.bitcast(bool).at[0]


def leak(x):
    made = []
    thunks.cond(flag_in(x), lambda: made.append(thunks.call_jax(lambda x: x[...] + 1, x)), lambda: None)
    thunks.copy(made[0], x)


REFUSED = [
    (ValueError, "size mismatch", lambda x, r, k: thunks.copy(x, x.at[:3])),
    (ValueError, "6:10 is out of bounds", lambda x, r, k: x.at[6:10]),
    (ValueError, "6:10 is out of bounds", lambda x, r, k: x.at[pl.ds(6, 4)]),
    (IndexError, "out of bounds", lambda x, r, k: x.at[8]),
    (ValueError, "stride 1", lambda x, r, k: x.at[::2]),
    (ValueError, "not contiguous", lambda x, r, k: x.reshape(2, 4).at[:, 1]),
    (ValueError, "cannot bitcast", lambda x, r, k: x.at[1:3].bitcast(np.complex64)),
    (TypeError, "argument 1 .* must be passed as a Ref", lambda x, r, k: thunks.memzero(r)),
    (TypeError, "must be passed as a Ref", lambda x, r, k: thunks.call_jax(increment, r)),
    (TypeError, "numpy scalar", lambda x, r, k: thunks.memset(x, 1.0)),
    (TypeError, "numpy scalar", lambda x, r, k: thunks.memset(x, np.float64(1))),
    (ValueError, "call_jax", lambda x, r, k: x[...] + 1),
    (TypeError, "not an argument", lambda x, r, k: thunks.call_jax(lambda: x[...] * 2)),
    (ValueError, "call_jax", lambda x, r, k: x[0] == 0),
    (ValueError, "call_jax", lambda x, r, k: jnp.sin(x[...])),
    (ValueError, "thunks.kernel", lambda x, r, k: k.axpy(x, x, x)),
    (ValueError, "made inside a branch or a loop", lambda x, r, k: leak(x)),
    (TypeError, "cond_fn returned", lambda x, r, k: thunks.while_loop(flag_in(x), lambda: x[0], print)),
    (TypeError, "returned a value", lambda x, r, k: x),
    (TypeError, "inside a JAX transformation", lambda x, r, k: lax.fori_loop(0, 3, lambda *_: thunks.memzero(x), None)),
    (ValueError, "overlap", lambda x, r, k: thunks.call_jax(lambda a, b: a.set(b[...]), x.at[1:], x.at[:-1])),
    (ValueError, "dtype bool", lambda x, r, k: thunks.while_loop(x, print, print)),
    (ValueError, "a race on argument 0", lambda x, r, k: in_flight(x, lambda: thunks.memzero(x.at[1]))),
    (ValueError, "a race", lambda x, r, k: in_flight(x, lambda: thunks.copy(x.at[3], x.at[7]))),
    (ValueError, "a race", lambda x, r, k: in_flight(x, lambda: in_flight(x, print))),
    (ValueError, "without async_done", lambda x, r, k: [thunks.async_start(lambda: None)].clear()),
    (ValueError, "nested over", lambda x, r, k: nested(x, 40)),
    (ValueError, r"has the shape \(8,\)", lambda x, r, k: thunks.kernel(k.axpy, x, x, x, x.at[:4])),
    (TypeError, "cannot take buffers", lambda x, r, k: thunks.kernel(k.reversed, x, x)),
    (js.LoadError, "no FFI handler", lambda x, r, k: thunks.custom_call("absent", [], [x])),
    (js.UnsupportedError, "CUDA", lambda x, r, k: thunks.ptx_kernel(x, written=[True], kernel_name="f", ptx="")),
    (ValueError, "shard_map", lambda x, r, k: thunks.all_reduce(x, x, "x")),
]


@pytest.mark.parametrize("kind, match, body", REFUSED)
def test_refusals(steps, kind, match, body):
    ref = jax.new_ref(jnp.ones(8))
    with pytest.raises(kind, match=match):
        thunks.jit(lambda x, read_only: body(x, read_only, steps))(ref, jnp.ones(8))
    assert ref[...].sum() == 8


@pytest.mark.parametrize("size", [1, 100_000], ids=["on the main thread", "on another"])
def test_ctrl_c_stops_an_endless_loop(size):
    code = """
        import os, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        loop = js.thunks.jit(lambda flag: js.thunks.while_loop(flag, lambda: js.thunks.copy(flag, flag), lambda: None))
        @jax.jit
        def f(x):
            ref = jax.new_ref(jnp.sin(x).sum() > 0)
            loop(ref)
            return ref[...]
        x = jnp.ones(int(sys.argv[1]))
        assert not f(0 * x)
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            f(x).block_until_ready()
        except KeyboardInterrupt:
            print("stopped", f(0 * x))
    """
    assert run_python(code, size, timeout=60) == "stopped False\n"


@pytest.mark.parametrize("shape", [(2, 2, 2), (2, 3, 4), (3, 2)])
def test_nested_vmaps_keep_their_axes(shape):
    def doubled(x):
        thunks.jit(lambda x: thunks.call_jax(lambda x: x.set(2 * x[...]), x))(ref := jax.new_ref(x))
        return ref[...]

    x = random(*shape)
    close(jax.vmap(jax.vmap(doubled))(x), 2 * x)
    close(jax.vmap(jax.vmap(doubled, -1, -1), 1, 1)(x), 2 * x)
