"""The CPU's lowering rule for pallas_call: compiles the kernel, and emits a module that runs it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.interpreters import mlir

from .. import _call, _compat, _module
from .._callbacks.debug import debug_callback
from .._codegen import emit
from .._codegen.expr import OPEN_SIZE, Buffer
from . import compiling, printing
from .grid import Kernel


def lower(ctx: _compat.LoweringContext, *operands: Any, **params: Any) -> Sequence[Any]:
    kernel, source = compiling.translate(ctx.avals_in, params, give_scratch=False)
    if ctx.tokens_in.effects() and not kernel.log:
        ctx.set_tokens_out(ctx.tokens_in)
    written = kernel.written
    if not written:
        return []
    image, (name,) = compiling.compile_sources([source])

    # An input that the kernel writes is an extra aliased result, so that XLA gives it a copy to write.
    log_aval = _compat.Aval((2 * printing.WORDS,), np.dtype(np.int32))
    extra = written[len(kernel.results) :]
    avals = [
        *ctx.avals_out,
        *(ctx.avals_in[kernel.operands.index(b)] if b in kernel.operands else log_aval for b in extra),
    ]
    values = [*operands, *_compat.symbolic_values(ctx, list(kernel.symbols))]
    avals_in = [*ctx.avals_in, *[_compat.Aval((), np.dtype(np.int32))] * len(kernel.symbols)]
    module = _module_of(kernel, image, name, avals_in, avals)
    flat_in, flat_out = (list(map(_flattened, side)) for side in (avals_in, avals))
    values = [
        x if flat is aval else _compat.reshape(ctx, x, flat)
        for x, aval, flat in zip(values, avals_in, flat_in, strict=True)
    ]
    results = _call.emit(ctx.replace(avals_in=flat_in, avals_out=flat_out), name, module, values)
    results = [
        x if flat is aval else _compat.reshape(ctx, x, aval)
        for x, aval, flat in zip(results, avals, flat_out, strict=True)
    ]
    if kernel.log:
        ordered = bool(ctx.tokens_in.effects())
        show = mlir.lower_fun(lambda words: debug_callback(kernel.log.replay, words, ordered=ordered) or [])
        show(inner := ctx.replace(avals_in=[log_aval], avals_out=[]), results[-1])
        ctx.set_tokens_out(inner.tokens_out)
    return results[: len(ctx.avals_out)]


def _flattened(aval: Any) -> Any:
    """Only an array of fixed shape can be viewed as flat inside a module."""
    return aval if _compat.is_static_shape(aval.shape) else _compat.Aval((aval.size,), aval.dtype)


def _module_of(
    kernel: Kernel, image: _module.Image, name: str, avals_in: list[Any], avals_out: list[Any]
) -> _module.Module:
    operands, variables = [*kernel.operands, *kernel.symbols.values()], dict[Any, _module.Variable]()

    def home(aval: Any, alias: int | None = None) -> _module.Buffer:
        if _compat.is_static_shape(aval.shape):
            return _module.Buffer(aval.dtype, aval.shape, alias=alias)
        return _module.Buffer(
            aval.dtype, (variables.setdefault(aval.size, _module.Variable(len(variables))),), alias=alias
        )

    inputs = list(map(home, avals_in))
    outputs = [
        home(aval, operands.index(b) if b in operands else None)
        for b, aval in zip(kernel.written, avals_out, strict=True)
    ]
    homes = {buffer: _module.constant(value) for buffer, value in kernel.constants.items()}
    homes |= dict(zip([*operands, *kernel.written], [*inputs, *outputs], strict=True))

    def flat(buffer: Buffer) -> _module.Slice:
        part = None if buffer.size == OPEN_SIZE else (emit.stored_dtype(buffer.dtype), (buffer.size,), 0)
        return _module.Slice(homes[buffer], not buffer.fixed, part)

    launch = _module.Launch(image, name, 0, tuple(map(flat, [*kernel.read, *kernel.written])))
    return _module.Module(tuple(inputs), tuple(outputs), launch)
