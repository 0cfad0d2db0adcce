"""A schedule as a value, and the hook by which a test decides it."""

import contextvars
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Split(NamedTuple):
    """The loop at this place in a nest takes `size` trips at a time, and those become the innermost."""

    loop: int
    size: int


@dataclass(frozen=True)
class Choice:
    """For one nest of independent loops, which have these `extents` at most.

    `lanes` gives each trip of a split a lane of the vectors. `tiles` makes the splits axes of each statement instead,
    so that products grow. `peels` adds a copy without masks for the groups of lanes that are full.

    On a GPU, the only choice is the number of threads in the `team` that runs each trip.
    """

    extents: tuple[int, ...]
    lanes: Split | None = None
    tiles: tuple[Split, ...] = ()
    peels: bool = False
    threads: bool = False
    team: int = 0

    def __str__(self) -> str:
        if self.team:
            who = "a thread" if self.team == 1 else f"a team of {self.team} threads"
            return f"{' x '.join(map(str, self.extents))}: {who} for each" if self.extents else f"in order, by {who}"
        steps = [f"tiles of {size} along loop {loop}" for loop, size in self.tiles]
        if self.lanes:
            steps.append(f"{self.lanes.size} lanes along loop {self.lanes.loop}{', peeled' if self.peels else ''}")
        if self.threads:
            steps.append("threads")
        return f"{' x '.join(map(str, self.extents))}: {', '.join(steps) or 'in order'}"


def describe_schedule(choices: Iterable[Choice]) -> str:
    """Return a line for each nest of a routine. Outer nests come before those inside them."""
    return "\n".join(map(str, choices)) or "no independent loops"


# Picks one of the legal choices for a nest, which come with the fastest first.
Chooser = Callable[[Sequence[Choice]], Choice]
chooser: contextvars.ContextVar[Chooser] = contextvars.ContextVar("chooser", default=lambda legal: legal[0])
