"""js.fuse: calling it, its results, and what it leaves to XLA."""

import inspect
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from fuse_support import assert_computes, assert_same, check, operations, recurrence
from jax import lax
from jax.experimental import pallas as pl
from support import close, f32, only_xla, random, run_python

import jaxsplice as js
from jaxsplice import thunks

W, XS = 0.5 * random(3, 3), random(6, 3)


def test_is_one_call_eagerly_and_traced():
    fused = js.fuse(recurrence)
    h, expected = XS[0].astype(np.float64), 0
    for x in XS:
        h, expected = np.tanh(W @ h + x), expected + h.sum()
    close(fused(W, XS), expected)
    assert operations(fused, W, XS) == ["module"]
    nested = js.fuse(lambda w, xs: jax.jit(fused)(w, xs) + jnp.sin(fused(w.T, xs)))
    assert operations(nested, W, XS) == ["module"]


def test_pytrees_keywords_and_static_arguments():
    @js.fuse(static_argnames="power")
    def f(tree, power, scale=1.0):
        """Its text."""
        return {"sum": sum(x**power for x in tree["parts"]) * scale, "none": None, "same": tree["parts"][0]}

    x = random(5)
    for result in f({"parts": [x, 2 * x]}, 2, scale=3), f({"parts": [x, 2 * x]}, power=2, scale=3):
        assert_same(result, {"sum": 15 * x**2, "none": None, "same": x})
    assert (f.__name__, f.__doc__, str(inspect.signature(f))) == ("f", "Its text.", "(tree, power, scale=1.0)")
    close(js.fuse(lambda mode, x: x if mode == "keep" else -x, 0)(mode="flip", x=x), -x)


def test_traces_once():
    traces = []
    f = js.fuse(lambda x: traces.append(x) or -x)
    for x in (1.0, 2.0):
        assert f(x) == -x
    assert len(traces) == 1


def test_types():
    def f(key, number, empty, flags, half):
        return key, jax.random.key_data(key)[0], number * 2, empty.sum(), empty + 1, ~flags, half * number, 7

    args = jax.random.key(3), 1.5, jnp.zeros((0, 3)), np.array([True, False]), jnp.ones(3, jnp.bfloat16)
    actual = check(f, *args)
    assert [jax.typeof(x) for x in actual] == [jax.typeof(x) for x in jax.jit(f)(*args)]
    assert js.fuse(lambda: None)() is None


def test_x64(x64):
    assert check(recurrence, W.astype(np.float64), XS.astype(np.float64)).dtype == np.float64


def test_closures_over_tracers_and_large_arrays():
    table = random(300_000)

    def outer(x, i):
        return js.fuse(lambda: jnp.asarray(table)[i] * x + W[0, 0])()

    close(jax.jit(outer)(2.0, 5), 2 * table[5] + W[0, 0])
    close(jax.grad(outer)(2.0, 5), table[5])
    inside_loop = js.fuse(lambda x: lax.fori_loop(0, 3, jax.jit(lambda i, x: x + jnp.asarray(table)[i]), x))
    close(inside_loop(0.0), table[:3].sum())
    for text in js.describe(outer, 2.0, 5), js.describe(inside_loop, 0.0):
        assert int(re.search(r"Module 0, (\d+) bytes", text)[1]) < table.nbytes / 10


def test_refs():
    total = jax.new_ref(jnp.zeros(()))

    @js.fuse(strict=True)
    def f(ref, read_only, i):
        own = jax.new_ref(read_only[...])
        lax.fori_loop(0, 3, lambda k, _: own.__setitem__(k, own[k] + k), None)
        ref[i] += own[2]
        total[...] += 1
        return own[...]

    ref = jax.new_ref(jnp.zeros(100_000))
    for _ in range(2):
        close(f(ref, jax.new_ref(jnp.ones(3)), 4), np.float32([1, 2, 3]))
    assert (ref[4], ref[...].sum(), total[...]) == (6, 6, 2)
    assert "aliases" in js.describe(f, ref, jax.new_ref(jnp.ones(3)), 4)


