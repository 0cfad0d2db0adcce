"""Describes the schedule of a nest as a value, and has the hook by which a test picks a schedule."""

import contextvars
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Split(NamedTuple):
    """Loop number `loop` of a nest takes `size` trips at a time, and those trips become the innermost."""

    loop: int
    size: int


@dataclass(frozen=True)
class Choice:
    """The schedule of one nest of independent loops. `extents` has the most trips that each loop can make.

    On a CPU, each trip of the `lanes` split gets a lane of the vectors. The splits in `tiles` become axes of each
    statement instead, so that matrix products grow. `peels` adds a copy of the body without masks, for the groups of
    lanes that are full. `threads` shares the outer loops among threads.

    On a GPU, the only choice is the number of threads in the `team` that runs each trip. On a CPU, `team` is 0.
    """

    extents: tuple[int, ...]
    lanes: Split | None = None
    tiles: tuple[Split, ...] = ()
    peels: bool = False
    threads: bool = False
    team: int = 0

    def __str__(self) -> str:
        extents = " x ".join(map(str, self.extents))
        if self.team:
            who = "a thread" if self.team == 1 else f"a team of {self.team} threads"
            return f"{extents}: {who} for each" if self.extents else f"in order, by {who}"
        parts = [f"tiles of {size} along loop {loop}" for loop, size in self.tiles]
        if self.lanes:
            parts.append(f"{self.lanes.size} lanes along loop {self.lanes.loop}{', peeled' if self.peels else ''}")
        if self.threads:
            parts.append("threads")
        return f"{extents}: {', '.join(parts) or 'in order'}"


def describe_schedule(choices: Iterable[Choice]) -> str:
    """Return a line for each nest of a routine. Outer nests come before those inside them."""
    return "\n".join(map(str, choices)) or "no independent loops"


# A chooser picks one of the legal choices for a nest, which come with the fastest first. Tests set one to try the rest.
Chooser = Callable[[Sequence[Choice]], Choice]
FASTEST: Chooser = operator.itemgetter(0)
chooser: contextvars.ContextVar[Chooser] = contextvars.ContextVar("chooser", default=FASTEST)
