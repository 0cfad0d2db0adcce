"""Spreads an operation with a signature over devices, along its batch axes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.interpreters import mlir
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from .. import _compat
from .._compat import Aval, LoweringContext, hlo, ir, sdy
from .signature import Signature

# Where the coordinates stand among a call's operands. GSPMD leaves them whole, and XLA's partitioner falls back on
# the first operand's sharding when it comes to a whole operand after a sharded one. Only second place is harmless.
COORDINATES_PLACE = 1


def batch_sharding(name: str, signature: Signature, avals: Sequence[Aval], rank: int) -> NamedSharding | None:
    """The results' sharding under a mesh with explicit axes."""
    merged: list[Any] = [None] * rank
    mesh = None
    for i, (aval, core) in enumerate(zip(avals, signature.operands, strict=True)):
        if aval.sharding.mesh.empty:
            continue
        mesh = aval.sharding.mesh
        leading = aval.ndim - len(core)
        for axis, names in enumerate(aval.sharding.spec.partitions):
            if names is None:
                continue
            if axis >= leading:
                raise ValueError(
                    f'operand {i} of {name} is sharded on axis {axis}, which the signature "{signature}" needs '
                    f"whole: {aval}. Gather that axis first, with jax.sharding.reshard"
                )
            position = axis + rank - leading
            if merged[position] not in (None, names):
                raise ValueError(
                    f"the operands of {name} are sharded differently along a batch axis: "
                    f"{', '.join(map(str, avals))}. Make them agree with jax.sharding.reshard"
                )
            merged[position] = names
    return None if mesh is None else NamedSharding(mesh, PartitionSpec(*merged))


@dataclass(frozen=True)
class Coordinates:
    """An extra operand, from which the handler learns which part of the batch its device has, and so what is padding.

    It has the batch's axes, each shortened to at most the number of devices, and XLA cuts it as it cuts the batch.
    Each element holds its own coordinates, counted from 1 because XLA pads with zeros. Take a batch of 7 on 4 devices.
    The operand is [[1], [2], [3], [4]], and the device that gets [[4]] knows that its 2 elements start at index 6, so
    only one of them is real.
    """

    batch: tuple[int, ...]
    devices: int

    @property
    def aval(self) -> Aval:
        # XLA cuts even an axis of size 1. A single coordinate would be a broadcast constant, which every device gets.
        lengths = (max(2, min(self.devices, size)) for size in self.batch)
        return Aval((*lengths, len(self.batch)), np.dtype(np.int32))

    @property
    def attributes(self) -> dict[str, Any]:
        return {"batch": np.array(self.batch, np.int64), "batch_devices": np.int64(self.devices)}

    def emit(self) -> Any:
        *lengths, rank = self.aval.shape
        column = _type(Aval((*lengths, 1), self.aval.dtype))
        # These are constants, because an iota plus 1 could be padded before the addition.
        counts = [mlir.ir_constant(np.arange(1, length + 1, dtype=np.int32)) for length in lengths]
        columns = [hlo.broadcast_in_dim(column, x, mlir.dense_int_array([axis])) for axis, x in enumerate(counts)]
        return hlo.concatenate(columns, mlir.i64_attr(rank))


@dataclass(frozen=True)
class Partitioning:
    """What a call needs for XLA to cut it along its batch axes."""

    attributes: dict[str, Any]
    coordinates: Coordinates | None  # if XLA might pad the batch


@dataclass(frozen=True)
class Split:
    """A call's arrays, and how it is to be partitioned, if at all."""

    operands: list[Any]
    avals_in: list[Aval]
    avals_out: list[Aval]
    repeated_axes: list[frozenset[int]]
    partitioning: Partitioning | None

    def restore(self, ctx: LoweringContext, results: Sequence[Any]) -> list[Any]:
        """Gives the call's results the operation's shapes."""
        return [
            x if aval.shape == wanted.shape else _compat.constrain_to_type(ctx, hlo.reshape(_type(wanted), x), wanted)
            for x, aval, wanted in zip(results, self.avals_out, ctx.avals_out, strict=True)
        ]


