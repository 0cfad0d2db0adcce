"""Finds out whether this installation works, by using each part of it."""

import functools
import importlib.metadata
import platform
import shutil
import warnings
from collections.abc import Callable

import jax

from .. import __version__, _native, _toolchain, aot
from .._base import versions
from .._base.errors import Error
from .._call.registration import check_ffi_version
from .._toolchain import cache, nvcc, nvrtc
from .._toolchain.compiler import find_compiler, no_compiler
from . import trials


def examine() -> bool:
    """Prints a line for each part, and returns whether all that is required works."""
    checks: list[tuple[str, bool, Callable[[], str]]] = [
        ("jaxsplice", True, lambda: f"{__version__}, on Python {platform.python_version()}"),
        ("JAX", True, _jax),
        ("CPU", True, lambda: " ".join([_toolchain.host_target().triple, *_toolchain.host_target().features])),
        ("callbacks", True, trials.callbacks),
        ("effects", True, trials.effects),
        ("channels", True, trials.channels),
        ("derivatives", True, trials.derivatives),
        ("exports", True, trials.exports),
        ("compiler", True, _compiler),
        ("kernels", True, trials.kernels),
        ("fuse", True, lambda: trials.with_empty_cache(trials.fused_functions)),
        ("Pallas", True, lambda: trials.with_empty_cache(trials.pallas_kernels)),
        ("programs", True, lambda: trials.with_empty_cache(trials.programs)),
        ("libraries", True, lambda: trials.with_empty_cache(trials.libraries)),
        ("cache", True, cache.summary),
        *((name, False, functools.partial(_cross, name)) for name in ("aarch64", "hexagon-v68")),
        ("nvcc", False, _nvcc),
        ("NVRTC", False, _nvrtc),
        ("cmake", False, _cmake),
        ("cppimport", False, _cppimport),
    ]
    healthy = True
    for name, required, check in checks:
        with warnings.catch_warnings(record=True) as caught:
            try:
                with jax.default_device("cpu"):
                    state, text = "ok", check()
            except Exception as error:
                state, text = "PROBLEM" if required else "optional", _explained(error)
                healthy &= not required
        print(f"{state:9}{name:13}{text}", *(f"\n{'warning':9}{name:13}{note.message}" for note in caught), sep="")
    return healthy


def _explained(error: Exception) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


def _jax() -> str:
    check_ffi_version()
    installed = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "jaxlib", "numpy"))
    ffi = ".".join(map(str, _native.FFI_VERSION))
    return f"{installed}; tested up to JAX {versions.NEWEST}; the extension uses version {ffi} of XLA's FFI"


def _compiler() -> str:
    if (compiler := find_compiler()) is None:
        raise no_compiler()
    version = compiler.run(["--version"], "the compiler does not run").stdout.decode(errors="replace")
    return f"{compiler.command[0]}: {version.partition(chr(10))[0]}"


def _cross(target: str) -> str:
    return aot.toolchain(target).version


def _nvcc() -> str:
    if (tool := nvcc.find_nvcc()) is None:
        raise nvcc.no_nvcc()
    return f"{tool.command[0]}; GPUs: {', '.join(f'sm_{gpu}' for gpu in _toolchain.host_gpus()) or 'none'}"


def _nvrtc() -> str:
    return "version {}.{}; it builds for {}".format(*nvrtc.version(), nvrtc.architecture_for(_toolchain.host_gpus()))


def _cmake() -> str:
    if path := shutil.which("cmake"):
        return path
    raise Error("missing. It builds kernels into a wheel: pip install cmake")


def _cppimport() -> str:
    try:
        return importlib.metadata.version("cppimport")
    except importlib.metadata.PackageNotFoundError:
        raise Error("missing. JAXSPLICE_DEV=1 needs it: pip install cppimport") from None
