"""What PyPI's ziglang offers: a clang for a machine without a compiler, and for Hexagon, headers and builtins too."""

import importlib.util
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .._base.errors import CompileError
from . import cache, elf, processes
from .compiler import Compiler

REMEDY = "Install jaxsplice's aot extra, or run: pip install ziglang"
# The header-only part of libc++ works. The rest takes minutes to build.
_LIBCXX = """ABI_VERSION=1 ABI_NAMESPACE=__1 HAS_THREADS=0 HAS_MONOTONIC_CLOCK=0 HAS_TERMINAL=0 HAS_MUSL_LIBC=1
    HAS_VENDOR_AVAILABILITY_ANNOTATIONS=0 HAS_FILESYSTEM=0 HAS_RANDOM_DEVICE=0 HAS_LOCALIZATION=0 HAS_UNICODE=0
    HAS_WIDE_CHARACTERS=0 HAS_TIME_ZONE_DATABASE=0 PSTL_BACKEND_SERIAL DISABLE_VISIBILITY_ANNOTATIONS
    HARDENING_MODE=_LIBCPP_HARDENING_MODE_NONE ASSERTION_SEMANTIC_DEFAULT=_LIBCPP_ASSERTION_SEMANTIC_IGNORE"""
_BUILTINS = (b"__hexagon_", b"mem", b"strlen")


def folder() -> Path | None:
    spec = importlib.util.find_spec("ziglang")
    return Path(spec.origin).parent if spec and spec.origin else None


def tool(zig: Path, name: str, verbose: bool = False) -> Compiler:
    return Compiler((str(zig / "zig"), name), verbose=verbose)


def bare_compiler(triple: str) -> tuple[Compiler, Compiler] | None:
    """With its linker. They suit generated code, which needs no headers or libraries but what a process has loaded."""
    if (zig := folder()) is None:
        return None
    flags = f"--target={triple}", "-ffreestanding", "-nostdinc", f"-idirafter{zig}/lib/include"
    return Compiler((str(zig / "zig"), "clang", *flags)), tool(zig, "ld.lld")


def _c_headers(zig: Path) -> list[str]:
    folders = ["include", *(f"libc/include/{name}" for name in ("hexagon-linux-musl", "generic-musl"))]
    return ["-nostdinc", *(f"-idirafter{zig}/lib/{name}" for name in folders)]


def header_flags(zig: Path) -> list[str]:
    defines = [f"-D_LIBCPP_{setting}" for setting in _LIBCXX.split()]
    return [*_c_headers(zig), "-Xclang", "-cxx-isystem", "-Xclang", f"{zig}/lib/libcxx/include", *defines]


def support(zig: Path, objects: Sequence[Path], work: Path) -> list[Path]:
    """The builtins, and the rest of the math library if the objects need more. Each is built once, and cached."""
    # What an archive needs is not looked into.
    parsed = [elf.Object(path.read_bytes()) for path in objects if path.suffix == ".o"]
    needed = set().union(*(o.names(defined=False) for o in parsed)) - set().union(
        *(o.names(defined=True) for o in parsed)
    )
    needs_more = len(parsed) < len(objects) or any(
        not name.startswith((*_BUILTINS, b"_GLOBAL_", b"__init_array")) for name in needed
    )
    archives = []
    for name in ["c", "math"] * needs_more + ["compiler_rt"]:
        make = lambda name=name: _musl_math(zig) if name == "math" else _zig_library(zig, name)
        archives.append(work / f"{name}.a")
        archives[-1].write_bytes(cache.remembered(["hexagon", name, tool(zig, "").identity], make))
    return archives


def _zig_library(zig: Path, name: str) -> bytes:
    options = ["-target", "hexagon-linux-musl", "-mcpu", "hexagonv66", "-OReleaseSmall", "-fPIC", "-fno-compiler-rt"]
    options += ["-ffunction-sections", "-fdata-sections", "--name", "built", *["-lc"] * (name == "c")]
    with tempfile.TemporaryDirectory(prefix="jaxsplice-") as work:
        _run_in(work, [zig / "zig", "build-lib", zig / "lib" / f"{name}.zig", *options])
        return Path(work, "libbuilt.a").read_bytes()


def _musl_math(zig: Path) -> bytes:
    musl = zig / "lib/libc/musl"
    sources = [path for path in sorted((musl / "src/math").glob("*.c")) if not path.stem.endswith(("l", "l_r"))]
    private = [f"-I{musl}/{name}" for name in ("arch/hexagon", "arch/generic", "src/include", "src/internal")]
    flags = [
        "--target=hexagon-unknown-linux-musl",
        "-mv66",
        "-O2",
        "-w",
        "-fPIC",
        "-ffreestanding",
        "-ffp-contract=off",
    ]
    with tempfile.TemporaryDirectory(prefix="jaxsplice-") as work:
        _run_in(work, [zig / "zig", "clang", *flags, "-D_XOPEN_SOURCE=700", *private, *_c_headers(zig), "-c", *sources])
        _run_in(work, [zig / "zig", "ar", "qcsD", "built.a", *(f"{path.stem}.o" for path in sources)])
        return Path(work, "built.a").read_bytes()


def _run_in(work: str, command: list[str | Path]) -> None:
    environment = {**os.environ, "ZIG_GLOBAL_CACHE_DIR": work, "ZIG_LOCAL_CACHE_DIR": work}
    done = processes.run(command, cwd=work, env=environment)
    if done.returncode != 0:
        said = done.stderr[:5000].decode(errors="replace")
        raise CompileError(f"ziglang could not build Hexagon's support code:\n{said}\n{REMEDY}")
