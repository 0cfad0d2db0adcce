"""Makes the handlers known to XLA."""

import re
from pathlib import Path

import jax

from .. import _native
from .._errors import Error
from .._once import once

TARGET = "jaxsplice.module"
# XLA ties a partitioner to a name, and this one would mistreat a call without batch axes.
SHARDED_TARGET = "jaxsplice.module.sharded"
TARGETS = (TARGET, SHARDED_TARGET)


def check_ffi_version() -> None:
    """XLA refuses a handler built with newer headers, and may then fail to start a backend."""
    header = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h").read_text()
    installed = tuple(map(int, re.findall(r"^#define XLA_FFI_API_M(?:AJOR|INOR) (\d+)", header, re.MULTILINE)))
    if installed[0] != _native.FFI_VERSION[0] or installed < _native.FFI_VERSION:
        built, running = (".".join(map(str, version)) for version in (_native.FFI_VERSION, installed))
        raise Error(
            f"jaxsplice was built for version {built} of XLA's FFI, but JAX {jax.__version__} has {running}. "
            "Reinstall jaxsplice without --no-build-isolation, or build it against this jaxlib"
        )


@once
def register() -> None:
    check_ffi_version()
    # Before the CPU backend starts, JAX queues registrations, and replays targets before their types.
    jax.devices("cpu")
    jax.ffi.register_ffi_type("jaxsplice.LoadedModule", _native.STATE_TYPE, platform="cpu")  # type: ignore[arg-type]
    for target in TARGETS:
        jax.ffi.register_ffi_target(target, _native.HANDLERS, platform="cpu")
    jax.ffi.register_ffi_target_as_batch_partitionable(SHARDED_TARGET)
