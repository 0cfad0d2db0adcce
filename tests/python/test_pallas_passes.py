"""The rewrites that are there for speed change no result. Pallas's interpreter is the oracle."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from pallas_support import as_kernel, assert_like, at_random, preferring
from support import close, f32, fails, random, seeds

import jaxsplice as js

interpreted = functools.partial(pl.pallas_call, interpret=True)


def random_kernel(call, seed):
    """Tiles large enough to be cut into rows and strips, or small enough to be joined. All values are whole."""
    rng = np.random.default_rng([9, seed])
    pick = lambda items: items[rng.integers(len(items))]
    rows, columns = pick([(1, 1), (1, 7), (2, 3), (4, 16), (3, 40), (24, 300), (60, 129), (1, 1000), (200, 5)])
    grid = (pick([1, 3, 17, 37]), pick([1, 2, 9])) if rows * columns < 200 else (pick([1, 3]), pick([1, 2]))
    dtype = pick([np.int32, np.float32])
    revisits = pick([False, False, True])  # the interpreter would then keep what was written to an overhang
    overhang = [
        int(rng.integers(size)) * (dtype == np.int32 and not revisits) * pick([0, 1]) for size in (rows, columns)
    ]
    x = rng.integers(-4, 5, (grid[0] * rows - overhang[0], grid[1] * columns - overhang[1])).astype(dtype)
    weights = rng.integers(-2, 3, (columns, columns)).astype(dtype)
    small = lambda value: value if dtype == np.int32 else jnp.clip(value, -30, 30)

    def kernel(x_ref, w_ref, _, o_ref, scratch_ref):
        ids, values = [pl.program_id(k).astype(dtype) for k in (0, 1)], [x_ref[...]]
        scratch_ref[...] = values[0] + 1

        def row_by_row(t, h):
            h = small(h * 2 - x_ref[t])
            scratch_ref[t] += h
            return h

        for _ in range(10):
            a, b, ref, trips = pick(values[-3:]), pick(values), pick([o_ref, scratch_ref]), pick([3, 8, 11])
            operations = [
                lambda a, b, ref, trips: a * b + pick(ids),
                lambda a, b, ref, trips: a - a.max(1, keepdims=True) + b.sum(1, keepdims=True),
                lambda a, b, ref, trips: jnp.where(a > b.min(1, keepdims=True), a // 3, b),
                lambda a, b, ref, trips: a + b.sum(0),
                lambda a, b, ref, trips: a[::-1] + jnp.roll(b, 1, 1),
                lambda a, b, ref, trips: a @ w_ref[...],
                lambda a, b, ref, trips: jnp.cumsum(a, 1) + lax.broadcasted_iota(dtype, a.shape, 0),
                lambda a, b, ref, trips: ref[...],
                lambda a, b, ref, trips: ref.set(a),
                lambda a, b, ref, trips: ref.set(small(ref[...] - a.max(1, keepdims=True))),
                lambda a, b, ref, trips: jax.ref.swap(ref, ..., a),
                lambda a, b, ref, trips: lax.cond(pick([ids[0] > 1, a[0, 0] > 0]), lambda: a + 1, lambda: b),
                lambda a, b, ref, trips: lax.fori_loop(0, trips, lambda t, c: small(c * b - t.astype(dtype)), a),
                lambda a, b, ref, trips: sum(lax.fori_loop(0, trips, lambda _, c: (c[1], small(c[0] + c[1])), (a, b))),
                lambda a, b, ref, trips: lax.fori_loop(
                    0, trips, lambda _, c: small(c - c.max(1, keepdims=True) + b), a
                ),
                lambda a, b, ref, trips: lax.fori_loop(0, trips, lambda *_: ref.set(small(ref[...] * a + b)), None),
                lambda a, b, ref, trips: a + lax.fori_loop(0, rows, row_by_row, b[0]),
                lambda a, b, ref, trips: lax.scan(lambda h, y: (small(h + y), h * y), a[0], b)[1],
            ]
            if (result := pick(operations)(a, b, ref, trips)) is not None:
                values.append(small(result))
        o_ref[...] += values[-1] + pick(values) + scratch_ref[...]

    spec = pl.BlockSpec((rows, columns), lambda i, j: (i, j))
    out = pl.BlockSpec((rows, columns), lambda i, j: (i, 0)) if revisits else spec
    options = {"scratch_shapes": [pltpu.VMEM((rows, columns), dtype)], "input_output_aliases": {2: 0}}
    return call(kernel, x, grid=grid, in_specs=[spec, pl.BlockSpec(), out], out_specs=out, **options)(x, weights, x - 1)


@pytest.mark.parametrize("seed", seeds(20))
def test_random_kernel(seed):
    with at_random(seed) if seed % 3 else contextlib.nullcontext():
        actual = random_kernel(js.pallas.pallas_call, seed)
    np.testing.assert_array_equal(actual, random_kernel(interpreted, seed))


def test_what_a_loop_collects_keeps_its_memory():
    """The stacked results are first written late in the body, after a temporary that must not share their memory."""

    def function(x):
        def step(h, row):
            e = jnp.exp(row + h)
            total = (e / e.sum()).max() + e.min()
            return total, jnp.full(300, total)

        return [2 * lax.scan(step, jnp.float32(0), x)[1]]

    x = random(6, 300)
    close(as_kernel(function, x)[0], function(x)[0])


@pytest.mark.parametrize(("dtype", "depth"), [("int8", 1024), ("int8", 1030), ("int8", 5000), ("uint8", 700)])
def test_products_of_bytes_are_exact(dtype, depth):
    info, rng = np.iinfo(dtype), np.random.default_rng(depth)
    a, b = (rng.integers(info.min, info.max + 1, shape).astype(dtype) for shape in [(9, depth), (depth, 21)])
    a[0], a[1], b[:, 0], b[:, 1] = info.min, info.max, info.min, info.max
    product = lambda a, b: [jnp.matmul(a, b, preferred_element_type=jnp.int32)]
    np.testing.assert_array_equal(as_kernel(product, a, b)[0], a.astype("i8") @ b.astype("i8"))


@pytest.mark.parametrize("shape", [(1000, 300, 50), (7, 2000, 900), (393, 70, 393)])
def test_one_large_step_is_shared_out(shape):
    a, b = random(*shape[:2]), random(*shape[1:])
    function = lambda a, b: [jax.nn.softmax(a @ b / 30), jnp.tanh(a)]
    for actual, expected in zip(as_kernel(function, a, b), function(a, b), strict=True):
        close(actual, expected, 1e-4)


@pytest.mark.parametrize(("rows", "block"), [(1100, 1024), (700, 1024), (2999, 1000), (900, 900)])
@pytest.mark.parametrize("width", [70, 777])
def test_large_blocks_are_shared_out_by_rows(rows, block, width):
    def kernel(x_ref, _, o_ref, totals_ref):
        e = jnp.exp(x_ref[...])
        totals_ref[...] = e.sum(1, keepdims=True)
        o_ref[...] += e / totals_ref[...]

    x, specs = random(rows, width), [pl.BlockSpec((block, n), lambda i: (i, 0)) for n in (width, 1)]
    options = {"grid": (pl.cdiv(rows, block),), "in_specs": specs[:1] * 2, "out_specs": specs}
    with preferring() as taken:
        y, totals = js.pallas.pallas_call(kernel, [x, f32(rows, 1)], input_output_aliases={1: 0}, **options)(x, x)
    e = np.exp(np.float64(x))
    close(totals, e.sum(1, keepdims=True), 1e-5)
    close(y, x + e / e.sum(1, keepdims=True), 1e-5)
    assert any(choice.threads for choice in taken) or width < 100


EDGES = {
    "elements": (True, lambda x, w: x * x + lax.broadcasted_iota(x.dtype, x.shape, 1) + w[0]),
    "a loop": (True, lambda x, w: lax.fori_loop(0, 9, lambda t, y: y * x + t, x)),
    "a product": (True, lambda x, w: x + w @ w),
    "a sum": (False, lambda x, w: x + x.sum(1, keepdims=True)),
    "a reversal": (False, lambda x, w: x[::-1]),
    "a shift": (False, lambda x, w: jnp.roll(x, -1, 1)),
    "a transpose": (False, lambda x, w: x + x.T),
    "a reshape": (False, lambda x, w: x.reshape(4, 16)[::-1].reshape(8, 8)),
    "one element": (False, lambda x, w: x + x[7, 7]),
    "the depth of a product": (False, lambda x, w: x @ w),
}


@pytest.mark.parametrize("name", EDGES)
def test_an_overhang_is_left_out_only_if_it_cannot_matter(capsys, name):
    (left_out, function), rng = EDGES[name], np.random.default_rng(0)
    x, w, tile = rng.integers(9, size=(17, 21), dtype="i4"), rng.integers(9, size=(8, 8), dtype="i4"), (8, 8)
    spec, kernel = pl.BlockSpec(tile, lambda i, j: (i, j)), lambda x, w, o: o.set(function(x[...], w[...]))
    options = {"grid": (3, 3), "in_specs": [spec, pl.BlockSpec()], "out_specs": spec}
    actual = js.pallas.pallas_call(kernel, x, debug=True, **options)(x, w)
    assert (str(-(2**31)) not in capsys.readouterr().out) == left_out  # the filler
    np.testing.assert_array_equal(actual, interpreted(kernel, x, **options)(x, w))


def ragged_product(call, seed):
    """Each operand's overhang may or may not reach the result."""
    rng = np.random.default_rng([12, seed])
    pick = lambda items: items[rng.integers(len(items))]
    rows, columns, depth = pick([2, 5, 16, 40]), pick([3, 16, 70]), pick([2, 9, 20])
    m, n = (int(rng.integers(1, 3 * size)) for size in (rows, columns))
    a, b = (rng.integers(-4, 5, shape, "i4") for shape in [(m, 2 * depth), (n, 2 * depth)])
    turned, steps = pick([False, True]), [pick(list(EDGE_STEPS)) for _ in range(2)]

    def kernel(a_ref, b_ref, o_ref, total_ref):
        pl.when(pl.program_id(2) == 0)(lambda: total_ref.set(jnp.ones_like(total_ref)))
        total_ref[...] += a_ref[...] @ (b_ref[...].T if turned else b_ref[...])
        o_ref[...] = functools.reduce(lambda x, step: step(x), steps, total_ref[...])

    right = pl.BlockSpec((depth, columns), lambda i, j, p: (p, j))
    return call(
        kernel,
        jax.ShapeDtypeStruct((m, n), np.int32),
        grid=(pl.cdiv(m, rows), pl.cdiv(n, columns), 2),
        in_specs=[
            pl.BlockSpec((rows, depth), lambda i, j, p: (i, p)),
            pl.BlockSpec((columns, depth), lambda i, j, p: (j, p)) if turned else right,
        ],
        out_specs=pl.BlockSpec((rows, columns), lambda i, j, p: (i, j)),
        scratch_shapes=[pltpu.VMEM((rows, columns), np.int32)],
    )(a, b if turned else b.T)


