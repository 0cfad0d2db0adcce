"""A guard against lost speed that uses no clock: what the final IR of each benchmark program moves and computes.

The bytes and the instructions are ceilings, a tenth above what the compiler gives. After an improvement, lower them.
"""

import functools
import math
import sys
from typing import NamedTuple

import pytest
from pass_support import compile_all
from support import ROOT, f32

import jaxsplice as js
from jaxsplice._compiler import ir, target, tuning
from jaxsplice._compiler.analysis.cost import executions, instructions
from jaxsplice._compiler.passes.buffers import find_cells

sys.path.append(str(ROOT / "benchmarks"))
import pallas_workloads
import program_workloads


class Counts(NamedTuple):
    bytes_moved: float  # in each trip, by loads and stores, apart from those of values in registers
    instructions: float  # in each trip, counting one for each register of a vector
    lanes: int  # of the widest loop
    threads: bool
    product: int  # multiplications in the largest call of the micro-kernels, whose work is not counted above


def counts_of(piece, trips):
    cells = find_cells(piece.final, ir.written(piece.final).difference(piece.lowered.written))
    moved, issued, computed = 0, 0, set()
    for s, times in executions(piece.final):
        for buffer, point in () if isinstance(s, ir.Matmul) else s.accesses:
            lane = next((term.lane for index in point for term in index.terms if term.lane), None)
            moved += 0 if buffer in cells else times * buffer.dtype.itemsize * (lane.data.count if lane else 1)
        for x in set(s.nodes) - computed:  # the C++ computes a value that reads no memory only once
            computed.update([] if x.reads else [x])
            registers = x.lane.data.count // x.lane.data.width if x.lane else 1
            issued += times * registers * instructions(x, tuning.CPU_INSTRUCTIONS)
    statements = list(ir.nested(piece.final))
    return Counts(
        round(moved / trips, 2),
        round(issued / trips, 2),
        max(x.lane.data.count if x.lane else 1 for s in statements for x in s.nodes),
        any(isinstance(s, ir.Loop) and s.threaded for s in statements),
        max((math.prod(x.most for x in s.sizes) for s in statements if isinstance(s, ir.Matmul)), default=0),
    )


PROGRAMS = {x.name: (js.fuse(x.function, strict=True), x.shapes) for x in program_workloads.WORKLOADS[:-1]}
PROGRAMS |= {x.name: (functools.partial(x.tiled, js.pallas.pallas_call), x.shapes) for x in pallas_workloads.WORKLOADS}

# By program: its trips, which are its steps times its batch or else its elements, and its counts on AVX2 and AVX-512.
EXPECTED = {
    "ode_ensemble": (2_560_000, Counts(0, 6.19, 64, True, 0), Counts(0, 3.09, 64, True, 0)),
    "kalman": (5_000, Counts(13.2, 443, 1, False, 0), Counts(13.2, 443, 1, False, 0)),
    "kalman_gradient": (5_000, Counts(396, 931, 1, False, 0), Counts(396, 931, 1, False, 0)),
    "hidden_markov": (20_000, Counts(1390, 801, 16, False, 0), Counts(1390, 400, 16, False, 0)),
    "gru_gradient": (5_000, Counts(91100, 2950, 32, False, 0), Counts(91100, 1600, 32, False, 0)),
    "small_solves": (100_000, Counts(106, 36, 16, True, 0), Counts(141, 18.6, 32, True, 0)),
    "uneven_newton": (500_000, Counts(13.2, 502, 16, True, 0), Counts(26.4, 499, 64, True, 0)),
    "langevin_chains": (320_000, Counts(17.6, 338, 4, True, 0), Counts(17.6, 169, 8, True, 0)),
    "jointed_arm": (20_000, Counts(119, 303, 16, True, 0), Counts(119, 152, 32, True, 0)),
    "running_table": (1_000_000, Counts(22, 2.2, 32, True, 0), Counts(22, 2.2, 64, True, 0)),
    "gelu": (2_097_152, Counts(8.8, 4.03, 32, True, 0), Counts(8.8, 2.01, 64, True, 0)),
    "softmax": (2_097_152, Counts(26.4, 4.82, 32, True, 0), Counts(26.4, 2.41, 64, True, 0)),
    "layer_norm": (2_097_152, Counts(17.6, 1.41, 32, True, 0), Counts(17.6, 0.704, 64, True, 0)),
    "matmul": (1_048_576, Counts(0, 0, 1, True, 45613056), Counts(0, 0, 1, True, 45613056)),
    "causal_attention": (524_288, Counts(1210, 454, 16, True, 65536), Counts(1210, 227, 32, True, 131072)),
    "recurrence": (1_048_576, Counts(22, 0.55, 64, True, 0), Counts(22, 0.275, 128, True, 0)),
    "mandelbrot": (262_144, Counts(885, 165, 16, True, 0), Counts(884, 82.5, 64, True, 0)),
}


def test_every_benchmark_program_is_counted():
    assert set(EXPECTED) == set(PROGRAMS)


@pytest.mark.parametrize("cpu", [target.AVX2, target.AVX512], ids=lambda cpu: cpu.name)
@pytest.mark.parametrize("name", EXPECTED)
def test_a_benchmark_program_does_no_more_work(name, cpu):
    (function, shapes), (trips, *by_cpu) = PROGRAMS[name], EXPECTED[name]
    expected = dict(zip([target.AVX2, target.AVX512], by_cpu, strict=True))[cpu]
    (piece,) = compile_all(function, *(f32(*shape) for shape in shapes), cpu=cpu)
    actual = counts_of(piece, trips)
    assert actual.bytes_moved <= expected.bytes_moved, actual
    assert actual.instructions <= expected.instructions, actual
    assert actual.lanes >= expected.lanes, actual
    assert actual.threads == expected.threads, actual
    assert actual.product >= expected.product, actual
