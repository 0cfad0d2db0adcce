"""Draws docs/fuse-speed.svg from the tables in docs/performance.md.

python benchmarks/chart.py
"""

import html
import math
import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
_ROW = re.compile(r"^\| ([^|]+) \|[^|]+\|[^|]+\| ([\d.]+)× \| ([\d.]+)×", re.MULTILINE)  # noqa: RUF001
_LINE, _TOP = 16, 44


def _x(ratio: float) -> int:
    return round(310 + 56 * math.log2(ratio))


def _text(x: int, y: int, words: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{html.escape(words)}</text>'


def draw() -> str:
    rows = _ROW.findall((DOCS / "performance.md").read_text().partition("## Fused functions")[2].partition("\n##")[0])
    height = _TOP + _LINE * len(rows) + 8
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="720" height="{height}" style="font: 11px sans-serif">',
        '<rect width="100%" height="100%" fill="white"/>',
        _text(_x(8), 16, "XLA's time over js.fuse's. A black mark is the target.", "middle"),
    ]
    for ratio in (0.5, 1, 2, 4, 8, 16, 32, 64, 128):
        parts.append(f'<path d="M{_x(ratio)} {_TOP - 4}V{height - 4}" stroke="#ccc"/>')
        parts.append(_text(_x(ratio), _TOP - 8, f"{ratio:g}", "middle"))
    for i, (name, ratio, target) in enumerate(rows):
        y, colour = _TOP + _LINE * i + _LINE // 2, "#2b7bba" if float(ratio) >= 1 else "#d9822b"
        parts.append(_text(234, y + 4, name, "end"))
        parts.append(f'<path d="M{_x(1)} {y}H{_x(float(ratio))}" stroke="{colour}" stroke-width="10"/>')
        parts.append(f'<path d="M{_x(float(target))} {y - 7}v14" stroke="black" stroke-width="2"/>')
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "fuse-speed.svg").write_text(draw())
