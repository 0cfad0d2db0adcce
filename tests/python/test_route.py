"""The one route: what is asked before lowering, what is lowered, and the source lines that reach the end."""

import collections
import os
from unittest import mock

import equinox
import equinox.internal
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuse_support import check
from jax import lax
from jax.experimental import pallas as pl
from pass_support import compile_all, compile_fused
from support import close, f32, only_xla, random

import jaxsplice as js
from jaxsplice._compiler import ir
from jaxsplice._partition import route


@pytest.fixture
def lowerings():
    """Counts how often each equation is lowered."""
    counts, lower_piece = collections.Counter(), route.lower_piece

    def counting(piece, plans, devices):
        counted = lambda b, eqn, *operands: counts.update([eqn]) or plans[eqn](b, eqn, *operands)
        return lower_piece(piece, dict.fromkeys(plans, counted), devices)

    with mock.patch.object(route, "lower_piece", counting):
        yield counts


def with_many_cuts(x):
    def step(y, _):
        for _ in range(5):
            y = only_xla(lax.sin(y)) * 0.5
        return y, None

    return lax.cos(lax.scan(step, lax.exp(x), length=3)[0])


def in_a_program(function):
    def run(x):
        out = jax.new_ref(jnp.zeros_like(x))
        js.thunks.jit(lambda x, out: js.thunks.call_jax(lambda x, out: out.set(function(x[...])), x, out))(x, out)
        return jax.freeze(out)

    return run


@pytest.mark.parametrize("front_end", [js.fuse, in_a_program])
def test_an_equation_beside_a_cut_is_lowered_once(front_end, lowerings):
    x = random(10)
    with pytest.warns(js.FallbackWarning, match="only_xla"):
        close(jax.jit(front_end(with_many_cuts))(x), jax.jit(with_many_cuts)(x))
    assert collections.Counter(eqn.primitive.name for eqn in lowerings)["sin"] == 5
    assert set(lowerings.values()) == {1}


def test_nothing_is_lowered_of_what_is_refused(lowerings, tmp_path):
    kernel = lambda x_ref, o_ref: o_ref.set(only_xla(jnp.sin(x_ref[...])))
    with pytest.raises(js.UnsupportedError, match="only_xla"):
        js.pallas.pallas_call(kernel, f32(10))(random(10))
    with pytest.raises(js.UnsupportedError, match="only_xla"):
        js.aot.build(with_many_cuts, f32(10), out_dir=tmp_path)
    assert not lowerings


def unless(is_taken, x):
    return lax.cond(is_taken, only_xla, jnp.sin, x)


NEVER_RUN = {
    "another platform's branch": lambda x: lax.platform_dependent(x, cpu=jnp.sin, default=only_xla),
    "a literal": lambda x: unless(False, x),
    "a clamped index": lambda x: lax.switch(7, [only_xla, only_xla, jnp.sin], x),
    "arithmetic": lambda x: unless(jnp.int32(1) > 2, x),
    "a captured array": lambda x: unless(jnp.any(jnp.asarray(np.arange(5)) > 4), x),
    "through a jit": lambda x: jax.jit(unless)(False, x),
    "Equinox": lambda x: unless(equinox.internal.unvmap_any(jnp.arange(3) > 5), x),
    "no trips": lambda x: lax.fori_loop(0, 0, lambda _, x: only_xla(x), x),
    "counters": lambda x: lax.fori_loop(
        2, 5, lambda i, x: lax.fori_loop(0, 3, lambda j, x: unless(i + j > 6, x), x), x
    ),
    "scanned values": lambda x: lax.scan(lambda x, k: (unless(k == 2, x), None), x, np.array([1, 3]))[0],
}
MAY_RUN = {
    "data": lambda x: unless(x[0] > 99, x),
    "one trip": lambda x: lax.fori_loop(
        2, 5, lambda i, x: lax.fori_loop(0, 3, lambda j, x: unless(i + j > 5, x), x), x
    ),
    "one of two calls": lambda x: (lambda f: f(True, f(False, x)))(jax.jit(unless)),
    "a carry that is no counter": lambda x: lax.scan(
        lambda c, _: ((2 * c[0], unless(c[0] == 4, c[1])), None), (1, x), length=3
    )[0][1],
}


@pytest.mark.parametrize("name", NEVER_RUN)
def test_code_that_never_runs_may_hold_anything(name):
    check(NEVER_RUN[name], random(10))


@pytest.mark.parametrize("name", MAY_RUN)
def test_code_that_may_run_is_refused(name):
    with pytest.warns(js.FallbackWarning, match="only_xla"):
        close(js.fuse(MAY_RUN[name])(random(10)), MAY_RUN[name](random(10)))


def test_a_branch_that_no_step_of_a_grid_takes():
    def kernel(x_ref, o_ref):
        x = equinox.error_if(x_ref[...], jnp.asarray(x_ref.shape[0]) < 1, "empty")
        o_ref[...] = unless(pl.program_id(0) > 1, x)

    x = random(10)
    close(js.pallas.pallas_call(kernel, x, grid=(2,))(x), np.sin(x))
    with pytest.raises(js.UnsupportedError, match="only_xla"):
        js.pallas.pallas_call(kernel, x, grid=(3,))(x)


