"""Calls a host function on every device, with whichever shards XLA has put there."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import SdyShardingRule, custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from .. import _call, _compat, _module
from .op import call_module


def call_on_shards(name: str, callback: _module.Callback, operands: Sequence[Any]) -> Any:
    """The call happens only if the placeholder that this returns is used."""

    def call(*shards: Any) -> Any:
        module = call_module(callback, [jax.typeof(x) for x in shards], [])
        placeholder = _module.Allocation(np.dtype(bool), ())
        steps = (module.root, _module.Fill(_module.Slice(placeholder, written=True), b"\0"))
        module = dataclasses.replace(module, outputs=(placeholder,), root=_module.Sequence(steps))
        # It declares no effect, since custom_partitioning allows none.
        op = _call.ModuleOp(name, module, [_compat.Aval((), placeholder.dtype)], on_every_device=True)
        return _call.bind(op, *shards)[0]

    def replicated(mesh: Any, *_: Any) -> NamedSharding:
        return NamedSharding(mesh, PartitionSpec())

    def partition(mesh: Any, specs: Sequence[Any], _: Any) -> tuple[Any, ...]:
        return mesh, call, replicated(mesh), tuple(map(_without_padding, specs))

    factors = tuple(tuple(f"a{i}_{axis}" for axis in range(jax.typeof(x).ndim)) for i, x in enumerate(operands))
    function = custom_partitioning(call)
    function.def_partition(partition, replicated, sharding_rule=SdyShardingRule(factors, ((),)))  # type: ignore[arg-type]
    return function(*operands)


def _without_padding(array: Any) -> NamedSharding:
    """Return the array's sharding, but with any axis whole that XLA would have to pad."""
    mesh, kept = array.sharding.mesh, []
    for size, entry in zip(array.shape, array.sharding.spec, strict=False):
        names = entry if isinstance(entry, tuple) else () if entry is None else (entry,)
        kept.append(entry if size % math.prod(mesh.shape[name] for name in names) == 0 else None)
    return NamedSharding(mesh, PartitionSpec(*kept))
