"""What a front end gives the compiler."""

from collections.abc import Sequence
from dataclasses import dataclass

from .expr import Buffer
from .statements import Body, written


@dataclass(frozen=True)
class Program:
    """Any other buffer that the body uses is a temporary or a constant. One that is `written` may be read too."""

    name: str
    body: Body
    read: Sequence[Buffer]
    written: Sequence[Buffer]
    gave_up: Buffer | None = None  # among those written, if the program may give up: an int32 that says whether it did

    def temporaries(self, body: Body) -> set[Buffer]:
        return written(body).difference(self.written)
