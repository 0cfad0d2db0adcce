"""Operations that a signature describes: their shapes, their batching and their modules' buffers."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import lax

from .. import _compat, _module
from .._compat import Aval, LoweringContext
from .._module import Allocation, Slice
from .._module.records import MAX_RANK
from . import sharding
from .lowering import emit
from .op import Op
from .primitive import bind
from .signature import Core, Signature


def operand_aval(name: str, index: int, operand: Any) -> Aval:
    try:
        aval = jax.typeof(operand)
    except TypeError:
        aval = None
    if not isinstance(aval, Aval):
        raise TypeError(
            f"operand {index} of {name} must be an array or a number, but got {type(operand).__name__}. "
            "Convert it with jnp.asarray"
        )
    return aval


@dataclass(frozen=True, repr=False)
class ShapedOp(Op):
    """Its shapes and its batching follow from a signature."""

    name: str
    signature: Signature
    keyword_sizes: tuple[Any, ...]
    result_dtypes: tuple[np.dtype, ...]

    def result_avals(self, avals: Sequence[Aval]) -> list[Aval]:
        batch, cores = self.signature.infer(self.name, [aval.shape for aval in avals], self.keyword_sizes)
        if len(batch) + max(map(len, (*cores, *self.signature.operands))) > MAX_RANK:
            raise ValueError(f"{self.name} takes arrays of at most {MAX_RANK} dimensions; reshape the operands")
        placement = sharding.batch_sharding(self.name, self.signature, avals, len(batch))
        return [
            _compat.result_aval((*batch, *core), dtype, avals, placement)
            for core, dtype in zip(cores, self.result_dtypes, strict=True)
        ]

    def batch(self, operands: Sequence[Any], batched: Sequence[bool]) -> Sequence[Any]:
        """The new axis goes before all others. An operand without it is broadcast by the runtime."""
        cores = self.signature.operands
        ranks = [np.ndim(x) - len(core) - mapped for x, core, mapped in zip(operands, cores, batched, strict=True)]
        aligned = [
            lax.expand_dims(x, range(1, 1 + max(ranks) - rank)) if mapped else x
            for x, rank, mapped in zip(operands, ranks, batched, strict=True)
        ]
        return bind(self, *aligned)


@dataclass(frozen=True, repr=False)
class GufuncOp(ShapedOp):
    """It is one thunk."""

    in_place: tuple[int, ...]  # the operands that become the first results

    @abc.abstractmethod
    def thunk(self, ctx: LoweringContext, operands: Sequence[Slice], results: Sequence[Slice]) -> _module.Thunk: ...

    def lower(self, ctx: LoweringContext, operands: Sequence[Any]) -> Sequence[Any]:
        values, avals = list(operands), list(ctx.avals_in)
        for i, result in zip(self.in_place, ctx.avals_out, strict=False):
            if avals[i].shape != result.shape:
                axes = range(result.ndim - avals[i].ndim, result.ndim)
                values[i] = _compat.broadcast_in_dim(ctx, values[i], result, broadcast_dimensions=tuple(axes))
                avals[i] = result
        split = sharding.split_batch(ctx, self.signature, values, avals)

        def buffer(dtype: Any, core: Core, alias: int | None = None) -> Allocation:
            return Allocation(dtype, self.signature.module_dims(core), batched=True, alias=alias)

        aliases = dict(enumerate(self.in_place))
        inputs = [buffer(aval.dtype, core) for aval, core in zip(avals, self.signature.operands, strict=True)]
        outputs = [buffer(self.result_dtypes[i], core, aliases.get(i)) for i, core in enumerate(self.signature.results)]
        thunk = self.thunk(
            ctx,
            [Slice(item, repeated_axes=axes) for item, axes in zip(inputs, split.repeated_axes, strict=True)],
            [Slice(item, written=True) for item in outputs],
        )
        module = _module.Module(tuple(inputs), tuple(outputs), thunk)
        call = ctx.replace(avals_in=split.avals_in, avals_out=split.avals_out)
        return split.restore(ctx, emit(call, self.name, module, split.operands, partitioning=split.partitioning))
