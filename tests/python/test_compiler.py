"""What the compiler decides, for cases that are easily done badly. NumPy and XLA are the oracles."""

import io
import sys
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from pallas_support import as_kernel, at_random, choosing, forced, preferring
from support import ROOT, close, f32, random

import jaxsplice as js
from jaxsplice._base import progress
from jaxsplice._compiler import ir, pipeline, target
from jaxsplice._compiler.ir import expr
from jaxsplice._compiler.ir.dtypes import FLOAT32
from jaxsplice._compiler.ir.expr import Buffer, Index
from jaxsplice._compiler.ir.schedule import Choice, Split
from jaxsplice._compiler.ir.verifier import MalformedError, verify
from jaxsplice._partition import route

sys.path.append(str(ROOT / "benchmarks"))
import program_workloads
from bench_compiler import decay, halvings, in_kernel, in_program, row_wise_chain, running_table


def source_of(function, *specs):
    sources, compile_program = [], pipeline.compile_program
    spy = lambda *args, **options: sources.append(compile_program(*args, **options)) or sources[-1]
    with mock.patch.object(pipeline, "compile_program", spy):
        jax.jit(function).lower(*specs)
    (source,) = sources
    return source


def scratch_bytes(source):
    return source.given_bytes + source.heap_bytes


def test_an_update_in_a_loop_is_in_place():
    x = random(400_000)  # copying it for each update would take minutes
    expected = np.float64(x)
    for i in range(1, len(x)):
        expected[i] += 0.5 * expected[i - 1]
    assert scratch_bytes(source_of(in_kernel(running_table), x)) <= x.nbytes + 1024
    close(in_kernel(running_table)(x), expected)


def test_an_update_leaves_a_value_that_is_still_needed():
    def function(x):
        def step(i, pair):
            new = lax.cond(i % 2 == 0, lambda a: a.at[i].add(1), lambda a: a.at[i - 1].mul(2), pair[0])
            return new, pair[1] + pair[0]

        y = x + 1
        return [*lax.fori_loop(0, 50, step, (y, y)), y]

    x = jnp.arange(100)
    np.testing.assert_array_equal(as_kernel(function, x), function(x))


def test_repeated_transposes_and_reshapes():
    def function(x):
        for _ in range(7):
            x = x.T.reshape(2, 2048)
        return x

    x = np.arange(4096, dtype=np.int32).reshape(2, 2048)
    np.testing.assert_array_equal(in_kernel(function)(x), function(x))


def test_a_tall_product_needs_no_more_scratch_than_a_short_one():
    assert scratch_bytes(source_of(in_kernel(jnp.matmul), f32(1_000_000, 16), f32(16, 2))) < 1 << 20
    a, b = random(10_001, 16), random(16, 2)
    close(in_kernel(jnp.matmul)(a, b), np.float64(a) @ b)


@pytest.mark.parametrize(
    ("wrap", "function", "shape"),
    [
        (in_kernel, row_wise_chain, (256, 128)),
        (in_program, jax.vmap(decay), (10_000,)),
        (in_program, jax.vmap(halvings), (200_000,)),
    ],
    ids=["a long chain", "vmap of a scan", "vmap of a while loop"],
)
def test_a_batch_takes_threads_and_lanes(wrap, function, shape):
    x = random(*shape)
    with preferring() as taken:
        close(wrap(function)(x), function(x), 1e-4)
    assert taken[0].extents == shape[:1]
    assert taken[0].threads
    assert any(choice.lanes for choice in taken)


def test_many_constants_are_lowered_once():
    constants = np.asarray(random(200, 16))

    def function(x):
        for constant in constants:
            x = jnp.maximum(x - 0.25, constant)
        return x

    x = random(5, 16)
    with mock.patch.object(route, "lower_piece", wraps=route.lower_piece) as spy:
        np.testing.assert_array_equal(in_program(function)(x), function(x))
    assert spy.call_count == 1


def test_a_pallas_call_in_call_jax():
    def function(x):
        rows = pl.BlockSpec((4, 50), lambda i: (i, 0))
        kernel = lambda x_ref, o_ref: o_ref.set(x_ref[...] - x_ref[...].max(1, keepdims=True))
        return 2 * js.pallas.pallas_call(kernel, x, grid=(5,), in_specs=[rows], out_specs=rows)(x + 1)

    x = np.random.default_rng(0).integers(99, size=(18, 50), dtype="i4")
    np.testing.assert_array_equal(in_program(function)(x), 2 * (x - x.max(1, keepdims=True)))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "workload",
    [
        program_workloads.ode_ensemble(37, 20),
        program_workloads.uneven_newton(203),
        program_workloads.jointed_arm(45, 3),
    ],
    ids=lambda workload: workload.name,
)
def test_batched_programs_under_random_schedules(workload, seed):
    arrays = [random(*shape, seed=k) for k, shape in enumerate(workload.shapes)]
    with at_random(seed):
        close(in_kernel(workload.function)(*arrays), workload.function(*arrays), 1e-3)