def test_an_update_in_a_nested_jit_is_in_place():
    bump = jax.jit(jax.checkpoint(lambda i, x: x.at[i].add(1)))
    x = jnp.arange(100_000.0)
    assert "aliases" in js.describe(js.fuse(bump), 4, x)
    for f in [
        lambda x: bump(4, x),
        lambda x: (bump(4, x), x),
        lambda x: bump(4, x)[3:6] - x[3:6],
        lambda x: (x[::-1] * 2, bump(4, x)),
        lambda x: (bump(4, x), bump(5, x)),
        lambda x: jax.jit(lambda y, z: bump(4, y) - z)(x, x),
    ]:
        jax.tree.map(np.testing.assert_array_equal, js.fuse(f, strict=True)(x), f(x))
    np.testing.assert_array_equal(x, np.arange(100_000))


def test_a_custom_rule_that_takes_a_ref_is_kept():
    @jax.custom_vjp
    def spy(ref, x):
        return x

    spy.defvjp(lambda ref, x: (x, ref), lambda ref, g: (ref.__setitem__(..., g), 2 * g))
    seen = jax.new_ref(0.0)
    with pytest.warns(js.FallbackWarning, match="passes a ref to a function with a custom rule"):
        assert jax.grad(js.fuse(lambda x: 3 * spy(seen, x)))(1.0) == 6
    assert seen[...] == 3


def test_methods_of_equinox_and_flax_modules():
    class Scaled(eqx.Module):
        w: jax.Array

        @js.fuse(strict=True)
        def __call__(self, x):
            return self.w @ x

    close(Scaled(W)(XS[0]), W @ XS[0])
    close(eqx.filter_grad(lambda model: model(XS[0]).sum())(Scaled(jnp.asarray(W))).w, np.tile(XS[0], (3, 1)))
    check(eqx.nn.MLP(3, 2, 8, 2, key=jax.random.key(0)), XS[0])
    dense = linen.Dense(4)
    check(dense.apply, dense.init(jax.random.key(0), XS), XS)


def test_indices_out_of_range_follow_jax():
    def f(x, i):
        ref = jax.new_ref(x)
        ref[i[0]] = 5.0
        updates = x.at[i].add(1), x.at[i].set(2, mode="clip"), lax.dynamic_update_slice(x, x[:2], i[:1])
        return x[i], x.at[i].get(mode="fill"), lax.dynamic_slice(x, i[1:2], [3]), updates, ref[...], ref[i[1]]

    check(f, random(5), np.int32([9, -7, 2, -1, 2**31 - 1]))


def test_hundreds_of_arrays_are_one_module():
    leaves = list(random(150, 2))
    assert operations(js.fuse(lambda xs: [x + 1 for x in xs]), leaves) == ["module"]
    check(lambda xs: [x + 1 for x in xs], leaves)


def partly(x):
    y = lax.fori_loop(0, 3, lambda _, y: jnp.sin(y), x)
    return lax.scan(lambda c, r: (jnp.cos(only_xla(c * r)), None), y[0], y)[0].sum()


def test_only_the_equation_is_left_to_xla_with_one_warning():
    line = partly.__code__.co_firstlineno + 2
    with pytest.warns(js.FallbackWarning, match=f"partly.*only_xla, at .*test_fuse.py:{line}") as caught:
        actual = jax.jit(jax.value_and_grad(js.fuse(partly)))(XS)
    assert [(w.filename, w.lineno) for w in caught] == [(__file__, line)]
    assert_computes(actual, jax.value_and_grad(partly), XS)
    with pytest.warns(js.FallbackWarning):
        left = operations(js.fuse(partly), XS)
    assert (left.count("module"), left.count("while")) == (4, 1) and not {"sine", "cosine", "multiply"} & set(left)


def test_strict_refuses_with_the_line():
    with pytest.raises(js.UnsupportedError, match=r"cannot fuse partly.*only_xla, at .*test_fuse.py:\d+.*drop strict"):
        js.fuse(partly, strict=True)(XS)


