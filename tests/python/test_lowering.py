"""Each optimisation that lowering makes shows in the lowered IR, so its test fails if it is switched off.

Most tests also try a program that the optimisation must leave alone. Nothing here is built or run.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from pass_support import compile_all, compile_fused, listing

import jaxsplice as js
from jaxsplice._compiler import ir, tuning


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def ints(*shape, dtype=np.int32):
    return jax.ShapeDtypeStruct(shape, dtype)


def lowered(function, *specs):
    return compile_fused(function, *specs).lowered.body


def rows(body):
    return listing(body).splitlines()


def statements(body, kind):
    return [s for s in ir.nested(body) if isinstance(s, kind)]


def count_operations(body, op):
    return sum(x.op == op for s in ir.nested(body) for x in s.nodes)


def written_shapes(body):
    return sorted(buffer.shape for buffer in ir.written(body))


def count_passes(body, size):
    """Return how many statements visit all of an array of this size."""
    return sum(s.points == size for s in ir.leaves(body))


def put_one(x, i):
    return lax.dynamic_update_slice(x, jnp.ones(1, x.dtype), (i,))


def test_a_chain_of_views_and_elementwise_operations_is_one_statement():
    body = lowered(lambda x, y: jnp.tanh(x.T[::2]) * y + 1, floats(8, 10), floats(5, 8))
    assert rows(body) == ["map i < 5, j < 8", "  out[i, j] <- add(mul(tanh(in[j, i*2]), in1[i, j]), 1.0)"]


def normalised(x):
    return x / x.sum()


def test_a_costly_value_with_two_users_is_stored_once():
    assert count_operations(lowered(lambda x: normalised(jnp.exp(x)), floats(100)), "exp") == 1


def test_a_cheap_value_with_two_users_is_computed_twice():
    assert count_operations(lowered(lambda x: normalised(-x), floats(100)), "neg") == 2


def test_a_costly_value_is_stored_before_it_is_broadcast():
    body = lowered(lambda x, y: jnp.exp(x) + y, floats(1, 10), floats(20, 10))
    assert [s.points for s in body if count_operations([s], "exp")] == [10]


UPDATES = {
    "dynamic_update_slice": put_one,
    "scatter": lambda x, i: x.at[i].add(1),
    "scan": lambda x, _: lax.scan(lambda x, i: (put_one(x, i), None), x, jnp.arange(10))[0],
    "while": lambda x, n: lax.fori_loop(0, n, lambda i, x: put_one(x, i), x),
    "cond": lambda x, i: lax.cond(i > 0, lambda x: put_one(x, i), lambda x: x, x),
}


@pytest.mark.parametrize("name", UPDATES)
def test_an_update_of_a_dead_array_is_in_place(name):
    body = lowered(lambda x, i: UPDATES[name](put_one(x, i + 1), i), floats(100), ints())
    assert count_passes(body, 100) == 2  # the input is copied, and so is the result


@pytest.mark.parametrize("name", UPDATES)
def test_an_update_of_a_live_array_makes_a_copy(name):
    def function(x, i):
        before = put_one(x, i + 1)
        return UPDATES[name](before, i) - before

    assert written_shapes(lowered(function, floats(100), ints())).count((100,)) >= 3  # before, after and the result


@pytest.mark.parametrize(
    "update",
    [
        put_one,
        lambda x, i: lax.cond(i > 2, lambda a, _: put_one(a, i), lambda _, b: b, x, x),
        lambda x, i: lax.fori_loop(0, 5, lambda k, x: put_one(x, i + k), x),
    ],
)
def test_a_donated_operand_is_updated_in_place(update):
    size = tuning.DONATED_BYTES // 4
    program = compile_fused(update, floats(size), ints()).lowered
    assert count_passes(program.body, size) == 0
    assert [buffer.name for buffer in program.written] == ["in"]


def test_a_counter_of_a_scan_is_computed_from_the_trip():
    body = lowered(lambda x: lax.scan(lambda i, _: (i + 2, x[i]), 0, length=10)[1], floats(20))
    assert rows(body)[:2] == ["each i < 10", "  tmp[i] <- in[i*2]"]


def test_a_result_that_is_the_same_in_every_trip_is_not_stacked():
    body = lowered(lambda w, xs: lax.scan(lambda total, x: (total + x, jnp.exp(w)), 0.0, xs), floats(5), floats(10))
    (loop,) = statements(body, ir.Loop)
    assert written_shapes(loop.body) == [()]


def test_a_scan_without_a_carry_is_an_independent_loop():
    (loop,) = statements(lowered(lambda xs: lax.map(jnp.sin, xs), floats(10, 5)), ir.Loop)
    assert loop.independent
    (loop,) = statements(lowered(lambda xs: lax.scan(lambda y, x: (y * x, y), 1.0, xs), floats(10)), ir.Loop)
    assert not loop.independent


def test_a_large_roll_is_read_in_place():
    function = lambda x: jnp.roll(x, 1) + x
    assert len(lowered(function, floats(tuning.LAZY_PARTS))) == 1
    assert len(lowered(function, floats(100))) == 3


def test_a_shallow_product_is_one_expression():
    product = lambda depth: lowered(lambda x, y: jnp.tanh(x @ y), floats(10, depth), floats(depth, 12))
    assert [type(s) for s in product(tuning.SHALLOW_DOT)] == [ir.Map]
    assert [type(s) for s in product(tuning.SHALLOW_DOT + 1)] == [ir.Reduce, ir.Map]


def test_a_product_of_bytes_is_summed_in_float32_in_parts_that_are_exact():
    function = lambda x, y: jnp.matmul(x, y, preferred_element_type=np.int32)
    body = lowered(function, ints(10, 1500, dtype=np.int8), ints(1500, 12, dtype=np.int8))
    sums = [(s.store.value.dtype, s.points // (10 * 12)) for s in statements(body, ir.Reduce)]
    assert sums == [(np.float32, 1024), (np.float32, 476)]  # 1024 * 128 * 128 is 2**24


def test_a_complex_product_is_four_real_ones():
    x = jax.ShapeDtypeStruct((10, 10), np.complex64)
    assert [s.store.value.dtype for s in statements(lowered(jnp.matmul, x, x), ir.Reduce)] == [np.float32] * 4


def test_a_long_reduction_is_split_into_parts():
    count, length = tuning.MIN_REDUCTION_PARTS, tuning.REDUCTION_PART
    sizes = lambda size: [s.points for s in statements(lowered(jnp.sum, floats(size)), ir.Reduce)]
    assert sizes(count * length + 100) == [count * length, count, 100]  # the parts, their totals, and what is left
    assert sizes(count * length) == [count * length]


def test_a_long_cumulative_sum_is_split_into_runs():
    longest_loop = lambda function: max(s.count.most for s in statements(lowered(function, floats(1000)), ir.Loop))
    assert longest_loop(jnp.cumsum) < 2 * tuning.SUM_RUN
    assert longest_loop(lax.cummax) == 999


def test_a_gather_from_a_tiny_computed_array_uses_selects():
    def has_indirect_load(size):
        *_, gather = lowered(lambda x, i: jnp.exp(x)[i], floats(size), ints(50))
        return any(term.reads for access in gather.accesses for term in access.terms)

    assert not has_indirect_load(tuning.MAX_SELECTED)
    assert has_indirect_load(tuning.MAX_SELECTED + 1)


def test_division_by_a_constant_multiplies():
    assert rows(lowered(lambda x: x / 4, floats(10))) == ["map i < 10", "  out[i] <- mul(in[i], 0.25)"]


def test_a_product_with_a_mask_selects():
    body = lowered(lambda x: x * (x > 0), floats(10))
    assert (count_operations(body, "select"), count_operations(body, "mul")) == (1, 0)


def test_a_convolution_with_many_filters_is_a_matrix_product():
    def summed_lengths(filters):
        body = lowered(lambda x, kernel: lax.conv(x, kernel, (1,), "VALID"), floats(1, 4, 20), floats(filters, 4, 3))
        (reduction,) = statements(body, ir.Reduce)
        return [extent.most for _, extent in reduction.inner]

    assert summed_lengths(tuning.MIN_FILTERS) == [12]  # a row of the matrix holds 3 taps of 4 channels
    assert summed_lengths(tuning.MIN_FILTERS - 1) == [3, 4]


def test_an_index_that_is_known_to_be_in_range_is_not_clamped():
    odd_elements = lambda x: x[jnp.arange(10) * 2 + 1]
    assert rows(lowered(odd_elements, floats(20))) == ["map i < 10", "  out[i] <- in[i*2 + 1]"]
    assert count_operations(lowered(odd_elements, floats(19)), "min") == 1


def checks_of_copy(steps):
    """Return the checks of a kernel that copies 8 of its 32 elements in each step."""

    def kernel(x_ref, out_ref):
        block = pl.ds(pl.program_id(0) * 8, 8)
        out_ref[block] = x_ref[block]

    (piece,) = compile_all(js.pallas.pallas_call(kernel, floats(32), grid=(steps,)), floats(32))
    return statements(piece.lowered.body, ir.Check)


def test_an_index_that_is_known_to_be_in_range_is_not_checked():
    assert not checks_of_copy(steps=4)
    assert checks_of_copy(steps=5)


def test_a_slice_of_a_ref_is_checked_only_at_its_ends():
    assert [check.points for check in checks_of_copy(steps=5)] == [1, 1]  # for the load, and for the store
