"""Cuts a program around the steps that XLA runs, and joins the sections again as a JAX function.

A *section* is a cut, or a *segment*: a run of native steps, which becomes one module. A variable that crosses from one
section to another is *shared*, and becomes a JAX value. Any other stays inside its segment, as scratch. Here `x` and
`y` are the program's arguments, `u` and `v` are shared too, and `t` is scratch:

    steps             the JAX function
    Launch  x -> t
    Launch  t -> u    u = module 0 of x
    Xla     u -> v    v = the step's function of u
    Copy    v -> y    y = module 1 of v, y

A While or a Switch with a cut inside is a cut too. It becomes `lax.while_loop` or `lax.switch`, and its blocks are cut
in the same way.
"""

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

_State = dict[Var, Any]  # the JAX value of each shared variable that has one so far
# Takes native steps, their interface, the number of loops around them, and the operands. Returns the outputs.
_RunModule = Callable[[Block, Interface, int, list[Any]], Sequence[Any]]


@dataclass(frozen=True)
class _Segment:
    steps: Block


@dataclass(frozen=True)
class _Cut:
    """An Xla step, or a loop or switch with one inside. Its views are whole variables."""

    step: Step
    blocks: list[list["_Section"]]


_Section = _Segment | _Cut


def reasons(block: Block) -> list[str]:
    """Return the reason for each Xla step in the block, at any depth. A block with none runs as one module."""
    return [step.action.reason for step in steps.walk(block) if isinstance(step.action, steps.Xla)]


def _is_cut(step: Step) -> bool:
    return bool(reasons([step]))


def _inline_async_across_cuts(block: Block) -> Iterator[Step]:
    """Yield the steps, with each async region that holds or spans a cut replaced by the steps inside it.

    A region cannot outlive its module. It has no race, so running it in the foreground changes no result.
    """
    start_indices: dict[steps.Start, int] = {}
    last_cut = -1
    inlined = set()  # the indices of the Start and the Wait of each such region
    for k, step in enumerate(block):
        if _is_cut(step):
            last_cut = k
        if isinstance(step.action, steps.Start):
            start_indices[step.action] = k
        elif isinstance(step.action, steps.Wait) and start_indices[step.action.start] <= last_cut:
            inlined |= {start_indices[step.action.start], k}
    for k, step in enumerate(block):
        if k not in inlined:
            yield step
        elif isinstance(step.action, steps.Start):
            yield from _inline_async_across_cuts(step.blocks[0])


def _with_whole_views(step: Step) -> list[Step]:
    """Return a cut's step, with copies around it for each view that is not a whole variable, as XLA takes arrays."""
    uses = []
    before: list[Step] = []
    after: list[Step] = []
    for use in step.uses:
        view = use.view
        if view.dtype == view.var.dtype and view.nbytes == view.var.whole.nbytes:
            uses.append(use)
            continue
        copy = memory.temporary(view)
        uses.append(Use(copy, written=use.written))
        before.append(copy_step(view, copy))
        if use.written:
            after.append(copy_step(copy, view))
    if isinstance(step.action, steps.While):  # The flag is read after each run of the test, so it is copied there.
        test, body = step.blocks
        return [Step(step.action, uses, [[*test, *before], body])]
    return [*before, Step(step.action, uses, step.blocks), *after]


def _sections(block: Block) -> list[_Section]:
    prepared = []
    for step in _inline_async_across_cuts(block):
        prepared += _with_whole_views(step) if _is_cut(step) else [step]
    sections: list[_Section] = []
    for is_cut, run in itertools.groupby(prepared, _is_cut):
        if is_cut:
            sections += [_Cut(step, list(map(_sections, step.blocks))) for step in run]
        else:
            sections.append(_Segment(list(run)))
    return sections


