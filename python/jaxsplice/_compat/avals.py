"""Abstract values: their sharding, and the mesh axes that they vary over."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax._src import config, core
from jax.extend.core import Token, unmapped_aval

Aval = jax.core.ShapedArray
abstract_token = jax.typeof(Token(None))


def is_static_shape(shape: Sequence[Any]) -> bool:
    return not any(map(jax.export.is_symbolic_dim, shape))


def match_varying_axes(*operands: Any) -> Sequence[Any]:
    return list(core.auto_insert_reshard(*operands))


def batched_aval(aval: Aval, like: Aval) -> Any:
    """With the leading axis of `like`."""
    return unmapped_aval(like.shape[0], 0, aval, like.sharding.spec.partitions[0])


def result_aval(shape: Sequence[Any], dtype: Any, operands: Sequence[Aval], sharding: Any = None) -> Aval:
    """Under shard_map, the result varies over the mesh axes that any of the operands does."""
    varying = frozenset().union(*(aval.mat.varying for aval in operands))
    if varying and sharding is None:  # JAX may ask again outside the mesh's context
        sharding = jax.NamedSharding(operands[0].sharding.mesh, jax.P())
    return Aval(tuple(shape), dtype, sharding=sharding, manual_axis_type=jax.sharding.ManualAxisType(varying=varying))


def summed_aval(aval: Aval, axes: Sequence[int]) -> Aval:
    """After a sum over these axes that keeps them."""
    shape = [1 if axis in axes else size for axis, size in enumerate(aval.shape)]
    spec = jax.P(*(None if axis in axes else names for axis, names in enumerate(aval.sharding.spec.partitions)))
    summed: Aval = aval.update(shape=tuple(shape), sharding=aval.sharding.update(spec=spec))
    return summed


def varying_aval(shape: Sequence[Any], dtype: Any) -> Aval:
    """Under shard_map, an array that may differ from each device to the next."""
    axes = jax.sharding.get_abstract_mesh().manual_axes if config._check_vma.value else ()
    return Aval(tuple(shape), dtype, manual_axis_type=jax.sharding.ManualAxisType(varying=frozenset(axes)))


def place_like(value: Any, aval: Aval, sums: bool) -> Any:
    """Gives a tangent the sharding of `aval`. With `sums`, adds up shards where `aval` does not vary."""
    given = jax.typeof(value)
    if sums and (extra := given.mat.varying - aval.mat.varying):
        value = jax.lax.psum(value, tuple(extra))
    if missing := aval.mat.varying - given.mat.varying:
        value = jax.lax.pcast(value, tuple(missing), to="varying")
    return value if given.sharding.spec == aval.sharding.spec else jax.sharding.reshard(value, aval.sharding)


def is_key(aval: Any) -> bool:
    return isinstance(aval, Aval) and jax.dtypes.issubdtype(aval.dtype, jax.dtypes.prng_key)


def _semaphore_kind(aval: Any) -> str | None:
    dtype = getattr(aval, "dtype", None)
    if dtype is None or not jax.dtypes.issubdtype(dtype, jax.dtypes.extended) or is_key(aval):
        return None
    from jax._src.pallas import core as pallas_core  # importing Pallas is slow

    if any(jax.dtypes.issubdtype(dtype, kind) for kind in (pallas_core.semaphore, pallas_core.barrier_semaphore)):
        return "counting"
    return "dma" if jax.dtypes.issubdtype(dtype, pallas_core.semaphore_dtype) else None


def is_dma_semaphore(ref_aval: Any) -> bool:
    return _semaphore_kind(ref_aval.inner_aval) == "dma"


def physical(aval: Any) -> Any:
    """An array's type in memory. A PRNG key has further axes, a float0 is a bool, and a semaphore counts."""
    if isinstance(aval, jax.ref.AbstractRef) and _semaphore_kind(aval.inner_aval):
        return jax.ref.AbstractRef(Aval(aval.shape, np.dtype(np.int32)))
    if not isinstance(aval, Aval):
        return aval
    return aval.update(dtype=np.dtype(bool)) if aval.dtype == jax.float0 else core.physical_aval(aval)


def to_physical(value: Any) -> Any:
    aval = jax.typeof(value)
    if aval.dtype == jax.float0:
        return np.zeros(aval.shape, bool)
    return jax.random.key_data(value) if is_key(aval) else value


def from_physical(value: Any, aval: Any) -> Any:
    if aval.dtype == jax.float0:
        return np.zeros(aval.shape, jax.float0)
    return jax.random.wrap_key_data(value, impl=aval.dtype._impl) if is_key(aval) else value


def constant_data(value: Any, aval: Any) -> np.ndarray:
    """Of a literal, or a constant of a jaxpr."""
    with jax.ensure_compile_time_eval():
        return np.asarray(to_physical(value), physical(aval).dtype)
