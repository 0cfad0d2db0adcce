"""What a front end gives the compiler."""

from collections.abc import Sequence
from dataclasses import dataclass

from .expr import Buffer
from .statements import Body


@dataclass(frozen=True)
class Program:
    """Any other buffer that the body uses is a temporary or a constant. One that is `written` may be read too."""

    name: str
    body: Body
    read: Sequence[Buffer]
    written: Sequence[Buffer]

    def temporaries(self, body: Body) -> set[Buffer]:
        return {buffer for statement in body for buffer in statement.writes}.difference(self.written)
