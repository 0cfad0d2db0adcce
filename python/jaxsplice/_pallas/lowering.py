"""The CPU's lowering rule for pallas_call: compiles the kernel, and emits a module that runs it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.interpreters import mlir

from .. import _call, _compat, _module
from .._callbacks.debug import debug_callback
from .._codegen import emit
from .._codegen.expr import Buffer
from .._errors import UnsupportedError
from .._once import once
from . import compiling, printing

switches: set[object] = set()  # while there is any, unmarked calls are compiled too


@once
def install() -> None:
    _compat.set_pallas_cpu_rule(_lower)


def _lower(jaxs_rule: Any, ctx: _compat.LoweringContext, *operands: Any, **params: Any) -> Sequence[Any]:
    mark = (params["metadata"] or {}).get(compiling.MARK)
    if params["interpret"] or (mark is None and not switches):
        return list(jaxs_rule(ctx, *operands, **params))
    if not all(_compat.is_static_shape(aval.shape) for aval in (*ctx.avals_in, *ctx.avals_out)):
        raise UnsupportedError("a Pallas kernel is compiled for fixed shapes, so it cannot take symbolic ones")
    kernel, source = compiling.translate(ctx.avals_in, params, give_scratch=False)
    if ctx.tokens_in.effects():
        ctx.set_tokens_out(ctx.tokens_in)
    read, written = kernel.read, kernel.written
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
    inputs = [_module.Buffer(aval.dtype, aval.shape) for aval in ctx.avals_in]
    outputs = [
        _module.Buffer(aval.dtype, aval.shape, alias=kernel.operands.index(b) if b in kernel.operands else None)
        for b, aval in zip(written, avals, strict=True)
    ]
    homes = {buffer: _module.constant(value) for buffer, value in kernel.constants.items()}
    homes |= dict(zip([*kernel.operands, *written], [*inputs, *outputs], strict=True))

    def flat(buffer: Buffer) -> _module.Slice:
        return _module.Slice(homes[buffer], not buffer.fixed, (emit.stored_dtype(buffer.dtype), (buffer.size,), 0))

    module = _module.Module(
        tuple(inputs), tuple(outputs), _module.Launch(image, name, 0, tuple(map(flat, [*read, *written])))
    )
    results = _call.emit(ctx.replace(avals_out=avals), name, module, operands)
    if kernel.log:
        show = mlir.lower_fun(lambda words: debug_callback(kernel.log.replay, words) or [])
        show(ctx.replace(avals_in=[log_aval], avals_out=[], tokens_in=mlir.TokenSet(), tokens_out=None), results[-1])
    return results[: len(ctx.avals_out)]
