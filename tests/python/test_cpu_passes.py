"""Each pass for a CPU does what its docstring shows, so its test fails if it is switched off. The target is AVX2."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from fuse_support import assert_computes, check
from jax import lax
from jax.experimental import pallas as pl
from pallas_support import preferring
from pass_support import assert_documents, compile_all, compile_fused, listing, watching
from support import close, random

import jaxsplice as js
from jaxsplice._compiler import ir, pipeline, target
from jaxsplice._compiler.cpu import matmuls, options, reductions, rows, scheduler, staging, tiles, vectorise
from jaxsplice._compiler.ir import Buffer, Index, expr


def around(name, function, *args):
    """Return the body of a fused function before and after one of the pipeline's passes."""
    with watching(pipeline, name) as calls:
        compile_fused(function, *args)
    return calls[0]


def around_schedule(function, *args):
    before, (after, _) = around("schedule", function, *args)
    return before, after


def all_of_type(kind, body):
    return [s for s in ir.nested(body) if isinstance(s, kind)]


def threaded_loops(body):
    return [loop for loop in all_of_type(ir.Loop, body) if loop.threaded]


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def test_rows_get_threads_and_each_row_gets_lanes():
    function, x = lambda x: x - x.max(1, keepdims=True), random(4096, 64)
    assert_documents(scheduler, *around_schedule(function, x))
    check(function, x)


def test_only_long_work_gets_threads():
    assert threaded_loops(around_schedule(jnp.sin, f32(1 << 20))[1])
    assert not threaded_loops(around_schedule(jnp.sin, f32(256))[1])


def test_outer_loops_are_joined_until_the_threads_have_enough_trips():
    args = random(16, 64, 1024), random(16, 1, 1024)
    _, body = around_schedule(jnp.add, *args)
    assert [loop.count for loop in threaded_loops(body)] == [Index(16 * 64)]
    check(jnp.add, *args)


def test_a_few_long_sums_get_a_lane_each():
    function, x = lambda x: x.sum(0), random(60, 6)
    _, body = around_schedule(function, x)
    assert listing(body).splitlines() == ["lanes lane < 6", "  reduce add over i < 60", "    out[lane] <- in[i, lane]"]
    check(function, x)


def test_peeling_spares_full_groups_their_mask():
    x = random(1001)
    with preferring(lambda choice: choice.lanes and not choice.peels):
        _, masked = around_schedule(jnp.negative, x)
    _, peeled = around_schedule(jnp.negative, x)
    assert listing(peeled) != listing(masked)
    assert_documents(options, masked, peeled)
    check(jnp.negative, x)


def test_staging_gathers_an_input_once():
    function = jax.vmap(lambda row: lax.fori_loop(0, 100, lambda i, product: product * row[i % 2], 1.0))
    x = 1 + random(64, 2) / 100
    with mock.patch.object(options, "stage_inputs", wraps=staging.stage_inputs) as spy:
        _, scheduled = around_schedule(function, x)
    assert any(buffer.name == "staged" for buffer in ir.written(scheduled))
    before, variable = spy.call_args.args
    in_loop = lambda body: [ir.Loop(variable, Index(64), body, independent=True)]
    assert_documents(staging, in_loop(before), in_loop(staging.stage_inputs(before, variable)))
    check(function, x)


def test_a_tile_makes_a_loop_an_axis_of_each_statement():
    function, args = lambda a, b: jnp.tanh(a @ b), (random(32, 24), random(24, 64))
    with preferring(lambda choice: choice.tiles) as taken:
        with mock.patch.object(options, "as_axis", wraps=tiles.as_axis) as spy:
            compile_fused(function, *args)
        assert taken[0].tiles
        check(function, *args)
    call = spy.call_args_list[0]
    variable, count, body, _ = call.args
    before = [ir.Loop(variable, count, body, independent=True)]
    assert_documents(tiles, before, tiles.as_axis(*call.args, **call.kwargs))


def test_a_product_calls_the_micro_kernels():
    args = random(32, 24), random(24, 64)
    before, after = around_schedule(jnp.matmul, *args)
    assert all_of_type(ir.Matmul, after)
    assert_documents(matmuls, before, after)
    check(jnp.matmul, *args)


