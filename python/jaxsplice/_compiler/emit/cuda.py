"""Writes kernels as CUDA C++, in one file."""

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
from .statements import Writer, loop_head
from .types import identifier, stored_type
from .values import Computed, Value, Values

MAX_ARRAYS = 512  # of one kernel, whose parameters take at most 4 KiB
# The struct Failure of detail/gpu/threads.h, which starts the scratch of a source that has checks.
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
    """How to launch one kernel of a source."""

    name: str
    blocks: int
    threads: int
    shared_bytes: int
    arrays: tuple[int, ...]  # its parameters, by their places among the source's arrays
    can_fail: bool


@dataclass(frozen=True)
class CudaSource:
    """Its kernels run in order. Its arrays are those that it reads, any `constants`, those that it writes, and any
    scratch."""

    name: str
    text: str = field(repr=False)
    entries: tuple[Entry, ...]
    constants: bytes = field(repr=False)
    given_bytes: int  # of the scratch
    gave_up: int | None  # the place of an int32 among the arrays, which is not zero afterwards if the program gave up
    schedule: str = ""
    callees: tuple[()] = ()  # a GPU can call no thunk

    def __str__(self) -> str:
        return self.text


def to_cuda(program: Program, kernels: Sequence[Kernel]) -> CudaSource:
    """The scratch holds any failure, then what the kernels pass to each other, and then the running kernel's own."""
    body = [s for kernel in kernels for s in kernel.as_loops]
    constants, constant_offsets = pack_constants(body)
    arrays = [*program.read, *([None] if constants else []), *program.written]
    own = {x for kernel in kernels for x in (*kernel.private, *kernel.shared, *kernel.scratch)}
    passed = plan_memory(body, program.temporaries(body) - own, enters_regions=False)
    first = _FAILURE_BYTES if _can_fail(body) else 0
    scratch_bytes = first + passed.nbytes + max((kernel.scratch_bytes for kernel in kernels), default=0)

    homes = {buffer: _Home(k) for k, buffer in enumerate(arrays) if buffer}
    homes |= {buffer: _Home(len(program.read), offset) for buffer, offset in constant_offsets.items()}
    homes |= {buffer: _Home(len(arrays), first + offset) for buffer, offset in passed.offsets.items()}
    name = identifier(program.name)
    texts, entries, flag = [_HEAD], [], arrays.index(program.gave_up) if program.gave_up else None
    for k, kernel in enumerate(kernels):
        start = first + passed.nbytes
        inside = {x: _Home(len(arrays), start + at.offset, at.stride) for x, at in kernel.scratch.items()}
        code, entry = _write_kernel(f"jaxsplice_{name}_{k}", k, kernel, homes | inside, len(arrays), flag)
        texts.append(code)
        entries.append(entry)
    return CudaSource(name, "\n".join(texts), tuple(entries), constants, scratch_bytes, flag)


class _Home(NamedTuple):
    """A buffer is in the source's array at the place `array`, at `offset + team * stride` bytes."""

    array: int
    offset: int = 0
    stride: int = 0


class _Exits(NamedTuple):
    """What a kernel needs to leave early: the scratch, for a failure, and the arguments of `give_up`."""

    scratch: Name
    giving_up: tuple[Name, str]


def _can_fail(body: ir.Body) -> bool:
    return any(isinstance(s, ir.Check) and s.message for s in ir.nested(body))


