"""Each pass for any target does what its docstring shows, so its test fails if it is switched off."""

import jax
import jax.numpy as jnp
import numpy as np
from fuse_support import check
from jax import lax
from jax.experimental import pallas as pl
from pass_support import around, assert_documents, compile_all, compile_fused, listing, watching
from support import close, mesh, random, sharded

import jaxsplice as js
from jaxsplice._compiler import ir, pipeline
from jaxsplice._compiler.analysis.liveness import Life
from jaxsplice._compiler.cpu import scheduler
from jaxsplice._compiler.emit import source
from jaxsplice._compiler.ir import Buffer, Index, apply, expr
from jaxsplice._compiler.ir.dtypes import FLOAT32
from jaxsplice._compiler.passes import (
    allocation,
    axis_loops,
    buffers,
    coalescing,
    conditions,
    contraction,
    copies,
    dead_code,
    folds,
    invariants,
    last_rows,
    layouts,
    plain_types,
    scalars,
    sharding,
    shortening,
    tails,
    transposing,
)
from jaxsplice._pallas import edges
from jaxsplice._partition import pieces


def first_call(caller, name, function, *args):
    """Returns what a pass first takes and gives for a function, whose results are also compared with XLA's."""
    with watching(caller, name) as calls:
        compile_all(js.fuse(function, strict=True), *args)
    check(function, *args)
    return calls[0]


def repeated(step, times):
    return lambda x, *others: lax.fori_loop(0, times, lambda _, x: step(x, *others), x)


def in_blocks_of_32(function, size):
    def kernel(x, out):
        out[...] = function(x[...])

    spec = pl.BlockSpec((32,), lambda i: (i,))
    shape = jax.ShapeDtypeStruct((size,), np.float32)
    return js.pallas.pallas_call(kernel, shape, grid=(pl.cdiv(size, 32),), in_specs=[spec], out_specs=spec)


def on_four_devices():
    return sharded(random(400), mesh(4), "x")


def test_splitting_complex_numbers():
    z = random(100) + 1j * random(100, seed=1)
    before, after = first_call(pipeline, "to_plain_types", lambda z: z - z.sum(), z)
    assert_documents(plain_types, before.body, after.body)


def test_narrow_numbers_become_bytes():
    x = random(100).astype(jnp.float8_e4m3fn)
    _, after = first_call(pipeline, "to_plain_types", lambda x: x.astype(np.float32), x)
    assert [buffer.dtype for buffer in after.read] == [np.uint8]


def test_removing_dead_code():
    x = np.arange(100, dtype=np.int32)
    assert_documents(dead_code, *first_call(pipeline, "remove_dead_code", lambda x: x + 0 * x.sum(), x))


def test_removing_a_store_that_is_overwritten():
    out = Buffer("out", FLOAT32, ())
    first, second = (ir.assign(out, expr.const(value, out.dtype)) for value in (1, 2))
    assert dead_code.remove_dead_code([first, second], [out]) == [second]


def test_removing_copies():
    assert_documents(copies, *first_call(pipeline, "remove_copies", lambda x: jnp.concatenate([x, -x]), random(100)))


def test_contracting_products():
    function = lambda x, y: (x * y + 1, x * x - abs(x * x))
    assert_documents(contraction, *first_call(pipeline, "contract_products", function, random(100), random(100)))


def test_hoisting_invariants():
    function = repeated(lambda x, w: x / w.sum(), 10)
    w = np.full(100, 1 / 64, np.float32)
    assert_documents(invariants, *first_call(pipeline, "hoist_invariants", function, random(), w))


def test_keeping_only_the_last_row():
    function = lambda x: lax.scan(lambda x, _: (x * 2, -x), x, length=10)[1][-1]
    assert_documents(last_rows, *first_call(pipeline, "keep_last_rows", function, random(100)))


def test_putting_a_long_axis_last():
    function = lambda x: jnp.concatenate([x, -x], 1).sum(1)
    assert_documents(layouts, *first_call(pipeline, "put_long_axes_last", function, random(100, 2)))


def test_transposing_a_matrix_before_a_loop():
    function = repeated(lambda x, w: w @ x, 20)
    before, after = first_call(pipeline, "transpose_invariants", function, random(32), random(32, 32) / 6)
    # The first and last statements only copy the carry in and out.
    assert_documents(transposing, before[1:-1], after[1:-1])


def test_making_a_loop_of_an_axis():
    function = lambda x: x - x.max(1, keepdims=True)
    assert_documents(axis_loops, *first_call(scheduler, "make_axis_loops", function, random(4096, 64)))


def test_deepening_a_loop_into_a_nest():
    _, after = first_call(scheduler, "make_axis_loops", lambda x: -x.T, random(64, 32))
    assert [s.count for s in ir.nested(after) if isinstance(s, ir.Loop)] == [Index(32), Index(64)]


def test_joining_a_grid_with_its_blocks():
    call, x = in_blocks_of_32(jnp.negative, 128), random(128)
    with watching(axis_loops, "coalesce") as calls:
        compile_all(call, x)
    (outer, inner), after = calls[0]
    assert_documents(coalescing, [outer.replace(body=[inner])], after)
    close(call(x), -x)


