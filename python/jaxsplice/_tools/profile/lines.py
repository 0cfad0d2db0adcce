"""Adds up a profile's time by the user's source lines."""

import collections
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from ..._compat import Frame
from ..._compiler.emit.places import Place
from ..._compiler.ir.location import own_frame
from ..._compiler.ir.remarks import Remark
from ..words import function_name

_Key = TypeVar("_Key", bound=Hashable)


@dataclass(frozen=True)
class Line:
    """One of the user's source lines, with its `seconds` in one call."""

    file: str
    line: int
    function: str
    seconds: float
    # These two divide the line's seconds, costliest first. The second has only those that are spent in libraries.
    by_remark: dict[Remark, float] = field(repr=False)
    by_library_line: dict[Frame, float] = field(repr=False)

    @property
    def frame(self) -> Frame:
        return Frame(self.file, self.line, self.function)

    @property
    def remarks(self) -> list[str]:
        """These say what was done with the line, with the costliest part first."""
        return [remark.text for remark in self.by_remark]


def totals(pairs: Iterable[tuple[_Key, float]]) -> dict[_Key, float]:
    """Add up the seconds for each key, and return them with the costliest first."""
    sums = collections.defaultdict[_Key, float](float)
    for key, seconds in pairs:
        sums[key] += seconds
    return dict(sorted(sums.items(), key=lambda item: -item[1]))


def by_line(costs: Mapping[Place, float]) -> list[Line]:
    """Return the lines with the costliest first. A line that has several functions, as with a lambda, is one line."""
    groups = collections.defaultdict[tuple[str, int], list[tuple[Frame, Place, float]]](list)
    for place, seconds in costs.items():
        frame = own_frame(place.stack)
        assert frame is not None
        groups[frame.file, frame.line].append((frame, place, seconds))
    lines = []
    for (file, line), group in groups.items():
        costliest, *_ = totals((frame, seconds) for frame, _, seconds in group)
        by_remark = totals((place.remark, seconds) for _, place, seconds in group)
        inside = totals((place.stack[-1], seconds) for frame, place, seconds in group if place.stack[-1] != frame)
        lines.append(Line(file, line, function_name(costliest), sum(by_remark.values()), by_remark, inside))
    return sorted(lines, key=lambda line: -line.seconds)
