"""What a lowering rule can ask of its context."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
from jax._src import config
from jax._src.interpreters import mlir as private_mlir
from jax.extend.mlir import lower_with_sharding_in_types
from jax.extend.source_info_util import NameStack
from jax.interpreters import mlir

from .avals import Aval, physical

LoweringContext: TypeAlias = Any  # mlir.LoweringRuleContext, whose avals are typed too loosely to use
constrain_to_type: Callable[..., Any] = lower_with_sharding_in_types


def broadcast_in_dim(ctx: LoweringContext, value: Any, aval: Aval, broadcast_dimensions: Sequence[int]) -> Any:
    return private_mlir.broadcast_in_dim(ctx, value, aval, broadcast_dimensions=broadcast_dimensions)


def reshape(ctx: LoweringContext, value: Any, aval: Aval) -> Any:
    return private_mlir.reshape(ctx, value, aval)


def ffi_call(
    ctx: LoweringContext, target: str, operands: Sequence[Any], attributes: dict[str, Any], **options: Any
) -> Any:
    return jax.ffi.build_ffi_lowering_function(target, **options)(ctx, *operands, **attributes)


def automatic_mesh(ctx: LoweringContext) -> tuple[Any, tuple[Any, ...]]:
    """A mesh of the program's devices, and those of its axes over which XLA may spread an operation."""
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        axes = tuple(name for name in context.mesh.axis_names if name not in context.manual_axes)
        return jax.sharding.get_abstract_mesh(), axes
    size, current = getattr(context, "num_devices", 1), jax.sharding.get_abstract_mesh()
    if not current.empty and current.size == size:
        return current, tuple(current.axis_names)
    return jax.sharding.AbstractMesh((size,), ("devices",), (jax.sharding.AxisType.Auto,)), ("devices",)


def automatic_devices(ctx: LoweringContext) -> int:
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):
        return math.prod(size for name, size in context.mesh.shape.items() if name not in context.manual_axes)
    return int(getattr(context, "num_devices", 1))


def platform_of(ctx: LoweringContext) -> str:
    """In a rule that is for one."""
    (platform,) = ctx.platforms or ctx.module_context.platforms
    return str(platform)


def default_platform() -> str:
    """As lowering names it."""
    return jax.default_backend().replace("gpu", "cuda")


def in_shard_map(ctx: LoweringContext) -> bool:
    return isinstance(ctx.module_context.axis_context, mlir.SPMDAxisContext)


def on_several_devices(ctx: LoweringContext) -> bool:
    return in_shard_map(ctx) or automatic_devices(ctx) > 1


def device_index(ctx: LoweringContext, sharding: Any) -> int:
    """The place of a sharding's one device among the program's."""
    if in_shard_map(ctx) or len(sharding.device_set) != 1:
        raise NotImplementedError("a callback's sharding= must name a single device, and cannot be used in shard_map")
    (device,), devices = sharding.device_set, ctx.module_context.axis_context.device_assignment
    if device not in devices:
        raise ValueError(f"a callback's sharding= names {device}, which is not in the device assignment {devices}")
    return int(devices.index(device))


def lower_untyped(ctx: LoweringContext, on: Any, function: Callable[..., Any], operands: Sequence[Any]) -> list[Any]:
    """Lowers a JAX function under the mesh `on`, with its arrays' physical types stripped of sharding."""
    with jax.sharding.use_abstract_mesh(on), config._check_vma(False):
        sides = (map(physical, avals) for avals in (ctx.avals_in, ctx.avals_out))
        avals_in, avals_out = ([Aval(aval.shape, aval.dtype) for aval in side] for side in sides)
        inner = ctx.replace(avals_in=avals_in, avals_out=avals_out, jaxpr_eqn_ctx=None)
        results = mlir.lower_fun(function)(inner, *operands)
    if inner.tokens_out is not None:
        ctx.set_tokens_out(inner.tokens_out)
    return [constrain_to_type(ctx, result, aval) for result, aval in zip(results, ctx.avals_out, strict=True)]


def source_location(ctx: LoweringContext) -> Any:
    return private_mlir.source_info_to_location(ctx.module_context, None, NameStack(), ctx.traceback)


def notes(ctx: LoweringContext, topic: str) -> set[Any]:
    """A set that lasts for the lowering of one program."""
    found: set[Any] = ctx.module_context.cached_primitive_lowerings.setdefault(("jaxsplice", topic), set())
    return found


def is_exporting(ctx: LoweringContext) -> bool:
    return bool(ctx.module_context.lowering_parameters.for_export)