def test_every_legal_schedule_of_a_loop_with_uneven_trips():
    def steps_to_one(n):
        step = lambda state: (jnp.where(state[0] % 2 == 0, state[0] // 2, 3 * state[0] + 1), state[1] + 1)
        return lax.while_loop(lambda state: state[0] > 1, step, (n, 0))[1]

    x, function, offered = jnp.arange(1, 50), jax.vmap(steps_to_one), []
    with choosing(lambda legal: offered.append(legal) or legal[0]):
        in_kernel(function)(x)
    choices = [choice for choice in offered[0] if not choice.tiles and not choice.threads]
    assert {bool(choice.lanes) for choice in choices} == {False, True}
    for choice in choices:
        with forced(choice):
            np.testing.assert_array_equal(in_kernel(function)(x), function(x))


def test_a_schedule_is_printed_and_can_be_forced(capsys):
    x, function = random(100), lambda x: [x + 1]
    with forced(Choice((100,), lanes=Split(0, 16), threads=True)):
        np.testing.assert_array_equal(as_kernel(function, x, debug=True), function(x))
    assert "\n100: 16 lanes along loop 0, threads\n" in capsys.readouterr().out


SOURCE, RESULT, OTHER = (Buffer(name, FLOAT32, (4,)) for name in ("in", "out", "tmp"))
FIRST, COUNTER = (Index(0),), expr.counter(4)
ONE = expr.const(1, FLOAT32)
with ir.located(ir.Location(None)):
    MALFORMED = {
        "outside its scope": [ir.assign(RESULT, ONE, (Index.of(COUNTER),))],
        "within its own scope": [ir.Loop(COUNTER, Index(4), [ir.Loop(COUNTER, Index(4), [])])],
        "loop that can end": [ir.Break(expr.TRUE)],
        "an input is written": [ir.assign(SOURCE, ONE, FIRST)],
        "wrong rank": [ir.assign(RESULT, ONE)],
        "wrong dtype": [ir.assign(RESULT, expr.TRUE, FIRST)],
        "read before": [ir.assign(RESULT, expr.load(OTHER, FIRST), FIRST)],
        "not a bool": [ir.If(ONE, [])],
    }
MALFORMED["has no location"] = [ir.assign(RESULT, ONE, FIRST)]


@pytest.mark.parametrize("problem", MALFORMED)
def test_the_verifier(problem):
    with pytest.raises(MalformedError, match=problem):
        verify(MALFORMED[problem], [SOURCE], [RESULT])


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_long_build_shows_progress_on_a_terminal(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", stream)
    as_kernel(lambda x: [x + time.time() % 1], random(3))  # never in the cache
    assert ("jaxsplice: compiling, 0 of 1 files done" in stream.getvalue()) == is_terminal
    assert stream.getvalue().endswith("\r\x1b[K") == is_terminal


def test_a_kernel_for_another_target_takes_the_same_arrays():
    weights = np.asarray(random(16, 12))
    function = lambda x: jnp.cumsum(jnp.tanh(x @ weights), 0) - (x @ weights).max()
    x, compile_program = random(1000, 16), pipeline.compile_program
    source = source_of(in_program(function), x)
    assert source.constants
    assert source.given_bytes
    for other in (target.SSE, target.AVX512, target.HEXAGON):
        moved = source.retarget(other)
        assert (moved.given_bytes, moved.constants) == (source.given_bytes, source.constants)
    with mock.patch.object(pipeline, "compile_program", lambda *a, **k: compile_program(*a, **k).retarget(target.SSE)):
        close(in_program(function)(x), function(x), 1e-3)


@pytest.mark.parametrize("shape", [(4099,), (67, 65), (3, 37, 41)])
def test_large_rolls_are_read_in_place(shape):
    def rolls(module, x):
        return sum(k * module.roll(x, k, axis) for axis in range(x.ndim) for k in (1, -1, 19))

    x = np.random.default_rng(0).integers(-99, 99, shape, np.int32)
    fused = js.fuse(lambda x: rolls(jnp, x), strict=True)
    np.testing.assert_array_equal(fused(x), rolls(np, x))
    assert scratch_bytes(source_of(fused, x)) < x.nbytes
    twice = js.fuse(lambda x: lax.fori_loop(0, 2, lambda _, x: rolls(jnp, x), x), strict=True)
    np.testing.assert_array_equal(twice(x), rolls(np, rolls(np, x)))


@pytest.mark.parametrize("states", [5, 12, 21])
def test_rows_that_are_shorter_than_their_vectors(states):
    """What lies in the padding must not reach a maximum, a sum or a product."""

    def step(module, matrix, row):
        row = (matrix + row[:, None]).max(0)
        row = row - row.max() - 1
        return -module.abs(module.sin(matrix @ matrix.T / states + 1 / row.prod() + row)), row / -row.mean()

    start = expected = -np.abs(random(states, states)), -np.abs(random(states))
    for _ in range(4):
        expected = step(np, *map(np.float64, expected))
    actual = js.fuse(lambda state: lax.fori_loop(0, 4, lambda _, state: step(jnp, *state), state), strict=True)(start)
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-3)
