"""Makes the handlers known to XLA."""

import functools
import re
from collections.abc import Collection, Sequence
from pathlib import Path

import jax

from .. import _compat, _native
from .._base.errors import Error
from .._base.once import once

TARGET = "jaxsplice.module"
# XLA ties a partitioner to a name, and this one would mistreat a call without batch axes.
SHARDED_TARGET = "jaxsplice.module.sharded"
# XLA asks once for each name whether its calls can be captured in a CUDA graph.
GRAPH_SUFFIX = ".graph"
TARGETS = tuple(target + suffix for target in (TARGET, SHARDED_TARGET) for suffix in ("", GRAPH_SUFFIX))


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


def _register(platform: str) -> None:
    """Starts no backend. Until one starts, JAX keeps the handlers in a queue."""
    check_ffi_version()
    if platform == "cpu":
        _compat.accept_cpu_ffi_types()
    name = {"cpu": "cpu", "cuda": "CUDA"}[platform]
    jax.ffi.register_ffi_type("jaxsplice.LoadedModule", _native.HANDLERS[platform][1], platform=name)
    for suffix, backend in {"": platform, **({GRAPH_SUFFIX: "cuda graph"} if platform == "cuda" else {})}.items():
        for target in (TARGET, SHARDED_TARGET):
            jax.ffi.register_ffi_target(target + suffix, _native.HANDLERS[backend][0], platform=name)
    _register_partitioners()


@once
def _register_partitioners() -> None:
    for suffix in ("", GRAPH_SUFFIX):
        jax.ffi.register_ffi_target_as_batch_partitionable(SHARDED_TARGET + suffix)


PLATFORMS = {platform: once(functools.partial(_register, platform)) for platform in ("cpu", "cuda")}


def register(*platforms: str) -> None:
    """For these platforms, or else for all."""
    for platform in platforms or PLATFORMS:
        PLATFORMS[platform]()


def checked_platforms(platforms: Sequence[str]) -> tuple[str, ...]:
    """Return the user's choice of platforms in a fixed order, or raise a ValueError."""
    names = [platforms] if isinstance(platforms, str) else platforms
    if not isinstance(names, Collection) or not names or not all(name in PLATFORMS for name in names):
        raise ValueError(f'platforms must list "cpu", "cuda" or both, but it is {platforms!r}')
    return tuple(name for name in PLATFORMS if name in names)
