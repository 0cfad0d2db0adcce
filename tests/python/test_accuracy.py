"""Compiled code on realistic floats. The oracle is the same function in float64, and the yardstick is XLA's error."""

import functools
import os

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from pallas_support import as_kernel
from support import HEADER, f32, random, seeds

import jaxsplice as js

EPSILON = np.finfo(np.float32).eps


def in_program(function, *args):
    outputs = [jax.new_ref(jnp.zeros(spec.shape, spec.dtype)) for spec in jax.eval_shape(function, *args)]

    def body(*refs):
        for ref, result in zip(refs[len(args) :], function(*(ref[...] for ref in refs[: len(args)])), strict=True):
            ref[...] = result

    program = js.thunks.jit(lambda *buffers: js.thunks.call_jax(body, *buffers))
    assert "cut" not in js.describe(program, *args, *outputs)
    program(*args, *outputs)
    return [ref[...] for ref in outputs]


def assert_as_close_as_xla(results, function, *args, slack=8):
    """The largest error may be four times XLA's, plus `slack` roundings of the largest result."""
    with jax.enable_x64():
        exact = jax.jit(function)(*(x.astype("f8") for x in args))
    for k, (actual, xla, wanted) in enumerate(zip(results, jax.jit(function)(*args), exact, strict=True)):
        ours, theirs = (np.abs(np.asarray(x, "f8") - np.asarray(wanted)).max() for x in (actual, xla))
        theirs = np.nan_to_num(theirs, nan=1e30)  # XLA, too, can fuse a product at only some of its uses
        assert ours <= 4 * theirs + slack * EPSILON * np.abs(np.asarray(wanted)).max(), f"result {k}"


@pytest.mark.parametrize("run", [as_kernel, in_program])
def test_a_product_is_rounded_at_every_use_or_at_none(run):
    def function(d, s):
        return [
            jax.nn.logsumexp(-0.5 * d * d, 1),
            jax.nn.softmax((s - 1e9) * 0.17),
            jnp.exp(d * d - (d * d).max(1, keepdims=True)).max(1),
            d[:, :1] * d[:, :1] - (d * d)[:, :1],
            (lambda y: y - y[::-1])(d[:1].repeat(2, 0) * 0.37),
        ]

    d, s = 1e5 + 100 * random(37, 77), random(5, 300)
    total, weights, peaks, *zeros = map(np.asarray, run(function, d, s))
    np.testing.assert_allclose(total, (-0.5 * d * d).max(1), 1e-6)
    np.testing.assert_allclose(weights, 1 / 300, 1e-6)
    assert np.all(peaks == 1)
    assert not any(np.any(difference) for difference in zeros)


def test_two_passes_over_a_ref_agree():
    def kernel(x_ref, o_ref):
        scores = lambda i: x_ref[pl.ds(50 * i, 50)] * 1234.567
        peak = lax.fori_loop(0, 4, lambda i, m: jnp.maximum(m, scores(i).max()), -jnp.inf)
        o_ref[...] = lax.fori_loop(0, 4, lambda i, m: jnp.maximum(m, (scores(i) - peak).max()), -jnp.inf)

    assert js.pallas.pallas_call(kernel, f32())(1e6 * random(200)) == 0


def test_a_product_that_is_only_added_is_fused(capsys):
    x = np.full(40, 1 + 2**-12, "f4")
    (actual,) = as_kernel(lambda x: [x * x - (1 + 2**-11)], x, debug=True)
    assert "mul_add" in capsys.readouterr().out
    has_fma = not {"fma", "avx512f"}.isdisjoint(js._native.cpu_features()) or os.uname().machine == "aarch64"
    np.testing.assert_array_equal(actual, 2**-24 if has_fma else 0)


@pytest.mark.parametrize("shape", [(1_000_000, 4), (4, 1_000_003), (1031, 1, 997), (70, 65, 129)])
def test_long_sums_along_any_axis(shape):
    def function(x):
        axes = range(x.ndim)
        running = [lax.cumsum(x, axis, reverse=axis == 1) for axis in axes]
        return [x.sum(), x.sum((0, -1)), *(x.sum(axis) for axis in axes), *running, lax.cumlogsumexp(x, 0)]

    compiled = jax.jit(functools.partial(as_kernel, function))
    for x in (np.full(shape, 0.1, "f4"), 1000 + random(*shape)):
        assert_as_close_as_xla(compiled(x), function, x)


@pytest.mark.parametrize(("m", "k", "n"), [(1, 300_001, 1), (1, 100_000, 5), (3, 200_003, 2), (20, 50_000, 33)])
def test_deep_products(m, k, n):
    a, b = np.ones((m, k), "f4"), np.full((k, n), 0.1, "f4")
    for actual in as_kernel(lambda a, b, c: [a @ b, a @ c.T], a, b, b.T.copy()):
        np.testing.assert_allclose(actual, k * np.float64(b[0, 0]), 40 * EPSILON)


