"""js.enable, and jit's options on js.fuse."""

import concurrent.futures
import logging
import pickle
import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuse_support import recurrence
from jax import lax
from jax._src.interpreters import mlir
from support import close, mesh, only_xla, random, sharded

import jaxsplice as js
from jaxsplice import _toolchain
from jaxsplice._compiler import pipeline
from jaxsplice._switch import lowering

W, XS = random(2, 2) / 2, random(4000, 2)


def reference(w=W, xs=XS):
    h, total = xs[0].astype(float), 0
    for x in xs:
        h, total = np.tanh(w @ h + x), total + h.sum()
    return total


def fresh():
    return jax.jit(lambda w, xs: recurrence(w, xs))


def is_fused(jitted, *args):
    return "@jaxsplice.module" in jitted.lower(*args or (W, XS)).as_text()


@pytest.fixture
def said(caplog):
    """Gives a function that returns what the logger has said since it was last called."""
    caplog.set_level(logging.INFO, "jaxsplice")

    def take():
        messages = [record.getMessage() for record in caplog.records if record.name == "jaxsplice"]
        caplog.clear()
        return "\n".join(messages)

    return take


def test_it_reaches_a_function_that_has_run_and_then_restores_jax(said):
    f, original = fresh(), mlir.lower_jaxpr_to_module
    before, text = f(W, XS), f.lower(W, XS).as_text()
    with js.enable():
        close(f(W, XS), reference(), 1e-3)
        assert said() == "fused lambda into 1 piece"
        with js.enable(False):
            assert not is_fused(f)
    assert (f(W, XS), f.lower(W, XS).as_text(), said()) == (before, text, "")
    assert mlir.lower_jaxpr_to_module is original


def test_a_block_holds_in_one_thread_and_a_call_in_all():
    with concurrent.futures.ThreadPoolExecutor(1) as other:
        with js.enable():
            assert is_fused(fresh()) and not other.submit(is_fused, fresh()).result()
        js.enable()
        try:
            with js.enable(False):
                assert not is_fused(fresh()) and other.submit(is_fused, fresh()).result()
            assert is_fused(fresh())
        finally:
            js.enable(False)
        assert not other.submit(is_fused, fresh()).result()


def test_blocks_of_two_threads_may_overlap():
    entered, left = threading.Event(), threading.Event()

    def outlast():
        with js.enable():
            entered.set()
            assert left.wait(60)
            return is_fused(fresh())

    with concurrent.futures.ThreadPoolExecutor(1) as other:
        with js.enable():
            outcome = other.submit(outlast)
            assert entered.wait(60)
        left.set()
        assert outcome.result() and not is_fused(fresh())


def test_what_cannot_repay_its_build_builds_nothing(said, monkeypatch):
    monkeypatch.setattr(pipeline, "compile_program", lambda *_: pytest.fail("it was built"))
    large, key = jnp.ones((600, 600)), jax.random.key(0)
    with js.enable():
        jax.grad(lambda x: jnp.sort(x).cumsum()[::2].sum())(XS[:, 0])
        assert said() == ""
        jax.jit(lambda x: jnp.sin(x).sum() * 2)(large)
        assert "too few operations" in said()
        jax.jit(lambda key: jax.random.gamma(key, 3.0) + 1).lower(key)
        assert "left lambda to XLA" in said()
        recurrence(W, XS)  # a loop outside any jit
        assert "calls to repay the build" in said()
        jax.jit(lambda x: lax.fori_loop(0, 30, lambda _, x: x @ x, x)).lower(large)
        assert "large matrix products" in said()


def test_a_long_loop_and_a_step_are_worth_it():
    def step(state):
        for _ in range(20):
            state = jnp.tanh(state) * 0.9 + 0.1
        return state

    count_up = lambda x: lax.while_loop(lambda s: s[0] < 10**7, lambda s: (s[0] + 1, jnp.cos(s[1])), (0, x))[1]
    with js.enable():
        assert is_fused(jax.jit(count_up), 1.0)
        assert is_fused(jax.jit(step), jnp.ones(20_000))
        assert not is_fused(jax.jit(lambda x: step(x).sum()), jnp.ones(20_000))


def test_what_does_not_compile_stays_with_xla_in_silence(said):
    with js.enable(), warnings.catch_warnings(action="error"):
        close(jax.jit(lambda w, xs: recurrence(only_xla(w), xs))(W, XS), reference(), 1e-3)
    assert "XLA keeps the primitive only_xla, at " in said()


