"""Cuts long code into functions, because a C++ compiler's time grows faster than a function's length.

A run of lines becomes a function whose parameters are the names that it takes from outside, and the names that later
lines need from it. Equal functions are shared. Of 2000 square roots in a row, this is what remains of the last 1500:

    float v3; f1(v2, v3);
    float v4; f1(v3, v4);
    float v5; f1(v4, v5);

A line that leaves a loop or returns a value is never moved. A loop on threads always becomes a function.
"""

import collections
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from .. import tuning
from .code import Line, Name, Names, Text, all_lines, call, names_in, render, text
from .places import Labels

FAILED = '""'  # returned for a failure that the context already knows of


@dataclass(frozen=True)
class Function:
    """A C++ function, which returns null or the message of a failure."""

    name: str
    parameters: str
    body: str
    weight: int  # in proportion to the time that it takes to build
    directive: str | None  # goes before the function's head; see places.py


def _weight(lines: Iterable[Line]) -> int:
    return sum(line.weight for line in all_lines(list(lines)))


def _assigned_cells(lines: list[Line]) -> tuple[Name, ...]:
    return tuple(dict.fromkeys(name for line in all_lines(lines) for name in line.assigns))


class Functions:
    """Collects the functions of one routine, whose code is `lines`. `threads` names the routine's pool of tasks."""

    def __init__(self, lines: list[Line], threads: Name, labels: Labels) -> None:
        # The keys are the parameters and the body. Each function comes after the functions that it calls.
        self.defined: dict[tuple[str, str], Function] = {}
        self._threads = threads
        self._labels = labels
        # This counts the mentions of each cell, to tell whether a function holds all of them.
        self._cell_uses = collections.Counter(x for line in all_lines(lines) for x in names_in(line) if x.is_cell)

    def cut(self, lines: list[Line]) -> list[Line]:
        """Return the lines with calls in place of long runs, at any depth. It changes the lines' bodies in place."""
        for line in lines:
            if line.body is not None:
                line.body = self.cut(line.body)
        lines = [self._on_threads(line) if line.tasks else line for line in lines]
        # The calls may themselves be so many that they are cut again.
        while _weight(lines) > tuning.LONG_FUNCTION:
            shorter = list(self._outline_runs(lines))
            if len(shorter) >= len(lines):
                break
            lines = shorter
        return lines

    def _outline_runs(self, lines: list[Line]) -> Iterator[Line]:
        """Yield a call for each run of lines that weighs about FUNCTION_WEIGHT, and the lines that stay in between."""
        last_use = {name: k for k, line in enumerate(lines) for inner in all_lines([line]) for name in names_in(inner)}
        start = weight = 0
        for k, line in enumerate(lines):
            if not line.is_pinned:
                weight += _weight([line])
            if line.is_pinned or weight >= tuning.FUNCTION_WEIGHT or k == len(lines) - 1:
                end = k if line.is_pinned else k + 1
                run = lines[start:end]
                if weight < tuning.MIN_FUNCTION:
                    yield from run
                else:
                    defined = [name for part in run if part.body is None for name in part.defines]
                    yield self._outline(run, outputs=[name for name in defined if last_use[name] >= end])
                if line.is_pinned:
                    yield line
                start, weight = k + 1, 0

    def _outline(self, run: list[Line], outputs: list[Name]) -> Line:
        """Move the run to a function, and return one line that declares the outputs and then calls that function."""
        invocation = self.define(run, outputs)
        can_fail = any(line.can_fail for line in all_lines(run))
        if can_fail:
            statement = text("if (const char* message = ", invocation, ") return message;")
        else:
            statement = text(invocation, ";")
        declarations = [text(f"{name.type} ", name, "; ") for name in outputs]
        arguments = invocation.count(", ") + 1
        return Line(
            text(*declarations, statement),
            defines=tuple(outputs),
            assigns=_assigned_cells(run),
            weight=tuning.CALL_WEIGHT + arguments // 2,
            can_fail=can_fail,
            origin=run[0].origin,
        )

    def _on_threads(self, loop: Line) -> Line:
        """Move a loop to a function, and return a block in which the pool's threads call that function."""
        tasks = loop.tasks
        assert tasks is not None
        loop.tasks = None  # the caller evaluates the count, so the function must not take the count's names
        parameters = text("[&](int64_t ", tasks.begin, ", int64_t ", tasks.end, ", char* ", tasks.scratch, ") {")
        head = text("if (!", self._threads, "->run(", tasks.count, ", ", parameters)
        body = [Line(text("return ", self.define([loop], []), ";"), is_pinned=True, origin=loop.origin)]
        defines = tasks.begin, tasks.end, tasks.scratch
        return Line(head, defines, body=body, tail=f"}})) return {FAILED};", can_fail=True, origin=loop.origin)

    def define(self, lines: list[Line], outputs: Sequence[Name]) -> Text:
        """Define a function that runs the lines, unless an equal one exists, and return a call of it.

        The `outputs` are passed by reference, and so are the cells that other code uses too. The function works on
        copies of them, which can stay in registers, and writes those back at its end.
        """
        uses = collections.Counter(name for line in all_lines(lines) for name in names_in(line))
        defined = {name for line in all_lines(lines) for name in line.defines}
        assigned = set(_assigned_cells(lines))
        inputs = [name for name in uses if name not in defined and not name.is_cell]
        local_cells = [name for name in uses if name.is_cell and uses[name] == self._cell_uses[name]]
        shared_cells = [name for name in uses if name.is_cell and uses[name] < self._cell_uses[name]]
        changed_cells = [name for name in shared_cells if name in assigned]
        # The call mentions each shared cell once, in place of all its mentions in the lines.
        self._cell_uses.subtract({name: uses[name] - 1 for name in shared_cells})

        names = Names()
        parameters = [f"{_input_type(name)} {names[name]}" for name in inputs]
        parameters += [f"{name.type}& {names[name]}_" for name in (*shared_cells, *outputs)]
        before = self._labels.declarations(lines)
        before += [f"{name.type} {names[name]} = {names[name]}_;" for name in shared_cells]
        before += [f"{name.type} {names[name]} = {{}};" for name in local_cells if name not in defined]
        middle = list(render(lines, names, self._labels.before))
        after = [*(f"{names[name]}_ = {names[name]};" for name in (*changed_cells, *outputs)), "return nullptr;"]
        rows = [*before, *middle, *after]
        # Each row advances the line number, so the function's own rows all get the directive of its first line.
        if directive := self._labels.directive(lines[0].origin if lines else None):
            rows = [directive, " ".join(before), *middle, directive, " ".join(after), directive]
        key = ", ".join(parameters), "".join(f"  {row}\n" for row in rows)
        if key not in self.defined:
            function_name = f"{self._labels.function_prefix(lines)}f{len(self.defined)}"
            blocks = sum(line.body is not None for line in all_lines(lines))
            self.defined[key] = Function(
                function_name, *key, _weight(lines) + tuning.CONTROL_FLOW_WEIGHT * blocks, directive
            )
        return call(self.defined[key].name, *(name.address or name for name in inputs), *shared_cells, *outputs)


def _input_type(name: Name) -> str:
    return f"const {name.type}&" if name.type.startswith("t::Vector") else f"{name.type} const"
