"""Finds out whether this installation works, by using each part of it."""

import functools
import importlib.metadata
import platform
import shutil
import warnings
from collections.abc import Callable

import jax
import numpy as np

from . import __version__, _native, _toolchain, aot, cpp
from ._call.registration import check_ffi_version
from ._callbacks.api import pure_callback
from ._errors import Error
from ._toolchain import cache, nvcc
from ._toolchain.compiler import find_compiler, no_compiler

_KERNEL = '#include <jaxsplice/kernel.h>\nvoid f(float x, float& y) { y = x + 1; }\nJAXSPLICE_KERNEL(f, "()->()", f);'


def examine() -> bool:
    """Prints a line for each part, and returns whether all that is required works."""
    checks: list[tuple[str, bool, Callable[[], str]]] = [
        ("jaxsplice", True, lambda: f"{__version__}, on Python {platform.python_version()}"),
        ("JAX", True, _jax),
        ("CPU", True, lambda: " ".join([_toolchain.host_target().triple, *_toolchain.host_target().features])),
        ("callbacks", True, lambda: _adds_one(lambda x: pure_callback(lambda x: x + 1, x, x))),
        ("compiler", True, _compiler),
        ("kernels", True, lambda: _adds_one(cpp.load_inline(_KERNEL).f)),
        ("cache", True, cache.summary),
        *((name, False, functools.partial(_cross, name)) for name in ("aarch64", "hexagon-v68")),
        ("nvcc", False, _nvcc),
        ("cmake", False, _cmake),
        ("cppimport", False, _cppimport),
    ]
    healthy = True
    for name, required, check in checks:
        with warnings.catch_warnings(record=True) as caught:
            try:
                state, text = "ok", check()
            except Exception as error:
                state, text = "PROBLEM" if required else "optional", str(error)
                healthy &= not required
        print(f"{state:9}{name:13}{text}", *(f"\n{'warning':9}{name:13}{note.message}" for note in caught), sep="")
    return healthy


def _jax() -> str:
    check_ffi_version()
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "jaxlib", "numpy"))
    return f"{versions}; the extension uses version {'.'.join(map(str, _native.FFI_VERSION))} of XLA's FFI"


def _adds_one(function: Callable[..., jax.Array]) -> str:
    result = jax.jit(function)(jax.device_put(np.float32(1), jax.devices("cpu")[0]))
    if result != 2:
        raise Error(f"1 + 1 came out as {result}")
    return "ran inside jax.jit"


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


def _cmake() -> str:
    if path := shutil.which("cmake"):
        return path
    raise Error("missing. It builds kernels into a wheel: pip install cmake")


def _cppimport() -> str:
    try:
        return importlib.metadata.version("cppimport")
    except importlib.metadata.PackageNotFoundError:
        raise Error("missing. JAXSPLICE_DEV=1 needs it: pip install cppimport") from None
