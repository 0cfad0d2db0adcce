"""Lets a tool, such as js.profile or js.describe, watch what is compiled while JAX lowers a function.

    with observing.observed(Observer()) as observer:
        traced.lower()
    partitions = observer.found(Partition)

Without an observer, the functions here do nothing.
"""

import collections
import contextlib
import contextvars
import time
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

_T = TypeVar("_T")


@dataclass(eq=False, kw_only=True)
class Observer:
    # Whether fused functions are lowered as jax.jit would lower them.
    leaves_all_to_xla: bool = False
    # Unless this is None, generated code is built so that its instructions can be traced to the keys here. Each key
    # is a Place of _compiler/emit/places.py, and its value is the line number that stands for it in the debug data.
    places: dict[Hashable, int] | None = None
    # The time that each stage has taken, without the stages inside it.
    seconds: dict[str, float] = field(default_factory=lambda: collections.defaultdict(float))
    reported: list[object] = field(default_factory=list)

    def found(self, kind: type[_T]) -> list[_T]:
        """Return the things of one class that were reported, in order."""
        return [thing for thing in self.reported if isinstance(thing, kind)]


_in_block: contextvars.ContextVar[Observer | None] = contextvars.ContextVar("observer", default=None)
everywhere: Observer | None = None  # This one watches all threads, outside the blocks that have their own.


def current() -> Observer | None:
    return _in_block.get() or everywhere


@contextlib.contextmanager
def observed(observer: Observer) -> Iterator[Observer]:
    token = _in_block.set(observer)
    try:
        yield observer
    finally:
        _in_block.reset(token)


def report(thing: object) -> None:
    """Show the observer something that has been made."""
    if observer := current():
        observer.reported.append(thing)


@contextlib.contextmanager
def stage(name: str) -> Iterator[None]:
    """Count the time of a block, or of a decorated function, towards the stage with this name."""
    if (observer := current()) is None:
        yield
        return
    started, counted_before = time.perf_counter(), sum(observer.seconds.values())
    yield
    in_inner_stages = sum(observer.seconds.values()) - counted_before
    observer.seconds[name] += time.perf_counter() - started - in_inner_stages