def realistic(rng, shape):
    kinds = [
        lambda: rng.standard_normal(shape),
        lambda: rng.standard_normal(shape) + rng.choice([1e3, -1e5]),
        lambda: rng.lognormal(0, 4, shape) * rng.choice([-1, 1]),
        lambda: np.full(shape, rng.uniform(0.01, 1)),
    ]
    return kinds[rng.integers(len(kinds))]().astype("f4")


def random_function(rng, axes):
    """Chains of steps as models have them. None can make an infinity or a NaN."""
    pick = lambda items: items[rng.integers(len(items))]
    scale = lambda: float(np.float32(pick([0.17, -0.5, 3.3, 1e-3, 1234.5])))
    prepare = [
        lambda x, y, c: x * c,
        lambda x, y, c: c * x * x,
        lambda x, y, c: (x - 1e9) * c,
        lambda x, y, c: jnp.where(y > y.reshape(-1)[0], x, -1e9) * c,
        lambda x, y, c: x * y + c,
        lambda x, y, c: (x - y) ** 2 * c,
    ]
    finish = [
        lambda x, axis: jax.nn.logsumexp(x, axis),
        lambda x, axis: jax.nn.softmax(x, axis).sum(axis),
        lambda x, axis: jax.nn.log_softmax(x, axis),
        lambda x, axis: jnp.sqrt(x - x.min(axis, keepdims=True)).min(axis),
        lambda x, axis: jnp.abs(x).mean(axis),
        lambda x, axis: jnp.cumsum(jnp.abs(x), axis),
        lambda x, axis: jnp.linalg.norm(x * 1e-9, axis=axis),
        lambda x, axis: lax.cumlogsumexp(x, axis),
    ]
    chains = [(pick(prepare), scale(), pick(finish), pick(axes)) for _ in range(5)]
    return lambda x, y: [last(first(x, y, c), axis) for first, c, last, axis in chains]


@pytest.mark.parametrize("seed", seeds(20))
def test_random_floats(seed):
    """As one tile, or a row at each step of a grid, where steps may be joined or take lanes."""
    rng = np.random.default_rng([15, seed])
    shape = [(67, 3), (33, 129), (5, 5000), (20_000, 3), (300, 300), (130, 70)][rng.integers(6)]
    x, y = realistic(rng, shape), realistic(rng, shape)
    if seed % 2:
        function = random_function(rng, [0, 1])
        results = (in_program if seed % 4 == 1 else as_kernel)(function, x, y)
    else:
        of_row = random_function(rng, [0])
        function, results = jax.vmap(of_row), jax.vmap(functools.partial(as_kernel, of_row))(x, y)
    assert_as_close_as_xla(results, function, x, y)


def near_ties(half, source):
    """Values just off the points half-way between two 16-bit floats, and where they round to."""
    below = np.random.default_rng(0).integers(0x7B00, size=500).astype("u2")
    if source != "float64":
        below = np.arange(*np.array([2**24, 2 ** (8 * np.dtype(source).itemsize - 1)], "f8").astype(half).view("u2"))
    low, high = ((below + step).astype("u2").view(half) for step in (0, 1))
    middle = ((low.astype("f8") + high.astype("f8")) / 2).astype(source)
    near = [np.nextafter(middle, end) for end in (0, np.inf)] if source == "float64" else [middle - 1, middle + 1]
    values, wanted = np.concatenate(near), np.concatenate([low, high])
    is_normal = values > np.finfo("f4").tiny  # subnormals are flushed
    values, wanted = values[is_normal], wanted[is_normal]
    return (values, wanted) if source[0] == "u" else (np.append(values, -values), np.append(wanted, -wanted))


@pytest.mark.parametrize("source", ["float64", "int32", "int64", "uint64"])
def test_a_cast_to_sixteen_bits_rounds_once(source, x64):
    for half in [ml_dtypes.bfloat16, np.float16] if source == "float64" else [ml_dtypes.bfloat16]:
        values, wanted = near_ties(half, source)
        np.testing.assert_array_equal(as_kernel(lambda x: [x.astype(half)], values)[0], wanted)  # noqa: B023


def test_a_kernels_halves_round_a_double_once(x64):
    code = 'void f(double x, js::float16& y) { y = 1; y = x; }\nJAXSPLICE_KERNEL(f, "()->()", f);'
    values, wanted = near_ties(np.float16, "float64")
    np.testing.assert_array_equal(js.cpp.load_inline(HEADER + code).f(values), wanted)
