"""Writes kernels as CUDA C++, in one file.

Statements and values are written as for a CPU, except that nothing is a vector or is cut into functions. The loops
over teams and their threads are not written: their variables come from `blockIdx` and `threadIdx`.

A kernel can leave early in two ways. A check with a message *fails*, and writes the message into the scratch. A check
without one *gives up*: it sets a flag, later kernels return at once, and the caller runs the program in another way.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ..._base.errors import UnsupportedError
from .. import ir, tuning
from ..gpu.kernels import Kernel
from ..ir import UNROUNDED, Buffer, Expr, Program, expr
from ..passes.allocation import ALIGNMENT
from ..passes.buffers import find_cells, pack_constants, plan_memory
from .code import Line, Name, Names, Text, all_lines, call, names_in, render, text
from .statements import Writer, loop_head, mask_guard
from .types import identifier, stored_type
from .values import Computed, Value, Values

MAX_ARRAYS = 512  # of one kernel, whose parameters take at most 4 KiB
# These describe the struct Failure of detail/gpu/threads.h, which starts the scratch of a source that has checks.
MESSAGE_OFFSET, MESSAGE_BYTES = 16, 2048
_FAILURE_BYTES = MESSAGE_BYTES + ALIGNMENT
_HEAD = """\
#include <jaxsplice/detail/gpu/math.h>
#include <jaxsplice/detail/gpu/threads.h>

namespace g = jaxsplice::gpu;
namespace t = jaxsplice::tile;

extern __shared__ __align__(16) char shared_memory[];
"""


class TooManyArraysError(UnsupportedError):
    what = f"a launch with over {MAX_ARRAYS} operands and results"


class Entry(NamedTuple):
    """Says how to launch one kernel of a source."""

    name: str
    blocks: int
    threads: int
    shared_bytes: int
    arrays: tuple[int, ...]  # its parameters, by their indices among the source's arrays
    can_fail: bool


@dataclass(frozen=True)
class CudaSource:
    """The CUDA of a program, whose kernels run in the order of `entries`.

    Its arrays are those that it reads, any `constants`, those that it writes, and any scratch.
    """

    name: str
    text: str = field(repr=False)
    entries: tuple[Entry, ...]
    constants: bytes = field(repr=False)
    given_bytes: int  # of the scratch that the caller gives
    gave_up: int | None  # the index of an int32 among the arrays, which is not zero afterwards if the program gave up
    callees: tuple[()] = ()  # a GPU can call no thunk

    def __str__(self) -> str:
        return self.text


class _Address(NamedTuple):
    """A buffer is in the source's array with the index `array`, at `offset + team * stride` bytes."""

    array: int
    offset: int = 0
    stride: int = 0


class _Exits(NamedTuple):
    """Holds what a kernel needs to leave early."""

    scratch: Name  # where a failure is reported
    give_up_arguments: tuple[Name, str]  # the flag, and the kernel's number counted from one


def to_cuda(program: Program, kernels: Sequence[Kernel]) -> CudaSource:
    """Return the source of a program's kernels. It raises TooManyArraysError if a kernel would take too many arrays.

    The scratch holds any failure, then what the kernels pass to each other, and then the running kernel's temporaries.
    """
    body = [s for kernel in kernels for s in kernel.as_loops]
    constants, constant_offsets = pack_constants(body)
    arrays = [*program.read, *([None] if constants else []), *program.written]  # None stands for the constants
    scratch = len(arrays)
    gave_up = arrays.index(program.gave_up) if program.gave_up else None

    of_one_kernel = {x for kernel in kernels for x in (*kernel.private, *kernel.shared, *kernel.scratch)}
    passed = plan_memory(body, program.temporaries(body) - of_one_kernel, enters_regions=False)
    passed_start = _FAILURE_BYTES if _can_fail(body) else 0
    kernel_start = passed_start + passed.nbytes
    scratch_bytes = kernel_start + max((kernel.scratch_bytes for kernel in kernels), default=0)

    addresses = {buffer: _Address(k) for k, buffer in enumerate(arrays) if buffer}
    addresses |= {buffer: _Address(len(program.read), offset) for buffer, offset in constant_offsets.items()}
    addresses |= {buffer: _Address(scratch, passed_start + offset) for buffer, offset in passed.offsets.items()}
    name = identifier(program.name)
    texts, entries = [_HEAD], []
    for k, kernel in enumerate(kernels):
        temporaries = {x: _Address(scratch, kernel_start + at.offset, at.stride) for x, at in kernel.scratch.items()}
        code, entry = _write_kernel(f"jaxsplice_{name}_{k}", k, kernel, addresses | temporaries, scratch, gave_up)
        texts.append(code)
        entries.append(entry)
    return CudaSource(name, "\n".join(texts), tuple(entries), constants, scratch_bytes, gave_up)


