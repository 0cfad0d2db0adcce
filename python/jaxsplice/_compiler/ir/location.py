"""Records where in the user's source a statement or an expression came from.

As in LLVM's and MLIR's builders, there is a current location, which each new statement takes. Lowering sets it for each
equation, and a pass sets it to that of the statement that it is rewriting. The verifier refuses a statement that has no
location.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ... import _compat
from ..._compat import Frame

current_location: contextvars.ContextVar[Location | None] = contextvars.ContextVar("location", default=None)


@dataclass(frozen=True, eq=False)
class Location:
    """An equation of a jaxpr, inside the location of the loop, branch or call that holds it.

    The outermost location has the jaxpr of the whole function in place of an equation, and stands for its definition.
    """

    source: Any
    outer: Location | None = None

    @functools.cached_property
    def frames(self) -> tuple[Frame, ...]:
        """This is the user's Python call stack, innermost first. It is slow to read, so it is read on demand."""
        return (*self._calls, *self._definition)

    @property
    def stack(self) -> tuple[Frame, ...]:
        """These are the frames from the outermost inwards. The function's definition is left out, if there is more."""
        return self._calls[::-1] or self.frames

    @functools.cached_property
    def _calls(self) -> tuple[Frame, ...]:
        return (*_compat.frames_of(self.source), *self.outer._calls) if self.outer else ()

    @functools.cached_property
    def _definition(self) -> tuple[Frame, ...]:
        return self.outer._definition if self.outer else _compat.definition_of(self.source)

    @property
    def line(self) -> Frame | None:
        return self.frames[0] if self.frames else None

    @property
    def own_line(self) -> Frame | None:
        return own_frame(self.frames[::-1])


def is_in_library(frame: Frame) -> bool:
    """Return whether a frame is in an installed library, such as diffrax, and so is not the user's to change."""
    return "-packages" + os.sep in frame.file


def own_frame(stack: Sequence[Frame]) -> Frame | None:
    """Return the innermost frame that is not in a library, or else the innermost. `stack` has the outermost first."""
    return next((frame for frame in reversed(stack) if not is_in_library(frame)), stack[-1] if stack else None)


@contextlib.contextmanager
def located(location: Location | None) -> Iterator[None]:
    """Make a location the current one, for the duration of a `with` block."""
    token = current_location.set(location)
    try:
        yield
    finally:
        current_location.reset(token)


def inside(eqn: Any) -> contextlib.AbstractContextManager[None]:
    """Return a context in which the current location is this equation, inside the location that is current now."""
    return located(Location(eqn, current_location.get()))


def current_line() -> Frame | None:
    location = current_location.get()
    return location.line if location else None


def at(line: Frame | None) -> str:
    """Return the words that end a message with the user's line, if that is known."""
    return f", at {line}" if line else ""
