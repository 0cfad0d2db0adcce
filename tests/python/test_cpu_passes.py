"""Each pass for a CPU does what its docstring shows, so its test fails if it is switched off. The target is AVX2."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fuse_support import assert_computes, check
from jax import lax
from jax.experimental import pallas as pl
from pallas_support import preferring
from pass_support import around, assert_documents, compile_all, compile_fused, listing, watching
from support import close, random

import jaxsplice as js
from jaxsplice._compiler import ir, pipeline, target
from jaxsplice._compiler.cpu import (
    edges,
    matmuls,
    options,
    panels,
    reductions,
    rows,
    scatters,
    scheduler,
    segments,
    staging,
    swaps,
    tiles,
    vectorise,
)
from jaxsplice._compiler.ir import Buffer, Index, expr
from jaxsplice._compiler.ir.dtypes import FLOAT32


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
    # The last tiling shares the rows among cores. The one before it has a single tile, which is the whole product.
    assert_documents(matmuls, schedules[0][0], tilings[-2][1])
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
    tmp, out = Buffer("tmp", FLOAT32, (8, 3)), Buffer("out", FLOAT32, (8,))
    lane = Index.of(expr.lane_counter(ir.Lanes(8, 8, 4)))
    column = lane, Index(2)
    body = [ir.assign(tmp, expr.const(1, tmp.dtype), column), ir.assign(out, expr.load(tmp, column), (lane,))]
    fitted = rows.fit_rows(body, {tmp}, target.AVX2)
    assert listing(fitted).splitlines() == ["tmp[2, lane] <- 1.0", "out[lane] <- tmp[2, lane]"]


@pytest.mark.parametrize("batch", [160, 171])
def test_a_large_temporary_is_cut_into_a_block_for_each_group_of_lanes(batch):
    def step(x, total):
        shrink = lambda state: (0.9 * jnp.sin(state[0]), state[1] + jnp.outer(state[0], x))
        y, part = lax.while_loop(lambda state: state[0] @ state[0] > 0.5 * x @ x, shrink, (x, jnp.zeros((9, 9))))
        return y, total + part

    def function(x):
        start = x, jnp.zeros((batch, 9, 9))
        return lax.while_loop(lambda state: state[0].max() > 0.01, lambda s: jax.vmap(step)(*s), start)[1].sum(0)

    x = random(batch, 9)
    with preferring(lambda choice: choice.lanes):
        before, after = around("fit_rows", function, x)
        check(function, x)
    (old,), (new,) = ([b.shape for b in ir.written(body) if b.nbytes > 50_000] for body in (before, after))
    assert old == (batch, 9, 9) and new == (-(-batch // new[-1]), 9, 9, new[-1])


def test_rows_are_skewed_only_where_the_lanes_walk_down_columns():
    def shapes_after(function, *args):
        _, after = around("fit_rows", function, *args)
        check(function, *args)
        return [buffer.shape[-2:] for buffer in ir.written(after) if buffer.name == "tmp" and buffer.size >= 12 * 256]

    def mixing(x, w):
        step = lambda state: (state[0].at[state[1] % 12].set(jnp.tanh(w @ state[0])), state[1] + 1)
        return lax.while_loop(lambda state: (state[1] < 30) & (state[0].max() > 0), step, (x, 0))[0].sum(0)

    smoothing = lambda x: lax.fori_loop(0, 5, lambda _, x: jnp.pad(x[2:, 2:] + x[:-2, :-2], 1), x).sum()
    assert shapes_after(mixing, random(12, 256), random(12)) == [(12, 256 + 16)]
    assert set(shapes_after(smoothing, random(64, 256))) == {(64, 256)}


def only_loop(body):
    return [max(all_of_type(ir.Loop, body), key=lambda loop: loop.count.most == 20)]


def test_a_carry_that_is_rewritten_takes_turns_between_two_places():
    function, x = lambda x: lax.fori_loop(0, 20, lambda _, x: x[::-1] * 2, x), random(1024)
    assert_documents(swaps, *map(only_loop, around_schedule(function, x)))
    check(function, x)


@pytest.mark.parametrize("transform", [lambda f: f, jax.vmap], ids=["plain", "vmap"])
def test_swaps_in_nested_loops_and_branches(transform):
    def function(x, y):
        def inner(state):
            count, x, y = state
            x, y = lax.cond(count % 2 == 0, lambda: (jnp.roll(x, 1) + y[::-1], y[::-1] - x), lambda: (x, y))
            return count + 1, x[::-1] / 2, y

        def outer(i, state):
            _, x, y = lax.while_loop(lambda state: state[0] < i, inner, (0, *state))
            return x.at[i].set(y[0]), y

        return lax.fori_loop(0, 6, outer, (x, y))

    shape = (3, 700) if transform is jax.vmap else (700,)
    check(transform(function), random(*shape), random(*shape)[..., ::-1])


def test_the_interior_of_a_stencil_has_no_masks():
    function, x = lambda x: x + jnp.roll(x, 1), random(4096)
    assert_documents(edges, *around("peel_edges", function, x))
    check(function, x)


def sparse_steps(rows, columns, a, x):
    add = lambda x: jnp.zeros(200).at[rows].add(a * x[columns], mode="clip", wrap_negative_indices=False)
    return lax.fori_loop(0, 20, lambda _, x: add(x), x)


def test_a_scatter_with_fixed_indices_becomes_sums_over_segments():
    rows, columns = np.random.default_rng(0).integers(-9, 209, (2, 1000), np.int32)
    args = rows, columns, random(1000) / 2, random(200)
    before, after = around("sum_by_segments", sparse_steps, *args)
    assert_documents(segments, only_loop(before), only_loop(after))
    check(sparse_steps, *args)


@pytest.mark.parametrize("op", ["add", "max", "set"])
@pytest.mark.parametrize("layout", ["flat", "windows", "pairs", "batched", "coordinates"])
def test_segments_keep_the_order_and_the_dropped_updates(op, layout):
    shape, index_shape = {
        "windows": ((40, 9), (600,)),
        "pairs": ((40,), (300, 2)),
        "coordinates": ((6, 7), (600,)),
    }.get(layout, ((40,), (600,)))

    def function(x, places):
        where = (places % 8, places // 8) if layout == "coordinates" else places
        step = lambda k, x: getattr(x.at[where], op)(
            jnp.floor(x.at[where].get(mode="clip") / 9) % 5 + places.ravel()[k] + varied
        )
        varied = (jnp.arange(places.size) % 7).reshape(places.shape + (1,) * (layout == "windows"))
        return lax.fori_loop(0, 10, step, x)

    batch = (3,) if layout == "batched" else ()
    places = np.random.default_rng(0).integers(-45, 45, batch + index_shape, np.int32)
    function, x = jax.vmap(function) if batch else function, jnp.ones(batch + shape)
    before, after = around("sum_by_segments", function, x, places)
    assert listing(before) != listing(after)
    np.testing.assert_array_equal(js.fuse(function)(x, places), jax.jit(function)(x, places))


def test_a_scatters_arithmetic_is_done_beforehand():
    def function(x):
        return jnp.zeros(999).at[x.astype(int)].add(jnp.sin(x), mode="clip", wrap_negative_indices=False)

    assert_documents(scatters, *around("prepare_scatters", function, f32(500)))
    check(function, random(500) * 300)


def test_a_matrix_that_a_loop_reads_by_columns_is_packed():
    function = lambda x, w: lax.fori_loop(0, 20, lambda _, x: x @ w, x)
    before, after = around("pack_panels", function, f32(256), f32(256, 256))
    product = lambda body: all_of_type(ir.Reduce, body)
    assert_documents(panels, product(before), product(after))
    check(function, random(300), random(300, 300) / 17)


@pytest.mark.parametrize("rows, columns", [(18, 3), (17, 2), (23, 2)])
def test_a_product_in_lanes_shares_its_loads_among_a_block_of_results(rows, columns):
    function = jax.vmap(lambda a, b: lax.fori_loop(0, 3, lambda _, b: jnp.sin(a.T @ (a @ b)), b))
    args = random(32, rows, 20) / 4, random(32, 20, columns)
    final = compile_fused(function, *args, cpu=target.AVX512).final
    products = [sum(x.op == ir.UNROUNDED for x in s.nodes) for s in all_of_type(ir.Map, final)]
    assert max(products) >= 9
    check(function, *args)


@pytest.mark.parametrize("relation, loops", [("none", 1), ("reads", 2), ("adds to", 2), ("after a use", 2)])
def test_unrelated_scatters_share_a_loop_over_segments(relation, loops):
    def function(places, slopes, x):
        def step(_, x):
            first = jnp.ones(50).at[places].add(x[places])
            total = first.sum() if relation == "after a use" else 1
            start = first if relation == "adds to" else jnp.full(50, total, "f4")
            second = start.at[places].add((first if relation == "reads" else x)[places] * slopes)
            return jnp.floor(second if relation == "adds to" else first + second) % 7

        return lax.fori_loop(0, 10, step, x)

    rng = np.random.default_rng(0)
    args = rng.integers(-9, 59, 1000, np.int32), *(rng.integers(0, 5, n).astype("f4") for n in (1000, 50))
    _, after = around("sum_by_segments", function, *args)
    *_, steps = (s for s in after if isinstance(s, ir.Loop))
    assert sum(isinstance(s, ir.Loop) for s in steps.body) == loops
    np.testing.assert_array_equal(js.fuse(function)(*args), jax.jit(function)(*args))


def test_scatters_at_the_same_indices_share_a_sort_before_all_loops():
    def function(places, x, y):
        def step(_, state):
            x, y = state
            return jnp.zeros(50).at[places].add(y[places]) / 20, jnp.zeros(50).at[places].add(x[places]) / 21

        return lax.fori_loop(0, 3, lambda _, state: lax.fori_loop(0, 4, step, (state[0] + 1, state[1])), (x, y))

    args = np.random.default_rng(0).integers(0, 50, (100, 10), np.int32), random(50), random(50)
    _, after = around("sum_by_segments", function, *args)
    *inspection, loop = (s for s in after if isinstance(s, ir.Loop))
    assert loop.count.most == 3
    assert sum(s.count.most == 1000 for s in inspection) == 2  # One counts the updates, and one places them.
    assert not any(s.ordered for s in all_of_type(ir.Map, [loop]))
    check(function, *args)


def test_a_short_time_step_gets_threads_that_a_single_one_would_not():
    step, x = lambda x: jnp.sin(x + jnp.roll(x, 1)), f32(8192)
    assert not threaded_loops(compile_fused(step, x).final)
    assert threaded_loops(compile_fused(lambda x: lax.fori_loop(0, 100, lambda _, x: step(x), x), x).final)


def test_a_deep_product_of_few_rows_is_shared_among_threads():
    function, args = lambda x, y: x.T @ y, (random(2048, 64), random(2048, 64, seed=1))
    (loop,) = threaded_loops(compile_fused(function, *args, cpu=target.AVX512).final)
    assert all_of_type(ir.Matmul, loop.body)
    check(function, *args)
