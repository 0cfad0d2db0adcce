"""Ties lines of C++ to the user's source, by a `#line` directive before each of them.

Ordinary builds have no directives, so that code does not hold the user's paths, and is still found in the cache after
an edit that only moves lines. A debugger or perf wants the user's own file and line:

    #line 12 "/home/me/model.py"
    const float v4 = t::sqrt(v3);

js.profile wants more: the whole call stack, and the compiler's remark on the statement. Each such Place gets a number,
which stands in for the line number:

    #line 7 "jaxsplice-places"
    const float v4 = t::sqrt(v3);

A line that may call a function that is not inlined first stores its number in a mark; see jaxsplice/detail/mark.h.
"""

import collections
import functools
import os
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from ..._compat import Frame
from .. import tuning
from ..ir import Location, Statement
from ..ir.remarks import Remark
from .code import Line, Origin
from .types import identifier, quoted

PLACES_FILE = "jaxsplice-places"


class Place(NamedTuple):
    """Something that takes time: a call stack, with the outermost frame first, and what is done for it."""

    stack: tuple[Frame, ...]
    remark: Remark


class Labels:
    """Says how generated code shows where it came from. In this base class, it does not."""

    def before(self, line: Line) -> list[str]:
        """Return the rows that go before a line of C++."""
        return list(filter(None, [self.directive(line.origin)]))

    def directive(self, origin: Origin | None) -> str | None:
        return None

    def declarations(self, lines: list[Line]) -> list[str]:
        """Return what the function that holds these lines must declare for their labels."""
        return []

    def function_prefix(self, lines: list[Line]) -> str:
        """Return the start of the name of the function that holds these lines."""
        return ""


class SourceLabels(Labels):
    """Shows a debugger the user's lines, and names each function after the line with most of its work."""

    def directive(self, origin: Origin | None) -> str | None:
        frame = origin.location.own_line if origin else None
        return f"#line {frame.line} {quoted(frame.file)}" if frame else None

    def function_prefix(self, lines: list[Line]) -> str:
        work = collections.Counter[Frame]()
        for origin, weight in _weighted_origins(lines, times=1):
            if frame := origin.location.own_line:
                work[frame] += weight
        if not work:
            return ""
        file, line, function = max(work, key=work.__getitem__)
        name = function.rpartition(".")[2].strip("<>")
        return identifier(f"{name}_at_{os.path.basename(file)}_{line}_")


def _weighted_origins(lines: list[Line], times: int) -> Iterator[tuple[Origin, int]]:
    """Yield each line's origin with a guess at its work, in which every enclosing block counts as a loop."""
    for line in lines:
        if line.origin:
            yield line.origin, line.weight * times
        yield from _weighted_origins(line.body or [], times * tuning.UNKNOWN_TRIPS)


class PlaceLabels(Labels):
    """Shows js.profile the Place of each line. It adds new places to `numbers`."""

    def __init__(self, remark_on: Callable[[Statement, Location], Remark], numbers: dict[Hashable, int]) -> None:
        self._remark_on = remark_on
        self._numbers = numbers
        self._number_of = functools.cache(self._find_number)

    def before(self, line: Line) -> list[str]:
        rows = super().before(line)
        return (
            [*rows, f"mark.place = {self._number_of(line.origin)};", *rows] if line.may_call and line.origin else rows
        )

    def directive(self, origin: Origin | None) -> str | None:
        return f"#line {self._number_of(origin)} {quoted(PLACES_FILE)}" if origin else None

    def declarations(self, lines: list[Line]) -> list[str]:
        origin = next((line.origin for line in lines if line.origin), None)
        return [f"js::detail::Mark mark({self._number_of(origin) if origin else 0});"]

    def _find_number(self, origin: Origin) -> int:
        place = Place(origin.location.stack, self._remark_on(origin.statement, origin.location))
        return self._numbers.setdefault(place, len(self._numbers) + 1)
