"""The stages of the compiler, from top to bottom.

A front end first lowers its jaxpr, once, with `lowering`. That gives a Program, which knows nothing of any processor.
"""

import functools
import math
import os
from dataclasses import replace

from .. import _progress
from . import ir
from .cpp.cuda import CudaSource, to_cuda
from .cpp.source import Source, to_source
from .gpu.kernels import choose, to_kernel
from .gpu.launches import into_launches
from .ir.expr import Buffer
from .ir.program import Program
from .ir.text import to_text
from .ir.verifier import verify
from .numbers.plain import to_plain_types
from .scheduling.choices import Schedule
from .scheduling.scheduler import schedule
from .simplifying.copies import remove_copies
from .simplifying.dead_code import remove_dead_code
from .simplifying.invariants import hoist_invariants
from .simplifying.layouts import keep_last_rows, put_long_axes_last, transpose_invariants
from .simplifying.products import fuse_products
from .simplifying.scalars import to_scalars
from .target import Target
from .vectors.rows import fit_rows
from .vectors.vectorise import vectorise


def compile_program(program: Program, target: Target, give_scratch: bool = False, debug: bool = False) -> Source:
    """With `give_scratch`, the kernel takes the memory for its temporaries as an array. `debug` prints each stage."""
    with _progress.shown(lambda: f"generating the code of {program.name}"):
        source = _run_stages(program, target, None if give_scratch else 0, debug)
    if debug:
        print(f"The C++:\n{source}")
    given = source.given_bytes
    return replace(source, retarget=lambda other: _run_stages(program, other, given, debug=False))


def _checked(program: Program, debug: bool, stage: str, body: ir.Body, is_final: bool = False) -> ir.Body:
    if debug:
        print(f"After {stage}:\n{to_text(body)}\n")
    if os.environ.get("JAXSPLICE_VERIFY"):
        verify(body, program.read, program.written, is_final)
    return body


def _simplified(program: Program, debug: bool) -> Program:
    """The stages that every target shares."""
    # Complex numbers become pairs of floats, and numbers of up to eight bits become bytes.
    program = to_plain_types(program)
    body, results, temporaries = program.body, program.written, program.temporaries
    after = functools.partial(_checked, program, debug)

    # Simplifying, which changes no loop's trips.
    body = after("lowering", remove_dead_code(body, results))
    body = after("removing copies", remove_copies(body, temporaries(body), results))
    body = after("fusing products", fuse_products(body))
    body = after("hoisting invariants", hoist_invariants(body, temporaries(body)))
    body = after("dropping rows", keep_last_rows(body, temporaries(body)))
    return replace(program, body=after("choosing layouts", put_long_axes_last(body, temporaries(body))))


def _run_stages(program: Program, target: Target, given_bytes: int | None, debug: bool) -> Source:
    program = _simplified(program, debug)
    results, temporaries = program.written, program.temporaries
    after = functools.partial(_checked, program, debug)
    body = after("transposing invariants", transpose_invariants(program.body))
    simplified = replace(program, body=body)  # what it uses is the same for every CPU

    # Each independent axis becomes a loop, and each nest of those gets its lanes, tiles and threads.
    body, chosen = schedule(body, temporaries(body), target)
    if debug:
        print(f"The schedule for {target.name}:\n{chosen}\n")
    body = after("scheduling", hoist_invariants(body, temporaries(body)))

    # What is small within one lane or one trip leaves memory.
    body = after("making scalars", remove_dead_code(to_scalars(body, temporaries(body)), results))

    # Loops over lanes become operations on vectors, under masks, and all other axes become plain loops.
    body = after("making vectors", vectorise(body, temporaries(body), target), is_final=True)
    body = after("fitting rows", fit_rows(body, temporaries(body), target), is_final=True)

    # Values are numbered and placed, temporaries get memory, and the code is cut into functions.
    return replace(to_source(simplified, body, target, given_bytes), schedule=str(chosen))


class TooSlowError(Exception):
    """The code would take longer than its caller can use."""


def compile_for_gpu(
    program: Program, most_seconds: float = math.inf, gave_up: Buffer | None = None, debug: bool = False
) -> CudaSource:
    """Raises TooSlowError, before most of the work, if the kernels are expected to take over `most_seconds`.

    A program that may give up writes the int32 `gave_up`, which then says whether it did.
    """
    with _progress.shown(lambda: f"generating the code of {program.name}"):
        program = _simplified(program, debug)

        # Each independent axis becomes a loop. A large nest of those is a launch, and so is what lies between two.
        launches = into_launches(program.body, program.temporaries(program.body))

        # Each trip of a nest gets a team of threads, which may be a single one.
        chosen = list(map(choose, launches))
        if sum(seconds for _, seconds in chosen) > most_seconds:
            raise TooSlowError
        schedule_text = str(Schedule(tuple(choice for choice, _ in chosen)))
        if debug:
            print(f"The schedule for a GPU:\n{schedule_text}\n")

        # What is small leaves memory, the axes are shared out among the threads, and those get their barriers.
        kernels = [to_kernel(launch, choice.team) for launch, (choice, _) in zip(launches, chosen, strict=True)]
        _checked(program, debug, "making kernels", [s for kernel in kernels for s in kernel.as_loops], is_final=True)

        source = replace(to_cuda(program, kernels, gave_up), schedule=schedule_text)
    if debug:
        print(f"The CUDA:\n{source}")
    return source
