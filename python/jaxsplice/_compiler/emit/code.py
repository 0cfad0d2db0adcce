"""Holds C++ as lines that know which names they define and use, so that they can be moved into functions.

A variable is a Name object and not a string. It gets its spelling, such as `v3`, only when its function is rendered.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ..ir import Location, Statement


@dataclass(frozen=True, eq=False)
class Name:
    """A C++ variable. Only a cell is assigned after its definition. Its spelling starts with the `stem`.

    A pointer with an `address` has no definition. Each function that uses it takes it as a parameter, and is given that
    address. Passing hundreds of pointers down through every caller would take the C++ compiler quadratic time.
    """

    type: str
    stem: str = "v"
    is_cell: bool = False
    address: Text = ()


Text = tuple[str | Name, ...]  # a stretch of C++ whose variables are not spelled yet
Part = str | Name | Text


def text(*parts: Part) -> Text:
    """Concatenate the parts."""
    return tuple(item for part in parts for item in (part if isinstance(part, tuple) else (part,)))


def call(function: str, *arguments: Part) -> Text:
    separated = [part for argument in arguments for part in (", ", argument)]
    return text(function, "(", *separated[1:], ")")


class Origin(NamedTuple):
    """The statement that a line of C++ is part of, and the location of the operation that the line computes."""

    statement: Statement
    location: Location


@dataclass(eq=False)
class Line:
    """A line of C++, or a whole block.

    With a `body`, the text opens the block and `tail` closes it. What the line `defines` is then in scope only there.
    """

    text: Text
    defines: tuple[Name, ...] = ()
    assigns: tuple[Name, ...] = ()  # the cells that it changes
    body: list[Line] | None = None
    tail: str = "}"
    weight: int = 1  # the instructions that the C++ compiler will have to deal with, apart from the body's
    can_fail: bool = False  # whether it may return a failure from its function
    is_pinned: bool = False  # whether it must stay in its function, because it leaves a loop or returns a value
    may_call: bool = False  # whether it may spend long in a function that is neither inlined nor generated
    tasks: Tasks | None = None
    origin: Origin | None = None


@dataclass
class Tasks:
    """Marks a loop whose trips threads share. The loop becomes a function that runs the trips from `begin` to `end`."""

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
    """Yield each name that the line mentions, apart from those in its body."""
    parts = (*line.text, *(line.tasks.count if line.tasks else ()))
    return (part for part in parts if isinstance(part, Name))


class Names(dict[Name, str]):
    """Spells names by numbering them in the order that they appear, so equal functions read the same."""

    def __missing__(self, name: Name) -> str:
        return self.setdefault(name, f"{name.stem}{len(self)}")


def render(lines: list[Line], names: Names, label: Callable[[Line], list[str]] = lambda _: []) -> Iterator[str]:
    """Yield the rows of the lines. `label` gives the rows that go before each row of a line; see places.py."""
    for line in lines:
        yield from label(line)
        yield "".join(part if isinstance(part, str) else names[part] for part in line.text)
        if line.body is not None:
            yield from (f"  {row}" for row in render(line.body, names, label))
            yield from label(line)
            yield line.tail