def test_a_ref_of_keys_is_refused():
    kernel = lambda key, o_ref: o_ref.set(jax.random.uniform(key[...], (4,)))
    with pytest.raises(js.UnsupportedError, match="key_data"):
        js.pallas.pallas_call(kernel, f32(4))(jax.random.key(1))


def activation(x):
    return jnp.tanh(x)


def model(w, xs):
    def step(h, x):
        h = w @ h
        h = activation(h + x)
        return h, h.max()

    return lax.scan(step, xs[0], xs)[1]


def operations_by_line(piece):
    """For each operation of the final IR, the functions and lines of its call stack, counted from each `def`."""
    starts = {f.__name__: f.__code__.co_firstlineno for f in (activation, model)}
    found = collections.defaultdict(set)
    for x in (x for s in ir.nested(piece.final) for x in s.nodes if x.location):
        frames = [frame for frame in x.location.frames if frame.file == __file__]
        names = [frame.function.partition(".")[0] for frame in frames]
        found[x.op].add(
            tuple((name, x.line - starts[name]) for name, x in zip(names, frames, strict=True) if name in starts)
        )
    return found


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
@pytest.mark.parametrize("size", [3, 40], ids=["unrolled", "in vectors"])
@pytest.mark.parametrize("under", [lambda f: f, lambda f: jax.vmap(f, (None, 1))], ids=["alone", "under vmap"])
def test_operations_keep_their_lines_through_every_pass(platform, size, under):
    xs = f32(100, size) if under(model) is model else f32(100, 64, size)
    piece = compile_fused(under(model), f32(size, size), xs, platform=platform)
    assert all(s.location.line.file == __file__ for s in ir.nested(piece.final))
    found = operations_by_line(piece)
    assert {stack[:3] for stack in found["tanh"]} == {(("activation", 1), ("model", 3), ("model", 6))}
    assert {stack[0] for stack in found["max"]} == {("model", 4)}


def test_a_gradient_has_the_lines_of_what_it_differentiates():
    piece = compile_fused(jax.grad(lambda w, xs: model(w, xs).sum()), f32(3, 3), f32(100, 3))
    assert {stack[0] for stack in operations_by_line(piece)["sub"]} >= {("activation", 1)}


def test_a_pallas_kernel_has_lines_too():
    def kernel(x_ref, o_ref):
        o_ref[...] = activation(x_ref[...])

    spec = pl.BlockSpec((8,), lambda i: i)
    (piece,) = compile_all(js.pallas.pallas_call(kernel, f32(64), grid=(8,), in_specs=[spec], out_specs=spec), f32(64))
    assert all(s.location.line.file == __file__ for s in ir.nested(piece.final))
    assert operations_by_line(piece)["tanh"] == {(("activation", 1),)}


def test_debug_prints_each_stage_of_a_fused_function(capsys):
    w, xs = random(3, 3), random(20, 3)
    close(
        jax.grad(lambda w: js.fuse(model, debug=True)(w, xs).sum())(w), jax.grad(lambda w: model(w, xs).sum())(w), 1e-4
    )
    text = capsys.readouterr().out
    headings = "Piece 0 of model", "After lowering", "The schedule for", "After fitting rows", "The C++"
    assert sorted(map(text.index, headings)) == list(map(text.index, headings))
    line = str(activation.__code__.co_firstlineno + 1)
    rows = [
        row for row in text[text.index("After making scalars") : text.index("The C++")].splitlines() if "tanh(" in row
    ]
    assert rows
    assert all(f"# {os.path.basename(__file__)}:" in row and line in row.partition("#")[2] for row in rows)
    js.fuse(model)(w, xs)
    assert not capsys.readouterr().out


def test_debug_names_cuts_and_calls_even_from_inside_another_fused_function(capsys):
    inner = js.fuse(lambda x: js.pure_callback(np.sin, x, x), debug=True)
    with pytest.warns(js.FallbackWarning):
        js.fuse(lambda x: only_xla(inner(x)))(random(3))
    text = capsys.readouterr().out
    assert "call sin(" in text
    assert f"the primitive only_xla, at {__file__}:" in text.partition("Left to XLA")[2]


def test_flags_for_generated_code(monkeypatch):
    monkeypatch.setenv("JAXSPLICE_GENERATED_CXXFLAGS", "-fno-such-flag")
    with pytest.raises(js.CompileError, match="no-such-flag"):
        js.fuse(lambda x: 2 * x)(random(3))
    monkeypatch.setenv("JAXSPLICE_GENERATED_CXXFLAGS", "-DA='x")
    with pytest.raises(ValueError, match="JAXSPLICE_GENERATED_CXXFLAGS: No closing quotation"):
        js.fuse(lambda x: 3 * x)(random(3))