def split_batch(ctx: LoweringContext, signature: Signature, operands: list[Any], avals: list[Aval]) -> Split:
    """Prepares a call for XLA's batch partitioner, where there are devices to spread it over.

    The partitioner cuts every operand along every batch axis alike. So along an axis where an operand is
    broadcast, it gets one copy for each device, and the runtime reads only the first of those that reach it.
    It also overlooks the sharding of an operand that has no other axes, so then all arrays gain one.
    """
    devices = _compat.automatic_devices(ctx)
    batch = ctx.avals_out[0].shape[: ctx.avals_out[0].ndim - len(signature.results[0])]
    static = all(_compat.is_static_shape(aval.shape) for aval in (*avals, *ctx.avals_out))
    if devices == 1 or not batch or not static or 0 in batch:
        return Split(operands, avals, list(ctx.avals_out), [frozenset()] * len(avals), None)
    extra = () if all(signature.operands) else (1,)
    widened, avals_in, repeated_axes = [], [], []
    for operand, aval, core in zip(operands, avals, signature.operands, strict=True):
        leading = aval.ndim - len(core)
        given = (1,) * (len(batch) - leading) + aval.shape[:leading]
        repeated_axes.append(frozenset(axis for axis, size in enumerate(batch) if given[axis] != size))
        copies = (min(devices, size) if axis in repeated_axes[-1] else size for axis, size in enumerate(batch))
        avals_in.append(Aval((*copies, *extra, *aval.shape[leading:]), aval.dtype))
        axes = [*range(len(batch) - leading, len(batch)), *range(len(batch) + len(extra), avals_in[-1].ndim)]
        widened.append(hlo.broadcast_in_dim(_type(avals_in[-1]), operand, mlir.dense_int_array(axes)))
    avals_out = [_with_axes(aval, len(batch), extra) for aval in ctx.avals_out]
    coordinates = Coordinates(batch, devices) if _may_be_padded(ctx.avals_out[0], batch, devices) else None
    ruled = list(avals_in)
    if coordinates:
        ruled.insert(COORDINATES_PLACE, coordinates.aval)
    attributes = {
        "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(len(batch))}),
        "sdy.sharding_rule": _rule(batch, ruled, avals_out),
    }
    return Split(widened, avals_in, avals_out, repeated_axes, Partitioning(attributes, coordinates))


def _may_be_padded(result: Aval, batch: tuple[int, ...], devices: int) -> bool:
    """XLA chooses how to cut a batch only later. An explicit mesh leaves it no choice, and always divides evenly."""
    mesh = result.sharding.mesh
    is_explicit = not mesh.empty and AxisType.Auto not in mesh.axis_types
    return not is_explicit and any(size % devices for size in batch)


def _with_axes(aval: Aval, place: int, sizes: tuple[int, ...]) -> Aval:
    """Inserts axes. It drops the sharding of those that follow, which a result never has."""
    spec = PartitionSpec(*aval.sharding.spec.partitions[:place])
    widened: Aval = aval.update(
        shape=(*aval.shape[:place], *sizes, *aval.shape[place:]), sharding=aval.sharding.update(spec=spec)
    )
    return widened


def _type(aval: Aval) -> Any:
    return ir.RankedTensorType.get(aval.shape, mlir.dtype_to_ir_type(aval.dtype))


def _rule(batch: tuple[int, ...], avals_in: Sequence[Aval], avals_out: Sequence[Aval]) -> Any:
    """Tells Shardy that the arrays share their batch axes, and that no other axis can be cut.

    An array with one copy for each device shares the axis too, although it is shorter. If it stayed whole, XLA's
    partitioner might gather the other operands to match.
    """
    factors = list(batch)

    def mapping(aval: Aval) -> Any:
        indices = []
        for axis, size in enumerate(aval.shape):
            if axis >= len(batch):
                axis = len(factors)
                factors.append(size)
            indices.append(axis)
        return sdy.TensorMappingAttr.get([sdy.DimMappingAttr.get([index]) for index in indices])

    operands, results = list(map(mapping, avals_in)), list(map(mapping, avals_out))
    whole = list(range(len(batch), len(factors)))
    return sdy.OpShardingRuleAttr.get(factors, operands, results, need_replication_factors=whole, is_custom=True)
