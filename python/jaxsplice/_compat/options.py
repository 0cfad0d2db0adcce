"""JAX's settings, and devices of our own."""

from typing import Any

import jax
import numpy as np
from jax._src import config, mesh, shard_map
from jax._src.lax import special
from jax.extend.core import find_top_trace
from jaxlib import _jax, lapack, xla_client

# Earlier versions go on past a pivot that is NaN, and so keep the columns before it.
CHOLESKY_FAILS_ON_NAN = jax.__version_info__ >= (0, 12, 2)
# Earlier versions give NaN for the exponential of a complex number whose parts are both infinite.
COMPLEX_EXP_HAS_LIMITS = jax.__version_info__ >= (0, 12, 2)
# It was NaN until JAX got a kernel of its own for the function.
DIGAMMA_OF_ZERO_IS_INFINITE = hasattr(special, "_cpu_digamma_lowering")


def in_eager_shard_map() -> bool:
    return isinstance(find_top_trace(()), shard_map.ShardMapTrace)


def make_private_devices(count: int) -> list[Any]:
    """CPU devices of a client of their own, which runs each computation before it returns."""
    client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=count)
    return list(client.local_devices())


def callback_options(device: Any) -> list[tuple[Any, Any, Any]]:
    """JAX's thread-local options that a callback runs under, as (swap, restore, value)."""
    home: Any = config if hasattr(config, "device_context") else mesh
    options: list[tuple[Any, Any]] = [
        (jax.default_device, device),
        (home.device_context, mesh.empty_concrete_mesh),
        (home.abstract_mesh_context_manager, jax.sharding.AbstractMesh((), ())),
    ]
    return [(option.swap_local, option.set_local, value) for option, value in options]


def checks_floats() -> bool:
    return bool(jax.debug_nans.value or jax.debug_infs.value)


def x64_enabled() -> bool:
    return bool(jax.enable_x64.value)


def x64_enabled_globally() -> bool:
    return bool(jax.enable_x64.get_global())


def dtype_promotion() -> str:
    return str(jax.numpy_dtype_promotion.value)


def has_mesh() -> bool:
    return not jax.sharding.get_abstract_mesh().empty


def accept_cpu_ffi_types() -> None:
    """Has a handler's type registered at once. The CPU's backend would take it from the queue after the handler."""
    xla_client.register_custom_type_handler("cpu", _jax.register_custom_type)


def ffi_handler(name: str) -> Any:
    """Capsules by stage, if an FFI handler for the CPU has the name."""
    if name.startswith(("lapack_", "blas_")):  # these call through pointers that JAX fills in on first use
        lapack.prepare_lapack_call("getrf_ffi", np.float32)
    return xla_client.custom_call_targets("Host").get(name)
