"""A program, as steps that each apply an action to views. Steps become thunks, or cuts."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .. import _module
from .._compat import Frame
from .._compiler.emit.cuda import CudaSource
from .._compiler.emit.source import Source
from .._kernels import KernelOp
from .memory import ATTRIBUTE, Var, View


class Copy:
    pass


@dataclass(frozen=True)
class Fill:
    element: bytes


@dataclass(frozen=True)
class Launch:
    op: KernelOp


@dataclass(frozen=True)
class Generated:
    """A routine, or a series of CUDA kernels, that is yet to be compiled. The callees of its source are Callees."""

    source: Source | CudaSource


@dataclass(frozen=True, eq=False)
class Callee:
    """Steps that generated code calls. Apart from constants, they use only the variables that it passes."""

    block: Block
    passed: Sequence[Var]


@dataclass(frozen=True, eq=False)
class Callback:
    name: str
    reference: Callable[[Any], _module.Callback]  # takes the context of a lowering
    effects: frozenset[Any]
    waits: bool = False  # for another thread, as a channel does
    line: Frame | None = None  # in the user's code, where that is known


@dataclass(frozen=True)
class Handler:
    name: str
    attributes: bytes
    effects: frozenset[Any] = frozenset()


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


_Code = Launch | Generated | Callback | Handler | Ptx
Action = Copy | Fill | _Code | Switch | While | Start | Wait | Jax | Xla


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


def launch_step(op: KernelOp, operands: Sequence[View], results: Sequence[View]) -> Step:
    """The first results must already hold the operands that are updated in place."""
    updated = dict(zip(op.in_place, results, strict=False))
    uses = [Use(updated.get(i, view), i in updated) for i, view in enumerate(operands)]
    uses += [Use(view, True) for view in results[len(updated) :]]
    uses += [Use(Var(shape, dtype, ATTRIBUTE, writable=False, data=data).whole) for dtype, shape, data in op.attributes]
    return Step(Launch(op), uses)


def walk(steps: Iterable[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for block in step.blocks:
            yield from walk(block)


def actions(block: Block) -> Iterator[Action]:
    """Also those that generated code calls."""
    for step in walk(block):
        yield step.action
        for callee in step.action.source.callees if isinstance(step.action, Generated) else ():
            yield from actions(callee.block)


def effects(block: Block) -> frozenset[Any]:
    return frozenset(
        x for action in actions(block) if isinstance(action, Callback | Handler | Jax) for x in action.effects
    )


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


def lift_constants(block: Block, larger_than: int) -> tuple[Block, dict[Var, Any]]:
    """Makes operands of the constants with more bytes, apart from attributes. Returns those too, with their values."""
    constants = (var for var in variables(block) if var.data is not None and var.label != ATTRIBUTE)
    lifted = {var: dataclasses.replace(var, data=None) for var in constants if var.whole.nbytes > larger_than}
    values = {new: old.whole.contents for old, new in lifted.items()}
    return rewrite(block, lambda view: view._replace(var=lifted.get(view.var, view.var))) if lifted else block, values