def _write_kernel(
    name: str, number: int, kernel: Kernel, homes: Mapping[Buffer, _Home], scratch: int, gave_up: int | None
) -> tuple[str, Entry]:
    """`scratch` and `gave_up` are places among the source's arrays."""
    used = [buffer for buffer in expr.in_order({x for s in kernel.body for x in s.buffers}) if buffer in homes]
    changed = {homes[buffer].array for s in kernel.body for buffer in s.writes if buffer in homes}
    if can_fail := _can_fail(kernel.body):
        changed.add(scratch)
    if gave_up is not None:
        changed.add(gave_up)
    places = sorted(changed.union(homes[buffer].array for buffer in used))
    if len(places) > MAX_ARRAYS:
        raise TooManyArraysError(f"{name} would be {TooManyArraysError.what}. Stack some of them into one")
    # With __restrict__ on an array that is written, CUDA could move its loads across a barrier.
    parameters = {k: Name("char*" if k in changed else "const char* __restrict__", "array") for k in places}

    cells = find_cells(kernel.body, kernel.private)
    values = _CudaValues(cells, kernel.team_size)
    unused = Name("char*")
    exits = _Exits(
        parameters.get(scratch, unused), (unused if gave_up is None else parameters[gave_up], str(number + 1))
    )
    writer, top = _CudaWriter(values, kernel, exits), values.scopes[0]
    if gave_up is not None and number > 0:
        values.add(Line(text("if (", call("g::has_given_up_before", *exits.giving_up), ") return;")))
    in_block = f"threadIdx.x / {kernel.team_size}" if kernel.team_size < kernel.threads else "0"
    team = f"(int64_t(blockIdx.x) * {kernel.threads // kernel.team_size} + {in_block})"
    values.bind(kernel.team, [text(team)])
    values.bind(kernel.member, [text(f"int64_t(threadIdx.x % {kernel.team_size})")])
    for buffer in used:
        array, offset, stride = homes[buffer]
        of_team = f" + {team} * {stride}" if stride else ""
        writer.addresses[buffer] = text(parameters[array], f" + {offset}{of_team}"), top
    for buffer, (offset, stride) in kernel.shared.items():
        writer.addresses[buffer] = text(f"shared_memory + {offset} + {in_block} * {stride}"), top
    for buffer in expr.in_order(kernel.private - cells.keys()):
        own = Name(stored_type(buffer.dtype), buffer.name)
        values.add(Line(text(f"{own.type} ", own, f"[{max(buffer.size, 1)}];")))
        values.pointers[buffer] = Value([text(own)], top)
    writer.block(kernel.body)

    names = Names()
    listed = ", ".join(f"{parameter.type} {names[parameter]}" for parameter in parameters.values())
    variables = dict.fromkeys(x for line in all_lines(top.lines) for x in names_in(line) if x.is_cell)
    rows = [*(f"{x.type} {names[x]} = {{}};" for x in variables), *render(top.lines, names)]
    head = f'extern "C" __global__ void __launch_bounds__({kernel.threads}) {name}({listed}) {{\n'
    entry = Entry(name, kernel.blocks, kernel.threads, kernel.shared_bytes, tuple(places), can_fail)
    return head + "".join(f"  {row}\n" for row in rows) + "}\n", entry


class _CudaValues(Values):
    def __init__(self, cells: Mapping[Buffer, Expr | None], team_size: int) -> None:
        super().__init__(cells, calls_math=False)
        self._team_size = team_size

    def _across(self, x: Expr, vector: Value) -> Text:
        op, width = x.data
        function = f"[](auto a, auto b) {{ return t::{op}(a, b); }}"
        return call(f"g::across<{width}, {self._team_size}>", function, vector.registers[0], "shared_memory")


class _CudaWriter(Writer):
    def __init__(self, values: Values, kernel: Kernel, exits: _Exits) -> None:
        super().__init__(values)
        self._private, self._team_size, self._exits = kernel.private, kernel.team_size, exits

    def _statement(self, s: ir.Statement) -> None:
        if isinstance(s, ir.Barrier):
            self._values.add(Line(text(f"g::barrier<{self._team_size}>();")))
        else:
            super()._statement(s)

    def _loop(self, s: ir.Loop) -> None:
        counter = Name("int64_t", "i")
        head = loop_head(counter, text("0"), self._values.compute(s.roots).index(s.count) if s.count else None)
        with self._inside_loop(s, Line(text('_Pragma("unroll") ', head) if _is_unrolled(s) else head), counter):
            self.block(s.body)

    def _failure(self, check: ir.Check, arguments: Sequence[str]) -> Text:
        if check.message:
            return text(call("g::report", self._exits.scratch, *arguments), "; return;")
        return text(call("g::give_up", *self._exits.giving_up), "; return;")

    def _update_function(self, buffer: Buffer) -> str:
        return "g::private_update" if buffer in self._private else "g::atomic_update"

    def _atomic(self, store: ir.Store, computed: Computed) -> None:
        function = _atomic_instruction(store)
        if function is None or store.buffer in self._private:
            return super()._atomic(store, computed)
        target, old_to = (self._values.place(access, computed, None, 0) for access in store.targets)
        guard = text("if (", computed.register(store.mask), ") ") if store.mask else ()
        operand = self._values.compute(store.value.args[1:]).register(store.value.args[1])
        return self._values.add(Line(text(guard, old_to, " = ", call(function, text("&", target), operand), ";")))


def _is_unrolled(loop: ir.Loop) -> bool:
    inside = list(ir.nested(loop.body))
    if loop.count is None or loop.count.terms or ir.has_loop(loop.body):
        return False
    trips = loop.count.constant
    return trips <= tuning.GPU_UNROLLED_TRIPS and trips * sum(len(s.nodes) for s in inside) <= tuning.GPU_UNROLLED_NODES


def _atomic_instruction(store: ir.Store) -> str | None:
    """Return the function for an update that the GPU has an instruction for."""
    value = store.value
    if len(value.args) != 2 or value.args[0] is not store.atomic or value.dtype.itemsize < 4:
        return None
    if store.atomic in value.args[1].variables or value.args[1].op == UNROUNDED:
        return None
    if value.dtype.kind == "f":
        return "g::atomic_float_add" if value.op == "add" else None
    return f"g::atomic_{value.op}" if value.op in ("add", "min", "max", "bit_and", "bit_or", "bit_xor") else None
