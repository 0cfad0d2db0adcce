"""Cuts long code into functions, because a C++ compiler's time grows faster than a function's length.

Equal functions are shared. The body of a threaded loop is a function too.
"""

import collections
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from .. import tuning
from .code import Line, Name, Names, Text, all_lines, call, names_in, render, text

FAILED = '""'  # returned for a failure that the context already knows of


@dataclass(frozen=True)
class Function:
    """It returns null, or the message of a failure."""

    name: str
    parameters: str
    body: str
    weight: int


def _weight(lines: Iterable[Line]) -> int:
    return sum(line.weight for line in all_lines(list(lines)))


def _assigned(lines: list[Line]) -> tuple[Name, ...]:
    return tuple(dict.fromkeys(name for line in all_lines(lines) for name in line.assigns))


class Functions:
    """`found` has each function after those that it calls. `threads` names the kernel's pool of tasks."""

    def __init__(self, lines: list[Line], threads: Name) -> None:
        self.found: dict[tuple[str, str], Function] = {}
        self._threads = threads
        self._cell_uses = collections.Counter(x for line in all_lines(lines) for x in names_in(line) if x.is_cell)

    def cut(self, lines: list[Line]) -> list[Line]:
        for line in lines:
            if line.body is not None:
                line.body = self.cut(line.body)
        lines = [self._threaded(line) if line.tasks else line for line in lines]
        while _weight(lines) > tuning.LONG_FUNCTION and len(shorter := list(self._in_pieces(lines))) < len(lines):
            lines = shorter
        return lines

    def _in_pieces(self, lines: list[Line]) -> Iterator[Line]:
        last_use = {name: k for k, line in enumerate(lines) for inner in all_lines([line]) for name in names_in(inner)}
        start = weight = 0
        for k, line in enumerate(lines):
            if not line.stays:
                weight += _weight([line])
            if line.stays or weight >= tuning.FUNCTION_PIECE or k == len(lines) - 1:
                end = k if line.stays else k + 1
                piece = lines[start:end]
                defined = [name for part in piece if part.body is None for name in part.defines]
                outputs = [name for name in defined if last_use[name] >= end]
                yield from piece if weight < tuning.FUNCTION_PIECE // 4 else [self._call(piece, outputs)]
                yield from lines[end : k + 1]
                start, weight = k + 1, 0

    def _call(self, piece: list[Line], outputs: list[Name]) -> Line:
        """One line, which declares the outputs and then calls."""
        invocation = self.define(piece, outputs)
        can_fail = any(line.can_fail for line in all_lines(piece))
        statement = (
            text("if (const char* message = ", invocation, ") return message;") if can_fail else text(invocation, ";")
        )
        declarations = [text(f"{name.type} ", name, "; ") for name in outputs]
        weight = 4 + sum(isinstance(part, Name) for part in invocation) // 2
        return Line(text(*declarations, statement), tuple(outputs), _assigned(piece), weight=weight, can_fail=can_fail)

    def _threaded(self, loop: Line) -> Line:
        tasks, loop.tasks = loop.tasks, None
        assert tasks is not None
        own = tasks.begin, tasks.end, tasks.scratch
        parameters = text("[&](int64_t ", tasks.begin, ", int64_t ", tasks.end, ", char* ", tasks.scratch, ") {")
        head = text("if (!", self._threads, "->run(", tasks.count, ", ", parameters)
        body = [Line(text("return ", self.define([loop], []), ";"), stays=True)]
        return Line(head, own, body=body, tail=f"}})) return {FAILED};", can_fail=True)

    def define(self, lines: list[Line], outputs: Sequence[Name]) -> Text:
        """Returns a call of a function that runs the lines."""
        every = list(all_lines(lines))
        uses = collections.Counter(name for line in every for name in names_in(line))
        defined = {name for line in every for name in line.defines}
        own = [name for name in uses if name.is_cell and uses[name] == self._cell_uses[name]]
        shared = [name for name in uses if name.is_cell and uses[name] < self._cell_uses[name]]
        assigned = set(_assigned(lines))
        inputs = [name for name in uses if name not in defined and not name.is_cell]
        self._cell_uses.subtract({name: uses[name] - 1 for name in shared})

        names = Names()
        parameters = [f"{_parameter(name)} {names[name]}" for name in inputs]
        parameters += [f"{name.type}& {names[name]}_" for name in (*shared, *outputs)]
        rows = [f"{name.type} {names[name]} = {names[name]}_;" for name in shared]
        rows += [f"{name.type} {names[name]} = {{}};" for name in own if name not in defined]
        rows += render(lines, names)
        rows += [f"{names[name]}_ = {names[name]};" for name in (*filter(assigned.__contains__, shared), *outputs)]
        key = ", ".join(parameters), "".join(f"  {row}\n" for row in (*rows, "return nullptr;"))
        if key not in self.found:
            self.found[key] = Function(f"f{len(self.found)}", *key, _weight(lines))
        return call(self.found[key].name, *inputs, *shared, *outputs)


def _parameter(name: Name) -> str:
    return f"const {name.type}&" if name.type.startswith("t::Vector") else f"{name.type} const"
