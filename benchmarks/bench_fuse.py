"""js.fuse against jax.jit: the workloads, the same at other sizes, and programs on large arrays."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import large_programs
import numpy as np
import program_workloads as w
from harness import Row, costs, faster, per_step, race, race_in_turns

import jaxsplice as js

Function = Callable[..., Any]


class Race(NamedTuple):
    ours: float
    theirs: float
    our_first_call: float
    their_first_call: float


def against_jit(
    function: Function, arguments: Sequence[Any], fused: Function | None = None, error: float = 1e-3
) -> Race:
    """Checks the result too, to within this share of its largest element."""
    functions, results, firsts = (jax.jit(fused or js.fuse(function)), jax.jit(lambda *xs: function(*xs))), [], []
    jax.eval_shape(function, *arguments)  # so that neither pays for the libraries' own first calls
    for each in functions:
        start = time.perf_counter()
        results.append(jax.block_until_ready(each(*arguments)))
        firsts.append(time.perf_counter() - start)
    for actual, expected in zip(*map(jax.tree.leaves, results), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0, atol=error * np.abs(expected).max())
    return Race(*race_in_turns(*(lambda each=each: each(*arguments) for each in functions)), *firsts)


def _workload(label: str, workload: w.Workload, share: float = 1, dtype: Any = np.float32) -> Row:
    with jax.enable_x64(dtype == np.float64):
        timed = against_jit(workload.function, [x.astype(dtype) for x in w.arguments(workload)])
    target = None if workload.target is None else share * workload.target
    return faster(f"{workload.name}{label}", timed.ours, timed.theirs, target)


VARIATIONS = [
    ("37", w.ode_ensemble(37, 10_000)),
    ("2x2", w.kalman(5000, 1)),
    ("6x6", w.kalman(5000, 3)),
    ("12x12", w.kalman(2000, 6)),
    ("8x8", w.kalman_gradient(2000, 4)),
    ("5 states", w.hidden_markov(20_000, 5)),
    ("40 states", w.hidden_markov(5000, 40)),
    ("20 wide", w.gru_gradient(5000, 20)),
    ("2x2", w.small_solves(100_001, 2)),
    ("7x7", w.small_solves(30_001, 7)),
    ("12x12", w.small_solves(10_001, 12)),
    ("3x12", w.langevin_chains(3, 5000, 12)),
    ("1,001 of 4", w.jointed_arm(1001, 4)),
    ("x10", w.ode_ensemble(2560, 10_000)),
    ("x10", w.kalman(50_000, 2)),
    ("x10", w.kalman_gradient(50_000, 2)),
    ("x10", w.hidden_markov(200_000, 12)),
    ("x10", w.small_solves(1_000_000, 4)),
    ("x10", w.uneven_newton(5_000_000)),
    ("x10", w.langevin_chains(640, 5000, 5)),
]


def _calls() -> Iterator[Row]:
    source = """
        #include <jaxsplice/kernel.h>
        void f(float x, float& y) { y = 0.5f * x + 1; }
        JAXSPLICE_KERNEL(f, "()->()", f);
    """
    kernel, count = js.cpp.load_inline(source).f, 1_000_000
    loop = js.fuse(lambda x: jax.lax.fori_loop(0, count, lambda _, x: kernel(x), x))
    (ours,), (unfused,) = race(lambda: loop(1.0)), per_step((kernel, 10_000))
    yield faster("a C++ kernel in a fused loop / under jit", ours / count, unfused)


def rows() -> Iterator[Row]:
    for workload in w.WORKLOADS:
        yield _workload("", workload)
    yield _workload("", w.ode_trajectories(256, 10_000))
    for label, workload in VARIATIONS:
        yield _workload(f", {label}", workload, share=0.5)
    for workload in w.WORKLOADS[:9]:
        yield _workload(", float64", workload, share=0.5, dtype=np.float64)
    path, starts = lambda y: w.lorenz_path(y + 3, 10_000)[-1], w.arguments(w.WORKLOADS[0])
    inside, outside = (against_jit(jax.vmap(path), starts, f).ours for f in (None, jax.vmap(js.fuse(path))))
    yield costs("vmap(fuse(f)) / fuse(vmap(f))", outside, inside, 1.2)
    yield from _calls()
    for name, (function, shapes) in large_programs.PROGRAMS.items():
        timed = against_jit(function, w.arguments(w.Workload(name, 0.9, function, shapes)))
        yield faster(name, timed.ours, timed.theirs, 0.9)
