"""Defines a program as a block of steps, each of which applies an action to views of memory.

An Xla step becomes a cut, and a Jax step is replaced by _partition/splicing.py. All others are *native*: they become
thunks of a module.
"""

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
    """Copies the first view to the second."""


@dataclass(frozen=True)
class Fill:
    """Sets every element of the view."""

    element: bytes


@dataclass(frozen=True)
class Launch:
    """Runs a user's kernel. `launch_step` gives the order of the views."""

    op: KernelOp


@dataclass(frozen=True)
class Generated:
    """Runs a routine, or a series of CUDA kernels, that is yet to be compiled. Its source's callees are Callees."""

    source: Source | CudaSource


@dataclass(frozen=True, eq=False)
class Callee:
    """A block that generated code calls. Apart from constants, it uses only the variables that the call passes."""

    block: Block
    passed: Sequence[Var]


@dataclass(frozen=True, eq=False)
class Callback:
    """Calls Python."""

    name: str
    reference: Callable[[Any], _module.Callback]  # takes the context of a lowering
    effects: frozenset[Any]
    waits: bool = False  # whether it waits for another thread, as a channel does
    line: Frame | None = None  # in the user's code, where that is known


@dataclass(frozen=True)
class Handler:
    """Calls the XLA FFI handler that is registered under a name."""

    name: str
    attributes: bytes  # from handlers.encode
    effects: frozenset[Any] = frozenset()


@dataclass(frozen=True)
class Ptx:
    """Launches the entry `name` of a user's PTX, with the address of each view."""

    name: str
    code: bytes
    launch: tuple[int, ...]  # as in _module.Ptx


class Switch:
    """Runs the block that a scalar view chooses: the last if an index is out of range, and the first for true."""


class While:
    """Runs its first block, the test, and then for as long as its scalar view is true, the body and the test again."""


class Start:
    """Runs its block in the background. The block is an *async region*, and a Wait in the same block ends it."""


@dataclass(frozen=True)
class Wait:
    """Waits for an async region to finish."""

    start: Start


@dataclass(frozen=True, eq=False)
class Jax:
    """Runs a JAX function. The views are the jaxpr's inputs, and then its outputs."""

    name: str
    jaxpr: Any
    effects: frozenset[Any]


@dataclass(frozen=True, eq=False)
class Xla:
    """Leaves work to XLA. `function` takes the JAX value of each view, and returns the values of the written views."""

    reason: str
    function: Callable[..., Sequence[Any]]


Action = Copy | Fill | Launch | Generated | Callback | Handler | Ptx | Switch | While | Start | Wait | Jax | Xla


class Use(NamedTuple):
    view: View
    written: bool = False  # A written view may be read too.


Block = Sequence["Step"]


class Step(NamedTuple):
    action: Action
    uses: Sequence[Use] = ()
    blocks: Sequence[Block] = ()


def copy_step(source: View, target: View) -> Step:
    return Step(Copy(), (Use(source), Use(target, written=True)))


def launch_step(op: KernelOp, operands: Sequence[View], results: Sequence[View]) -> Step:
    """Return a step that launches a kernel on its operands, its other results and its attributes, in that order.

    The first results must already hold the operands that are updated in place, and are used instead of them.
    """
    updated = dict(zip(op.in_place, results, strict=False))
    uses = [Use(updated.get(i, view), written=i in updated) for i, view in enumerate(operands)]
    uses += [Use(view, written=True) for view in results[len(updated) :]]
    uses += [Use(Var(shape, dtype, ATTRIBUTE, writable=False, data=data).whole) for dtype, shape, data in op.attributes]
    return Step(Launch(op), uses)


def walk(steps: Iterable[Step]) -> Iterator[Step]:
    """Yield each step, followed by the steps in its blocks."""
    for step in steps:
        yield step
        for block in step.blocks:
            yield from walk(block)


def actions(block: Block) -> Iterator[Action]:
    """Yield the action of every step at any depth, including the steps that generated code calls."""
    for step in walk(block):
        yield step.action
        if isinstance(step.action, Generated):
            for callee in step.action.source.callees:
                yield from actions(callee.block)


def effects(block: Block) -> frozenset[Any]:
    return frozenset(
        x for action in actions(block) if isinstance(action, Callback | Handler | Jax) for x in action.effects
    )


def variables(steps: Iterable[Step]) -> dict[Var, bool]:
    """Return whether the steps ever write each variable that they use, in the order of first use."""
    is_written: dict[Var, bool] = {}
    for step in walk(steps):
        for view, written in step.uses:
            is_written[view.var] = written or is_written.get(view.var, False)
    return is_written


def map_views(steps: Block, move: Callable[[View], View]) -> list[Step]:
    """Return the steps with each view, at any depth, replaced by what `move` returns for it."""
    return [
        Step(action, [use._replace(view=move(use.view)) for use in uses], [map_views(block, move) for block in blocks])
        for action, uses, blocks in steps
    ]


def lift_constants(block: Block, larger_than: int) -> tuple[Block, dict[Var, Any]]:
    """Replace each constant of over `larger_than` bytes, apart from attributes, by a variable that is an operand.

    Return the new block, and the value to pass for each new variable.
    """
    constants = (var for var in variables(block) if var.data is not None and var.label != ATTRIBUTE)
    lifted = {var: dataclasses.replace(var, data=None) for var in constants if var.whole.nbytes > larger_than}
    if lifted:
        block = map_views(block, lambda view: view._replace(var=lifted.get(view.var, view.var)))
    return block, {new: old.whole.contents for old, new in lifted.items()}
