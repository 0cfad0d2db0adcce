"""Cuts a program around the steps that XLA runs, and joins the sections again as a JAX function."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from . import memory, steps
from .assembly import Interface
from .memory import Var, View
from .steps import Block, Step, Use, copy_step

State = dict[Var, Any]
# Takes native steps, their interface, the loops around them and the operands. Returns the outputs.
RunModule = Callable[[Block, Interface, int, list[Any]], Sequence[Any]]


@dataclass(frozen=True)
class _Segment:
    steps: Block


@dataclass(frozen=True)
class _Cut:
    """An Xla step, or a loop or switch with one inside. Its views are whole variables."""

    step: Step
    blocks: list[list["_Segment | _Cut"]]


def reasons(block: Block) -> list[str]:
    return [step.action.reason for step in steps.walk(block) if isinstance(step.action, steps.Xla)]


def _without_spanning_async(block: Block) -> Iterator[Step]:
    """An async region that holds or spans a cut runs in its place. It has no race, so that changes no result."""
    cuts, started, inlined = 0, {}, set()
    for k, step in enumerate(block):
        if isinstance(step.action, steps.Start):
            started[step.action] = k, cuts
        elif isinstance(step.action, steps.Wait) and started[step.action.start][1] != cuts:
            inlined |= {started[step.action.start][0], k}
        cuts += bool(reasons([step]))
    for k, step in enumerate(block):
        if k not in inlined:
            yield step
        elif step.blocks:
            yield from _without_spanning_async(step.blocks[0])


def _with_whole_views(step: Step) -> list[Step]:
    """XLA's steps take arrays, so a part of a variable goes through a copy."""
    uses = []
    before: list[Step] = []
    after: list[Step] = []
    for view, written in step.uses:
        if view.dtype != view.var.dtype or view.nbytes != view.var.whole.nbytes:
            view, part = memory.temporary(view), view
            before.append(copy_step(part, view))
            after += [copy_step(view, part)] if written else []
        uses.append(Use(view, written))
    if isinstance(step.action, steps.While):
        return [Step(step.action, uses, [[*step.blocks[0], *before], step.blocks[1]])]
    return [*before, Step(step.action, uses, step.blocks), *after]


def _sections(block: Block) -> list[_Segment | _Cut]:
    flat = [
        part
        for step in _without_spanning_async(block)
        for part in (_with_whole_views(step) if reasons([step]) else [step])
    ]
    sections: list[_Segment | _Cut] = []
    for is_cut, run in itertools.groupby(flat, lambda step: bool(reasons([step]))):
        group = list(run)
        sections += [_Cut(step, list(map(_sections, step.blocks))) for step in group] if is_cut else [_Segment(group)]
    return sections


class Joined:
    """Calling it with the values of `arguments` returns those of `written`."""

    def __init__(self, block: Block, arguments: Sequence[Var], written: Sequence[Var], run_module: RunModule) -> None:
        self._arguments, self._written, self._run_module = arguments, written, run_module
        self._sections = _sections(block)
        # Segments that call Python all write this, which keeps them in order.
        self._baton = Var((1,), np.dtype(np.uint8), loops=0)
        self._users = collections.Counter([*arguments, *arguments])
        self._count_users(self._sections, 0)

    def _variables(self, segment: _Segment) -> dict[Var, bool]:
        calls = any(isinstance(action, steps.Callback) for action in steps.actions(segment.steps))
        return steps.variables(segment.steps) | ({self._baton: True} if calls else {})

    def _count_users(self, sections: list[_Segment | _Cut], loops: int) -> None:
        """A variable with one user stays inside that segment."""
        for section in sections:
            if isinstance(section, _Segment):
                used = (var for var in self._variables(section) if var.data is None)
                self._users.update({var: 2 if var.loops < loops else 1 for var in used})
                continue
            self._users.update({view.var: 2 for view, _ in section.step.uses if view.var.data is None})
            for block in section.blocks:
                self._count_users(block, loops + isinstance(section.step.action, steps.While))

    def __call__(self, *values: Any) -> list[Any]:
        state = self._run(self._sections, 0, dict(zip(self._arguments, values, strict=True)))
        return [state[var] for var in self._written]

    def _run(self, sections: list[_Segment | _Cut], loops: int, initial: State) -> State:
        state = dict(initial)
        for section in sections:
            if isinstance(section, _Segment):
                shared = {var: written for var, written in self._variables(section).items() if self._users[var] > 1}
                interface = Interface([var for var in shared if var in state], [var for var in shared if shared[var]])
                outputs = self._run_module(section.steps, interface, loops, [state[var] for var in interface.operands])
                state.update(zip(interface.outputs, outputs, strict=True))
            elif isinstance(action := section.step.action, steps.Xla):
                outputs = action.function(*(_read(state, view) for view, _ in section.step.uses))
                targets = [view.var for view, written in section.step.uses if written]
                state.update({var: jnp.reshape(x, var.shape) for var, x in zip(targets, outputs, strict=True)})
            else:
                state.update(self._control(section, loops, state))
        return state

    def _control(self, cut: _Cut, loops: int, state: State) -> State:
        inside = steps.variables(step for block in cut.step.blocks for step in block) | {self._baton: True}
        changed = [var for var, written in inside.items() if written and self._users[var] > 1]
        is_loop, scalar = isinstance(cut.step.action, steps.While), cut.step.uses[0].view
        merged = lambda values: state | dict(zip(changed, values, strict=True))

        def run(block: list[_Segment | _Cut], values: list[Any]) -> list[Any]:
            final = self._run(block, loops + is_loop, merged(values))
            return [final[var] for var in changed]

        blocks = [functools.partial(run, block) for block in cut.blocks]
        values = [_read(state, var.whole) for var in changed]
        if is_loop:
            test, body = blocks
            return merged(lax.while_loop(lambda v: _read(merged(v), scalar), lambda v: test(body(v)), test(values)))
        index = _read(state, scalar)
        index = jnp.where(index, 0, 1) if scalar.dtype == bool else jnp.where(index < 0, len(blocks), index)
        return merged(lax.switch(index, blocks, values))


def _read(state: State, view: View) -> Any:
    if view.var.data is not None:
        return view.contents
    return state[view.var].reshape(view.shape) if view.var in state else jnp.zeros(view.shape, view.dtype)