EDGE_STEPS = (
    *[lambda x: x * 3 + lax.broadcasted_iota(x.dtype, x.shape, 0)] * 3,
    *[lambda x: lax.scan(lambda h, _: (h * x + 1, None), x, length=9)[0]] * 3,
    lambda x: x - x.max(1, keepdims=True),
    lambda x: jnp.cumsum(x, 0),
    lambda x: x.at[:1].add(x[1:2]),
)


@pytest.mark.parametrize("seed", seeds(10))
def test_random_ragged_product(seed):
    with at_random(seed) if seed % 2 else contextlib.nullcontext():
        actual = ragged_product(js.pallas.pallas_call, seed)
    np.testing.assert_array_equal(actual, ragged_product(interpreted, seed))


def test_a_store_before_the_end_of_a_loop_is_kept():
    def kernel(o_ref, scratch_ref):
        def goes_on(n):
            scratch_ref[...] = jnp.full(4, n)
            return n < 3

        lax.while_loop(goes_on, lambda n: scratch_ref.set(jnp.full(4, -1)) or n + 1, 0)
        o_ref[...] = scratch_ref[...]

    call = js.pallas.pallas_call(kernel, np.zeros(4, "i4"), scratch_shapes=[pltpu.VMEM((4,), jnp.int32)])
    np.testing.assert_array_equal(call(), [3] * 4)


