"""The operation behind callbacks whose results are declared."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .. import _call, _compat, _module
from .._base.errors import UnsupportedError
from .._call import poison
from .._compat import Aval, Effect, LoweringContext
from .._module import Allocation, Slice
from . import eager, ordering, references
from .convention import Convention

VMAP_METHODS = ("sequential", "sequential_unrolled", "expand_dims", "broadcast_all", "legacy_vectorized")


class Identity:
    """Compares by identity, so that a callable need not be hashable, and its == is never trusted."""

    def __init__(self, value: Callable[..., Any]) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value


@dataclass(frozen=True, repr=False)
class CallbackOp(_call.Op):
    name: str
    fn: Identity
    convention: Convention
    result_shapes: tuple[tuple[Any, ...], ...]
    vmap_method: str | None = None
    sharding: Any = None
    side_effect: Effect | None = None
    aliases: tuple[tuple[int, int], ...] = ()  # (operand, result)

    def __post_init__(self) -> None:
        if self.side_effect is not None:
            ordering.install()

    @property
    def effect(self) -> Effect | None:
        return self.side_effect

    @property
    def needs_devices(self) -> bool:
        return self.sharding is not None

    def result_avals(self, avals: Sequence[Aval]) -> list[Aval]:
        leaves = self.convention.result_leaves
        return [
            _compat.result_aval(shape, leaf.carrier_dtype, avals)
            for shape, leaf in zip(self.result_shapes, leaves, strict=True)
        ]

    def reference(self, ctx: LoweringContext) -> _module.Callback:
        return references.reference(ctx, self.name, self.fn.value, self.convention, self.effect is not None)

    def lower(self, ctx: LoweringContext, operands: Sequence[Any]) -> Sequence[Any]:
        callback = self.reference(ctx)
        if _compat.platform_of(ctx) == "cuda":
            # Nothing could make JAX's own ordered callbacks wait for an ordered one of ours.
            detached = self.observes and self.effect not in _compat.ORDERED_EFFECTS and ordering.install()
            callback = dataclasses.replace(callback, detached=detached, on_device=self.convention.style == "buffer")
        module = call_module(callback, ctx.avals_in, ctx.avals_out, self.aliases)
        if self.convention.style == "buffer":
            module = poison.zeroed(module)
        return _call.emit_once(ctx, self.name, module, operands, self.effects, self.sharding)

    def batch(self, operands: Sequence[Any], batched: Sequence[bool]) -> Sequence[Any]:
        if self.effect is _compat.IO_EFFECTS[True]:
            raise ValueError(f"Cannot `vmap` ordered IO callback {self.name}. Use jax.lax.map, or ordered=False")
        if self.vmap_method is None:
            raise UnsupportedError(
                f"vmap over the callback {self.name} needs vmap_method= to be one of "
                f"{', '.join(map(repr, VMAP_METHODS))}; or use jaxsplice.host_op"
            )
        pairs = list(zip(operands, batched, strict=True))
        if self.vmap_method.startswith("sequential"):

            def step(_: None, row: list[Any]) -> tuple[None, Sequence[Any]]:
                return None, _call.bind(self, *(row[i] if mapped else x for i, (x, mapped) in enumerate(pairs)))

            rows = [x if mapped else None for x, mapped in pairs]
            return lax.scan(step, None, rows, unroll=self.vmap_method == "sequential_unrolled")[1]
        size = next(jnp.shape(x)[0] for x, mapped in pairs if mapped)
        leading = {"expand_dims": (1,), "broadcast_all": (size,), "legacy_vectorized": ()}[self.vmap_method]
        op = dataclasses.replace(self, result_shapes=tuple((size, *shape) for shape in self.result_shapes))
        extents = [(size,) if i in dict(self.aliases) else leading for i in range(len(pairs))]
        return _call.bind(op, *(x if mapped else lax.broadcast(x, extents[i]) for i, (x, mapped) in enumerate(pairs)))

    def run_eagerly(self, operands: Sequence[Any]) -> Sequence[Any]:
        if self.sharding is None and self.convention.style != "buffer" and eager.is_on_one_device(operands):
            return eager.call_directly(self, operands)
        return eager.call_compiled(self, operands)


def call_module(
    callback: _module.Callback,
    avals_in: Sequence[Aval],
    avals_out: Sequence[Aval],
    aliases: Sequence[tuple[int, int]] = (),
) -> _module.Module:
    """A module that passes all of its arrays to one host function."""
    variables: dict[Any, _module.Variable] = {}

    def dim(size: Any) -> _module.Dim:
        if jax.export.is_symbolic_dim(size):
            return variables.setdefault(size, _module.Variable(len(variables)))
        return int(size)

    operands = tuple(Allocation(aval.dtype, tuple(map(dim, aval.shape))) for aval in avals_in)
    sources = {result: operand for operand, result in aliases}
    outputs = tuple(
        Allocation(aval.dtype, tuple(map(dim, aval.shape)), alias=sources.get(i)) for i, aval in enumerate(avals_out)
    )
    slices = (*map(Slice, operands), *(Slice(buffer, written=True) for buffer in outputs))
    return _module.Module(operands, outputs, _module.Call(callback, slices))
