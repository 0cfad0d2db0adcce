"""Kernels, callbacks and handlers inside a fused function. Each is a thunk of the one module."""

import gzip
import os

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuse_support import assert_computes, check, operations
from jax import lax
from jax.experimental import io_callback
from jax.experimental.sparse.linalg import spsolve
from pass_support import compile_fused, watching
from support import ROOT, close, f32, fails, random, run_python

import jaxsplice as js
from jaxsplice import thunks
from jaxsplice._compiler import ir, pipeline

XS = random(5, 8)


def deep(call):
    """A function that makes the call in a branch of a loop."""
    step = lambda c, x: (lax.cond(x[0] > -0.5, call, lambda c: c - 1, c + x), c.sum())
    return lambda xs: lax.scan(step, xs[0], xs)


def check_one_module(f, *args, **options):
    check(f, *args, **options)
    assert [name for name in operations(js.fuse(f), *args) if name != "create_token"] == ["module"]


def test_kernels_pallas_calls_and_programs(lib):
    def kernel(x, o):
        o[...] = jnp.tanh(x[...])

    @thunks.jit(scratch_shapes=[f32(8)])
    def program(x, scratch):
        thunks.kernel(lib.center, x, scratch, scale=2.0)
        thunks.call_jax(lambda x, scratch: x.set(lib.sine(scratch[...])), x, scratch)

    def call(x):
        updated, total = lib.accumulate(x, lib.center(x, scale=0.5))
        program(ref := jax.new_ref(js.pallas.pallas_call(kernel, f32(8))(updated)))
        return lib.hypot2(ref[...], 0.1 * total) + lib.top(x, k=2)[0].sum() + lib.center(x[:0], scale=1.0).sum()

    check_one_module(deep(call), XS)


def test_callbacks():
    kinds = []

    def theirs(x):
        kinds.append(isinstance(x, jax.Array))
        return {"y": x.at[0].set(1), "sign": x[0] > 0}

    def fill(context, out, x):
        np.asarray(out)[...] += 1

    def call(x):
        x = jax.pure_callback(theirs, {"y": f32(8), "sign": x[0] > 0}, x)["y"] + js.pure_callback(np.sin, x, x)
        return js.buffer_callback(fill, x, input_output_aliases={0: 0})(js.host_op(np.cos, "()->()")(x))

    check_one_module(deep(call), XS)
    assert kinds and all(kinds)


def test_effects_keep_their_order_with_those_outside(capsys):
    seen = []
    note = lambda callback, x: callback(lambda x: seen.append(int(x)), None, x, ordered=True)

    def step(i, _):
        note(io_callback, 10 * i)
        jax.debug.print("a{}", i, ordered=True)
        js.debug_print("b{}", i, ordered=True)
        note(js.io_callback, 10 * i + 1)

    fused = js.fuse(lambda: lax.fori_loop(1, 3, step, None), strict=True)
    compiled = jax.jit(lambda x: (note(io_callback, x), fused(), note(io_callback, -x))).lower(1).compile()
    only_theirs = js.fuse(lambda x: note(io_callback, x)).lower(1).compile()
    for _ in range(2):
        compiled(1)
        only_theirs(7)
    jax.effects_barrier()
    assert seen == [1, 10, 11, 20, 21, -1, 7] * 2
    assert capsys.readouterr().out.split() == ["a1", "b1", "a2", "b2"] * 2


def test_channels():
    inbox, outbox = js.Channel("in", timeout=20), js.Channel("out", timeout=20)
    step = lambda _, total: (js.send(outbox, total), total + js.recv(inbox, f32()))[1]
    result = js.fuse(lambda x: lax.fori_loop(0, 3, step, x), strict=True)(1.0)
    for _ in range(3):
        inbox.put(outbox.get(20))
    assert result == 8


def test_a_lowering_that_calls_python():
    solve = lambda data, b: spsolve(data, jnp.int32([0, 1, 1]), jnp.int32([0, 2, 3]), b)
    check_one_module(lambda xs: lax.map(lambda x: solve(x[:3], x[3:5]), xs), XS)


def test_jaxs_callbacks_and_lapack_run_from_an_export_in_a_new_process(tmp_path):
    def f(x):
        jax.debug.print("print {}", x[0, 0], ordered=True)
        jax.debug.callback(lambda x: print("callback", x), x[0, 0], ordered=True)
        x = jax.pure_callback(lambda x: np.asarray(x) + 1, x, io_callback(lambda x: 2 * x, x, x))
        return jnp.linalg.cholesky(x)[0, 0] + spsolve(x[0, :1], jnp.int32([0]), jnp.int32([0, 1]), x[0, :1] / 2)[0]

    js.export.save(tmp_path / "f", js.fuse(f, strict=True), f32(20, 20), pickle_callbacks=True)
    code = "y = js.export.load(sys.argv[1], trust=True)(4 * jnp.eye(20)); jax.effects_barrier(); print(y)"
    assert run_python(code, tmp_path / "f").splitlines() == ["print 4.0", "callback 4.0", "3.5"]