def test_call_jax_warns_too_and_keeps_the_neighbours():
    def run(x):
        thunks.jit(lambda x: thunks.call_jax(lambda x: x.set(jnp.cos(only_xla(jnp.sin(x[...])))), x))(
            r := jax.new_ref(x)
        )
        return r[...]

    with pytest.warns(js.FallbackWarning, match="only_xla, at .*test_fuse.py"):
        assert not {"sine", "cosine"} & set(operations(run, XS))
        close(run(XS), np.cos(np.sin(XS)))


def test_dead_code_blocks_nothing():
    check(lambda x: (jax.random.key(0), only_xla(x), x + 1)[2], XS)


def test_what_xla_is_faster_at_goes_to_it_silently():
    f = lambda a, b: jnp.cumsum(jnp.cumsum(a, 1) @ b.T, 1)
    a = random(256, 256) / 16
    check(f, a, a, strict=False)
    assert operations(js.fuse(f), a, a) == ["module", "dot_general", "module"]
    assert operations(js.fuse(f, strict=True), a, a) == ["module"]
    assert "XLA is faster" in js.describe(js.fuse(f), a, a)
    assert "module" not in operations(js.fuse(lambda a: jnp.tanh((2 * a) @ a)), a)  # XLA fuses those itself


def test_is_plain_on_a_gpu_or_a_tpu():
    batched = jax.vmap(js.fuse(lambda x: lax.cond(x[0, 0] > 0, recurrence, lambda w, x: w.sum(), W, x), strict=True))
    for platform in "cuda", "tpu":
        text = jax.jit(batched).trace(f32(5, 6, 3)).lower(lowering_platforms=(platform,)).as_text()
        assert "jaxsplice.module" not in text and text.count("stablehlo.while") == 1
    both = jax.jit(js.fuse(recurrence)).trace(W, XS).lower(lowering_platforms=("cpu", "tpu")).as_text()
    assert both.count("@jaxsplice.module") == both.count("stablehlo.while") == 1


def test_symbolic_shapes_are_left_to_xla():
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), np.float32)
    with pytest.warns(js.FallbackWarning, match="symbolic shape"):
        exported = jax.export.export(js.fuse(lambda x: x.sum(0)))(spec)
    close(exported.call(XS), XS.sum(0))


def test_disable_jit_runs_python():
    with jax.disable_jit():
        assert js.fuse(lambda x: -x if x > 0 else x)(jnp.float32(2)) == -2


def test_debug_nans_and_the_profiler_name_the_function(lib):
    def entropy(p):
        return -(p * jnp.log(p)).sum()

    with jax.debug_nans(True):
        with pytest.raises(FloatingPointError, match="in log, in the fused function entropy"):
            js.fuse(entropy)(-np.ones(3))
        for call in lib.sine, jax.jit(lambda x: lib.sine(x)):
            with pytest.raises(FloatingPointError, match="encountered in sine"):
                call(np.float32("inf"))
    assert " %entropy" in jax.jit(lambda p: 2 * js.fuse(entropy)(p)).lower(XS).compile().as_text()


def test_bad_calls():
    with pytest.raises(TypeError, match="takes a function first"):
        js.fuse(3)
    with pytest.raises(jax.errors.TracerBoolConversionError, match="argument size"):
        js.fuse(lambda size: 1 if size > 2 else 0)(1)


def test_exports_and_standalone_libraries(tmp_path, lib):
    f = js.fuse(lambda w, xs: recurrence(w, xs) + lax.fori_loop(0, 2, lambda _, x: lib.hypot2(x, x), xs[0, 0]))
    close(js.aot.build(f, W, XS, out_dir=tmp_path).run(W, XS), f(W, XS))
    js.export.save(tmp_path / "f", js.fuse(recurrence), W, XS, vjp_order=1)
    code = "print(jax.grad(js.export.load(sys.argv[1], trust=True))(jnp.eye(3), jnp.ones((6, 3)))[0, 0])"
    close(
        float(run_python(code, tmp_path / "f", env={"PATH": ""})),
        jax.grad(recurrence)(np.eye(3), np.ones((6, 3)))[0, 0],
    )


