"""Ties steps to code in this process, and runs a block of them as one module."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .. import _call, _compat, _module
from .._base.errors import UnsupportedError
from .._callbacks import streaming
from .._compat import Aval, LoweringContext
from .._compiler import tuning
from .._compiler.emit.cuda import CudaSource
from .._compiler.emit.source import Source
from . import assembly, gpu, handlers, steps
from .cuda import launch_thunks
from .images import build_image
from .memory import Var
from .steps import Block


def generated_sources(block: Block) -> list[Source]:
    """Return each distinct C++ source that the block runs, directly or through a callee."""
    sources = (action.source for action in steps.actions(block) if isinstance(action, steps.Generated))
    return list(dict.fromkeys(source for source in sources if isinstance(source, Source)))


class Code:
    """The generated code of some steps. All of it is compiled together, when any is first needed."""

    def __init__(self, block: Block) -> None:
        self._block = block

    @functools.cached_property
    def built(self) -> tuple[_module.Image, dict[Source, str]]:
        """Return the image, and the name of each source's routine in it."""
        sources = generated_sources(self._block)
        image, names = build_image(sources)
        return image, dict(zip(sources, names, strict=True))


class Linker:
    """The `assembly.Link` for one lowering by JAX. It returns the thunk for an action that calls code."""

    def __init__(self, ctx: LoweringContext, code: Code) -> None:
        self._ctx = ctx
        self._code = code
        self.on_gpu = _compat.platform_of(ctx) == "cuda"

    def __call__(self, action: steps.Action, slices: tuple[_module.Slice, ...]) -> _module.Thunk:
        match action:
            case steps.Launch(op):
                return op.launch(self._ctx, slices)
            case steps.Generated(Source() as source):
                image, names = self._code.built
                return _module.Routine(image, names[source], slices, assembly.callees(source, self))
            case steps.Generated(CudaSource() as kernels):
                return launch_thunks(kernels, slices, is_portable=_compat.is_exporting(self._ctx))
            case steps.Callback(_, reference):
                return _module.Call(reference(self._ctx), slices)
            case steps.Handler(name, attributes, effects):
                # A missing handler is reported now, unless the module is meant for another process.
                if not _compat.is_exporting(self._ctx):
                    handlers.find(name)
                callback = _module.Callback(_module.CallbackKind.HANDLER, name, attributes, bool(effects))
                return _module.Call(callback, slices)
        assert isinstance(action, steps.Ptx)
        if self.on_gpu:
            return gpu.ptx_thunk(action, slices)
        raise UnsupportedError(
            f"ptx_kernel {action.name} runs only on a CUDA GPU, but is being compiled for the CPU. Put the arrays on "
            "a GPU, or use thunks.kernel with a C++ kernel"
        )


@dataclass(frozen=True, eq=False, repr=False)
class _SegmentOp(_call.ModuleOp):
    """Runs the module of a block. A module with effects runs once, and not once on each device."""

    def lower(self, ctx: LoweringContext, operands: Sequence[Any]) -> Sequence[Any]:
        if not self.side_effects:
            return super().lower(ctx, operands)
        return _call.emit_once(ctx, self.name, self.module, operands, self.side_effects)


def run_block(
    name: str, link: Linker, block: Block, interface: assembly.Interface, loops: int, values: Sequence[Any]
) -> Sequence[Any]:
    """Trace a call of one module that runs a block of native steps, which stands inside so many `loops`.

    This is for a lowering rule that is written in JAX. It takes the JAX `values` of the interface's operands, and
    returns those of its outputs.
    """
    # A module's own constants are in the host's memory, which a GPU cannot read.
    block, extra_operands = steps.lift_constants(block, larger_than=-1 if link.on_gpu else tuning.MODULE_CONSTANT_BYTES)
    if any(isinstance(action, steps.Callback) and action.waits for action in steps.actions(block)):
        # This unused operand keeps XLA from running the module on the calling thread, which it may have to wait for.
        ballast = streaming.ballast()
        extra_operands[Var(ballast.shape, ballast.dtype)] = ballast
    extended = assembly.Interface([*interface.operands, *extra_operands], interface.outputs)
    module = assembly.assemble(block, extended, link, loops)
    avals = [Aval(var.shape, var.dtype) for var in interface.outputs]
    effects = steps.effects(block)
    if not avals and not effects:
        return []
    return _call.bind(_SegmentOp(name, module, avals, effects), *values, *extra_operands.values())
