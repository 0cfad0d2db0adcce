"""Lines of C++ that know which names they define and use, so that they can be moved into functions."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass(frozen=True, eq=False)
class Name:
    """A C++ variable. Only a cell is assigned after its definition."""

    type: str
    stem: str = "v"
    is_cell: bool = False


Text = tuple[str | Name, ...]
Part = str | Name | Text


def text(*parts: Part) -> Text:
    return tuple(item for part in parts for item in (part if isinstance(part, tuple) else (part,)))


def call(function: str, *arguments: Part) -> Text:
    separated = [part for argument in arguments for part in (", ", argument)]
    return text(function, "(", *separated[1:], ")")


@dataclass(eq=False)
class Line:
    """With a `body`, the text opens a block and `tail` closes it. What it `defines` is then in scope only there.

    `weight` counts the instructions that the C++ compiler will have to deal with.
    """

    text: Text
    defines: tuple[Name, ...] = ()
    assigns: tuple[Name, ...] = ()
    body: list[Line] | None = None
    tail: str = "}"
    weight: int = 1
    can_fail: bool = False
    stays: bool = False  # in its function, because it leaves a loop or returns a value
    tasks: Tasks | None = None


@dataclass
class Tasks:
    """Marks a loop whose trips threads share. Its body becomes a function of these names."""

    count: Text
    begin: Name = field(default_factory=lambda: Name("int64_t", "begin"))
    end: Name = field(default_factory=lambda: Name("int64_t", "end"))
    scratch: Name = field(default_factory=lambda: Name("char*", "scratch"))


def all_lines(lines: list[Line]) -> Iterator[Line]:
    for line in lines:
        yield line
        if line.body:
            yield from all_lines(line.body)


def names_in(line: Line) -> Iterator[Name]:
    """Of the line itself."""
    parts = (*line.text, *(line.tasks.count if line.tasks else ()))
    return (part for part in parts if isinstance(part, Name))


class Names(dict[Name, str]):
    """Numbers names in the order that they appear, so equal functions read the same."""

    def __missing__(self, name: Name) -> str:
        return self.setdefault(name, f"{name.stem}{len(self)}")


def render(lines: list[Line], names: Names) -> Iterator[str]:
    for line in lines:
        yield "".join(part if isinstance(part, str) else names[part] for part in line.text)
        if line.body is not None:
            yield from itertools.chain((f"  {row}" for row in render(line.body, names)), [line.tail])
