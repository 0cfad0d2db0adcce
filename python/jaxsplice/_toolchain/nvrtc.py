"""Compiling generated CUDA with NVRTC, which needs neither a toolkit nor a GPU."""

import functools
import hashlib
import os
from typing import Any

from .._base import progress
from .._base.errors import CompileError
from .._base.locations import include_dir
from . import cache
from .nvcc import PORTABLE

# Products are fused only where the generated code says so, as on a CPU. NVRTC's own cache would start the driver.
_FLAGS = ("-std=c++17", "-default-device", "--fmad=false", "--no-cache", "-w")
_OLDEST = 70  # compute capability; before it, the parts of a warp cannot wait for each other separately
_HEADER_FOLDERS = ("gpu", "tile")


@functools.cache
def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # this loads NVRTC itself
    except (ImportError, RuntimeError) as error:
        raise CompileError(
            "generating code for a GPU needs NVRTC and its bindings. Install jaxsplice[cuda13], or jaxsplice[cuda12] "
            f"if JAX's plugin is for CUDA 12. Loading them gave: {error}"
        ) from None
    return nvrtc


def version() -> tuple[int, int]:
    _, major, minor = _library().nvrtcVersion()
    return major, minor


def architecture_for(gpus: tuple[int, ...]) -> str:
    """Return what to build for GPUs of these compute capabilities, or for any if there are none.

    Machine code is preferred, because a driver refuses PTX from an NVRTC that is newer than itself.
    """
    _, known = _library().nvrtcGetSupportedArchs()
    if gpus and min(gpus) < (oldest := max(_OLDEST, min(known))):
        raise CompileError(
            f"with NVRTC {version()[0]}, generated code needs compute capability {oldest / 10}, but a GPU here has "
            f"{min(gpus) / 10}. Hide that GPU with CUDA_VISIBLE_DEVICES, or leave the function to XLA"
        )
    if len(gpus) == 1 and gpus[0] in known:
        return f"sm_{gpus[0]}"
    return f"compute_{min([PORTABLE, *gpus])}"


def build(text: str, architecture: str) -> bytes:
    """Return machine code for an architecture such as sm_90, or PTX for one such as compute_75. Builds are cached."""
    identity = ("nvrtc", version(), _FLAGS, _digest_of_headers(), architecture, text)
    return cache.remembered(identity, lambda: _compile(text, architecture))


def _digest_of_headers() -> str:
    paths = sorted(path for name in _HEADER_FOLDERS for path in (include_dir() / "jaxsplice/detail" / name).glob("*.h"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _compile(text: str, architecture: str) -> bytes:
    nvrtc = _library()
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"generated.cu", 0, [], [])

    def output(kind: str) -> bytes:
        data = bytearray(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{kind}")(program, data)
        return bytes(data)

    flags = [os.fsencode(flag) for flag in (*_FLAGS, f"-arch={architecture}", f"-I{include_dir()}")]
    try:
        with progress.shown(lambda: "compiling generated CUDA"):
            (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            said = output("ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise CompileError(f"NVRTC cannot compile generated code for {architecture} ({status.name}):\n{said}")
        return output("CUBIN") if architecture.startswith("sm_") else output("PTX").rstrip(b"\0")
    finally:
        nvrtc.nvrtcDestroyProgram(program)
