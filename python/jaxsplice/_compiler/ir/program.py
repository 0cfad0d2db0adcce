"""Defines the Program, which is what lowering gives the passes."""

from collections.abc import Sequence
from dataclasses import dataclass

from .expr import Buffer
from .statements import Body, written


@dataclass(frozen=True)
class Program:
    """A body, with the buffers that its caller passes in. A buffer that is `written` may be read too.

    Any other buffer that the body uses is a temporary or a constant.
    """

    name: str
    body: Body
    read: Sequence[Buffer]
    written: Sequence[Buffer]
    # A program that may give up (see Check) says in this int32 whether it did. The buffer is among those written.
    gave_up: Buffer | None = None

    def temporaries(self, body: Body) -> set[Buffer]:
        """Return the buffers that the caller does not see, among those written by a version of this program's body."""
        return written(body).difference(self.written)