def test_a_product_goes_straight_to_the_array_that_it_is_added_to():
    def kernel(a, b, out):
        out[...] = jnp.ones_like(out)
        out[...] += a[...] @ b[...]

    call, a, b = js.pallas.pallas_call(kernel, f32(32, 64)), random(32, 24), random(24, 64)
    (piece,) = compile_all(call, a, b)
    assert listing(all_of_type(ir.Matmul, piece.final)) == "matmul 32 x 64 x 24: out[0, 0] += in[0, 0] @ in1[0, 0]"
    assert_computes(call(a, b), lambda a, b: 1 + a @ b, a, b)


def test_a_loop_of_partial_products_is_one_sum():
    def kernel(a, b, out):
        @pl.when(pl.program_id(0) == 0)
        def _():
            out[...] = jnp.zeros_like(out)

        out[...] += a[...] @ b[...]

    call = js.pallas.pallas_call(
        kernel,
        f32(32, 64),
        grid=(4,),
        in_specs=[pl.BlockSpec((32, 32), lambda k: (0, k)), pl.BlockSpec((32, 64), lambda k: (k, 0))],
        out_specs=pl.BlockSpec((32, 64), lambda k: (0, 0)),
    )
    a, b = random(32, 128), random(128, 64)
    with watching(pipeline, "schedule") as schedules, watching(options, "with_matmuls") as tilings:
        (piece,) = compile_all(call, a, b)
    assert [product.sizes[2] for product in all_of_type(ir.Matmul, piece.final)] == [Index(128)]
    # The last tiling is of both the rows and the columns, so its one tile is the whole product.
    assert_documents(matmuls, schedules[0][0], tilings[-1][1])
    assert_computes(call(a, b), jnp.matmul, a, b)


def test_lanes_leave_a_while_loop_under_a_mask():
    function = jax.vmap(lambda x: lax.while_loop(lambda x: x > 1, lambda x: x * 0.5, x))
    x = 3 ** np.arange(8, dtype=np.float32)
    before, after = around("vectorise", function, x)
    assert not any(loop.variable.lane for loop in all_of_type(ir.Loop, after))
    assert_documents(vectorise, before, after)
    check(function, x)


def test_lanes_take_a_branch_under_a_mask():
    def kernel(x, out):
        out[...] = x[...]

        @pl.when(x[0] > 0)
        def _():
            out[...] = jnp.sqrt(x[...])

    element = pl.BlockSpec((1,), lambda i: (i,))
    call, x = js.pallas.pallas_call(kernel, f32(8), grid=(8,), in_specs=[element], out_specs=element), random(8)
    (piece,) = compile_all(call, x)
    (branch,) = all_of_type(ir.If, piece.final)
    (store,) = branch.body[0].stores
    assert store.mask is not None
    assert branch.condition is expr.across("bit_or", store.mask)
    close(call(x), np.where(x > 0, np.sqrt(abs(x)), x))


def test_a_reduction_goes_across_lanes():
    x = random(100)
    _, (*reduction, _) = around("vectorise", jnp.max, x)
    assert_documents(reductions, reduction)
    check(jnp.max, x)


def test_a_reduction_in_each_lane_has_several_partial_results():
    function, x = lambda x: x.max(0), random(20, 8)
    _, after = around("vectorise", function, x)
    assert_documents(reductions, after)
    check(function, x)


def test_padding_spares_a_temporary_its_masks():
    function, x = lambda x: lax.fori_loop(0, 10, lambda i, x: x + x[i], x), random(13)
    before, after = around("fit_rows", function, x)
    assert [buffer.shape for buffer in ir.written(after) if buffer.name == "tmp"] == [(16,), (16,)]
    assert_documents(rows, before, after)
    check(function, x)


def test_the_axis_of_the_lanes_goes_last_in_a_temporary():
    tmp, out = Buffer("tmp", expr.FLOAT32, (8, 3)), Buffer("out", expr.FLOAT32, (8,))
    lane = Index.of(expr.lane_counter(ir.Lanes(8, 8, 4)))
    column = lane, Index(2)
    body = [ir.assign(tmp, expr.const(1, tmp.dtype), column), ir.assign(out, expr.load(tmp, column), (lane,))]
    fitted = rows.fit_rows(body, {tmp}, target.AVX2)
    assert listing(fitted).splitlines() == ["tmp[2, lane] <- 1.0", "out[lane] <- tmp[2, lane]"]
