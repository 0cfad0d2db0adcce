"""Small steps of a grid run several at a time, in lanes or as one tile. Pallas's interpreter is the oracle."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from pallas_support import as_kernel, check_under_sanitizers, check_with_clang, masked_load, preferring
from support import close, fails, random, seeds
from test_pallas_random import Program

import jaxsplice as js

interpreted = functools.partial(pl.pallas_call, interpret=True)
compiled = js.pallas.pallas_call
each = pl.BlockSpec((1,), lambda i: (i,))


@contextlib.contextmanager
def in_lanes():
    """Whatever they cost."""
    with preferring(lambda choice: choice.lanes) as taken:
        yield
    assert any(choice.lanes for choice in taken)


@pytest.fixture(params=["lanes", "no lanes"])
def either(request):
    with preferring(lambda choice: bool(choice.lanes) == (request.param == "lanes")):
        yield


def per_element(call, kernel, x, *whole):
    specs = [each, *[pl.BlockSpec()] * len(whole)]
    return call(kernel, x, grid=(len(x),), in_specs=specs, out_specs=each)(x, *whole)


def random_kernel(call, seed):
    rng = np.random.default_rng([10, seed])
    n, steps, dtype = int(rng.choice([1, 2, 3, 5])), int(rng.choice([32, 37, 133])), rng.choice(["int32", "float32"])
    x = jnp.asarray(rng.integers(-4, 5, (steps * n, 2 * n)), str(dtype))

    def kernel(x_ref, _, o_ref, scratch_ref):
        pl.when([True, pl.program_id(1) == 0][seed % 2])(lambda: scratch_ref.set(x_ref[...]))
        ids = [pl.program_id(seed % 3 % 2), pl.program_id(1)]
        program = Program(seed, n, ids, [o_ref, scratch_ref], [x_ref[...], x_ref[...].T])
        for _ in range(10):
            program.step(0)
        o_ref[...] += program.values[-1] + program.value()

    specs = [pl.BlockSpec((n, n), lambda i, j: (i, j)), pl.BlockSpec((n, n), lambda i, j: (i, j * (seed % 4 < 2)))]
    options = {"scratch_shapes": [pltpu.VMEM((n, n), x.dtype)], "input_output_aliases": {1: 0}}
    return call(kernel, x, grid=(steps, 2), in_specs=specs, out_specs=specs[1], **options)(x, x + 1)


@in_lanes()
def check(seed):
    np.testing.assert_array_equal(random_kernel(compiled, seed), random_kernel(interpreted, seed))


@pytest.mark.parametrize("seed", seeds(13))
def test_random_kernel_in_lanes(seed):
    check(seed)


@pytest.mark.slow
def test_lanes_with_clang():
    check_with_clang(check, seeds(4))


@pytest.mark.slow
def test_lanes_under_sanitizers():
    check_under_sanitizers(__name__, seeds(2))


def branching_kernel(call, seed):
    """Nested branches and loops that write to refs."""
    rng = np.random.default_rng([11, seed])
    pick = lambda items: items[rng.integers(len(items))]
    shape, steps, follows_data = pick([(1, 1), (1, 3), (2, 8)]), pick([35, 128]), pick([0, 0.2, 1])
    dtype = pick([jnp.int32, jnp.int32, jnp.int8, jnp.float32, jnp.bfloat16])
    x = jnp.asarray(rng.integers(-4, 5, (steps * shape[0], 3 * shape[1])), dtype)
    kinds = [0, 2, *pick([[4], [6], [7], [6, 7], range(4, 9), range(4, 9)])]

    def block(seed, depth, refs, turn, a):
        rng = np.random.default_rng(seed)
        for kind, ref in zip(rng.choice(kinds if depth < 3 else 4, 3), rng.choice(len(refs), 3), strict=True):
            ref, inner = refs[ref], functools.partial(block, rng.integers(2**31), depth + 1, refs, turn)
            number = ((a + ref[...])[0, -1].astype(jnp.int32) if rng.random() < follows_data else turn) % 3
            a = jnp.clip(operation(kind, ref, inner, number, a), -9, 9)
        return a

    def operation(kind, ref, inner, number, a):
        def own_ref(counter):
            bump = lambda: counter.set(jnp.clip(counter[...] + 1, -9, 9)) or ref.set(counter[...])
            lax.fori_loop(0, 3, lambda t, _: pl.when(t != number)(bump), None)

        match kind:
            case 0 | 1:
                return a * 2 - ref[...]
            case 2 | 3:
                return jax.ref.swap(ref, ..., a + a.max())
            case 4:
                pl.when(number == 0)(lambda: ref.set(inner(a)))
            case 5:
                return lax.switch(number, [inner, lambda a: -a, lambda a: a + ref[...]], a)
            case 6:
                return lax.fori_loop(0, number, lambda t, c: inner(c) + t.astype(dtype), a)
            case 7:
                count, a = lax.while_loop(lambda s: s[0] < number, lambda s: (s[0] + 1, inner(s[1])), (0, a))
                return a + count.astype(dtype)
            case 8:
                pl.run_scoped(
                    lambda counter: counter.set(jnp.zeros_like(a)) or own_ref(counter), pltpu.VMEM(shape, dtype)
                )
        return a

    def kernel(x_ref, o_ref, scratch_ref):
        turn = pl.program_id(1)
        pl.when(turn == 0)(lambda: o_ref.set(x_ref[...]) or scratch_ref.set(-x_ref[...]))
        a = block(seed, 0, [o_ref, scratch_ref], turn, x_ref[...])
        o_ref[...] = jnp.clip(o_ref[...] + a + scratch_ref[...], -20, 20)

    spec, out = (pl.BlockSpec(shape, index) for index in (lambda i, j: (i, j), lambda i, j: (i, 0)))
    options = {"in_specs": [spec], "out_specs": out, "scratch_shapes": [pltpu.VMEM(shape, dtype)]}
    return call(kernel, x[:, : shape[1]], grid=(steps, 3), **options)(x)


@pytest.mark.parametrize("seed", seeds(10))
def test_random_branches(seed, either):
    np.testing.assert_array_equal(branching_kernel(compiled, seed), branching_kernel(interpreted, seed))


def count_up(x_ref, o_ref):
    o_ref[...] = jnp.zeros(1, jnp.int32)
    lax.fori_loop(0, x_ref[0], lambda *_: o_ref.set(o_ref[...] + 1), None)


def test_a_step_whose_loop_has_ended_writes_no_more(either):
    x = jnp.arange(200) % 5
    np.testing.assert_array_equal(per_element(compiled, count_up, x), x)


def test_a_kernels_own_vmap_of_such_a_loop_is_refused():
    x = jnp.arange(4).reshape(4, 1)
    with pytest.raises(js.UnsupportedError, match="vmap of a loop that writes to a ref"):
        js.pallas.pallas_call(lambda *refs: jax.vmap(count_up)(*refs), x)(x)


@pytest.mark.parametrize("by", ["branch", "loop"])
def test_a_loop_that_is_skipped_need_not_end(either, by):
    def kernel(x_ref, o_ref):
        odd_part = lambda n: lax.while_loop(lambda n: n & 1 == 0, lambda n: n >> 1, n)
        if by == "branch":
            o_ref[0] = lax.cond(x_ref[0] > 0, odd_part, lambda n: n, x_ref[0])
        else:
            o_ref[0] = lax.while_loop(lambda n: (n > 0) & (n & 1 == 0), odd_part, x_ref[0])

    x = np.arange(200, dtype=np.int32)
    np.testing.assert_array_equal(per_element(compiled, kernel, x), x // np.maximum(x & -x, 1))


@in_lanes()
def test_only_the_steps_that_take_a_branch_are_checked():
    def kernel(x_ref, table_ref, o_ref):
        o_ref[0] = -1
        pl.when(x_ref[0] < 1000)(lambda: o_ref.set(table_ref[x_ref[0]][None]))

    x, table = np.where(np.arange(128) % 3, np.arange(128), 2**30).astype("i4"), np.arange(128, dtype="i4") * 7
    np.testing.assert_array_equal(per_element(compiled, kernel, x, table), np.where(x < 1000, 7 * x, -1))
    x[77] = 128
    with fails("out of bounds"):
        per_element(compiled, kernel, x, table).block_until_ready()


@in_lanes()
def test_a_masked_access_in_a_branch_is_not_made_by_the_other_steps():
    def kernel(x_ref, far_ref, o_ref):
        far, o_ref[0] = pl.ds(far_ref[0], 1), 5
        wanted = x_ref[...] > 0
        pl.when(x_ref[0] == 0)(lambda: o_ref.set(masked_load(far_ref.at[far], mask=wanted, other=7)))

    x = np.arange(128, dtype="i4") % 2
    np.testing.assert_array_equal(per_element(compiled, kernel, x, np.int32([2**30])), np.where(x, 5, 7))


@pytest.mark.parametrize("block", [1, 2, 3, 8])
@in_lanes()
def test_causal_attention_in_small_blocks(block):
    def kernel(q_ref, k_ref, v_ref, o_ref):
        i = pl.program_id(0)

        def step(j, carry):
            keys, places = pl.ds(j * block, block), jnp.arange(block)
            weights = jnp.exp(q_ref[...] @ k_ref[keys, :].T) * (j * block + places <= i * block + places[:, None])
            return carry[0] + weights @ v_ref[keys, :], carry[1] + weights.sum(1, keepdims=True)

        o_ref[...] = jnp.divide(*lax.fori_loop(0, i + 1, step, (jnp.zeros(q_ref.shape), jnp.zeros((block, 1)))))

    q, k, v = random(3, 133 * block, 24) / 4
    rows, whole = pl.BlockSpec((block, 24), lambda i: (i, 0)), pl.BlockSpec()
    weights = np.tril(np.exp(np.float64(q) @ np.float64(k).T))
    actual = compiled(kernel, q, grid=(133,), in_specs=[rows, whole, whole], out_specs=rows)(q, k, v)
    close(actual, weights @ v / weights.sum(1, keepdims=True), 1e-5)


@pytest.mark.parametrize("block", [2, 8, 16])
def test_a_product_that_clears_its_sum_first_is_joined(block):
    def kernel(a_ref, b_ref, o_ref):
        pl.when(pl.program_id(2) == 0)(lambda: o_ref.set(jnp.zeros_like(o_ref)))
        o_ref[...] += a_ref[...] @ b_ref[...]

    a, b = random(2, 160, 160)
    left, right, out = (
        pl.BlockSpec((block, block), lambda *at, x=x: (at[x[0]], at[x[1]])) for x in [(0, 2), (2, 1), (0, 1)]
    )
    with preferring() as taken:
        actual = compiled(kernel, a, grid=(160 // block,) * 3, in_specs=[left, right], out_specs=out)(a, b)
    close(actual, a @ b, 1e-4)
    assert taken[0].extents == (160, 160)


@pytest.mark.parametrize("depth", [1, 3, 8])
def test_a_shallow_product_is_one_expression(depth):
    a, b = random(2, 20, depth), random(2, depth, 33)
    close(as_kernel(lambda a, b: [jnp.tanh(a @ b) + 1], a, b)[0], np.tanh(np.float64(a) @ b) + 1, 1e-5)