PROGRAM = """
    import hashlib, os
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
    step = lambda y, _: (y + 0.1 * jnp.sin(y @ y.T @ y), None)
    settle = jax.vmap(lambda y: jax.lax.scan(step, y, length=20)[0])
    f = js.fuse(lambda x: (settle(x).sum(0), jax.scipy.special.gammaln(x).sum()))
    print(hashlib.sha256(b"".join(x.tobytes() for x in f(np.random.default_rng(0).random((9999, 2, 2))))).hexdigest())
"""


def test_a_second_process_runs_no_compiler_and_threads_change_no_bit(tmp_path):
    compiler = tmp_path / "cxx"
    compiler.write_text(f'#!/bin/sh\necho >> "{tmp_path}/runs"\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    first = run_python(PROGRAM, 1, env={"CXX": compiler, "PYTHONHASHSEED": 1})
    (tmp_path / "runs").unlink()
    assert run_python(PROGRAM, 64, env={"CXX": compiler, "PYTHONHASHSEED": 2}) == first
    assert not (tmp_path / "runs").exists()


def test_needs_no_system_compiler(tmp_path):
    code = """
        f = lambda x: jax.lax.fori_loop(0, 9, lambda _, y: jnp.sin(y @ x) + jax.scipy.special.gammaln(y * y + 1), x)
        x = np.eye(40) / 2
        sys.modules["ziglang"] = None
        try:
            js.fuse(f)(x)
        except js.CompileError as error:
            print(error)
        del sys.modules["ziglang"]
        np.testing.assert_allclose(js.fuse(f)(x), f(x), atol=1e-5)
    """
    assert "pip install 'jaxsplice[compiler]'" in run_python(code, env={"PATH": "", "JAXSPLICE_CACHE_DIR": tmp_path})


def test_ctrl_c_stops_a_long_loop():
    code = """
        import os, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        endless = lambda x: jax.lax.while_loop(lambda y: y > 0, lambda y: y + jnp.sin(y) ** 2, x)
        inner = lambda _, y: jax.lax.fori_loop(0, 10**6, lambda _, y: jnp.sin(y), y)
        counted = lambda x: jax.lax.fori_loop(0, 30_000 * x.astype(int), inner, x)

        def nested(x, depth=5):  # each loop is short, and only the data tells its length
            body = jnp.sin if depth == 0 else lambda y: nested(x, depth - 1) + y
            return jax.lax.fori_loop(0, 90 * x.astype(int), lambda _, y: body(y), x)

        batches = [(jax.vmap(f), np.ones(100_000, np.float32)) for f in (endless, nested)]
        for f, x in [(endless, 1.0), (counted, 1.0), (nested, 1.0), *batches]:
            f = js.fuse(f)
            f(0 * x).block_until_ready()
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                f(x).block_until_ready()
            except KeyboardInterrupt as interrupt:
                assert interrupt.__traceback__
                print("stopped", f(0 * x).sum())
    """
    assert run_python(code, timeout=60) == "stopped 0.0\n" * 5


def test_ctrl_c_stops_a_loop_of_few_slow_calls():
    code = """
        import os, signal, time
        signal.signal(signal.SIGINT, signal.default_int_handler)
        calls = []

        def slow(x):
            calls.append(x)
            if len(calls) == 3:
                os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.2)
            return x

        f = js.fuse(lambda x: jax.lax.fori_loop(0, 25, lambda _, y: js.pure_callback(slow, y, y) + 1, x))
        try:
            f(np.zeros(100_000, np.float32)).block_until_ready()
        except KeyboardInterrupt:
            time.sleep(2)
            print(len(calls))
    """
    assert int(run_python(code, timeout=60)) <= 5


def test_nested_state():
    @pl.run_state
    def f(outer):
        @pl.run_state
        def inner(ref):
            ref[...] += 1
            lax.fori_loop(0, 2, lambda i, _: outer.set(outer[...] * ref[i]), None)
            pl.run_state(lambda innermost: ref.set(ref[...] + innermost[...] + outer[...]))(ref[...])

        outer[...] += inner(outer[...])

    def with_a_new_ref(x):
        ref = jax.new_ref(x)
        return pl.run_state(lambda own: ref.set(ref[...] * own[...]))(x + 1), jax.freeze(ref)

    check(f, XS)
    check(with_a_new_ref, XS)
