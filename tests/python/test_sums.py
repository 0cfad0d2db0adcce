"""Reductions, running totals and windows: their digits, their identities and the signs of their zeros."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuse_support import assert_same, check
from jax import lax
from special_values import DTYPES, NARROW_FLOATS, is_inexact

import jaxsplice as js

add = lambda a, b: a + b  # JAX does not recognise it, as it does lax.add


def test_long_totals_keep_their_digits():
    count, tenth = 1_000_003, float(np.float32(0.1))

    def totals(x):
        zero = np.float32(0)
        return {
            "sum": (x.sum(), count * tenth),
            "complex sum": ((x + 1j).sum().real, count * tenth),
            "running sum": (jnp.cumsum(x)[-1], count * tenth),
            "complex running sum": (lax.cumsum(x + 1j, reverse=True)[0].real, count * tenth),
            "own function": (lax.reduce(x, zero, add, [0]), count * tenth),
            "two axes": (lax.reduce(x[3:].reshape(50, -1), zero, add, [0, 1]), (count - 3) * tenth),
            "logaddexp": (lax.reduce(x, zero - np.inf, jnp.logaddexp, [0]), np.log(count) + tenth),
            "running logaddexp": (lax.cumlogsumexp(x)[-1], np.log(count) + tenth),
            "window": (lax.reduce_window(x, zero, lax.add, [count], [1], "VALID")[0], count * tenth),
            "own window": (lax.reduce_window(x, zero, add, [count], [1], "VALID")[0], count * tenth),
            "dot": (x @ (x / x), count * tenth),
        }

    for name, (got, exact) in js.fuse(totals, strict=True)(np.full(count, tenth, np.float32)).items():
        np.testing.assert_allclose(got, exact, rtol=1e-5, err_msg=name)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_totals_of_short_floats_do_not_stall(dtype):
    def totals(x):
        zero = np.zeros((), dtype)
        running = lax.reduce_window(x, zero, add, [len(x)], [1], [(len(x) - 1, 0)])
        return [lax.reduce(x, zero, add, [0]), running[-1], jnp.cumsum(x)[-1], x.sum(), x @ x]

    assert_same(js.fuse(totals, strict=True)(np.ones(3000, dtype)), [np.array(3000, dtype)] * 5, ulps=1)


@pytest.mark.parametrize("shape", [(5, 3), (33, 2), (40, 70), (1100, 1)])
def test_own_functions_fold_in_xlas_order(shape):
    """These functions show the order, and how often the initial value is used."""
    mix, start = lambda a, b: 3 * a + b, np.int32(7)

    def f(x):
        one = [lax.reduce(x, start, mix, axes) for axes in ([0], [1], [0, 1])]
        both = lax.reduce((x, x), (start, start), lambda a, b: (mix(a[0], b[1]), a[1] + b[0]), [0])
        return one, both, lax.reduce_window(x, start, mix, (3, 1), (2, 1), [(2, 1), (0, 0)], (2, 1))

    check(f, np.random.default_rng(0).integers(-9, 9, shape, np.int32))


@pytest.mark.parametrize("length", [1, 2, 5, 100])
def test_signs_of_zero_totals(length):
    def f(x, v):
        terms = x * v
        window = lax.reduce_window(terms, 0.0, lax.add, (1, min(length, 2)), (1, 1), "VALID")
        return terms.sum(1), x @ v, x[0] @ v, jnp.cumsum(terms, 1), terms.prod(1), terms.max(1), window

    check(f, np.zeros((3, length), np.float32), -np.ones(length, np.float32))


@pytest.mark.parametrize("dtype", [*NARROW_FLOATS[:4], *DTYPES[1:5], jnp.dtype("f2"), jnp.dtype("i1")], ids=str)
def test_identities_are_the_ends_of_each_type(dtype):
    info = (jnp.finfo if is_inexact(dtype) else jnp.iinfo)(dtype)
    has_infinity = is_inexact(dtype) and np.isinf(np.float32("inf").astype(dtype))
    low, high = np.array([-np.inf, np.inf] if has_infinity else [info.min, info.max]).astype(dtype)

    def f(x):
        pools = [lax.reduce_window(x, end, op, [3], [1], "SAME") for end, op in [(low, lax.max), (high, lax.min)]]
        return pools, x.max(), x.min(), lax.cummax(x), lax.reduce_max(x[:0], [0])

    check(f, np.array([info.min, info.min, 1, 0, info.max, info.max]).astype(dtype))


def test_a_complex_running_logaddexp():
    z = np.random.default_rng(0).standard_normal((2, 70)).astype(np.float32)
    got = js.fuse(lax.cumlogsumexp, strict=True)(z[0] + 3j * z[1])
    np.testing.assert_allclose(got, jax.jit(lax.cumlogsumexp)(z[0] + 3j * z[1]), atol=1e-4)


@pytest.mark.parametrize("length", [4095, 4096])
def test_a_float_sum_counts_its_initial_value_as_xla_does(length):
    pair = lambda x: lax.reduce((x, x), (0.0, 0.0), lambda a, b: (a[0] + b[0], a[1] + b[1]), [0])
    check(lambda x: lax.reduce(x, 100.0, lax.add, [0]), np.ones(length, np.float32))
    only_first = js.fuse(lambda x: pair(x)[0], strict=True)(np.full(100 * length, 0.1, np.float32))
    np.testing.assert_allclose(only_first, 10 * length, rtol=1e-5)


@pytest.mark.parametrize("worst, op", [(-np.inf, lax.max), (np.inf, lax.min)])
def test_derivatives_of_pools_with_nans_and_infinities(worst, op):
    x = np.random.default_rng(0).choice(np.float32([-np.inf, np.inf, np.nan, 0, 1, 2]), (20, 4, 5))
    pool = lambda x: lax.reduce_window(x, worst, op, (1, 2, 3), (1, 1, 2), "SAME")
    weights = np.arange(x.size, dtype=np.float32).reshape(x.shape)
    check(lambda x: (jax.grad(lambda x: pool(x).sum())(x), jax.jvp(pool, [x], [weights])[1]), x)