def _can_fail(body: ir.Body) -> bool:
    return any(isinstance(s, ir.Check) and s.message for s in ir.nested(body))


def _write_kernel(
    name: str, number: int, kernel: Kernel, addresses: Mapping[Buffer, _Address], scratch: int, gave_up: int | None
) -> tuple[str, Entry]:
    """Return a kernel's text, and how to launch it. `scratch` and `gave_up` are indices among the source's arrays."""
    used = {x: addresses[x] for x in expr.sorted_buffers({x for s in kernel.body for x in s.buffers}) if x in addresses}
    written = {addresses[buffer].array for buffer in ir.written(kernel.body) if buffer in addresses}
    if can_fail := _can_fail(kernel.body):
        written.add(scratch)
    if gave_up is not None:
        written.add(gave_up)
    arrays = sorted(written.union(address.array for address in used.values()))
    if len(arrays) > MAX_ARRAYS:
        raise TooManyArraysError(f"{name} would be {TooManyArraysError.what}. Stack some of them into one")
    # With __restrict__ on an array that is written, CUDA could move its loads across a barrier.
    parameters = {k: Name("char*" if k in written else "const char* __restrict__", "array") for k in arrays}

    unused = Name("char*")
    flag = unused if gave_up is None else parameters[gave_up]
    exits = _Exits(parameters.get(scratch, unused), (flag, str(number + 1)))
    lines = _kernel_lines(kernel, used, parameters, exits)
    if gave_up is not None and number > 0:
        lines.insert(0, Line(text("if (", call("g::has_given_up_before", *exits.give_up_arguments), ") return;")))

    names = Names()
    signature = ", ".join(f"{parameter.type} {names[parameter]}" for parameter in parameters.values())
    cells = dict.fromkeys(x for line in all_lines(lines) for x in names_in(line) if x.is_cell)
    rows = [*(f"{x.type} {names[x]} = {{}};" for x in cells), *render(lines, names)]
    head = f'extern "C" __global__ void __launch_bounds__({kernel.threads}) {name}({signature}) {{\n'
    entry = Entry(name, kernel.blocks, kernel.threads, kernel.shared_bytes, tuple(arrays), can_fail)
    return head + "".join(f"  {row}\n" for row in rows) + "}\n", entry


def _kernel_lines(
    kernel: Kernel, addresses: Mapping[Buffer, _Address], parameters: Mapping[int, Name], exits: _Exits
) -> list[Line]:
    """Return the body of a kernel. `addresses` has its buffers in global memory, which are in the `parameters`."""
    cells = find_cells(kernel.body, kernel.private)
    values = _CudaValues(cells, kernel.team_size)
    writer = _CudaWriter(values, kernel, exits)
    outermost = values.scopes[0]

    team_in_block = f"threadIdx.x / {kernel.team_size}" if kernel.team_size < kernel.threads else "0"
    team = f"(int64_t(blockIdx.x) * {kernel.threads // kernel.team_size} + {team_in_block})"
    values.bind(kernel.team, [text(team)])
    values.bind(kernel.member, [text(f"int64_t(threadIdx.x % {kernel.team_size})")])

    for buffer, (array, offset, stride) in addresses.items():
        team_offset = f" + {team} * {stride}" if stride else ""
        writer.addresses[buffer] = text(parameters[array], f" + {offset}{team_offset}"), outermost
    for buffer, (offset, stride) in kernel.shared.items():
        writer.addresses[buffer] = text(f"shared_memory + {offset} + {team_in_block} * {stride}"), outermost
    for buffer in expr.sorted_buffers(kernel.private - cells.keys()):
        on_stack = Name(stored_type(buffer.dtype), buffer.name)
        values.add(Line(text(f"{on_stack.type} ", on_stack, f"[{max(buffer.size, 1)}];")))
        values.pointers[buffer] = Value([text(on_stack)], outermost)
    writer.block(kernel.body)
    return outermost.lines


