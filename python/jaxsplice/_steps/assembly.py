"""Makes a module from native steps: each variable gets a place in an allocation, and each step becomes a thunk."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .. import _compat, _module
from .._compiler.emit.cuda import CudaSource
from .._compiler.emit.source import Source
from . import liveness, steps
from .memory import Var
from .steps import Block, Step, Use

# Returns the thunk for an action that calls code, given the slices that it works on.
Link = Callable[[steps.Action, tuple[_module.Slice, ...]], _module.Thunk]
# Gives the allocation that holds each variable, and the variable's offset there in bytes.
_Places = dict[Var, tuple[_module.Allocation, int]]


@dataclass(frozen=True)
class Interface:
    """The variables that a module takes and returns. A variable in both lists is updated in place.

    Any other variable is a constant or scratch.
    """

    operands: list[Var]
    outputs: list[Var]


def assemble(block: Block, interface: Interface, link: Link, loops: int = 0) -> _module.Module:
    """Return a module that runs the block, which stands inside so many `loops` of its program."""
    operand_indices = {var: i for i, var in enumerate(interface.operands)}
    operands = {var: _allocation(var) for var in operand_indices}
    outputs = {var: _allocation(var, alias=operand_indices.get(var)) for var in interface.outputs}
    places = _place_constants(block) | {var: (allocation, 0) for var, allocation in (operands | outputs).items()}
    scratch = {var for var in steps.variables(block) if var not in places}
    offsets, size = liveness.lay_out(block, scratch, loops)
    arena = _module.Allocation(np.dtype(np.uint8), (size,))
    places |= {var: (arena, offset) for var, offset in offsets.items()}
    root = _Assembler(places, link).block_thunk(block)
    return _module.Module(tuple(operands.values()), tuple(outputs.values()), root, (arena,) if size else ())


def _allocation(var: Var, alias: int | None = None) -> _module.Allocation:
    """Return the allocation of an operand or an output. A symbolic shape is left for the call to give."""
    is_static = _compat.is_static_shape(var.shape)
    return _module.Allocation(var.dtype, var.shape if is_static else (), batched=not is_static, alias=alias)


def callees(source: Source | CudaSource, link: Link) -> tuple[_module.Thunk, ...]:
    """Return the thunks that a routine calls, one for each callee of its source."""

    def thunk(callee: steps.Callee) -> _module.Thunk:
        passed = {var: (_module.Allocation(var.dtype, var.shape, passed=k), 0) for k, var in enumerate(callee.passed)}
        return _Assembler(_place_constants(callee.block) | passed, link).block_thunk(callee.block)

    return tuple(map(thunk, source.callees))


def _place_constants(block: Block) -> _Places:
    """Give each constant an allocation. Constants with the same bytes share one."""
    by_data: dict[bytes, _module.Allocation] = {}
    return {
        var: (by_data.setdefault(var.data, _module.Allocation(var.dtype, var.shape, data=var.data)), 0)
        for var in steps.variables(block)
        if var.data is not None
    }


class _Assembler:
    """Makes thunks of steps, once every variable has its place."""

    def __init__(self, places: _Places, link: Link) -> None:
        self._places = places
        self._link = link

    def _slice(self, use: Use) -> _module.Slice:
        allocation, start = self._places[use.view.var]
        part = None if allocation.batched else (use.view.dtype, use.view.shape, start + use.view.offset)
        return _module.Slice(allocation, written=use.written, part=part)

    def block_thunk(self, block: Block) -> _module.Thunk:
        thunks: list[_module.Thunk] = []
        # A thunk's deadline is the index of the first thunk that must wait for it. That is the next one, except for an
        # async region. A Wait has no thunk, and only sets its region's deadline.
        deadlines: list[int] = []
        start_indices: dict[steps.Start, int] = {}
        for step in block:
            if isinstance(step.action, steps.Wait):
                deadlines[start_indices[step.action.start]] = len(thunks)
                continue
            if isinstance(step.action, steps.Start):
                start_indices[step.action] = len(thunks)
            thunks.append(self._step_thunk(step))
            deadlines.append(len(thunks))
        if any(deadline != i + 1 for i, deadline in enumerate(deadlines)):
            return _module.Overlap(tuple(thunks), tuple(deadlines))
        return thunks[0] if len(thunks) == 1 else _module.Sequence(tuple(thunks))

    def _step_thunk(self, step: Step) -> _module.Thunk:
        slices = tuple(map(self._slice, step.uses))
        blocks = tuple(map(self.block_thunk, step.blocks))
        match step.action:
            case steps.Copy():
                return _module.Copy(*slices)
            case steps.Fill(element):
                return _module.Fill(slices[0], element)
            case steps.Switch():
                return _module.Switch(slices[0], blocks)
            case steps.While():
                return _module.While(slices[0], *blocks)
            case steps.Start():
                return blocks[0]
        return self._link(step.action, slices)