def test_the_first_of_many_failures_is_reported(lib):
    f = jax.vmap(js.fuse(lambda x: lax.while_loop(lambda y: y != 1, lambda y: lib.checked_sqrt(y), x)))
    with fails(r"jaxsplice: kernel 'checked_sqrt' failed: negative \S+ value -\d+(\n|$)"):
        f(-np.arange(1, 100_000, dtype=np.float32)).block_until_ready()
    assert (f(np.full(99_999, 1, np.float32)) == 1).all()


def test_diffrax_checks_for_errors_as_under_jit(tmp_path):
    def solve(rate):
        term, controller = diffrax.ODETerm(lambda t, y, _: -rate * y), diffrax.PIDController(1e-5, 1e-7)
        return diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 0, 1, 0.1, 1.0, stepsize_controller=controller, max_steps=30
        ).ys

    fused = js.fuse(solve, strict=True)
    close(fused(2.0), np.exp([-2.0]), 1e-4)
    assert operations(fused, 2.0) == ["module"]
    with fails("maximum number of solver steps was reached"):
        fused(1e4).block_until_ready()

    with pytest.raises(js.UnsupportedError, match='callbacks="fail"'):
        js.aot.build(solve, 2.0, out_dir=tmp_path)
    with pytest.raises(ValueError, match='"refuse" or "fail"'):
        js.aot.build(solve, 2.0, out_dir=tmp_path, callbacks=True)
    library = js.aot.build(solve, 2.0, out_dir=tmp_path, callbacks="fail")
    with pytest.raises(
        js.Error, match=r"reached the callback \S+, at \w+\.py:\d+, which a standalone library cannot run"
    ):
        library.run(np.float32(1e4))
    close(library.run(np.float32(2)), np.exp([-2.0]), 1e-4)


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the golden export has code for x86-64")
def test_the_golden_export_with_a_routine(tmp_path):
    """It was made from deep(lambda x: js.pure_callback(np.sin, x, lib.sine(x)))."""
    (tmp_path / "f").write_bytes(gzip.decompress((ROOT / "tests/golden/v1/routine-x86_64.gz").read_bytes()))
    js.register_callback("golden.sin", np.sin)
    assert_computes(js.export.load(tmp_path / "f", trust=True)(XS), deep(lambda x: jnp.sin(jnp.sin(x))), XS)


def _filtered(clean):
    """A batch of filters, each of which passes its matrix through `clean` in every step."""

    def one(matrix, x):
        def step(carry, _):
            matrix, x = carry
            x = jnp.tanh(matrix @ x)
            return (clean(0.9 * matrix + 0.1 * jnp.outer(x, x)), x), None

        return lax.scan(step, (matrix, x), length=40)[0]

    return jax.vmap(one), (np.tile(np.eye(8, dtype="f"), (70, 1, 1)), random(70, 8))


def _clip_spectrum(matrix):
    values, vectors = jnp.linalg.eigh(matrix)
    return (vectors * values.clip(0.1, 2)) @ vectors.T


@pytest.mark.parametrize("callee", ["LAPACK", "a kernel"])
def test_a_call_in_a_batch_leaves_the_time_loop_inside_the_lanes_and_threads(lib, callee):
    center_row = lambda matrix: matrix.at[0].set(lib.center(matrix[0], scale=1.0))
    f, args = _filtered(_clip_spectrum if callee == "LAPACK" else center_row)
    with watching(pipeline, "vectorise") as calls:
        compile_fused(f, *args)
    ((scheduled, _),) = calls
    (outer,) = (s for s in scheduled if ir.has_call([s]))
    loops = [s for s in ir.nested([outer]) if isinstance(s, ir.Loop) and ir.has_call([s])]
    assert loops[-1].count.most == 40
    # LAPACK takes so long that lanes would gain nothing, and the kernel so little that threads would not.
    assert outer.threaded if callee == "LAPACK" else any(loop.variable.lane for loop in loops)
    np.testing.assert_allclose(js.fuse(f)(*args)[0], jax.jit(f)(*args)[0], atol=1e-4)


def test_lapack_is_called_for_each_matrix_of_a_batch_with_two_axes():
    matrices = random(3, 5, 6, 4)
    u, s, vt = js.fuse(lambda x: jnp.linalg.svd(x, full_matrices=False), strict=True)(matrices)
    np.testing.assert_allclose(s, np.linalg.svd(matrices.astype(float), compute_uv=False), atol=1e-5)
    np.testing.assert_allclose((u * s[..., None, :]) @ vt, matrices, atol=1e-5)
