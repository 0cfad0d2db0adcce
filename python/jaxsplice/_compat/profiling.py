"""What XLA can tell of its own operations: when they ran, and which source lines they came from."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
from jax._src import config
from jaxlib import _profiler  # type: ignore[attr-defined]

from .jaxprs import Frame, is_ours

_COMPUTATION = re.compile(r"(?:ENTRY )?%(\S+) .*\{$")
_INSTRUCTION = re.compile(r" +(?:ROOT )?%(\S+) = .*? ([a-z][a-z-]*)\(")
_HEAVY_OPCODES = ("dot", "convolution", "sort", "scatter", "reduce-window", "reduce")


class HloOperation(NamedTuple):
    opcode: str
    primitive: str  # JAX's name for it, or empty if XLA has added it
    stack: tuple[Frame, ...]  # outermost first; empty if XLA has lost it


@contextlib.contextmanager
def whole_tracebacks() -> Iterator[None]:
    """Have programs that are compiled meanwhile keep all their frames, and not a cached program's older lines."""
    with config.traceback_in_locations_limit(-1), config.compilation_cache_include_metadata_in_key(True):
        yield


def start_xla_trace() -> Any:
    """Start to record XLA's operations. This or `stop_xla_trace` raises JaxRuntimeError if another trace is running."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    options.enable_hlo_proto = False
    return _profiler.ProfilerSession(options)


def stop_xla_trace(session: Any) -> list[tuple[float, float, str]]:
    """Return the start and the end, in seconds, and the name of each operation that has run."""
    planes = session.stop_and_get_profile_data().planes
    events = sorted((e.start_ns, e.end_ns, e.name) for plane in planes for line in plane.lines for e in line.events)
    # An operation's own event only covers its launch. Whichever thread finishes it adds another.
    started: dict[str, float] = {}
    spans = []
    for start, end, name in events:
        if not name.startswith("end: "):
            started.setdefault(name, start)
        elif (name := name.removeprefix("end: ")) in started:
            spans.append((started.pop(name) / 1e9, end / 1e9, name))
    return spans


def hlo_operations(compiled: Any) -> dict[str, HloOperation]:
    """Return the operations of a compiled function, by name. A fusion stands for the costliest kind in it.

    Calls of jaxsplice's own modules are left out.
    """
    text = compiled.as_text()
    stacks = _stacks(text)
    operations: dict[str, HloOperation] = {}
    computations: dict[str, list[HloOperation]] = {}
    members: list[HloOperation] = []
    for row in text.split("\n"):
        if head := _COMPUTATION.match(row):
            members = computations[head[1]] = []
        elif (instruction := _INSTRUCTION.match(row)) and 'custom_call_target="jaxsplice' not in row:
            name, opcode = instruction.groups()
            path, frame = re.search(r'op_name="([^"]*)"', row), re.search(r"stack_frame_id=(\d+)", row)
            operation = HloOperation(
                opcode, path[1].rpartition("/")[2] if path else "", stacks[int(frame[1]) if frame else 0]
            )
            if called := re.search(r" calls=%([^\s,]+)", row):
                inside = computations[called[1]]
                heavy = (x for opcode in _HEAVY_OPCODES for x in inside if x.opcode == opcode)
                operation = next((x for x in (*heavy, operation, *reversed(inside)) if x.stack), operation)
            members.append(operation)
            operations[name] = operation
    return operations


def _stacks(text: str) -> list[tuple[Frame, ...]]:
    """Return the stack for each `stack_frame_id` in a module's text, from the four tables at its head."""

    def table(title: str) -> list[str]:
        rows = re.search(rf"^{title}\n((?:\d+ .*\n)*)", text, re.MULTILINE)
        return ["", *re.findall(r"\d+ (.*)\n", rows[1] if rows else "")]  # the rows are numbered from 1

    def numbers(row: str) -> dict[str, int]:
        return {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", row)}

    files, functions = ([_unquoted(row) for row in table(title)] for title in ("FileNames", "FunctionNames"))
    locations = list(map(numbers, table("FileLocations")))
    stacks: list[tuple[Frame, ...]] = [()]
    for row in map(numbers, table("StackFrames")[1:]):
        location = locations[row["file_location_id"]]
        frame = Frame(files[location["file_name_id"]], location["line"], functions[location["function_name_id"]])
        stacks.append((*stacks[row["parent_frame_id"] - 1], frame))  # XLA prints each parent's number one too high
    return list(map(_inside_our_frames, stacks))


def _unquoted(text: str) -> str:
    """Return the contents of a C string literal, whose escapes stand for bytes of UTF-8."""
    return text[1:-1].encode().decode("unicode_escape").encode("latin-1").decode(errors="surrogateescape")


def _inside_our_frames(stack: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """Return a stack without jaxsplice's frames, and without the callers of the first of those."""
    first = next((k for k, frame in enumerate(stack) if is_ours(frame.file)), 0)
    return tuple(frame for frame in stack[first:] if not is_ours(frame.file))
