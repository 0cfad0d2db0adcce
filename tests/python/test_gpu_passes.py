"""Each pass for a GPU does what its docstring shows, so its test fails if it is switched off. No GPU is needed."""

import jax.numpy as jnp
from jax import lax
from pallas_support import preferring
from pass_support import assert_documents, compile_fused, listing, watching
from support import f32

from jaxsplice._compiler import ir, pipeline
from jaxsplice._compiler.gpu import barriers, kernels, launches, sharing, teams, threads


def calls_of(caller, name, function, *specs, team):
    """Returns the (first argument, result) of each call of a pass, with teams of a size that no price can change."""
    with preferring(lambda choice: choice.team == team), watching(caller, name) as calls:
        compile_fused(function, *specs, platform="cuda")
    return calls


def as_loops(launch):
    return [*launch.prologue, *ir.in_loops(launch.loops, launch.body, independent=True)]


def normalise(x):
    return x / x.sum()


def softmax(x):
    y = jnp.exp(x)
    return y / y.sum(1, keepdims=True)


def reversed_softmax(x):
    y = jnp.exp(x)
    return y[:, ::-1] / y.sum(1, keepdims=True)


def test_a_large_nest_is_a_launch_and_cheap_work_is_its_prologue():
    function = lambda x, w: (x * w.sum()).max(1).max()
    ((before, (first, second)),) = calls_of(pipeline, "into_launches", function, f32(4096, 64), f32(8), team=32)
    assert_documents(launches, before, as_loops(first), as_loops(second))


def test_a_small_nest_gets_no_launch_of_its_own():
    ((_, (launch,)),) = calls_of(pipeline, "into_launches", normalise, f32(1000), team=256)
    assert not launch.loops


def test_a_variable_reaches_a_later_launch_through_memory():
    function = lambda x: 2 * lax.dynamic_slice_in_dim(x, x[:, 0].argmax(), 2000)
    ((_, (*earlier, last)),) = calls_of(pipeline, "into_launches", function, f32(4096, 64), team=1)
    assert "passed[] <- v" in listing(earlier[-1].body) and "= passed[]" in listing(last.prologue)


def test_threads_take_turns_and_the_last_turn_is_peeled():
    ((before, after),) = calls_of(kernels, "for_a_team", normalise, f32(1000), team=256)
    assert_documents(sharing, before[-1:], after.body[-2:])


def test_a_team_keeps_a_row_in_its_registers():
    ((before, after),) = calls_of(kernels, "for_a_team", softmax, f32(4096, 1024), team=256)
    assert_documents(teams, before, after.body)
    assert not after.shared.offsets and not after.overflow.offsets


def test_a_row_that_threads_exchange_is_in_shared_memory_if_it_fits():
    ((_, short),) = calls_of(kernels, "for_a_team", reversed_softmax, f32(4096, 1024), team=1024)
    ((_, long),) = calls_of(kernels, "for_a_team", reversed_softmax, f32(4096, 16_000), team=1024)
    assert (short.shared.nbytes, short.overflow.nbytes) == (4 * 1024, 0)
    assert (long.shared.nbytes, long.overflow.nbytes) == (0, 4 * 16_000)


def test_one_thread_runs_everything_in_order():
    _, (before, after) = calls_of(kernels, "for_one_thread", normalise, f32(20), team=1)  # the first is the prologue
    assert_documents(threads, before, after)


def test_a_barrier_comes_between_a_store_and_the_loads_of_other_threads():
    function = lambda x: (y := jnp.exp(x))[::-1] / y.sum()
    ((before, after),) = calls_of(teams, "with_barriers", function, f32(512), team=256)
    assert_documents(barriers, before, after)
    assert "barrier" in listing(after)


def test_a_barrier_comes_between_the_trips_of_a_loop():
    function = lambda x: lax.fori_loop(0, 10, lambda i, x: 2 * x[::-1], x)
    ((_, after),) = calls_of(teams, "with_barriers", function, f32(512), team=256)
    (loop,) = (s for s in after if isinstance(s, ir.Loop) and not s.independent)
    assert [type(s) for s in loop.body] == [ir.Map, ir.Barrier, ir.Map, ir.Barrier]


def test_a_thread_takes_several_short_trips():
    ((launch, kernel),) = calls_of(pipeline, "to_kernel", lambda x: -x, f32(1 << 20), team=1)
    assert_documents(kernels, as_loops(launch), kernel.as_loops)


def test_arrays_too_large_for_the_stack_are_interleaved_in_scratch():
    ((_, kernel),) = calls_of(pipeline, "to_kernel", reversed_softmax, f32(4096, 1024), team=1)
    (buffer,) = kernel.scratch
    accesses = [x for s in ir.nested(kernel.body) for x in s.accesses if x.buffer is buffer]
    assert {x.stride(kernel.team) for x in accesses} == {1}
