"""A traced program as a JAX operation."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax import lax

from .. import _call, _compat, _compiler, _kernels, _module, _toolchain
from .._callbacks import references
from .._compat import Aval, Effect, LoweringContext
from .._errors import UnsupportedError
from . import assembly, cutting, gpu, handlers, splicing, steps
from .memory import Var
from .steps import Block


@dataclass(frozen=True, eq=False)
class Program:
    arguments: Sequence[Var]
    written: Sequence[Var]  # of the arguments
    steps: Block
    _spliced: dict[str, Block] = field(default_factory=dict)

    def spliced(self, platform: str) -> Block:
        if platform not in self._spliced:
            target = _compiler.target_for(_toolchain.host_target()) if platform == "cpu" else None
            block = splicing.splice(self.steps, target)
            self._spliced[platform] = block if platform == "cpu" else gpu.adapt(block)
        return self._spliced[platform]

    @functools.cached_property
    def effects(self) -> set[Effect]:
        actions = [step.action for step in steps.walk(self.steps)]
        inner = {effect for action in actions if isinstance(action, steps.Jax) for effect in action.effects}
        return inner | {_compat.IO_EFFECTS[False] for action in actions if isinstance(action, steps.Callback)}


@dataclass(frozen=True, eq=False, repr=False)
class ProgramOp(_call.Op):
    """Takes the values of the arguments, and returns those of the written ones."""

    name: str
    program: Program
    results: Sequence[Aval]

    @property
    def effects(self) -> set[Effect]:
        return self.program.effects

    def result_avals(self, avals: Sequence[Aval]) -> Sequence[Aval]:
        return self.results

    def batch(self, operands: Sequence[Any], batched: Sequence[bool]) -> Sequence[Any]:
        pairs = list(zip(operands, batched, strict=True))
        step = lambda row: _call.bind(self, *(row[i] if mapped else x for i, (x, mapped) in enumerate(pairs)))
        return list(lax.map(step, [x if mapped else None for x, mapped in pairs]))

    def lower(self, ctx: LoweringContext, operands: Sequence[Any]) -> Sequence[Any]:
        block = self.program.spliced(platform := _compat.platform_of(ctx))
        block, lifted = gpu.lift_constants(block) if platform == "cuda" else (block, {})
        constants = [np.frombuffer(data, var.dtype).reshape(var.shape) for var, data in lifted.items()]
        link = _Linker(ctx, block)

        def run_module(part: Block, interface: assembly.Interface, loops: int, values: list[Any]) -> Sequence[Any]:
            module = assembly.assemble(part, interface, link, loops)
            avals = [Aval(var.shape, var.dtype) for var in interface.outputs]
            effect = _compat.IO_EFFECTS[False] if module.has_effect else None
            return _call.bind(_SegmentOp(self.name, module, avals, effect), *values) if avals or effect else []

        joined = cutting.Joined(block, [*lifted, *self.program.arguments], self.program.written, run_module)
        return _compat.lower_untyped(
            ctx, jax.sharding.get_abstract_mesh(), functools.partial(joined, *constants), operands
        )


@dataclass(frozen=True, eq=False, repr=False)
class _SegmentOp(_call.ModuleOp):
    def lower(self, ctx: LoweringContext, operands: Sequence[Any]) -> Sequence[Any]:
        if self.effect is None:
            return super().lower(ctx, operands)
        return _call.emit_once(ctx, self.name, self.module, operands, self.effect)


def generated_sources(block: Block) -> list[Any]:
    return list(dict.fromkeys(s.action.source for s in steps.walk(block) if isinstance(s.action, steps.Generated)))


class _Linker:
    """Ties steps to code in this process. All of a program's generated kernels are compiled together."""

    def __init__(self, ctx: LoweringContext, block: Block) -> None:
        self._ctx, self._on_gpu = ctx, _compat.platform_of(ctx) == "cuda"
        if sources := generated_sources(block):
            self._image, names = _compiler.build_image(sources)
            self._names = dict(zip(sources, names, strict=True))

    def __call__(self, action: steps.Action, slices: tuple[_module.Slice, ...]) -> _module.Thunk:
        match action:
            case steps.Launch(image, name, overload, runs_on_gpu):
                if self._on_gpu and not runs_on_gpu:
                    raise _kernels.cpu_only(name)
                return _module.Launch(image, name, overload, slices)
            case steps.Generated(source):
                return _module.Launch(self._image, self._names[source], 0, slices)
            case steps.Callback(name, fn, convention):
                return _module.Call(references.reference(self._ctx, name, fn, convention, True), slices)
            case steps.Handler(name, attributes):
                if not _compat.is_exporting(self._ctx):
                    handlers.find(name)
                return _module.Call(_module.Callback(_module.CallbackKind.HANDLER, name, attributes), slices)
        assert isinstance(action, steps.Ptx)
        if self._on_gpu:
            return gpu.ptx_thunk(action, slices)
        raise UnsupportedError(
            f"ptx_kernel {action.name} runs only on a CUDA GPU, but is being compiled for the CPU. Put the arrays on "
            "a GPU, or use thunks.kernel with a C++ kernel"
        )
