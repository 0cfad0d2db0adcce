"""Puts the C++ together as routines, in files that build in parallel.

A routine is the functions that hold its code, and an *entry* that the runtime calls. The entry finds *scratch*, the
memory for temporaries. That is an array that the caller gives, if it is large enough, or else the stack or the heap.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..._base.errors import UnsupportedError
from ..._module.records import MAX_ROUTINE_ARRAYS
from .. import ir, tuning
from ..ir import Program
from ..passes.allocation import ALIGNMENT
from ..passes.buffers import Arena, find_cells, pack_constants, plan_memory
from ..target import Cpu
from .code import Name, Text, text
from .cpu import Runtime, to_lines
from .functions import Function, Functions
from .places import Labels, PlaceLabels
from .types import identifier

_HEAD = """\
#include <jaxsplice/detail/routine.h>
#include <jaxsplice/detail/tile/halves.h>
#include <jaxsplice/detail/tile/matmul.h>
#include <jaxsplice/detail/tile/report.h>
#include <jaxsplice/detail/tile/special.h>
#include <jaxsplice/detail/tile/tasks.h>
#include <jaxsplice/kernel.h>

namespace js = jaxsplice;
namespace t = jaxsplice::tile;
using jaxsplice::detail::Routine;
"""


@dataclass(frozen=True)
class Source:
    """A routine in C++. It takes the arrays that it reads, any `constants`, those that it writes, and any scratch."""

    name: str
    functions: tuple[Function, ...]
    entry: str
    callees: tuple[Any, ...]  # in the order of the thunk's children
    constants: bytes = field(repr=False)
    given_bytes: int  # of the scratch that the caller gives
    heap_bytes: int  # what it asks its context for, on one thread
    has_places: bool  # whether it has the directives that js.profile reads
    # This compiles the routine for another target, as a kernel that takes the same arrays.
    retarget: Callable[[Cpu], "Source"] | None = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        files, _ = to_files([self])
        return "\n".join(files)


def to_source(program: Program, body: ir.Body, target: Cpu, given_bytes: int | None, labels: Labels) -> Source:
    """Return the routine of a program, whose `body` has been through every pass.

    The caller will give it `given_bytes` of scratch. If that is None, it chooses how much to ask for.
    """
    temporaries = program.temporaries(body)
    cells = find_cells(body, temporaries)
    arena = plan_memory(body, temporaries - cells.keys())
    if given_bytes is None:
        is_spare = arena.nbytes in tuning.SPARE_BYTES and not target.is_standalone
        given_bytes = arena.nbytes if arena.nbytes > tuning.STACK_BYTES and not is_spare else 0

    context, routine = Name("js::Context*", "context"), Name("const Routine*", "routine")
    scratch, threads = Name("char*", "scratch"), Name("t::Tasks*", "tasks")

    def array_address(k: int) -> Text:
        return text("(char*)", routine, f"->arrays[{k}]")

    constants, offsets = pack_constants(program.body)
    arrays = [*program.read, *([None] if constants else []), *program.written]  # None stands for the constants
    if len(arrays) >= MAX_ROUTINE_ARRAYS:
        raise UnsupportedError(
            f"{program.name} has over {MAX_ROUTINE_ARRAYS - 1:,} arrays. Stack some of them into one"
        )
    addresses = {buffer: text(array_address(len(program.read)), f" + {offset}") for buffer, offset in offsets.items()}
    addresses |= {buffer: array_address(k) for k, buffer in enumerate(arrays) if buffer}
    callees = tuple(dict.fromkeys(s.callee for s in ir.leaves(program.body) if isinstance(s, ir.Call)))

    lines = to_lines(body, Runtime(context, routine, addresses, callees), cells, arena, scratch, target)
    functions = Functions(lines, threads, labels)
    invocation = functions.define(functions.cut(lines), [])
    spellings = {context: "&context", routine: "routine", scratch: "scratch", threads: "&tasks"}
    call = "".join(part if isinstance(part, str) else spellings[part] for part in invocation)
    return Source(
        identifier(program.name),
        tuple(functions.defined.values()),
        _entry(call, arena, given_bytes, scratch_index=len(arrays)),
        callees,
        constants,
        given_bytes,
        _heap_bytes(arena, given_bytes),
        has_places=isinstance(labels, PlaceLabels),
    )


def _entry(call: str, arena: Arena, given_bytes: int, scratch_index: int) -> str:
    """Return the C++ function that sets up the threads and the scratch, and then makes the `call`."""
    rows = ["const Routine* const routine = reinterpret_cast<const Routine*>(view.data());"]
    if arena.inner:
        rows.append(f"t::Tasks tasks(context, {arena.task_bytes});")
    if 0 < arena.nbytes <= given_bytes:
        rows.append(f"char* const scratch = static_cast<char*>(routine->arrays[{scratch_index}]);")
    elif arena.nbytes > tuning.STACK_BYTES:
        rows += [f"char* const scratch = context.scratch<char>({arena.nbytes});", "if (context.failed()) return;"]
    elif arena.nbytes:
        rows.append(f"alignas({ALIGNMENT}) char scratch[{arena.nbytes}];")
    rows.append(f"if (const char* message = {call}) context.fail(message);")
    head = "static void entry(js::Context& context, js::InOut<uint8_t, 1> view) {\n"
    return head + "".join(f"  {row}\n" for row in rows) + "}\n"


def _heap_bytes(arena: Arena, given_bytes: int) -> int:
    """Return the bytes that a routine asks its context for, if it runs on one thread."""
    for_tasks = arena.depth * (arena.task_bytes + 2 * ALIGNMENT) if arena.task_bytes else 0
    for_scratch = arena.nbytes if arena.nbytes > max(tuning.STACK_BYTES, given_bytes) else 0
    return for_tasks + for_scratch


def to_files(sources: Sequence[Source]) -> tuple[list[str], list[str]]:
    """Return the texts of the files, and the name that each source's kernel has in them.

    From the heaviest down, each function goes to the file that is lightest so far.
    The first file also gets all of the entries.
    """
    names = [f"{source.name}_{i}" if len(sources) > 1 else source.name for i, source in enumerate(sources)]
    functions = [(i, function) for i, source in enumerate(sources) for function in source.functions]
    total_weight = sum(function.weight for _, function in functions)
    # The files are the cache's key, so they go by the machine's cores, and not by those that this process may use.
    count = min(max(total_weight // tuning.FILE_WEIGHT, 1), tuning.MAX_FILES, os.cpu_count() or 1)
    declarations = [f"namespace k{i} {{ {_signature(function)}; }}\n" for i, function in functions] if count > 1 else []
    head = _HEAD + ("#include <jaxsplice/detail/mark.h>\n" if any(source.has_places for source in sources) else "")
    files = [[head, *declarations] for _ in range(count)]
    weights, homes = [0] * count, {}
    for i, function in sorted(functions, key=lambda pair: -pair[1].weight):
        homes[i, function.name] = lightest = weights.index(min(weights))
        weights[lightest] += function.weight
    for i, function in functions:
        files[homes[i, function.name]].append(f"namespace k{i} {{\n{_definition(function)}}}\n")
    for i, (name, source) in enumerate(zip(names, sources, strict=True)):
        files[0].append(
            f"namespace k{i} {{\n{source.entry}}}\n"
            f"JAXSPLICE_KERNEL({name}, JAXSPLICE_ROUTINE_SIGNATURE, k{i}::entry);\n"
        )
    return ["\n".join(parts) for parts in files], names


def _definition(function: Function) -> str:
    definition = f"{_signature(function)} {{\n{function.body}}}\n"
    return f'{function.directive}\n{definition}#line 1 "generated"\n' if function.directive else definition


def _signature(function: Function) -> str:
    return f"JAXSPLICE_APART const char* {function.name}({function.parameters})"