@pytest.mark.parametrize("fault", ["our compiler", "no C++ compiler"])
def test_a_failure_warns_once_and_leaves_the_function_to_xla(fault, monkeypatch, tmp_path, said):
    monkeypatch.setattr(lowering, "_has_failed", threading.Event())
    monkeypatch.setenv("JAXSPLICE_CACHE_DIR", str(tmp_path))
    if fault == "our compiler":
        monkeypatch.setattr(pipeline, "compile_program", lambda *_: 1 / 0)
    else:
        monkeypatch.setenv("CXX", "no-such-compiler")
        assert not _toolchain.has_compiler()
    with js.enable(), pytest.warns(js.FallbackWarning, match="ZeroDivisionError|no-such-compiler") as caught:
        close([fresh()(W, XS), fresh()(W, XS)], [reference()] * 2, 1e-3)
    assert len(caught) == 1 and said().count("left lambda to XLA") == 2


def test_a_programs_own_error_is_raised_as_it_is():
    unlowerable = jax.extend.core.Primitive("unlowerable")
    unlowerable.def_abstract_eval(lambda x: x)
    with js.enable(), warnings.catch_warnings(action="error"), pytest.raises(NotImplementedError, match="unlowerable"):
        jax.jit(lambda w, xs: recurrence(unlowerable.bind(w), xs))(W, XS)


def test_an_export_stays_portable():
    with js.enable():
        assert "custom_call" not in jax.export.export(fresh())(W, XS).mlir_module()


def test_donation_callbacks_refs_and_debug_nans(said):
    seen, total = [], jax.new_ref(0.0)

    def f(log, w, xs):
        value = recurrence(w, xs)
        jax.debug.callback(seen.append, value, ordered=True)
        total[...] += 1
        return log.at[3].set(jax.pure_callback(np.negative, value, value))

    step, log = jax.jit(f, donate_argnums=0), jnp.zeros(10_000)
    address = log.unsafe_buffer_pointer()
    with js.enable():
        result = step(step(log, W, XS), W, XS)
        jax.effects_barrier()
        assert "fused f into 1 piece" in said()
        with jax.debug_nans(), pytest.raises(FloatingPointError):
            jax.jit(lambda w, xs: jnp.log(-abs(recurrence(w, xs))))(W, XS)
    close([*seen, -result[3], total[...]], [*[reference()] * 3, 2], 1e-3)
    assert log.is_deleted() and result.unsafe_buffer_pointer() == address


@pytest.mark.parametrize("how", ["automatic", "shard_map", "pmap"])
def test_several_devices_keep_their_shardings(how, said):
    devices, ws = mesh(4), np.stack([W, W / 2, -W, W / 4])
    each = jax.vmap(lambda w: recurrence(w, jnp.sin(jnp.arange(8000.0)).reshape(-1, 2) * w[0, 0]))
    if how == "pmap":
        f, ws = jax.pmap(each), ws[:, None]
    else:
        f = jax.jit(
            each if how == "automatic" else jax.shard_map(each, mesh=devices, out_specs=jax.P("x"), in_specs=jax.P("x"))
        )
        ws = sharded(ws, devices, "x")
    expected = f(ws)
    with js.enable():
        actual = f(ws)
    close(actual, expected, 1e-3)
    assert actual.sharding == expected.sharding
    assert ("XLA may spread it" if how == "automatic" else "into 1 piece") in said()


def test_a_fused_function_keeps_its_own_options():
    with js.enable(), pytest.raises(js.UnsupportedError):
        js.fuse(lambda w, xs: recurrence(only_xla(w), xs), strict=True)(W, XS)


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"use jaxsplice\.fuse"):
        js.enable(recurrence)
    with pytest.raises(ValueError, match="platforms must list"):
        js.enable(platforms=["tpu"])
    with pytest.raises(TypeError, match="has the option 'donate'"):
        js.fuse(donate=0)


def set_first(x, scale):
    return x.at[0].set(scale)


def test_fuse_takes_the_options_of_jit():
    donating = pickle.loads(pickle.dumps(js.fuse(donate_argnames="x", static_argnums=1, keep_unused=True)(set_first)))
    x = jnp.zeros(8)
    assert donating(x, 2.0)[0] == 2 and x.is_deleted()
    sharding = jax.NamedSharding(mesh(4), jax.P("x"))
    assert js.fuse(jnp.negative, in_shardings=sharding, out_shardings=sharding)(np.ones(8)).sharding == sharding


def test_fuse_has_the_methods_of_jit():
    traces = []
    f = js.fuse(lambda x: traces.append(x) or x + 1)
    assert f.eval_shape(XS).shape == f.trace(XS).out_info.shape == f.lower(XS).out_info.shape == XS.shape
    assert len(traces) == 1
    f.clear_cache()
    f.eval_shape(XS)
    assert len(traces) == 2
