"""Writes a profile as a short table. The page uses the same sentences."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..._compat import Frame
from ..._compiler.ir.remarks import Kind
from ..words import counted, duration, line_name, printable
from .lines import Line, totals

if TYPE_CHECKING:
    from .report import Costs

SMALLEST_SHARE = 0.01  # of the time, below which a line is not listed, since a share is not known more exactly
_MOST_LINES = 8
_MOST_DETAILS = 3  # remarks for one line, and likewise lines inside a library
_SMALLEST_DETAIL = 0.05  # of a line's time
_WIDTH = 120
_MARGIN = " " * 17  # as wide as the columns for the share and the time


def to_text(profile: Costs) -> str:
    rows = [textwrap.fill(sentence, _WIDTH, subsequent_indent="  ") for sentence in profile.summary]
    rows += ["", "share      time  line"]
    shown = [line for line in profile.lines[:_MOST_LINES] if line.seconds >= SMALLEST_SHARE * profile.fused_seconds]
    for line in shown:
        head = f"{_columns(profile, line.seconds)}{line_name(line.frame)}"
        source = source_text(profile, line.frame).strip()
        room = _WIDTH - len(head) - len(":  ")
        rows.append(
            f"{head}:  {source if len(source) <= room else source[: max(room - 3, 0)] + '...'}" if source else head
        )
        indent = _MARGIN + "  "
        rows += [
            textwrap.fill(x, _WIDTH, initial_indent=indent, subsequent_indent=indent + "  ")
            for x in details(profile, line)
        ]
    if rest := profile.lines[len(shown) :]:
        rows.append(_columns(profile, sum(line.seconds for line in rest)) + counted(len(rest), "other line"))
    return "\n".join(rows)


def _columns(profile: Costs, seconds: float) -> str:
    return f"{share(profile, seconds):>5}{duration(seconds):>10}  "


def share(profile: Costs, seconds: float) -> str:
    return f"{seconds / profile.fused_seconds:.0%}"


def source_text(profile: Costs, frame: Frame) -> str:
    """Return the text of a line, which is empty if its file could not be read."""
    rows = profile.sources.get(frame.file, [])
    return printable(rows[frame.line - 1].rstrip()) if 0 < frame.line <= len(rows) else ""


def large_kinds(profile: Costs) -> dict[Kind, float]:
    """Return the seconds of each kind of work that is worth listing."""
    by_kind = totals((place.remark.kind, seconds) for place, seconds in profile.costs.items())
    return {kind: seconds for kind, seconds in by_kind.items() if seconds >= SMALLEST_SHARE * profile.fused_seconds}


def kinds(profile: Costs) -> str:
    return ", ".join(f"{kind.value} {share(profile, seconds)}" for kind, seconds in large_kinds(profile).items())


def details(profile: Costs, line: Line) -> Iterator[str]:
    """Yield what was done with a line, and where inside a library its time goes. Shares are of the whole time."""
    least = max(_SMALLEST_DETAIL * line.seconds, SMALLEST_SHARE * profile.fused_seconds)
    first, *others = line.by_remark.items()
    remarks = [first, *(item for item in others[: _MOST_DETAILS - 1] if item[1] >= least)]
    for remark, seconds in remarks:
        is_all = len(remarks) == 1 and seconds > line.seconds - least
        yield printable(remark.text if is_all else f"{remark.text} ({share(profile, seconds)})")
    if inside := [item for item in line.by_library_line.items() if item[1] >= least][:_MOST_DETAILS]:
        yield "inside a library: " + ", ".join(f"{line_name(frame)} ({share(profile, x)})" for frame, x in inside)
