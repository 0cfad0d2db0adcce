"""Writes the small things that js.profile and js.describe both show, so that the two use the same words."""

import os
import re

from .._compat import Frame
from .._compiler.ir.location import is_in_library


def line_name(frame: Frame | None) -> str:
    """Return text such as `model.py:41 in step`."""
    if frame is None or not frame.line:
        return printable(f"{frame.function}, outside your own source") if frame else "a line that JAX has not recorded"
    file = os.path.basename(frame.file)
    if is_in_library(frame):  # Many libraries have a `base.py`.
        package = frame.file.rpartition("-packages" + os.sep)[2].partition(os.sep)[0]
        file = file if package == file else f"{package}'s {file}"
    return printable(f"{file}:{frame.line} in {function_name(frame)}")


def function_name(frame: Frame) -> str:
    """Return the name of a frame's function, with its class but without the functions around its definition."""
    return frame.function.rpartition("<locals>.")[2]


def printable(text: str) -> str:
    """Return the text without what a terminal would act on or could not encode. Source files may hold anything."""
    return re.sub(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    """Return a time with three digits, such as `12.3 ms`."""
    for unit, size in ("us", 1e-6), ("ms", 1e-3):
        if seconds < 999.5 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds:.3g} s" if seconds < 999.5 else f"{seconds:.0f} s"
