"""Puts the C++ together as ordinary jaxsplice kernels, in files that build in parallel."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from .. import ir
from ..ir import expr
from ..ir.expr import Buffer
from ..target import Target
from .code import Name, Text, text
from .functions import Function, Functions
from .memory import ALIGNMENT, find_cells, plan_memory
from .statements import to_lines
from .types import parameter_type, quoted, stored_type

MAX_PARAMETERS = 64  # of a kernel. Besides its arrays, it may take its constants and its scratch
_STACK_BYTES = 16_384  # of scratch that needs no other memory
_FILE_WEIGHT = 2500  # instructions, which g++ takes about as long for as it does to start
_MAX_FILES = 8
_HEAD = """\
#include <jaxsplice/detail/tile/halves.h>
#include <jaxsplice/detail/tile/matmul.h>
#include <jaxsplice/detail/tile/special.h>
#include <jaxsplice/detail/tile/tasks.h>
#include <jaxsplice/kernel.h>

namespace js = jaxsplice;
namespace t = jaxsplice::tile;
"""


@dataclass(frozen=True)
class Source:
    """One kernel. It takes flat arrays: those that it reads, any `constants`, those that it writes, and any scratch."""

    name: str
    functions: tuple[Function, ...]
    entry: str
    signature: str
    constants: bytes = field(repr=False)
    given_bytes: int  # of the scratch
    heap_bytes: int  # what it asks its context for, on one thread
    # Compiles it for another target, as a kernel that takes the same arrays.
    retarget: Callable[[Target], "Source"] | None = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        return "\n".join(to_files([self])[0])


def _pack_constants(buffers: Iterable[Buffer], pool: Name) -> tuple[bytes, dict[Buffer, Text]]:
    data, addresses = bytearray(), {}
    for buffer in expr.in_order(buffers):
        if buffer.value is not None:
            data += bytes(-len(data) % ALIGNMENT)
            addresses[buffer] = text(pool, f" + {len(data)}")
            data += buffer.value.tobytes()
    return bytes(data), addresses


def to_source(
    name: str,
    body: ir.Body,
    read: Sequence[Buffer],
    written: Sequence[Buffer],
    used: Iterable[Buffer],
    target: Target,
    given: int | None,
) -> Source:
    """It takes the constants among `used`, and `given` bytes of scratch. None stands for as many as it needs."""
    temporaries = {buffer for s in body for buffer in s.writes}.difference(written)
    cells = find_cells(body, temporaries)
    arena = plan_memory(body, temporaries - cells.keys())
    arrays = {buffer: Name(f"{stored_type(buffer.dtype)}*", "array") for buffer in (*read, *written)}
    pool, scratch, threads = Name("const uint8_t*", "constants"), Name("char*", "scratch"), Name("t::Tasks*", "tasks")
    constants, addresses = _pack_constants(used, pool)
    addresses |= {buffer: text(array) for buffer, array in arrays.items()}
    lines = to_lines(body, addresses, cells, arena, scratch, target)
    functions = Functions(lines, threads)
    invocation = functions.define(functions.cut(lines), [])

    if given is None:
        given = arena.nbytes if arena.nbytes > _STACK_BYTES else 0
    views = {buffer: f"array{k}" for k, buffer in enumerate(arrays)}
    size = lambda buffer: views[buffer] if buffer.is_open else str(buffer.size)
    inputs, outputs = (
        [(f"js::{side}<{parameter_type(buffer.dtype)}, 1> {views[buffer]}", size(buffer)) for buffer in buffers]
        for side, buffers in [("In", read), ("Out", written)]
    )
    if constants:
        inputs.append(("js::In<uint8_t, 1> constants", str(len(constants))))
    if given:
        outputs.append(("js::Out<uint8_t, 1> given", str(given)))
    arguments = {array: f"({array.type}){views[buffer]}.data()" for buffer, array in arrays.items()}
    arguments |= {pool: "constants.data()", scratch: "scratch", threads: "&tasks"}
    call = "".join(part if isinstance(part, str) else arguments[part] for part in invocation)
    rows = [*_scratch_rows(arena.nbytes, given), f"if (const char* message = {call}) context.fail(message);"]
    if arena.inner:
        rows.insert(0, f"t::Tasks tasks(context, {arena.task_bytes});")
    parameters = ", ".join(["js::Context& context", *(view for view, _ in (*inputs, *outputs))])
    entry = f"static void entry({parameters}) {{\n" + "".join(f"  {row}\n" for row in rows) + "}\n"
    signature = "->".join(",".join(f"({length})" for _, length in side) for side in (inputs, outputs))
    heap = arena.depth * (arena.task_bytes + 2 * ALIGNMENT) if arena.task_bytes else 0
    heap += arena.nbytes if arena.nbytes > max(_STACK_BYTES, given) else 0
    name = re.sub(r"[^A-Za-z0-9_]", "_", name)
    return Source(name, tuple(functions.found.values()), entry, signature, constants, given, heap)


def _scratch_rows(nbytes: int, given: int) -> list[str]:
    if 0 < nbytes <= given:
        return ["char* const scratch = reinterpret_cast<char*>(given.data());"]
    if nbytes > _STACK_BYTES:
        return [f"char* const scratch = context.scratch<char>({nbytes});", "if (context.failed()) return;"]
    return [f"alignas({ALIGNMENT}) char scratch[{nbytes}];"] if nbytes else []


def to_files(sources: Sequence[Source]) -> tuple[list[str], list[str]]:
    """The texts of the files, and the names that the kernels have in them."""
    names = [f"{source.name}_{i}" if len(sources) > 1 else source.name for i, source in enumerate(sources)]
    functions = [(i, function) for i, source in enumerate(sources) for function in source.functions]
    count = min(max(sum(function.weight for _, function in functions) // _FILE_WEIGHT, 1), _MAX_FILES)
    head = lambda function: f"JAXSPLICE_APART const char* {function.name}({function.parameters})"
    declarations = [f"namespace k{i} {{ {head(function)}; }}\n" for i, function in functions] if count > 1 else []
    files, weights = [[_HEAD, *declarations] for _ in range(count)], [0] * count
    for i, function in functions:
        k = weights.index(min(weights))
        weights[k] += function.weight
        files[k].append(f"namespace k{i} {{\n{head(function)} {{\n{function.body}}}\n}}\n")
    for i, (name, source) in enumerate(zip(names, sources, strict=True)):
        files[0].append(
            f"namespace k{i} {{\n{source.entry}}}\nJAXSPLICE_KERNEL({name}, {quoted(source.signature)}, k{i}::entry);\n"
        )
    return ["\n".join(parts) for parts in files], names
