"""Puts a module into a program, as one custom call."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
from jax.interpreters import mlir

from .. import _compat, _module
from .._compat import Aval, Effect, LoweringContext, ir
from . import meeting, poison
from .registration import GRAPH_SUFFIX, SHARDED_TARGET, TARGET, register
from .sharding import COORDINATES_PLACE, Partitioning

_emitted: contextvars.ContextVar[list[_module.Module] | None] = contextvars.ContextVar("emitted", default=None)


@contextlib.contextmanager
def recording() -> Iterator[list[_module.Module]]:
    """The modules that are emitted meanwhile."""
    modules: list[_module.Module] = []
    token = _emitted.set(modules)
    try:
        yield modules
    finally:
        _emitted.reset(token)


def emit(
    ctx: LoweringContext,
    name: str,
    module: _module.Module,
    operands: Sequence[Any],
    *,
    effects: Collection[Effect] = (),
    partitioning: Partitioning | None = None,
    on_every_device: bool = False,
) -> list[Any]:
    """Returns the values of `module.outputs`.

    The call is split over batch axes as `partitioning` says, or else repeated on every device.
    `on_every_device` promises that all devices make the call equally often, even though it is in a shard_map.
    """
    register(platform := _compat.platform_of(ctx))
    coordinates = partitioning.coordinates if partitioning else None
    # The host may have to read the coordinates, which it cannot do in a CUDA graph.
    is_capturable = module.is_capturable and not coordinates and all(aval.size != 0 for aval in ctx.avals_out)
    suffix = GRAPH_SUFFIX if platform == "cuda" and is_capturable else ""
    module = poison.apply(module)
    if (emitted := _emitted.get()) is not None:
        emitted.append(module)
    ordered_by = [effect for effect in _compat.ORDERED_EFFECTS if effect in effects]
    if ordered_by and not all(_compat.is_static_shape(aval.shape) for aval in ctx.avals_out):
        return _emit_between_tokens(ctx, name, module, operands, ordered_by)
    avals: dict[_module.Allocation, Any] = dict(zip(module.outputs, ctx.avals_out, strict=True))
    avals.update({buffer: Aval(buffer.dims, buffer.dtype) for buffer in module.scratch})
    avals_out = [avals[buffer] for buffer in module.results]
    tokens = [ctx.tokens_in.get(effect) for effect in ordered_by]
    token_avals = [_compat.abstract_token] * len(tokens)
    inputs, avals_in = [*tokens, *operands], [*token_avals, *ctx.avals_in]
    places = list(range(len(tokens), len(inputs)))  # of the module's operands among the call's
    attributes = {
        "module": _module.write(module),
        "num_aliased_outputs": np.int64(len(module.aliased)),
        "num_scratch": np.int64(len(module.scratch)),
        **meeting.attributes(ctx, module, on_every_device),
    }
    with _location(ctx, name):
        if coordinates:
            place = len(tokens) + COORDINATES_PLACE
            inputs.insert(place, coordinates.emit())
            avals_in.insert(place, coordinates.aval)
            places = [i for i in range(len(tokens), len(inputs)) if i != place]
            attributes |= coordinates.attributes
        call = _compat.ffi_call(
            ctx.replace(avals_in=avals_in, avals_out=[*token_avals, *avals_out]),
            (SHARDED_TARGET if partitioning else TARGET) + suffix,
            inputs,
            attributes,
            has_side_effect=module.has_effect,
            operand_output_aliases={
                places[buffer.alias]: i + len(tokens)
                for i, buffer in enumerate(module.results)
                if buffer.alias is not None
            },
            extra_attributes=partitioning.attributes if partitioning else None,
        )
    if ordered_by:
        ctx.set_tokens_out(
            ctx.tokens_in.update_tokens(mlir.TokenSet(dict(zip(ordered_by, call.results, strict=False))))
        )
    values = dict(zip(module.results, list(call.results)[len(tokens) :], strict=True))
    return [_compat.constrain_to_type(ctx, values[buffer], avals[buffer]) for buffer in module.outputs]


def _emit_between_tokens(
    ctx: LoweringContext, name: str, module: _module.Module, operands: Sequence[Any], effects: Collection[Effect]
) -> list[Any]:
    """A call cannot return both a token and a symbolic shape. So two empty calls take the token, and a byte that
    passes through all three keeps them in order."""
    byte, aval = _module.Allocation(np.dtype(np.uint8), (1,)), Aval((1,), np.dtype(np.uint8))
    first = ctx.replace(avals_in=[], avals_out=[aval])
    baton = emit(
        first,
        name,
        _module.Module((), (byte,), _module.Fill(_module.Slice(byte, written=True), b"\0")),
        [],
        effects=effects,
    )
    passed = dataclasses.replace(byte, alias=len(operands))
    module = dataclasses.replace(module, operands=(*module.operands, byte), outputs=(*module.outputs, passed))
    middle = ctx.replace(avals_in=[*ctx.avals_in, aval], avals_out=[*ctx.avals_out, aval])
    *results, returned = emit(middle, name, module, [*operands, *baton])
    last = ctx.replace(avals_in=[aval], avals_out=[], tokens_in=first.tokens_out)
    emit(
        last,
        name,
        _module.Module((byte,), (), _module.Raise(_module.Slice(byte), has_effect=True)),
        [returned],
        effects=effects,
    )
    ctx.set_tokens_out(last.tokens_out)
    return results


def _location(ctx: LoweringContext, name: str) -> Any:
    """As JAX marks a primitive of this name. XLA names the instruction after it, and the profiler shows that."""
    path = ir.Location.name(str(ctx.name_stack.extend(name)), childLoc=_compat.source_location(ctx))
    return ir.Location.name(f"{name}:", childLoc=path)


def find_modules(program: Any) -> list[tuple[bytes, str]]:
    """Each module in a StableHLO program, with the types of its call's operands."""
    found = []

    def visit(op: Any) -> Any:
        if op.name == "stablehlo.custom_call" and op.attributes["call_target_name"].value.startswith(TARGET):
            operands = ", ".join(str(operand.type).removeprefix("tensor<").removesuffix(">") for operand in op.operands)
            found.append((op.attributes["mhlo.backend_config"]["module"].value_bytes, operands))
        return ir.WalkResult.ADVANCE

    program.operation.walk(visit)
    return found