def test_reducing_the_condition_of_a_break():
    function = jax.vmap(lambda x: lax.while_loop(lambda x: x < 9, lambda x: x + 1, x))
    with watching(scheduler, "reduce_conditions") as calls:
        compile_fused(function, random(3))
    tests = ([s for s in ir.nested(body) if isinstance(s, ir.Reduce | ir.Break)] for body in calls[0])
    assert_documents(conditions, *tests)
    check(function, random(3))  # This comes last, since the loop might never end without the pass.


def test_a_long_sum_becomes_a_tree():
    with watching(pipeline, "remove_dead_code") as calls:
        compile_fused(jnp.sum, random(256))
    (total,) = (s for s in calls[0][1] if isinstance(s, ir.Reduce))
    assert_documents(folds, [total], folds.fold_in_order(total, total.inner, [total.store.value]))


def test_unrolling_and_forwarding():
    assert_documents(scalars, *first_call(pipeline, "to_scalars", lambda x: x / x.sum(), random(2)))


def test_each_element_of_a_small_carry_gets_a_cell():
    _, after = first_call(pipeline, "to_scalars", repeated(lambda x: x * 2, 10), random(3))
    (loop,) = (s for s in after if isinstance(s, ir.Loop))
    assert [buffer.shape for buffer in loop.writes] == [(), (), ()]


def test_shortening_a_block_that_overhangs():
    call, x = in_blocks_of_32(jnp.negative, 100), random(100)
    with watching(edges, "shorten") as calls:
        compile_all(call, x)
    assert_documents(shortening, *calls[0])
    close(call(x), -x)


def test_a_block_that_is_summed_is_not_shortened():
    with watching(edges, "shorten") as calls:
        compile_all(in_blocks_of_32(lambda x: x - x.sum(), 100), random(100))
    assert calls[0][1] is None


def test_cutting_a_batch_into_parts():
    function = lambda x: (x * lax.iota(x.dtype, 400)).sum()
    before, parts = first_call(pieces, "cut_into_parts", function, on_four_devices())
    assert_documents(sharding, before.body, parts.program.body)
    assert (parts.count, list(parts.shares.values())) == (4, [0, sharding.Whole.SUM])


def test_only_the_first_part_starts_from_a_loops_initial_total():
    function = lambda x: lax.fori_loop(0, 10, lambda i, total: total + (x * i).sum(), 1.0)
    _, parts = first_call(pieces, "cut_into_parts", function, on_four_devices())
    assert "tmp[] <- select(eq(v, 0), 1.0, 0.0)" in listing(parts.program.body)


def test_a_batch_that_needs_its_own_sum_is_not_cut():
    _, parts = first_call(pieces, "cut_into_parts", lambda x: x - x.sum(), on_four_devices())
    assert parts is None


def test_splitting_off_a_tail():
    before, (head, tail) = first_call(sharding, "split_tail", lambda x: jnp.sqrt(x.sum()), abs(on_four_devices()))
    assert_documents(tails, before.body, head.body, tail.body)
    assert list(head.written) == list(tail.read)


def test_items_with_separate_lives_share_memory():
    lives = {"a": Life(0, 1), "b": Life(1, 3), "c": Life(2, 3), "d": Life(3, 4)}
    sizes = {"a": 128, "b": 64, "c": 50, "d": 64}
    offsets, total = allocation.allocate(lives, sizes.get)
    assert total == 192
    for item, (first, last) in lives.items():
        row = f"{item}: {sizes[item]} bytes, used from {first} to {last}, at offset {offsets[item]}\n"
        assert row in allocation.__doc__


def test_buffers_with_separate_lives_share_memory():
    x, a, b, c = (Buffer(name, FLOAT32, (64,)) for name in ("in", "a", "b", "c"))
    total, out = (Buffer(name, FLOAT32, ()) for name in ("total", "out"))
    body = []
    for operand, result in [(x, a), (a, b), (b, c)]:
        axes, point = ir.new_axes(result.shape)
        body.append(ir.Map(axes, [ir.Store(result, point, apply("neg", expr.load(operand, point)))]))
    body += [ir.assign(total, expr.load(c, (Index(),))), ir.assign(out, expr.load(total))]
    assert_documents(buffers, body)
    assert buffers.find_cells(body, {a, b, c, total}) == {total: None}
    arena = buffers.plan_memory(body, {a, b, c})
    assert (arena.offsets, arena.nbytes) == ({a: 0, b: 256, c: 0}, 512)


def test_cells_leave_memory():
    with watching(source, "plan_memory") as calls:
        piece = compile_fused(lambda x: x / x.sum(), random(1024))
    # One temporary is the vector of partial sums, and the other is their total.
    assert len(piece.lowered.temporaries(piece.final)) == 2
    assert calls[0][1].nbytes == 0


def test_a_product_is_stored_as_its_readers_want_it():
    function = lambda w, x, y: w - (x.T @ y).T
    args = random(48, 32), random(20, 32), random(20, 48)
    assert_documents(layouts.orient_products, *around("orient_products", function, *args))
    check(function, *args)
