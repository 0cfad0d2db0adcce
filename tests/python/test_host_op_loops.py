"""host_op's vectorize and threads."""

import math
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.special
from support import close, f32, fails, mesh, random, sharded

import jaxsplice as js

both = pytest.mark.parametrize("threads", [False, True])


@both
def test_a_function_of_one_element(threads):
    area = lambda a, b: scipy.integrate.quad(math.cos, a, b)[0] if a < b else 0
    f = js.host_op(area, "(),()->()", vectorize=True, threads=threads)
    a, b = random(4, 1), random(5)
    for way in (f, jax.jit(f), js.fuse(f), jax.vmap(f, (0, None))):
        close(way(a, b), np.where(a < b, np.sin(b) - np.sin(a), 0))
    close(jax.jit(f)(sharded(a, mesh(4), "x"), b), f(a, b))
    assert jax.jit(f)(2.0, 1.0) == 0
    assert jax.jit(f)(np.ones((0, 3)), 1.0).shape == (0, 3)


@both
def test_cores_and_several_results(threads):
    def smallest(x, k):
        x.sort()
        return x[:k], len(x)

    f = js.host_op(smallest, "(n)->(k),()", out_dtypes=["f", "i"], vectorize=True, threads=threads)
    values, sizes = jax.jit(lambda x: f(x, k=2))(x := random(3, 2, 5))
    close(values, np.sort(x)[..., :2])
    close(sizes, np.full((3, 2), 5))


def test_a_function_that_returns_the_same_buffer_each_time():
    buffer = np.zeros(2)
    close(js.host_op(lambda x: buffer.fill(x) or buffer, "()->(2)", vectorize=True)(jnp.arange(2.0)), [[0, 0], [1, 1]])


def test_a_function_of_one_element_without_the_option():
    with fails("pass vectorize=True"):
        js.host_op(math.gamma, "()->()")(jnp.ones(2))


@both
def test_failures(threads):
    call = lambda fn: jax.jit(js.host_op(fn, "()->()", vectorize=True, threads=threads))(jnp.arange(-1.0, 9)).tolist()
    with fails("math domain error|expected a nonnegative"):
        call(math.sqrt)
    with fails(r"declared with shape \(\), but has shape \(2,\)"):
        call(lambda x: x if x < 3 else np.ones(2))
    with fails("declared to return array, but returned None"):
        call(lambda x: x if x < 3 else None)


@pytest.mark.parametrize("vectorize", [False, True])
def test_threads_run_at_once_and_may_call_jax(vectorize, monkeypatch, x64):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})
    meeting = threading.Barrier(2, timeout=20)

    def add(x, y):
        meeting.wait()
        return np.asarray(jnp.asarray(x).sum(-1) + y)

    x, y = random(1, 8, 3, dtype=float), random(2, 1, dtype=float)
    close(jax.jit(js.host_op(add, "(n),()->()", vectorize=vectorize, threads=True))(x, y), x.sum(-1) + y, 1e-14)


def test_the_loop_is_exported(tmp_path):
    js.register_callback("gamma", math.gamma)
    js.export.save(tmp_path / "f", js.host_op(math.gamma, "()->()", vectorize=True), f32(4))
    close(js.export.load(tmp_path / "f")(x := jnp.arange(1.0, 5.0)), scipy.special.gamma(x))
