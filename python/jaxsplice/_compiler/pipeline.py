"""The stages of the compiler, from top to bottom.

A front end first lowers its jaxpr, once, with `lowering`. That gives a Program, which knows nothing of any processor.
"""

import os
from dataclasses import replace

from .. import _progress
from . import ir
from .cpp.source import Source, to_source
from .ir.program import Program
from .ir.text import to_text
from .ir.verifier import verify
from .numbers.plain import to_plain_types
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


def _run_stages(program: Program, target: Target, given_bytes: int | None, debug: bool) -> Source:
    def after(stage: str, body: ir.Body, is_final: bool = False) -> ir.Body:
        if debug:
            print(f"After {stage}:\n{to_text(body)}\n")
        if os.environ.get("JAXSPLICE_VERIFY"):
            verify(body, program.read, program.written, is_final)
        return body

    # Complex numbers become pairs of floats, and numbers of up to eight bits become bytes.
    program = to_plain_types(program)
    body, results, temporaries = program.body, program.written, program.temporaries

    # Simplifying, which changes no loop's trips.
    body = after("lowering", remove_dead_code(body, results))
    body = after("removing copies", remove_copies(body, temporaries(body), results))
    body = after("fusing products", fuse_products(body))
    body = after("hoisting invariants", hoist_invariants(body, temporaries(body)))
    body = after("dropping rows", keep_last_rows(body, temporaries(body)))
    body = after("choosing layouts", transpose_invariants(put_long_axes_last(body, temporaries(body))))
    simplified = replace(program, body=body)  # what it uses is the same for every target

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
