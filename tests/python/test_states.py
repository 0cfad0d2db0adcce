"""C++ objects that Python makes, and that kernels use."""

import gc
import pickle
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT, close, f32, fails, mesh, random, sharded

import jaxsplice as js

SOURCE = ROOT / "tests/python/states.cpp"
TERMS, X = [1.0, -2.0, 0.5], random(8)
pytestmark = pytest.mark.xdist_group("states")


@pytest.fixture(scope="module")
def lib():
    return js.cpp.load(SOURCE, flags=["-Wall", "-Wextra", "-Werror"])


@pytest.fixture
def alive(lib):
    """How many more objects there are than at the start of the test."""

    def count():
        gc.collect()
        made, destroyed = lib.counts(np.arange(2)).tolist()
        return made - destroyed

    before = count()
    return lambda: count() - before


def test_under_every_transformation(lib):
    with lib.polynomial(np.array(TERMS) / 2, scale=2) as p:
        f, twin = lambda x: lib.evaluate(x, p=p), lambda x: jnp.polyval(jnp.array(TERMS), x)
        for transform in (lambda f: f, jax.jit, js.fuse, jax.vmap, lambda f: jax.vmap(jax.grad(f))):
            close(transform(f)(X), transform(twin)(X))
        close(jax.jit(f)(sharded(X, mesh(4), "x")), twin(X))
        close(jax.jit(lambda p, x: lib.evaluate(x, p=p))(p, X), twin(X))


def test_it_is_destroyed_with_its_handle_after_calls_outside_jit(lib, alive):
    p = lib.polynomial(TERMS)
    jax.block_until_ready([lib.evaluate(X, p=p), jax.grad(lib.evaluate)(1.0, p=p)])
    assert alive() == 1
    del p
    assert alive() == 0


@pytest.mark.parametrize("compile", [jax.jit, js.fuse])
def test_a_compiled_function_keeps_it(lib, alive, compile):
    p = lib.polynomial(TERMS)
    f = compile(lambda x: lib.evaluate(x, p=p)).lower(X).compile()
    p.close()
    p.close()
    assert alive() == 1
    close(f(X), np.polyval(TERMS, X))
    del f
    assert alive() == 0


@pytest.mark.parametrize("compile", [jax.jit, js.fuse, lambda f: jax.grad(jax.jit(lambda x, p: f(x, p).sum()))])
def test_a_function_that_took_it_as_an_argument_does_not_keep_it(lib, alive, compile):
    step = compile(lambda x, p: jax.lax.fori_loop(0, 2, lambda _, x: lib.evaluate(x, p=p["inner"]), x))
    for _ in range(3):
        with lib.polynomial(TERMS) as p:
            jax.block_until_ready(step(X, {"inner": p}))
    assert alive() == 0


def test_closing_leaves_pending_calls_their_object(lib, alive):
    gate = threading.Event()
    # Without the arithmetic, XLA would run so small a program on this thread.
    held_up = jax.jit(lambda x: 2 * js.pure_callback(lambda x: gate.wait(60) * x, x, x / 2))
    step, x = jax.jit(lambda x, p: lib.evaluate(x, p=p)), random(1 << 18)
    with lib.polynomial(TERMS) as p:
        step(x, p)
        y = step(held_up(x), p)
    gate.set()
    close(y, np.polyval(TERMS, x), 1e-4)
    deadline = time.monotonic() + 30
    while alive() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert alive() == 0


def test_a_function_that_captured_it_and_passes_it_on_keeps_it(lib):
    inner = jax.jit(lambda x, p: lib.evaluate(x, p=p))
    with lib.polynomial(TERMS) as p:
        inner(X, p)
        outer = jax.jit(lambda x: inner(x, p)).lower(X).compile()
        assert jax.jit(lambda p: p)(p) is p
    close(outer(X), np.polyval(TERMS, X))


def test_a_call_without_its_object_fails(lib):
    with lib.polynomial(TERMS) as p:
        structure = jax.tree.structure(p)
        f = jax.jit(lambda x: lib.evaluate(x, p=jax.tree.unflatten(structure, [])))
        f(X).block_until_ready()
    with fails("is closed"):
        f(X).block_until_ready()


def test_a_state_keeps_those_that_it_was_made_from(lib, alive):
    negated = lib.negated(lib.constant(3))
    assert alive() == 1
    assert lib.leading(p=negated) == -3
    negated.close()
    assert alive() == 0


def test_a_closed_handle_is_an_error(lib):
    f = jax.jit(lambda p: lib.evaluate(X, p=p))
    with lib.constant(1) as p:
        f(p)
    assert p.closed
    for use in (lambda: lib.evaluate(X, p=p), lambda: f(p), lambda: lib.negated(p)):
        with pytest.raises(ValueError, match="a Polynomial, is closed"):
            use()


def test_mistakes(lib, alive):
    with pytest.raises(js.Error, match="there are no terms"):
        lib.polynomial([])
    with pytest.raises(js.Error, match="null pointer"):
        lib.constant(-1)
    with pytest.raises(TypeError, match=r"polynomial takes \(terms, scale=1\)"):
        lib.polynomial(TERMS, size=3)
    with pytest.raises(TypeError, match="is traced"):
        jax.jit(lib.polynomial)(X)
    assert alive() == 0
    with pytest.raises(TypeError, match="must be a Negated, but got a Polynomial"):
        lib.leading(p=lib.constant(1))
    with pytest.raises(TypeError, match="must be a Polynomial that the library has made"):
        lib.evaluate(X, p=1)
    with pytest.raises(TypeError, match="made by another library"):
        js.cpp.load(SOURCE, flags=["-O0"]).evaluate(X, p=lib.constant(1))


def test_it_cannot_leave_the_process(lib, tmp_path):
    p = lib.constant(1)
    f = lambda x: lib.evaluate(x, p=p)
    with pytest.raises(js.UnsupportedError, match="Polynomial is an object of this process"):
        js.export.save(tmp_path / "f", f, f32(3))
    with pytest.raises(js.UnsupportedError, match="Polynomial is an object of this process"):
        js.aot.build(f, f32(3), out_dir=tmp_path)
    with pytest.raises(TypeError, match="Make it again"):
        pickle.dumps(p)
