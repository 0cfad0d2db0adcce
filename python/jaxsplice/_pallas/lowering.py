"""The lowering rule for pallas_call: compiles the kernel, and emits a module that runs it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.interpreters import mlir

from .. import _call, _compat, _compiler, _module, _toolchain
from .._callbacks.api import io_callback
from .._callbacks.debug import debug_callback
from .._callbacks.leaves import Leaf
from .._compiler.lowering.builder import Builder
from .._module.dtypes import carrier
from . import printing
from .arrays import Arrays
from .grid import lower_grid, written_refs


class _Kernel:
    """A pallas_call as a program of the compiler's."""

    def __init__(self, avals: Sequence[Any], params: dict[str, Any], platform: str) -> None:
        b = Builder(params["jaxpr"].debug_info.func_src_info.rpartition(" at ")[2], platform=platform)
        self.log = printing.Log(b)
        b.on_debug = self.log.append
        self.log.clear()
        arrays = Arrays(b, avals, params, written_refs(params))
        lower_grid(b, arrays, params, self.log.buffer)
        self.symbols = arrays.symbols
        self.operands = [array.buffer for array in (*arrays.bounds, *arrays.inputs)]
        self.results = [array.buffer for array in arrays.outputs]
        self.read = [buffer for buffer in (*self.operands, *self.symbols.values()) if buffer.fixed]
        changed = [buffer for buffer in self.operands if not buffer.fixed and buffer not in self.results]
        self.written = [*self.results, *changed, *([self.log.buffer] if self.log else [])]
        self.program = _compiler.Program(_compat.kernel_name(params), b.body, self.read, self.written)


class _Layout:
    """The buffers of a kernel's module, and the slices of them that its code reads and writes."""

    def __init__(self, kernel: _Kernel, avals_in: list[Any], avals_out: list[Any]) -> None:
        operands = [*kernel.operands, *kernel.symbols.values()]

        def home(aval: Any, alias: int | None = None) -> _module.Buffer:
            is_static = _compat.is_static_shape(aval.shape)
            return _module.Buffer(aval.dtype, aval.shape if is_static else (), batched=not is_static, alias=alias)

        self.inputs = tuple(map(home, avals_in))
        self.outputs = tuple(
            home(aval, operands.index(b) if b in operands else None)
            for b, aval in zip(kernel.written, avals_out, strict=True)
        )
        homes = dict(zip([*operands, *kernel.written], [*self.inputs, *self.outputs], strict=True))
        self.read = [_module.Slice(homes[x]) for x in kernel.read]
        self.written = [_module.Slice(homes[x], True) for x in kernel.written]


def lower(ctx: _compat.LoweringContext, *operands: Any, **params: Any) -> Sequence[Any]:
    kernel = _Kernel(ctx.avals_in, params, platform := _compat.platform_of(ctx))
    if ctx.tokens_in.effects() and not kernel.log:
        ctx.set_tokens_out(ctx.tokens_in)
    written = kernel.written
    if not written:
        return []
    if params["debug"]:
        print(f"The kernel {kernel.program.name}:\n{params['jaxpr']}\n\nIts grid mapping:\n{params['grid_mapping']}\n")

    # An input that the kernel writes is an extra aliased result, so that XLA gives it a copy to write.
    log_aval = _compat.Aval((2 * printing.WORDS,), np.dtype(np.int32))
    extra = written[len(kernel.results) :]
    avals = [
        *ctx.avals_out,
        *(ctx.avals_in[kernel.operands.index(b)] if b in kernel.operands else log_aval for b in extra),
    ]
    values = [*operands, *_compat.symbolic_values(ctx, list(kernel.symbols))]
    avals_in = [*ctx.avals_in, *[_compat.Aval((), np.dtype(np.int32))] * len(kernel.symbols)]
    held_in, held_out = ([aval.update(dtype=carrier(aval.dtype)) for aval in side] for side in (avals_in, avals))
    layout = _Layout(kernel, held_in, held_out)
    values = [
        _recast(ctx, x, a, b, Leaf(a.dtype).to_carrier) for x, a, b in zip(values, avals_in, held_in, strict=True)
    ]
    emit = _emit_for_cpu if platform == "cpu" else _emit_for_gpu
    results = emit(ctx.replace(avals_in=held_in, avals_out=held_out), kernel.program, layout, values, params["debug"])
    results = [
        _recast(ctx, x, a, b, Leaf(b.dtype).from_carrier) for x, a, b in zip(results, held_out, avals, strict=True)
    ]
    if kernel.log:
        ordered = bool(ctx.tokens_in.effects())
        if platform == "cuda" and not ordered:  # a GPU would not wait for it, and JAX knows of no effect to wait for
            show = mlir.lower_fun(lambda words: io_callback(kernel.log.replay, None, words) or [])
        else:
            show = mlir.lower_fun(lambda words: debug_callback(kernel.log.replay, words, ordered=ordered) or [])
        show(inner := ctx.replace(avals_in=[log_aval], avals_out=[]), results[-1])
        ctx.set_tokens_out(inner.tokens_out)
    return results[: len(ctx.avals_out)]


def _recast(ctx: _compat.LoweringContext, value: Any, old: Any, new: Any, function: Callable[[Any], Any]) -> Any:
    """XLA packs numbers of under eight bits, and generated code does not."""
    if old.dtype == new.dtype:
        return value
    inner = ctx.replace(avals_in=[old], avals_out=[new], tokens_out=None)
    return mlir.lower_fun(function, multiple_results=False)(inner, value)[0]


def _emit_for_cpu(
    ctx: _compat.LoweringContext, program: _compiler.Program, layout: _Layout, values: list[Any], debug: bool
) -> list[Any]:
    source = _compiler.compile_program(program, _compiler.target_for(_toolchain.host_target()), debug=debug)
    image, (name,) = _compiler.build_image([source])
    constants = [_module.Slice(_module.constant(np.frombuffer(source.constants, np.uint8)))] if source.constants else []
    routine = _module.Routine(image, name, (*layout.read, *constants, *layout.written))
    return _call.emit(ctx, name, _module.Module(layout.inputs, layout.outputs, routine), values)


def _emit_for_gpu(
    ctx: _compat.LoweringContext, program: _compiler.Program, layout: _Layout, values: list[Any], debug: bool
) -> list[Any]:
    """XLA holds the constants, as one more operand, and the scratch."""
    source, byte = _compiler.compile_for_gpu(program, debug=debug), np.dtype(np.uint8)
    constants, scratch = (
        (_module.Buffer(byte, (size,)),) if size else () for size in (len(source.constants), source.given_bytes)
    )
    if constants:
        values = [*values, mlir.ir_constant(np.frombuffer(source.constants, byte))]
        ctx = ctx.replace(avals_in=[*ctx.avals_in, _compat.Aval((len(source.constants),), byte)])
    slices = [*layout.read, *map(_module.Slice, constants), *layout.written, *(_module.Slice(x, True) for x in scratch)]
    root = _compiler.launch_thunks(source, slices, is_portable=_compat.is_exporting(ctx))
    return _call.emit(
        ctx, source.name, _module.Module((*layout.inputs, *constants), layout.outputs, root, scratch), values
    )