def test_an_index_from_an_overhang_is_explained():
    rows = pl.BlockSpec((4,), lambda i: (i,))
    options = {"grid": (3,), "in_specs": [rows, pl.BlockSpec()], "out_specs": rows}
    lookup = js.pallas.pallas_call(lambda i, table, o: o.set(table[i[...]][::-1]), f32(10), **options)
    with fails("out of bounds.*overhangs"):
        lookup(jnp.arange(10), jnp.ones(10)).block_until_ready()


@pytest.mark.parametrize("shape", [(64, 64), (3, 100, 70), (130, 17)])
def test_transposes_in_bands(shape):
    x, function = random(*shape), lambda x: [x.mT, x.mT + x.max(-1)[..., None, :]]
    for actual, expected in zip(as_kernel(function, x), function(x), strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("name", ["sin", "cos", "tan", "arctan", "sinh", "arcsinh", "cbrt"])
def test_special_and_large_arguments(name):
    x = np.concatenate([np.float32([0, -0.0, np.inf, np.nan, 1e30, -3e38, 1e-30, np.pi] * 4), 30 * random(1000)])
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x.astype("f8")).astype("f4")
    (actual,) = as_kernel(lambda x: [getattr(jnp, name)(x)], x)
    assert_like(actual, expected, ulps=4)
    np.testing.assert_array_equal(np.signbit(actual[:2]), np.signbit(expected[:2]))
