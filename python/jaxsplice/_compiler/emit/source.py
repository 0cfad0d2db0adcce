"""Puts the C++ together as routines, in files that build in parallel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..._base.errors import UnsupportedError
from ..._module.records import MAX_ROUTINE_ARRAYS
from .. import ir, tuning
from ..ir import Program
from ..passes.allocation import ALIGNMENT
from ..passes.buffers import find_cells, pack_constants, plan_memory
from ..target import Cpu
from .code import Name, text
from .cpu import Outside, to_lines
from .functions import Function, Functions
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
    """One routine. It takes the arrays that it reads, any `constants`, those that it writes, and any scratch."""

    name: str
    functions: tuple[Function, ...]
    entry: str
    callees: tuple[Any, ...]  # in the order of the thunk's children
    constants: bytes = field(repr=False)
    given_bytes: int  # of the scratch
    heap_bytes: int  # what it asks its context for, on one thread
    schedule: str = ""
    # Compiles it for another target, as a kernel that takes the same arrays.
    retarget: Callable[[Cpu], "Source"] | None = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        return "\n".join(to_files([self])[0])


def to_source(program: Program, body: ir.Body, target: Cpu, given: int | None) -> Source:
    """`body` is the program's in its final form. It takes `given` bytes of scratch, or if None, as many as it needs."""
    temporaries = program.temporaries(body)
    cells = find_cells(body, temporaries)
    arena = plan_memory(body, temporaries - cells.keys())
    routine, scratch, threads = Name("const Routine*", "routine"), Name("char*", "scratch"), Name("t::Tasks*", "tasks")
    context = Name("js::Context*", "context")
    array = lambda k: text("(char*)", routine, f"->arrays[{k}]")
    constants, offsets = pack_constants(program.body)
    addresses = {buffer: text(array(len(program.read)), f" + {offset}") for buffer, offset in offsets.items()}
    arrays = [*program.read, *([None] if constants else []), *program.written]
    addresses |= {buffer: array(k) for k, buffer in enumerate(arrays) if buffer}
    callees = tuple(dict.fromkeys(s.callee for s in ir.leaves(program.body) if isinstance(s, ir.Call)))
    lines = to_lines(body, Outside(context, routine, addresses, callees), cells, arena, scratch, target)
    functions = Functions(lines, threads)
    invocation = functions.define(functions.cut(lines), [])

    if given is None:
        given = arena.nbytes if arena.nbytes > tuning.STACK_BYTES else 0
    if len(arrays) >= MAX_ROUTINE_ARRAYS:
        raise UnsupportedError(
            f"{program.name} has over {MAX_ROUTINE_ARRAYS - 1:,} arrays. Stack some of them into one"
        )
    arguments = {context: "&context", routine: "routine", scratch: "scratch", threads: "&tasks"}
    call = "".join(part if isinstance(part, str) else arguments[part] for part in invocation)
    rows = [
        "const Routine* const routine = reinterpret_cast<const Routine*>(view.data());",
        *([f"t::Tasks tasks(context, {arena.task_bytes});"] if arena.inner else []),
        *_scratch_rows(arena.nbytes, given, len(arrays)),
        f"if (const char* message = {call}) context.fail(message);",
    ]
    entry = "static void entry(js::Context& context, js::InOut<uint8_t, 1> view) {\n"
    entry += "".join(f"  {row}\n" for row in rows) + "}\n"
    heap = arena.depth * (arena.task_bytes + 2 * ALIGNMENT) if arena.task_bytes else 0
    heap += arena.nbytes if arena.nbytes > max(tuning.STACK_BYTES, given) else 0
    name = identifier(program.name)
    return Source(name, tuple(functions.found.values()), entry, callees, constants, given, heap)


def _scratch_rows(nbytes: int, given: int, place: int) -> list[str]:
    if 0 < nbytes <= given:
        return [f"char* const scratch = static_cast<char*>(routine->arrays[{place}]);"]
    if nbytes > tuning.STACK_BYTES:
        return [f"char* const scratch = context.scratch<char>({nbytes});", "if (context.failed()) return;"]
    return [f"alignas({ALIGNMENT}) char scratch[{nbytes}];"] if nbytes else []


def to_files(sources: Sequence[Source]) -> tuple[list[str], list[str]]:
    """The texts of the files, and the names that the kernels have in them."""
    names = [f"{source.name}_{i}" if len(sources) > 1 else source.name for i, source in enumerate(sources)]
    functions = [(i, function) for i, source in enumerate(sources) for function in source.functions]
    count = min(max(sum(function.weight for _, function in functions) // tuning.FILE_WEIGHT, 1), tuning.MAX_FILES)
    head = lambda function: f"JAXSPLICE_APART const char* {function.name}({function.parameters})"
    declarations = [f"namespace k{i} {{ {head(function)}; }}\n" for i, function in functions] if count > 1 else []
    files, weights = [[_HEAD, *declarations] for _ in range(count)], [0] * count
    for i, function in functions:
        k = weights.index(min(weights))
        weights[k] += function.weight
        files[k].append(f"namespace k{i} {{\n{head(function)} {{\n{function.body}}}\n}}\n")
    for i, (name, source) in enumerate(zip(names, sources, strict=True)):
        files[0].append(
            f"namespace k{i} {{\n{source.entry}}}\n"
            f"JAXSPLICE_KERNEL({name}, JAXSPLICE_ROUTINE_SIGNATURE, k{i}::entry);\n"
        )
    return ["\n".join(parts) for parts in files], names
