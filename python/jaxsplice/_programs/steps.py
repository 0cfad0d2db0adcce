"""A program, as steps that each apply an action to views. Steps become thunks, or cuts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .. import _module
from .._callbacks.convention import Convention
from .._compiler import Source
from .memory import Var, View


class Copy:
    pass


@dataclass(frozen=True)
class Fill:
    element: bytes


@dataclass(frozen=True)
class Launch:
    image: _module.Image
    name: str
    overload: int
    runs_on_gpu: bool


@dataclass(frozen=True)
class Generated:
    """A kernel that is yet to be compiled."""

    source: Source


@dataclass(frozen=True, eq=False)
class Callback:
    name: str
    fn: Callable[..., Any]
    convention: Convention


@dataclass(frozen=True)
class Handler:
    name: str
    attributes: bytes


@dataclass(frozen=True)
class Ptx:
    name: str
    code: bytes
    launch: tuple[int, ...]  # as in _module.Ptx


class Switch:
    pass


class While:
    """Its blocks are the test and the body."""


class Start:
    """Its block runs in the background."""


@dataclass(frozen=True)
class Wait:
    start: Start


@dataclass(frozen=True, eq=False)
class Jax:
    """The views are the jaxpr's inputs, and then its outputs."""

    name: str
    jaxpr: Any
    effects: frozenset[Any]


@dataclass(frozen=True, eq=False)
class Xla:
    """Work that is left to XLA. `function` takes the value of each view, and returns those of the written ones."""

    reason: str
    function: Callable[..., Sequence[Any]]


Action = Copy | Fill | Launch | Generated | Callback | Handler | Ptx | Switch | While | Start | Wait | Jax | Xla


class Use(NamedTuple):
    view: View
    written: bool = False  # and perhaps read too


Block = Sequence["Step"]


class Step(NamedTuple):
    action: Action
    uses: Sequence[Use] = ()
    blocks: Sequence[Block] = ()


def copy_step(source: View, target: View) -> Step:
    return Step(Copy(), (Use(source), Use(target, True)))


def walk(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for block in step.blocks:
            yield from walk(block)


def variables(steps: Iterable[Step]) -> dict[Var, bool]:
    """In the order of their first use, with whether each is ever written."""
    found: dict[Var, bool] = {}
    for step in walk(steps):
        for view, written in step.uses:
            found[view.var] = written or found.get(view.var, False)
    return found


def rewrite(steps: Block, place: Callable[[View], View]) -> list[Step]:
    return [
        Step(action, [Use(place(view), written) for view, written in uses], [rewrite(block, place) for block in blocks])
        for action, uses, blocks in steps
    ]
