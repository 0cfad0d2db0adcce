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
from collections.abc import Iterator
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
        if self.outer is None:
            return _compat.definition_of(self.source)
        return (*_compat.frames_of(self.source), *self.outer.frames)

    @property
    def line(self) -> Frame | None:
        return self.frames[0] if self.frames else None

    @property
    def own_line(self) -> Frame | None:
        """This is the innermost line that is not in an installed library, such as diffrax, if there is one."""
        return next((frame for frame in self.frames if "-packages" + os.sep not in frame.file), self.line)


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
