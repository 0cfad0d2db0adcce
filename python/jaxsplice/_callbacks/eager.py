"""Callbacks outside jit. Compiling each would be slow, and JAX's cache would keep every closure."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from .. import _call, _compat, _native
from . import ordering
from .adapter import Adapter


def is_on_one_device(operands: Sequence[Any]) -> bool:
    devices = {device for x in operands if isinstance(x, jax.Array) for device in x.sharding.device_set}
    return len(devices) <= 1 and not _compat.has_mesh()


def call_directly(op: Any, operands: Sequence[Any]) -> list[Any]:
    """Behaves as the compiled call does, for operands on one device. `op` has a `fn` and a `convention`."""
    adapter = Adapter(op.name, op.fn.value, op.convention)
    avals = [jax.typeof(x) for x in operands]
    declared = op.result_avals(avals)
    arrays = [
        np.array(x, aval.dtype).view(dtype) for x, aval, dtype in zip(operands, avals, adapter.dtypes, strict=False)
    ]
    ordering.wait_for(op.effect)
    if op.effect in _compat.ORDERED_EFFECTS:
        _native.wait_for_backlogs()
    try:
        results = adapter.conform(adapter.function(*arrays), [aval.shape for aval in declared])
    except Exception as error:
        if op.observes:  # as from jax.debug.callback
            raise
        raise jax.errors.JaxRuntimeError(f"jaxsplice: {adapter.report(error)}") from error
    device = next((x.sharding for x in operands if isinstance(x, jax.Array) and x.committed), None)
    # The callable may write to its results later, so JAX gets copies.
    return [jax.device_put(np.array(x).view(aval.dtype), device) for x, aval in zip(results, declared, strict=True)]


def call_compiled(op: _call.Op, operands: Sequence[Any]) -> Sequence[Any]:
    with jax.disable_jit(False):
        return list(_compiled(op)(*operands))


@_compat.small_cache
def _compiled(op: _call.Op) -> Callable[..., Sequence[Any]]:
    return jax.jit(lambda *operands: _call.bind(op, *operands))
