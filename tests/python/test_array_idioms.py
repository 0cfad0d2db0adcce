"""Sorts, sparse products, histograms, pads and remainders, on both sides of the sizes at which their code changes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.special
from fuse_support import check, operations
from jax import lax
from jax.experimental import sparse
from pass_support import compile_fused
from support import close, random

import jaxsplice as js
from jaxsplice._compiler import ir, tuning


def assert_equals_xla(function, *args):
    actual, expected = js.fuse(function, strict=True)(*args), jax.jit(function)(*args)
    for got, wanted in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert np.asarray(got).tobytes() == np.asarray(wanted).tobytes()


def awkward(dtype, *shape):
    """Return numbers over the whole range of the type, with ties and with every special value."""
    rng = np.random.default_rng(0)
    if np.dtype(dtype).kind in "iu":
        info = np.iinfo(dtype)
        wide, special = rng.integers(info.min, info.max, shape, dtype, endpoint=True), [info.min, info.max, 0, 1]
    else:
        wide = rng.standard_normal(shape) * 10 ** rng.uniform(-4, 4, shape)
        special = [-np.inf, -0.0, 0, 1, np.inf, np.nan]
    return np.where(rng.random(shape) < 0.2, rng.choice(np.array(special, dtype), shape), wide.astype(dtype))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "int32", "uint32", "int64", "uint64"])
def test_long_sorts_keep_jaxs_order(dtype, x64):
    def f(x, rows):
        descending = jnp.argsort(rows, descending=True)
        return jnp.sort(x), jnp.argsort(x), descending, lax.sort((rows > 0, rows, rows[::-1]), num_keys=2)

    assert_equals_xla(f, awkward(dtype, tuning.LONG_SORT + 3), awkward(dtype, 3, tuning.SORT_BY_RANK + 1))


def test_keys_that_are_equal_or_close_are_sorted():
    keys = np.stack([np.full(500, -7), 2**31 - 1 - np.arange(500) % 3, np.arange(500)[::-1]]).astype(np.int32)
    np.testing.assert_array_equal(js.fuse(jnp.argsort)(keys), np.argsort(keys, kind="stable"))


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_top_k_of_long_rows_keeps_the_first_of_equal_elements(dtype):
    least = np.full(5001, -np.inf if dtype == "float32" else np.iinfo(dtype).min, dtype)
    x = np.stack([*awkward(dtype, 2, 5001), least, np.arange(5001).astype(dtype), (np.arange(5001) % 9).astype(dtype)])
    assert_equals_xla(lambda x: [lax.top_k(x, k) for k in (1, 3, 70, 100, 400)], x)


@pytest.mark.parametrize("layout", [sparse.BCSR, sparse.BCOO])
def test_sparse_products_and_their_gradients_match_scipy(layout):
    matrix = scipy.sparse.random_array((300, 200), density=0.02, rng=0, dtype=np.float32).tocsr()
    assert (np.diff(matrix.indptr) == 0).any()
    vector, block = random(200), random(200, 5)

    def f(a, vector, block):
        return a @ vector, a @ block, jax.grad(lambda v: ((a @ v) ** 2).sum())(vector)

    actual = js.fuse(f, strict=True)(layout.from_scipy_sparse(matrix), vector, block)
    exact = matrix.astype(np.float64)
    for got, wanted in zip(actual, [exact @ vector, exact @ block, 2 * exact.T @ (exact @ vector)], strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)


def test_a_csr_product_is_generated_code():
    matrix = sparse.BCSR.fromdense(jnp.eye(40))
    assert not ir.has_call(compile_fused(lambda a, x: a @ x, matrix, random(40)).final)


@pytest.mark.parametrize("bins", [3, tuning.MAX_BINS, tuning.MAX_BINS + 1])
def test_histograms_drop_or_clip_what_is_out_of_range(bins):
    def f(places, weights):
        at = jnp.ones(bins).at[places]
        return at.add(weights), at.max(weights, mode="clip"), at.min(weights), jnp.bincount(places, length=bins)

    places = np.random.default_rng(0).integers(-bins - 2, bins + 2, (4, 900), np.int32)
    assert_equals_xla(jax.vmap(f), places, np.round(random(4, 900) * 9))


@pytest.mark.parametrize("side", [9, 70])
def test_pads_rolls_and_updates_of_most_of_an_array(side):
    def f(u):
        padded = [jnp.pad(u, ((2, 1), (0, 3)), mode)[1:-2, 2:-1] for mode in ("constant", "edge", "wrap", "reflect")]
        spread = lax.pad(u, 0.5, [(-2, 1, 1), (3, -4, 0)])
        inner = u.at[1:-1, 1:-1].set(u[2:, 1:-1] - u[1:-1, :-2])
        joined = jnp.concatenate([u[-3:], u[5:] * 2, u[:2]]) - jnp.roll(u, (2, -1), (0, 1))
        return sum(padded), spread * 2, inner.at[:, 1:].add(inner[:, :-1]), joined

    check(f, random(side, side + 1))
    check(lambda u: sum((x**2).sum() for x in f(u)), random(side, side + 1), under=jax.grad)


def test_a_chain_of_slices_gives_code_in_proportion_to_its_length():
    def code_length(steps):
        def sliding_max(x):
            for k in range(steps):
                x = jnp.maximum(x[: -(2**k)], x[2**k :])
            return x

        return len(str(compile_fused(sliding_max, jax.ShapeDtypeStruct((2**steps + 5000,), np.float32)).source))

    assert code_length(14) < 3 * code_length(7)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_remainders_of_floats_are_exact(dtype, x64):
    rng = np.random.default_rng(0)
    divisors = (rng.standard_normal(4000) * 10 ** rng.uniform(-3, 3, 4000)).astype(dtype)
    multiples = (divisors * rng.integers(-9999, 9999, 4000)).astype(dtype)
    wide = awkward(dtype, 4000) * 1e6
    x = np.stack([multiples, np.nextafter(multiples, 0), np.nextafter(multiples, np.inf), wide])
    x[np.abs(x) < 1e-30] = 0
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(js.fuse(lax.rem)(x, np.broadcast_to(divisors, x.shape)), np.fmod(x, divisors))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32"])
def test_integers_are_divided_exactly(dtype):
    x = awkward(dtype, 5000)
    y = x[::-1] >> (np.arange(5000) % (8 * x.itemsize)).astype(dtype)
    multiples = x - np.fmod(x, np.where(y > 0, y, 1))
    f = lambda x, y: (lax.div(x, y), lax.rem(x, y), x // y[0, 7], x % y[0, 7], x // 4, x // 6, x % 8)
    assert_equals_xla(f, np.stack([x, multiples, multiples - 1]), np.stack([y, y, y]))


@pytest.mark.parametrize("dtype, tolerance", [("float32", 2e-7), ("float64", 2e-15)])
def test_digamma_matches_scipy(dtype, tolerance, x64):
    x = np.concatenate([10 ** np.linspace(-20, 20, 500), np.linspace(-0.95, 30, 500)]).astype(dtype)
    exact = scipy.special.digamma(x.astype(np.float64))
    np.testing.assert_allclose(js.fuse(lax.digamma)(x), exact, rtol=2 * tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
def test_gathers_on_vectors_fill_or_clip(dtype, x64):
    places = np.random.default_rng(0).integers(-700, 700, 1003, np.int32)
    f = lambda table, i: (table[i], table.at[i].get(mode="fill", fill_value=7), jnp.where(i > 0, table[i // 2], 1))
    assert_equals_xla(f, awkward(dtype, 500), places)


def test_grouped_convolutions_are_not_left_to_xla():
    def f(x, taps):
        numbers = ("NHWC", "HWIO", "NHWC")
        return lax.conv_general_dilated(x, taps, (1, 1), "SAME", dimension_numbers=numbers, feature_group_count=32)

    args = random(2, 32, 32, 32), random(3, 3, 1, 32)
    assert operations(js.fuse(f), *args) == ["module"]
    check(f, *args, strict=False)


def test_a_large_array_that_an_inner_function_captures_is_not_in_the_module():
    table = jnp.asarray(random(tuning.UNCOPIED_CONSTANT_BYTES // 4))
    look_up = jax.jit(lambda i: table[i])
    f = lambda i: lax.fori_loop(0, 3, lambda k, total: total + look_up(i + k), 0.0)
    assert not compile_fused(f, 5).source.constants
    close(js.fuse(f)(5), table[5:8].sum())


def test_constant_indices_need_no_checks():
    regular, irregular = np.arange(56).reshape(2, 28)[::-1] + 3, np.random.default_rng(0).permutation(60)[:28]
    f = lambda x: x.at[irregular].set(jnp.exp(x[regular[0]] * x[irregular] - x[regular[1]]))
    statements = list(ir.leaves(compile_fused(f, random(60)).final))
    assert not {x.op for s in statements for x in s.nodes if x.reads} & {"min", "max", "select"}
    assert all(x.lane for s in statements for x in s.nodes if x.op == "exp")
    assert len({buffer for s in statements for buffer in s.reads if buffer.value is not None}) == 1
    check(f, random(60))


def test_an_array_that_only_a_derivative_rule_would_read_is_not_kept():
    latest = jax.custom_jvp(lambda old, new: new)
    latest.defjvp(lambda _, tangents: tangents)

    def f(x):
        update = lambda i, x: lax.fori_loop(0, 3, lambda k, x: x.at[i + k].add(1), x)
        return lax.fori_loop(0, 10, lambda i, x: latest(x, update(i, x)), x)

    (loop,) = (s for s in compile_fused(f, random(5000)).lowered.body if isinstance(s, ir.Loop))
    assert max(s.points for s in ir.leaves([loop])) == 1
    check(f, random(5000))


def test_products_of_middling_size_fuse_with_much_other_work():
    args = random(2048, 64), random(64, 64) / 8
    assert "dot_general" in operations(js.fuse(jnp.matmul), *args)
    loss = lambda x, w: jax.nn.gelu(jax.nn.gelu(x @ w) @ w).sum()
    assert operations(js.fuse(jax.grad(loss, 1)), *args) == ["module"]


def test_an_index_that_is_a_remainder_needs_no_clamp():
    f = lambda table, i: table[i % 37] + table[i % 37 - 1] + table[(i % 37 + 1) % 37]
    args = random(37), awkward("int32", 500)
    assert not {x.op for s in ir.leaves(compile_fused(f, *args).final) for x in s.nodes if x.reads} & {"min", "max"}
    assert_equals_xla(f, *args)


def test_flooring_by_a_power_of_two_is_a_shift():
    final = compile_fused(lambda x: x // 8, awkward("int32", 64)).final
    assert not {x.op for s in ir.leaves(final) for x in s.nodes} & {"div", "rem", "select"}