class _CudaValues(Values):
    def __init__(self, cells: Mapping[Buffer, Expr | None], team_size: int) -> None:
        super().__init__(cells, calls_math=False)
        self._team_size = team_size

    def _across(self, x: Expr, vector: Value) -> Text:
        """Return C++ that folds a scalar over each group of adjacent threads."""
        op, width = x.data
        function = f"[](auto a, auto b) {{ return t::{op}(a, b); }}"
        return call(f"g::across<{width}, {self._team_size}>", function, vector.registers[0], "shared_memory")


class _CudaWriter(Writer):
    def __init__(self, values: Values, kernel: Kernel, exits: _Exits) -> None:
        super().__init__(values)
        self._private = kernel.private
        self._team_size = kernel.team_size
        self._exits = exits

    def _statement(self, s: ir.Statement) -> None:
        if isinstance(s, ir.Barrier):
            self._values.add(Line(text(f"g::barrier<{self._team_size}>();")))
        else:
            super()._statement(s)

    def _loop(self, s: ir.Loop) -> None:
        counter = Name("int64_t", "i")
        count = self._values.compute(s.roots).index(s.count) if s.count else None
        head = loop_head(counter, text("0"), count)
        if _is_unrolled(s):
            head = text('_Pragma("unroll") ', head)
        with self._inside_loop(s, Line(head), counter):
            self.block(s.body)

    def _failure(self, check: ir.Check, arguments: Sequence[str]) -> Text:
        if check.message:
            return text(call("g::report", self._exits.scratch, *arguments), "; return;")
        return text(call("g::give_up", *self._exits.give_up_arguments), "; return;")

    def _update_function(self, buffer: Buffer) -> str:
        return "g::private_update" if buffer in self._private else "g::atomic_update"

    def _atomic(self, store: ir.Store, computed: Computed) -> None:
        function = _atomic_instruction(store)
        if function is None or store.buffer in self._private:
            super()._atomic(store, computed)
            return
        target, old_to = (self._values.element(access, computed) for access in store.targets)
        guard = mask_guard(store, computed)
        operand = self._values.scalar(store.value.args[1])
        self._values.add(Line(text(guard, old_to, " = ", call(function, text("&", target), operand), ";")))


def _is_unrolled(loop: ir.Loop) -> bool:
    """Return whether a loop is short enough to unroll, so that the private arrays it indexes can be in registers."""
    if loop.count is None or loop.count.terms or ir.has_loop(loop.body):
        return False
    trips = loop.count.constant
    nodes = sum(len(s.nodes) for s in ir.nested(loop.body))
    return trips <= tuning.GPU_UNROLLED_TRIPS and trips * nodes <= tuning.GPU_UNROLLED_NODES


def _atomic_instruction(store: ir.Store) -> str | None:
    """Return the function that makes an atomic store in one instruction, or None if the GPU has none for it."""
    value = store.value
    if len(value.args) != 2 or value.args[0] is not store.atomic or value.dtype.itemsize < 4:
        return None
    if store.atomic in value.args[1].variables or value.args[1].op == UNROUNDED:
        return None
    if value.dtype.kind == "f":
        return "g::atomic_float_add" if value.op == "add" else None
    return f"g::atomic_{value.op}" if value.op in ("add", "min", "max", "bit_and", "bit_or", "bit_xor") else None
