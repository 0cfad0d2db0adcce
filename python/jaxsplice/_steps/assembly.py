"""Makes a module of steps that are all native."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from .. import _compat, _module
from .._compiler.emit.cuda import CudaSource
from .._compiler.emit.source import Source
from . import liveness, steps
from .memory import Var
from .steps import Block, Step, Use

Link = Callable[[steps.Action, tuple[_module.Slice, ...]], _module.Thunk]


@dataclass(frozen=True)
class Interface:
    """A variable in both lists is updated in place. One in neither is scratch."""

    operands: list[Var]
    outputs: list[Var]


def assemble(block: Block, interface: Interface, link: Link, loops: int = 0) -> _module.Module:
    """`link` makes the thunks of the steps that call code."""
    places = {var: i for i, var in enumerate(interface.operands)}
    operands = {var: _buffer(var) for var in places}
    outputs = {var: _buffer(var, places.get(var)) for var in interface.outputs}
    homes = {var: (buffer, 0) for var, buffer in (operands | outputs).items()}
    homes = _constants(block) | homes
    scratch = {var for var in steps.variables(block) if var not in homes}
    offsets, size = liveness.lay_out(block, scratch, loops)
    arena = _module.Allocation(np.dtype(np.uint8), (size,))
    homes |= {var: (arena, offset) for var, offset in offsets.items()}
    root = _Assembler(homes, link).block(block)
    return _module.Module(tuple(operands.values()), tuple(outputs.values()), root, (arena,) * bool(size))


def _buffer(var: Var, alias: int | None = None) -> _module.Allocation:
    """A symbolic shape is left for the call to give."""
    is_static = _compat.is_static_shape(var.shape)
    return _module.Allocation(var.dtype, var.shape if is_static else (), batched=not is_static, alias=alias)


def callees(source: Source | CudaSource, link: Link) -> tuple[_module.Thunk, ...]:
    """The children of a routine."""

    def thunk(callee: steps.Callee) -> _module.Thunk:
        homes = {var: (_module.Allocation(var.dtype, var.shape, passed=k), 0) for k, var in enumerate(callee.passed)}
        return _Assembler(_constants(callee.block) | homes, link).block(callee.block)

    return tuple(map(thunk, source.callees))


def _constants(block: Block) -> dict[Var, tuple[_module.Allocation, int]]:
    found: dict[bytes, _module.Allocation] = {}
    return {
        var: (found.setdefault(var.data, _module.Allocation(var.dtype, var.shape, data=var.data)), 0)
        for var in steps.variables(block)
        if var.data is not None
    }


class _Assembler:
    def __init__(self, homes: Mapping[Var, tuple[_module.Allocation, int]], link: Link) -> None:
        self._homes, self._link = homes, link

    def _slice(self, use: Use) -> _module.Slice:
        buffer, start = self._homes[use.view.var]
        part = None if buffer.batched else (use.view.dtype, use.view.shape, start + use.view.offset)
        return _module.Slice(buffer, use.written, part)

    def block(self, block: Block) -> _module.Thunk:
        thunks: list[_module.Thunk] = []
        deadlines: list[int] = []
        started: dict[steps.Start, int] = {}
        for step in block:
            if isinstance(step.action, steps.Wait):
                deadlines[started[step.action.start]] = len(thunks)
                continue
            if isinstance(step.action, steps.Start):
                started[step.action] = len(thunks)
            thunks.append(self._thunk(step))
            deadlines.append(len(thunks))
        if any(deadline != i + 1 for i, deadline in enumerate(deadlines)):
            return _module.Overlap(tuple(thunks), tuple(deadlines))
        return thunks[0] if len(thunks) == 1 else _module.Sequence(tuple(thunks))

    def _thunk(self, step: Step) -> _module.Thunk:
        slices, blocks = tuple(map(self._slice, step.uses)), tuple(map(self.block, step.blocks))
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
