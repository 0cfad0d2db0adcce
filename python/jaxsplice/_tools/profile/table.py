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
    from .report import Profile

SMALLEST_SHARE = 0.01  # of the time, below which a line is not listed, since a share is not known more exactly
_MOST_LINES = 8
_MOST_DETAILS = 3  # remarks for one line, and likewise lines inside a library
_SMALLEST_DETAIL = 0.05  # of a line's time
_WIDTH = 120
_MARGIN = " " * 17  # as wide as the columns for the share and the time


def to_text(profile: Profile) -> str:
    rows = [textwrap.fill(sentence, _WIDTH, subsequent_indent="  ") for sentence in summary(profile)]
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


def _columns(profile: Profile, seconds: float) -> str:
    return f"{share(profile, seconds):>5}{duration(seconds):>10}  "


def share(profile: Profile, seconds: float) -> str:
    return f"{seconds / profile.fused_seconds:.0%}"


def source_text(profile: Profile, frame: Frame) -> str:
    """Return the text of a line, which is empty if its file could not be read."""
    rows = profile.sources.get(frame.file, [])
    return printable(rows[frame.line - 1].rstrip()) if 0 < frame.line <= len(rows) else ""


def summary(profile: Profile) -> Iterator[str]:
    """Yield the sentences that lead a report."""
    speedup = profile.speedup
    ratio = max(speedup, 1 / speedup)
    verdict = (
        f"{ratio:.{int(ratio < 10)}f} times as {'fast' if speedup > 1 else 'slow'}" if ratio >= 1.05 else "as fast"
    )
    yield printable(
        f"{profile.name} takes {duration(profile.fused_seconds)} fused, and {duration(profile.jit_seconds)} under "
        f"jax.jit: fused, it is {verdict}."
    )
    stages = ", ".join(f"{name} {duration(seconds)}" for name, seconds in profile.first_call.items())
    was_cached = "optimising" in profile.first_call and "compiling C++" not in profile.first_call
    note = " The C++ was in the cache." if was_cached else ""
    plain, fused = duration(profile.jit_first_call), duration(sum(profile.first_call.values()))
    yield f"The first call takes {plain} under jax.jit, and {fused} fused: {stages}.{note}"
    if profile.difference:
        relative = f"{profile.relative_difference:.2g}"
        yield f"The results differ by at most {profile.difference:.2g}. The largest relative difference is {relative}."
    else:
        yield "The results are equal."
    if profile.static_numbers:
        named = ", ".join(f"{name}={number!r}" for name, number in profile.static_numbers.items())
        yield printable(f"These arguments were taken as static: {named}.")
    kinds = totals((place.remark.kind, seconds) for place, seconds in profile.costs.items())
    large = {kind: seconds for kind, seconds in kinds.items() if seconds >= SMALLEST_SHARE * profile.fused_seconds}
    yield f"The fused time goes to: {', '.join(f'{kind.value} {share(profile, x)}' for kind, x in large.items())}."
    if profile.is_partly_fused and Kind.XLA in large:
        yield "Only part of the function is inside js.fuse, and XLA has the rest. To fuse all, profile js.fuse(f)."


def details(profile: Profile, line: Line) -> Iterator[str]:
    """Yield what was done with a line, and where inside a library its time goes. Shares are of the whole time."""
    least = max(_SMALLEST_DETAIL * line.seconds, SMALLEST_SHARE * profile.fused_seconds)
    first, *others = line.by_remark.items()
    remarks = [first, *(item for item in others[: _MOST_DETAILS - 1] if item[1] >= least)]
    for remark, seconds in remarks:
        is_all = len(remarks) == 1 and seconds > line.seconds - least
        yield printable(remark.text if is_all else f"{remark.text} ({share(profile, seconds)})")
    if inside := [item for item in line.by_library_line.items() if item[1] >= least][:_MOST_DETAILS]:
        yield "inside a library: " + ", ".join(f"{line_name(frame)} ({share(profile, x)})" for frame, x in inside)
