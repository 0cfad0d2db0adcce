"""Runs the CUDA back end on a CPU, to test all of it but the GPU, its driver and XLA's plugin."""

import ctypes
import re
import subprocess
from pathlib import Path

import jax

from jaxsplice import _compat, _native
from jaxsplice._call import registration
from jaxsplice._toolchain import Recipe, nvcc, nvrtc
from jaxsplice._toolchain.compiler import find_compiler

from . import generated

HERE = Path(__file__).parent


def install(folder):
    """Returns the stand-in for the driver."""
    library = folder / "libcuda.so.1"
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-isystem{jax.ffi.include_dir()}"]
    subprocess.run(["c++", *flags, HERE / "driver.cpp", "-o", library], check=True)
    driver = ctypes.CDLL(library)
    driver.with_stream.restype = ctypes.c_void_p

    def as_cpp(recipe: Recipe, source, text, copy):
        copy.write_text(re.sub(r"(\w+)<<<(.*?)>>>", r"launch(\1, \2)", text))
        return [*recipe.compile_flags(is_c=False), "-include", HERE / "runtime.h", copy]

    nvcc.find_nvcc, nvcc.arguments, nvcc.link_flags = find_compiler, as_cpp, lambda _: [str(library)]
    nvcc.buildable = lambda gpus: gpus
    with_nvrtc = nvrtc.build  # what is simulated must also be CUDA
    nvrtc.build = lambda text, _: with_nvrtc(text, "compute_75") and generated.build_library(text, folder)
    _compat.platform_of = lambda ctx: "cuda"
    _compat.default_platform = lambda: "cuda"
    registration.PLATFORMS.update(dict.fromkeys(registration.PLATFORMS, lambda: None))

    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    jax.devices()
    jax.ffi.register_ffi_type("jaxsplice.LoadedModule", _native.HANDLERS["cuda"][1])
    for which, (suffix, backend) in enumerate([("", "cuda"), (registration.GRAPH_SUFFIX, "cuda graph")]):
        stages = _native.HANDLERS[backend][0]
        execute = driver.with_stream(
            which, *(ctypes.c_void_p(pointer_of(stages[x], None)) for x in ("initialize", "execute"))
        )
        for target in (registration.TARGET, registration.SHARDED_TARGET):
            jax.ffi.register_ffi_target(
                target + suffix, {"instantiate": stages["instantiate"], "execute": jax.ffi.pycapsule(execute)}
            )
    registration._register_partitioners()
    return driver