class Joined:
    """A program as a JAX function, which takes the values of `arguments` and returns the final values of `written`."""

    def __init__(self, block: Block, arguments: Sequence[Var], written: Sequence[Var], run_module: _RunModule) -> None:
        self._arguments = arguments
        self._written = written
        self._run_module = run_module
        self._sections = _sections(block)
        # Every segment that calls Python counts as writing this variable, so XLA keeps those segments in order.
        self._token = Var((1,), np.dtype(np.uint8), loops=0)
        self._shared = set(arguments)
        self._find_shared(self._sections, loops=0, seen=set())

    def _variables(self, segment: _Segment) -> dict[Var, bool]:
        """Return whether the segment writes each variable that it uses, the token included."""
        variables = steps.variables(segment.steps)
        if any(isinstance(action, steps.Callback) for action in steps.actions(segment.steps)):
            variables[self._token] = True
        return variables

    def _find_shared(self, sections: list[_Section], loops: int, seen: set[Var]) -> None:
        """Mark the variables that a cut uses, that two segments use, or that outlive a trip of a loop that is cut.

        `loops` counts the loops around the sections, and `seen` collects the variables of all segments so far.
        """
        for section in sections:
            if isinstance(section, _Segment):
                used = [var for var in self._variables(section) if var.data is None]
                self._shared.update(var for var in used if var in seen or var.loops < loops)
                seen.update(used)
            else:
                self._shared.update(view.var for view, _ in section.step.uses if view.var.data is None)
                inner_loops = loops + 1 if isinstance(section.step.action, steps.While) else loops
                for block in section.blocks:
                    self._find_shared(block, inner_loops, seen)

    def __call__(self, *values: Any) -> list[Any]:
        state = self._run(self._sections, 0, dict(zip(self._arguments, values, strict=True)))
        return [state[var] for var in self._written]

    def _run(self, sections: list[_Section], loops: int, initial: _State) -> _State:
        """Trace the sections, which stand inside so many `loops`, and return the state after them."""
        state = dict(initial)
        for section in sections:
            if isinstance(section, _Segment):
                state |= self._run_segment(section, loops, state)
            elif isinstance(action := section.step.action, steps.Xla):
                outputs = action.function(*(_read(state, view) for view, _ in section.step.uses))
                targets = [view.var for view, written in section.step.uses if written]
                state |= {var: jnp.reshape(x, var.shape) for var, x in zip(targets, outputs, strict=True)}
            else:
                state |= self._run_control_flow(section, loops, state)
        return state

    def _run_segment(self, segment: _Segment, loops: int, state: _State) -> _State:
        """Trace a call of the segment's module, and return the values of the shared variables that it writes."""
        is_written = {var: written for var, written in self._variables(segment).items() if var in self._shared}
        operands = [var for var in is_written if var in state]
        outputs = [var for var in is_written if is_written[var]]
        values = self._run_module(segment.steps, Interface(operands, outputs), loops, [state[var] for var in operands])
        return dict(zip(outputs, values, strict=True))

    def _run_control_flow(self, cut: _Cut, loops: int, state: _State) -> _State:
        """Trace a While or a Switch, which carries the shared variables that it writes, and return the new state."""
        is_written = steps.variables(step for block in cut.step.blocks for step in block) | {self._token: True}
        carried = [var for var, written in is_written.items() if written and var in self._shared]
        is_loop = isinstance(cut.step.action, steps.While)
        condition = cut.step.uses[0].view

        def state_with(carry: list[Any]) -> _State:
            return state | dict(zip(carried, carry, strict=True))

        def run(block: list[_Section], carry: list[Any]) -> list[Any]:
            final = self._run(block, loops + 1 if is_loop else loops, state_with(carry))
            return [final[var] for var in carried]

        blocks = [functools.partial(run, block) for block in cut.blocks]
        initial = [_read(state, var.whole) for var in carried]
        if is_loop:
            # The test writes variables, which JAX's condition cannot, so it runs before the loop and after each body.
            test, body = blocks
            goes_on = lambda carry: _read(state_with(carry), condition)
            return state_with(lax.while_loop(goes_on, lambda carry: test(body(carry)), test(initial)))
        # True chooses the first block, and a negative index the last. lax.switch clamps an index that is too large.
        index = _read(state, condition)
        index = jnp.where(index, 0, 1) if condition.dtype == bool else jnp.where(index < 0, len(blocks), index)
        return state_with(lax.switch(index, blocks, initial))


def _read(state: _State, view: View) -> Any:
    """Return the value of a constant's view, or of a whole variable, which is zeros if nothing has written it yet."""
    if view.var.data is not None:
        return view.contents
    return state[view.var].reshape(view.shape) if view.var in state else jnp.zeros(view.shape, view.dtype)
