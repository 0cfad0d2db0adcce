"""Runs a module on one device of a program that XLA spreads over several.

XLA honours a request for one device only from JAX's own callbacks, which it knows by name. So the choice
is written out: every device gets the whole operands, one runs the module, and a sum shares its results.
If that device simply failed, the others would wait for it in the sum until XLA ended the process. Its
message therefore goes round with the results, and all of them fail together. A module without results needs
no sum. Its message stays where it is, and on a CPU the devices meet to learn of it, as meeting.py describes.
"""

import dataclasses
import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from .. import _compat
from .._base.errors import UnsupportedError
from .._compat import Aval, Effect, LoweringContext
from .._module import Allocation, Module, Raise, Slice, Try
from . import meeting
from .lowering import emit
from .op import Op
from .primitive import bind

_MESSAGE = Aval((8192,), np.dtype(np.uint8))


@dataclass(frozen=True, eq=False, repr=False)
class ModuleOp(Op):
    """A module that is already built, for a lowering rule that is written in JAX."""

    name: str
    module: Module
    results: Sequence[Aval]
    side_effects: Collection[Effect] = ()
    on_every_device: bool = False

    @property
    def effects(self) -> set[Effect]:
        return _compat.with_unordered_twins(self.side_effects)

    def result_avals(self, avals: Sequence[Aval]) -> list[Aval]:
        return [Aval(aval.shape, aval.dtype) for aval in self.results]

    def lower(self, ctx: LoweringContext, operands: Sequence[Any]) -> Sequence[Any]:
        return emit(
            ctx, self.name, self.module, operands, effects=self.side_effects, on_every_device=self.on_every_device
        )

    def batch(self, operands: Sequence[Any], batched: Sequence[bool]) -> NoReturn:
        raise AssertionError("this op is made during lowering, after any vmap")


def emit_once(
    ctx: LoweringContext,
    name: str,
    module: Module,
    operands: Sequence[Any],
    effects: Collection[Effect],
    sharding: Any = None,
) -> Sequence[Any]:
    """Runs the module once, on the device of `sharding` or else the first; under shard_map, once per shard."""
    device = 0 if sharding is None else _compat.device_index(ctx, sharding)
    if _compat.automatic_devices(ctx) == 1:
        return emit(ctx, name, module, operands, effects=effects)
    if any(effect in effects for effect in _compat.ORDERED_EFFECTS) and _compat.in_shard_map(ctx):
        raise UnsupportedError(
            f"{name} is ordered, and XLA cannot order it inside a shard_map over only some mesh axes. "
            "Map over all of them"
        )
    mesh, axes = _compat.automatic_mesh(ctx)
    op = ModuleOp(name, module, ctx.avals_out, effects)
    on_every_device = not _compat.in_shard_map(ctx)
    if module.outputs or (on_every_device and meeting.is_possible(ctx)):
        message = Allocation(_MESSAGE.dtype, _MESSAGE.shape)
        root = Try(module.root, Slice(message, written=True))
        guarded = dataclasses.replace(module, outputs=(*module.outputs, message), root=root)
        op = ModuleOp(name, guarded, [*ctx.avals_out, _MESSAGE], effects)

    def on_each_device(chosen: Any, *arrays: Any) -> list[Any]:
        zeros = lambda: [jnp.zeros(aval.shape, aval.dtype) for aval in op.results]
        results = lax.cond(lax.axis_index(axes) == chosen, lambda: list(bind(op, *arrays)), zeros)
        if module.outputs:
            results = [_share(x, axes) for x in results]
        return list(bind(_raising(op, on_every_device), *results)) if results else []

    whole = PartitionSpec()
    function = jax.shard_map(
        on_each_device, mesh=mesh, in_specs=whole, out_specs=whole, axis_names=set(axes), check_vma=False
    )
    # The device is an operand because XLA miscompiles a region that takes nothing but a token.
    return _compat.lower_untyped(ctx, mesh, functools.partial(function, np.int32(device)), operands)


def _share(x: Any, axes: tuple[Any, ...]) -> Any:
    """All devices but one hold zeros. Summing bits keeps signed zeros and subnormals."""
    if jnp.iscomplexobj(x):
        return lax.complex(_share(x.real, axes), _share(x.imag, axes))
    if x.dtype == bool:
        return _share(x.astype(np.uint8), axes).astype(bool)
    bits = lax.bitcast_convert_type(x, np.dtype(f"u{x.dtype.itemsize}"))
    return lax.bitcast_convert_type(lax.psum(bits, axes), x.dtype)


def _raising(guarded: ModuleOp, on_every_device: bool) -> ModuleOp:
    """Takes the results of `guarded`, and fails with their message or passes the rest on."""
    operands = tuple(Allocation(buffer.dtype, buffer.dims) for buffer in guarded.module.outputs)
    outputs = tuple(dataclasses.replace(buffer, alias=i) for i, buffer in enumerate(operands[:-1]))
    module = Module(operands, outputs, Raise(Slice(operands[-1]), has_effect=bool(guarded.side_effects)))
    return ModuleOp(guarded.name, module, guarded.results[:-1], guarded.side_effects, on_every_device)
