"""Writes the tile IR as the source of ordinary jaxsplice kernels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from . import expr, ir
from .emit import Emitter, parameter_type, quoted, stored_type
from .expr import OPEN_SIZE, Buffer, Expr
from .passes.memory import plan_memory

# A warning about generated code, such as a loop that stays scalar, is nothing that the user can act on.
FLAGS = (
    "-O2",
    "-w",
    "-ffp-contract=off",  # passes/products.py chooses what is fused
    "-ftree-vectorize",
    "-fpeel-loops",
    "-fno-builtin",
    "-fno-strict-aliasing",
    "-fno-exceptions",
)
MAX_ARRAYS = 63  # a kernel has up to 64 parameters, and one may be its scratch
_FEW_TASKS = 8  # with fewer, the threads that are left over help inside a task
_HEAD = """\
// These treat a choice between values as a branch, which leaves masked stores or no vectors at all.
#if !defined(__clang__) && __GNUC__ >= 12
#pragma GCC optimize("no-tree-sink", "no-thread-jumps", "no-tree-pre")
#endif
#include <jaxsplice/detail/tile/matmul.h>
#include <jaxsplice/detail/tile/special.h>
#include <jaxsplice/detail/tile/tasks.h>
#include <jaxsplice/kernel.h>

namespace js = jaxsplice;
namespace t = jaxsplice::tile;
"""


@dataclass
class Tasks:
    """`body` runs once for each value of `task` below `count`, after `prologue` has run on that thread."""

    body: list[ir.Statement]
    prologue: list[ir.Statement] = field(default_factory=list)
    lasting: list[Buffer] = field(default_factory=list)  # temporaries that keep their values from task to task
    task: Expr = field(default_factory=expr.var)
    count: Expr = field(default_factory=lambda: expr.const(1, expr.INT64))
    threaded: bool = False


@dataclass(frozen=True)
class Source:
    """One kernel. It takes each buffer as a flat array, and then `given_bytes` of uint8 if that is not zero."""

    name: str
    code: str
    signature: str
    given_bytes: int
    heap_bytes: int  # what each thread asks its context for


def to_source(tasks: Tasks, name: str, read: Sequence[Buffer], written: Sequence[Buffer], give_scratch: bool) -> Source:
    """With `give_scratch`, a kernel that runs on one thread takes the memory for its temporaries as an array."""
    e, arrays = Emitter(threads=tasks.count.op == "const" and int(tasks.count.value) < _FEW_TASKS), [*read, *written]
    layout = plan_memory([*tasks.prologue, *tasks.body], arrays, tasks.lasting)
    given = layout.scratch_bytes if give_scratch and not tasks.threaded else 0
    pointers = [e.pointer(buffer, buffer not in read) for buffer in arrays]
    parameters = ", ".join(["js::Context& context", "int64_t begin", "int64_t end", "char* scratch", *pointers])
    with e.block(f"static const char* tasks({parameters})"):
        for buffer in layout.local:
            e.line(f"{stored_type(buffer.dtype)} {e.names[buffer]}[{max(buffer.size, 1)}];")
        for buffer, offset in layout.offsets.items():
            kind = stored_type(buffer.dtype)
            e.line(f"{kind}* const {e.names[buffer]} = reinterpret_cast<{kind}*>(scratch + {offset});")
        e.body(tasks.prologue)
        task = e.names[tasks.task]
        with e.block(f"for (int64_t {task} = begin; {task} < end; ++{task})"):
            e.body(tasks.body)
        e.line("return nullptr;")
    e.line("")
    views = [f"js::{'In' if b in read else 'Out'}<{parameter_type(b.dtype)}, 1> {e.names[b]}" for b in arrays]
    views += ["js::Out<uint8_t, 1> given"] * bool(given)
    data = ", ".join(f"({stored_type(b.dtype)}*){e.names[b]}.data()" for b in arrays)
    with e.block(f"static void entry(js::Context& context, {', '.join(views)})"):
        e.compute([tasks.count])
        if tasks.threaded or layout.scratch_bytes > given:
            options = f"{e.name(tasks.count)}, {layout.scratch_bytes}, {str(tasks.threaded).lower()}"
            with e.block(f"t::run_tasks(context, {options}, [&](int64_t begin, int64_t end, char* scratch)", ");"):
                e.line(f"return tasks(context, begin, end, scratch, {data});")
        else:
            scratch = "reinterpret_cast<char*>(given.data())" if given else "nullptr"
            call = f"tasks(context, 0, {e.name(tasks.count)}, {scratch}, {data})"
            e.line(f"if (const char* message = {call}) context.fail(message);")
    length = lambda buffer: e.names[buffer] if buffer.size == OPEN_SIZE else buffer.size
    sides = [*map(length, read)], [*map(length, written)] + [given] * bool(given)
    signature = "->".join(",".join(f"({size})" for size in side) for side in sides)
    name = re.sub(r"[^A-Za-z0-9_]", "_", name)
    return Source(name, "\n".join(e.lines), signature, given, layout.scratch_bytes - given)


def to_library(sources: Sequence[Source]) -> tuple[str, list[str]]:
    """One file of C++, and the names that the kernels have in it."""
    names = [source.name + f"_{i}" * (len(sources) > 1) for i, source in enumerate(sources)]
    parts = [
        f"namespace k{i} {{\n{source.code}\n}}\nJAXSPLICE_KERNEL({name}, {quoted(source.signature)}, k{i}::entry);\n"
        for i, (name, source) in enumerate(zip(names, sources, strict=True))
    ]
    return "\n".join([_HEAD, *parts]), names
