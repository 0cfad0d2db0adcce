"""Compiling CUDA sources.

nvcc passes its arguments through a shell, so it is given no path or macro that a shell could misread.
"""

import functools
import os
import re
import shlex
import shutil
import warnings
from pathlib import Path

from .._base.errors import CompileError
from .._base.locations import include_dir
from .compiler import Compiler
from .recipe import COMPILE_FLAGS, Recipe

PORTABLE = 75  # the oldest compute capability that CUDA 13 builds for
# Not --expt-relaxed-constexpr, with which nvcc silently drops host code from a kernel. Error 20091 is host code
# that reads a __constant__.
_FLAGS = ("-x", "cu", "-std=c++17", "-O3", "-Werror=cross-execution-space-call", "-diag-error=20091")


def find_nvcc() -> Compiler | None:
    if setting := os.environ.get("NVCC"):
        if path := shutil.which(setting):
            return Compiler((path,))
        raise CompileError(f"NVCC names the compiler {setting!r}, which was not found. Correct NVCC, or unset it")
    homes = filter(None, [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")])
    names = [*(f"{home}/bin/nvcc" for home in homes), "nvcc", "/usr/local/cuda/bin/nvcc"]
    return next((Compiler((path,)) for path in map(shutil.which, names) if path), None)


def buildable(gpus: tuple[int, ...]) -> tuple[int, ...]:
    """What to build for these GPUs. One that is newer than nvcc gets the newest PTX; one that is too old, nothing."""
    nvcc = find_nvcc()
    if nvcc is None or not gpus:
        return gpus
    known = _architectures(nvcc)
    if too_old := [gpu for gpu in gpus if gpu < min(known)]:
        warnings.warn(
            f"{nvcc.command[0]} cannot build for compute capability {too_old[0] / 10}, so kernels fail on that GPU. "
            "Hide it with CUDA_VISIBLE_DEVICES, or set NVCC to an older compiler",
            stacklevel=4,
        )
    return tuple(sorted({max(arch for arch in known if arch <= gpu) for gpu in gpus if gpu not in too_old}))


@functools.cache
def _architectures(nvcc: Compiler) -> list[int]:
    listed = nvcc.run(["--list-gpu-arch"], "cannot run nvcc").stdout
    return [int(number) for number in re.findall(rb"compute_(\d+)", listed)]


def no_nvcc() -> CompileError:
    return CompileError(
        "nvcc was not found, and a .cu source needs it. Install the CUDA toolkit, 12.1 or later, and set CUDA_HOME or "
        "NVCC; or name the file .cpp to build it for the CPU alone"
    )


def arguments(recipe: Recipe, source: Path, text: str, copy: Path) -> list[str]:
    """Writes `copy`, which stands for the source and its macros, and links beside it that stand for folders."""

    def plain(k: int, path: Path) -> str:
        if not re.fullmatch(r"[\w./+-]+", str(path), re.ASCII):
            (link := copy.with_suffix(f".{k}")).symlink_to(path)
            path = link
        return str(path)

    _check_marks(source, text)
    _check_streams(source, text)
    macros = (define.partition("=") for define in recipe.defines)
    lines = [f"#define {name} {value.partition(chr(10))[0] if sign else 1}" for name, sign, value in macros]
    name = "".join(f"\\{byte:03o}" for byte in os.fsencode(source))
    copy.write_bytes("\n".join([*lines, f'#line 1 "{name}"', text]).encode(errors="surrogateescape"))
    folders = [plain(k, folder) for k, folder in enumerate([source.parent, include_dir(), *recipe.include_dirs])]
    own, for_host = recipe.cuda_flags()
    # Portable PTX is assembled too, so that its faults show here and not on the GPU.
    gpus = [f"-gencode=arch=compute_{gpu},code=[sm_{gpu},compute_{gpu}]" for gpu in recipe.target.gpus or [PORTABLE]]
    if any(flag.startswith(("-arch", "-gencode", "--gpu-arch", "--generate-code")) for flag in own):
        gpus = []
    host_flags = [*COMPILE_FLAGS, *recipe.target.flags, *for_host, f"-iquote{folders[0]}"]
    defaults = [
        flag
        for flag in _FLAGS
        if not any(given[:4] == flag[:4] == "-std" or given[:2] == flag[:2] == "-O" for given in own)
    ]
    return [
        *defaults,
        *gpus,
        *(f"-Xcompiler={flag}" for flag in host_flags),
        *(f"-I{f}" for f in folders[1:]),
        *own,
        str(copy),
    ]


def _check_marks(source: Path, text: str) -> None:
    """nvcc accepts a kernel that is only __device__, and gives the CPU a stub for it that ends the process."""
    listed = " ".join(
        re.findall(r'^JAXSPLICE_KERNEL\w*\s*\([^;]*?"(?:[^"]*"\s*,\s*")*[^"]*"\s*,([^;]*);', text, re.MULTILINE)
    )
    for head, name in re.findall(r"^([^;{}()#/]*\b__(?:device|global)__\b[^;{}()]*?)\b(\w+)\s*\(", text, re.MULTILINE):
        if "__host__" not in head and re.search(rf"(?<![<\w]){name}\b", listed):
            raise CompileError(
                f"cannot compile {source}: the kernel {name} is __device__ or __global__. Mark it "
                "JAXSPLICE_HOST_DEVICE instead, or launch it from a function that takes js::Context&"
            )


def _check_streams(source: Path, text: str) -> None:
    for number, line in enumerate(text.splitlines(), 1):
        if re.search(r"<<<[^,]+(,[^,]+){1,2}>>>", line.partition("//")[0]):
            warnings.warn(
                f"{source}:{number} launches on CUDA's default stream, which XLA does not wait for, and gives no "
                "result on a CPU. Write <<<blocks, threads, 0, context.stream()>>>",
                stacklevel=8,
            )


def check_calls(source: Path, said: str) -> None:
    """nvcc only warns of a call to a constexpr host function, and then drops the code around it.

    It warns twice, and only the second warning, which has a whole prototype or no name, is a fault. A call that
    becomes a constant, such as that of numeric_limits, gets the first alone.
    """
    if re.search(r'#20015-D|#20013-D: calling a constexpr __host__ function\("(?!\w+")', said):
        raise CompileError(
            f"cannot compile {source}: it calls a constexpr function that is only for the host, so its kernel would "
            "give wrong results on a GPU. Write min and max without std::, use cuda::std::array, give a function of "
            "<cmath> floats of one type, and mark your own functions JAXSPLICE_HOST_DEVICE. "
            f"nvcc said:\n{said}"
        )


@functools.cache
def link_flags(nvcc: Compiler) -> list[str]:
    """The CUDA runtime goes into the library, which therefore loads on a machine without CUDA."""
    said = nvcc.run(["--dryrun", "-c", "-x", "cu", "none"], "cannot run nvcc").stderr.decode(errors="replace")
    folders = [word for line in re.findall(r"^#\$ LIBRARIES=(.*)", said, re.MULTILINE) for word in shlex.split(line)]
    folders += [word.removesuffix("64") for word in folders if word.endswith("/lib64")]  # as NVIDIA's wheels have it
    private = ["-Wl,--gc-sections", "-Wl,--exclude-libs,libcudart_static.a", "-Wl,--discard-all"]
    return [
        *(word for word in folders if not word.endswith("stubs")),
        "-lcudart_static",
        "-ldl",
        "-lrt",
        "-lpthread",
        *private,
    ]
