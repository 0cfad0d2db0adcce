"""Writes a profile as HTML: the summary, the costly lines, a flame graph, and the source around those lines.

It has no script and loads nothing, so it looks the same as a file and in a notebook. All text goes through `_text`.
"""

from __future__ import annotations

import collections
import html
import importlib.resources
import itertools
import os
import uuid
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ..._compat import Frame
from ..._compiler.emit.places import Place
from ..._compiler.ir.location import is_in_library
from ..._compiler.ir.remarks import Kind, Remark
from ..words import duration, line_name, printable
from . import table
from .lines import totals

if TYPE_CHECKING:
    from .report import Costs

_MOST_LINES = 20
_NARROWEST_BOX = 0.002  # as a share of the graph's width
_CONTEXT_LINES = 4  # that are shown before and after each line that takes time


def document(profile: Costs) -> str:
    return f"""\
<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<title>{_text(profile.name)}: profile</title>
</head>
<body>
{fragment(profile)}
</body>
</html>
"""


def fragment(profile: Costs) -> str:
    return "\n".join(_Page(profile).parts())


def _text(text: str) -> str:
    return html.escape(printable(text))


class _Page:
    def __init__(self, profile: Costs) -> None:
        self._profile = profile
        self._own = {line.frame[:2]: line for line in profile.lines}
        # The seconds of each line of the user's, with what it calls. A recursive line counts once.
        self._total = totals(
            (key, seconds)
            for place, seconds in profile.costs.items()
            for key in {frame[:2] for frame in place.stack if not is_in_library(frame) or frame[:2] in self._own}
        )
        # A notebook may hold several profiles, whose anchors must differ.
        prefix = uuid.uuid4().hex[:8]
        readable = (key for key in self._total if 0 < key[1] <= len(profile.sources[key[0]]))
        self._anchors = {key: f"line-{prefix}-{k}" for k, key in enumerate(readable)}

    def parts(self) -> Iterator[str]:
        profile = self._profile
        headline, *sentences = profile.summary
        style = importlib.resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
        yield f'<div class="jaxsplice-profile"><style>\n{style}</style>'
        yield f"<h2>{_text(headline)}</h2>"
        yield from (f"<p>{_text(sentence)}</p>" for sentence in sentences)
        yield '<h3>Costliest lines</h3><table class="lines">'
        yield "<tr><th>Share</th><th>Time</th><th>Line</th><th>What was done</th></tr>"
        yield from self._line_rows()
        yield "</table><h3>Flame graph</h3>"
        yield '<p class="hint">Each box is a line, under the line that called it. Its width is its time.</p>'
        yield f'<div class="flame">{self._boxes(list(profile.costs), 0, profile.fused_seconds)}</div>'
        kinds = {place.remark.kind for place in profile.costs}
        keys = [
            ("own", "your code"),
            ("library", "libraries"),
            *((x.name.lower(), x.value) for x in Kind if x in kinds),
        ]
        yield '<p class="key">' + "".join(f'<span class="{name}">{_text(text)}</span>' for name, text in keys) + "</p>"
        yield "<h3>Source</h3>"
        yield '<p class="hint">A line\'s own share comes first, and then its share with what it calls.</p>'
        for file in dict.fromkeys(file for file, _ in self._anchors):
            yield f'<h4>{_text(file.removeprefix(os.getcwd() + os.sep))}</h4><div class="scroll"><table class="source">'
            yield from self._source_rows(file)
            yield "</table></div>"
        yield "</div>"

    def _link(self, frame: Frame, attributes: str = "") -> str:
        anchor = self._anchors.get(frame[:2])
        target = f' href="#{anchor}"' if anchor else ""
        return f"<a{target}{attributes}>{_text(line_name(frame))}</a>"

    def _line_rows(self) -> Iterator[str]:
        profile = self._profile
        for line in profile.lines[:_MOST_LINES]:
            if line.seconds >= table.SMALLEST_SHARE * profile.fused_seconds:
                source = f"<code>{_text(table.source_text(profile, line.frame).strip())}</code>"
                yield (
                    f'<tr><td class="number">{table.share(profile, line.seconds)}</td>'
                    f'<td class="number">{duration(line.seconds)}</td><td>{self._link(line.frame)}<br>{source}</td>'
                    f"<td>{'<br>'.join(map(_text, table.details(profile, line)))}</td></tr>"
                )

    def _boxes(
        self, places: Sequence[Place], depth: int, parent_seconds: float, is_in_library_call: bool = False
    ) -> str:
        """Return the boxes for places whose stacks agree up to `depth`. Each stack ends in a box for its remark."""
        profile = self._profile
        groups = collections.defaultdict[Frame | Remark, list[Place]](list)
        for place in places:
            groups[place.stack[depth] if depth < len(place.stack) else place.remark].append(place)
        boxes = []
        for key, seconds in totals((key, profile.costs[x]) for key, group in groups.items() for x in group).items():
            if seconds < _NARROWEST_BOX * profile.fused_seconds:
                break
            amount = f"{table.share(profile, seconds)}, {duration(seconds)}"
            if isinstance(key, Remark):
                title = _text(f"{amount}: {key.text}")
                box = f'<a class="box {key.kind.name.lower()}" title="{title}">{_text(key.text)}</a>'
            else:
                inner = self._boxes(groups[key], depth + 1, seconds, is_in_library(key))
                # Libraries are deep, so a frame in one is left out if all its caller's time just passes through it.
                passes_through = len(groups) == 1 and all(len(place.stack) > depth + 1 for place in places)
                if is_in_library_call and is_in_library(key) and passes_through:
                    return inner
                title = _text(f"{amount}: {key} in {key.function}: {table.source_text(profile, key).strip()}")
                box = self._link(key, f' class="box {"library" if is_in_library(key) else "own"}" title="{title}"')
                box += f'<div class="callees">{inner}</div>'
            boxes.append(f'<div style="width:{seconds / parent_seconds:.3%}">{box}</div>')
        return "".join(boxes)

    def _source_rows(self, file: str) -> Iterator[str]:
        profile = self._profile
        costly = [number for name, number in self._anchors if name == file]
        around = {number + k for number in costly for k in range(-_CONTEXT_LINES, _CONTEXT_LINES + 1)}
        shown = sorted(number for number in around if 0 < number <= len(profile.sources[file]))
        for previous, number in itertools.pairwise([shown[0] - 1, *shown]):
            if number > previous + 1:
                yield '<tr class="gap"><td colspan="4"></td></tr>'
            own, total = self._own.get((file, number)), self._total.get((file, number))
            source = f"<code>{_text(table.source_text(profile, Frame(file, number, '')))}</code>"
            if own and own.seconds >= table.SMALLEST_SHARE * profile.fused_seconds:
                source += "".join(f'<div class="remark">{_text(x)}</div>' for x in table.details(profile, own))
            heat = own.seconds / profile.fused_seconds if own else 0
            attributes = f' id="{self._anchors[file, number]}" style="--heat:{heat:.3f}"' if total else ""
            cells = [
                table.share(profile, own.seconds) if own else "",
                table.share(profile, total) if total else "",
                str(number),
            ]
            numbers = "".join(f'<td class="number">{cell}</td>' for cell in cells)
            yield f"<tr{attributes}>{numbers}<td>{source}</td></tr>"
