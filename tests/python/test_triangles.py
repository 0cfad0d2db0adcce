"""Factorisations and solves of matrices that are too large to unroll, and small enough to stay in generated code."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from fuse_support import assert_same
from jax import lax
from pass_support import compile_fused
from support import random

import jaxsplice as js
from jaxsplice._compiler import ir, tuning

SHAPES = [(13, 13), (37, 18, 18), (2, 3, 33, 33), (tuning.ROLLED_FACTORS, tuning.ROLLED_FACTORS)]
for_shapes = pytest.mark.parametrize("shape, dtype", list(zip(SHAPES, ["f8", "f4"] * 2, strict=True)))
pytestmark = pytest.mark.usefixtures("x64")


def positive_definite(shape, dtype):
    a = random(*shape).astype(np.float64)
    return (a @ a.mT / shape[-1] + np.eye(shape[-1])).astype(dtype)


def assert_near(actual, expected):
    assert np.abs(actual - expected).max() <= 100 * np.finfo(actual.dtype).eps * np.abs(expected).max()


@for_shapes
def test_cholesky(shape, dtype):
    a = positive_definite(shape, dtype)
    assert_near(js.fuse(jnp.linalg.cholesky)(a), np.linalg.cholesky(a.astype(np.float64)))


@for_shapes
def test_triangular_solves_of_every_kind(shape, dtype):
    a = positive_definite(shape, dtype) + np.triu(random(*shape, seed=1)).astype(dtype) / 20
    cases = list(itertools.product([True, False], repeat=3))
    sides = [random(*shape[:-1], width, seed=2).astype(dtype) for width in (1, 5, 20, 1, 3, 1, 40, 2)]

    def f(a, sides):
        return [
            lax.linalg.triangular_solve(
                a, b if left else b.mT, left_side=left, lower=lower, transpose_a=turned, unit_diagonal=k % 3 == 0
            )
            for k, (b, (left, lower, turned)) in enumerate(zip(sides, cases, strict=True))
        ]

    for k, (x, b, (left, lower, turned)) in enumerate(zip(js.fuse(f)(a, sides), sides, cases, strict=True)):
        triangle = (np.tril if lower else np.triu)(a.astype(np.float64))
        triangle = np.where(np.eye(shape[-1]), 1, triangle) if k % 3 == 0 else triangle
        assert_near(x if left else x.mT, np.linalg.solve(triangle.mT if turned == left else triangle, b))


@pytest.mark.parametrize("shape, dtype", [((13, 13), "f4"), ((19, 20, 14), "f8"), ((3, 15, 40), "f8")])
def test_lu_has_lapacks_pivots(shape, dtype):
    a = random(*shape).astype(dtype)
    factors, pivots, order = js.fuse(lax.linalg.lu)(a)
    for index in np.ndindex(shape[:-2]):
        expected, expected_pivots = scipy.linalg.lu_factor(a[index].astype(np.float64))
        assert_near(factors[index], expected)
        np.testing.assert_array_equal(pivots[index], expected_pivots)
    np.testing.assert_array_equal(order, lax.linalg.lu(a)[2])


def test_a_bad_matrix_spoils_only_its_own_results():
    a = positive_definite((20, 14, 14), "f8")
    a[3, 9, 9], a[7], a[11, :, 5] = -1, 0, 0
    f = lambda a: (
        jnp.isfinite(jnp.linalg.cholesky(a)),
        jnp.isfinite(jnp.linalg.inv(a)).all((1, 2)),
        jnp.linalg.slogdet(a)[0],
    )
    assert_same(js.fuse(f)(a), jax.jit(f)(a))
    a[5, 2, 2] = np.nan
    np.testing.assert_array_equal(np.isnan(js.fuse(jnp.linalg.det)(a)), np.arange(20) == 5)


def test_a_batch_keeps_its_lanes_and_threads_through_a_loop_of_solves():
    def simulate(a, x):
        step = lambda _, x: jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(a + jnp.diag(x**2)), x + 1)
        return jnp.linalg.solve(a, lax.fori_loop(0, 10, step, x))

    args = positive_definite((64, 18, 18), "f4"), random(64, 18)
    final = compile_fused(jax.vmap(simulate), *args).final
    assert not ir.has_call(final)
    (threads,) = (s for s in ir.nested(final) if isinstance(s, ir.Loop) and s.threaded)
    assert all(x.lane for s in ir.leaves(threads.body) for x in s.nodes if x.op == "sqrt")
    gradient = jax.grad(lambda *xs: jax.vmap(simulate)(*xs).sum(), 1)
    assert_near(js.fuse(gradient)(*args), jax.jit(gradient)(*(x.astype(np.float64) for x in args)))
