"""Finds and checks the tools for a target."""

import dataclasses
import functools
import os
import platform
import re
import shlex
import shutil
from collections.abc import Iterable
from pathlib import Path

from .._base.errors import CompileError
from . import ziglang
from .compiler import Compiler, find_compiler, no_compiler
from .runners import Container, Runner
from .target import Target, host_target
from .toolchain import Toolchain

HEXAGON_VERSIONS = ("v66", "v67", "v68", "v69", "v71", "v73")
TARGETS = ("host", "x86_64", "aarch64", *(f"hexagon-{version}" for version in HEXAGON_VERSIONS))
_OLDEST_CLANG, _OLDEST_SDK = (14, 0), (8, 5)
_SECTIONS = ("-ffunction-sections", "-fdata-sections")
_CLANG_REMEDY = "Install clang and lld, version 14 or later (on Debian: apt-get install clang lld)"
_DSP_FLAGS = ("-G0", "-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics", "-fno-stack-protector", *_SECTIONS)


def toolchain(
    target: str = "host", *, hvx: bool = True, runner: Runner | None = None, verbose: bool = False
) -> Toolchain:
    """Finds the tools for a target.

    Args:
      target: "host" for this very CPU; "x86_64" or "aarch64" for any of that kind; or "hexagon-v66" to "hexagon-v73".
      hvx: whether Hexagon code may use 128-byte integer vectors.
      runner: a `Bubblewrap` or a `Container` in which to find and run the tools.
      verbose: whether to print each command to standard error.

    Raises:
      CompileError: a tool is missing or too old. The message says what to install.
    """
    if target not in TARGETS:
        raise ValueError(f"the target must be one of {', '.join(TARGETS)}, but got {target!r}")
    image = os.environ.get("HEXAGON_SDK_DOCKER_IMAGE")
    if not target.startswith("hexagon"):
        return _linux(target, _Finder(runner or Runner(), verbose))
    root = os.environ.get("HEXAGON_TOOLCHAIN")
    if runner is None and image and not (root and os.path.isdir(root)):
        return _qualcomm(target, hvx, _Finder(Container(image), verbose))
    return (_qualcomm if root else open_hexagon)(target, hvx, _Finder(runner or Runner(), verbose))


@dataclasses.dataclass(frozen=True)
class _Finder:
    runner: Runner = dataclasses.field(default_factory=Runner)
    verbose: bool = False

    def tool(self, *command: str) -> Compiler:
        return Compiler(command, self.runner, self.verbose)

    def version(self, tool: Compiler) -> tuple[str, tuple[int, ...]]:
        """The first line that it prints, and the number there."""
        text = tool.run(["--version"], f"cannot run {tool.command[0]}").stdout.decode(errors="replace").strip()
        number = re.search(r"(?:version|LLD|\)) (\d+)\.(\d+)", text)
        return text.partition("\n")[0], tuple(map(int, number.groups())) if number else ()

    def first(self, names: Iterable[str]) -> str | None:
        if self.runner.is_local:
            return next(filter(None, map(shutil.which, names)), None)
        return next((name for name in names if self.runner.run([name, "--version"]).returncode == 0), None)

    def llvm(self, name: str) -> str | None:
        """On this machine, the newest that is installed."""
        numbered = [f"{name}-{number}" for number in range(40, 13, -1)]
        return self.first([*numbered, name] if self.runner.is_local else [name])

    def clang(self, target: str, alternative: str = "") -> tuple[Compiler, str, str]:
        """With its version, and the path of lld."""
        clang, lld = self.llvm("clang++"), self.llvm("ld.lld")
        if not (clang and lld):
            raise CompileError(
                f"{'lld' if clang else 'clang'} was not found, for {target}. {_CLANG_REMEDY}{alternative}"
            )
        text, number = self.version(self.tool(clang))
        if number < _OLDEST_CLANG:
            raise CompileError(f"{clang} is too old for {target}: {text}. {_CLANG_REMEDY}{alternative}")
        return self.tool(clang), text, lld

    def archiver(self) -> Compiler:
        if path := self.first(["ar"]) or self.llvm("llvm-ar"):
            return self.tool(path)
        raise CompileError("ar was not found. Install it (on Debian: apt-get install binutils)")

    def variable(self, name: str) -> str | None:
        """From this process's environment, or else the container's."""
        if os.environ.get(name) or self.runner.is_local:
            return os.environ.get(name)
        return self.runner.run(["printenv", name]).stdout.decode().strip() or None


def _linux(name: str, find: _Finder) -> Toolchain:
    target = host_target() if name == "host" else Target(f"{name}-linux-gnu")
    flags, linking = [*target.flags, *_SECTIONS], ["-Wl,--gc-sections", "-Wl,--as-needed"]
    if name in ("host", platform.machine()):
        local = find_compiler() if find.runner.is_local else Compiler(("c++",))
        if local is None:
            raise no_compiler()
        compiler = find.tool(*local.command)
        version = find.version(compiler)[0]
    else:
        compiler, version, lld = find.clang(name)
        flags += [f"--target={target.triple}"]
        linking += [f"--target={target.triple}", "-fuse-ld=lld", *[f"--ld-path={lld}"] * os.path.isabs(lld)]
        for library in ("crti.o", "libstdc++.so"):
            if not compiler.run([flags[-1], f"-print-file-name={library}"], "cannot run clang").stdout.startswith(b"/"):
                kind = {"aarch64": "arm64", "x86_64": "amd64"}[name]
                raise CompileError(
                    f"the C and C++ libraries for {name} were not found. Install them (on Debian: apt-get install "
                    f"libc6-dev-{kind}-cross libstdc++-12-dev-{kind}-cross, with your version of g++ for the 12)"
                )
    return Toolchain(name, version, target, compiler, compiler, find.archiver(), tuple(flags), tuple(linking))


def _hexagon(name: str, hvx: bool) -> tuple[Target, list[str]]:
    version = name.removeprefix("hexagon-")
    # Floating-point HVX is not IEEE arithmetic, and no emulator here runs it.
    vectors = ["-mhvx", "-mhvx-length=128b", "-fvectorize", *["-mno-hvx-qfloat"] * (version >= "v68")]
    return Target("hexagon", (version, *["hvx"] * hvx)), [f"-m{version}", *_DSP_FLAGS, *vectors * hvx]


def open_hexagon(name: str, hvx: bool = True, find: _Finder | None = None) -> Toolchain:
    """Without Qualcomm's SDK. ziglang's clang comes first, because ziglang's C++ headers need one as new."""
    find = find or _Finder()
    target, flags = _hexagon(name, hvx)
    flags.append("--target=hexagon-unknown-linux-musl")
    linking = ("--gc-sections", "--exclude-libs=ALL")
    if (zig := ziglang.folder()) and find.runner.is_local:
        tools = [ziglang.tool(zig, tool, find.verbose) for tool in ("clang", "ld.lld", "ar")]
        support = functools.partial(ziglang.support, zig)
        all_flags = (*flags, *ziglang.header_flags(zig))
        return Toolchain(
            name, find.version(tools[0])[0], target, tools[0], tools[1], tools[2], all_flags, linking, support
        )
    compiler, version, lld = find.clang(name, f". Or: {ziglang.REMEDY}. Or set HEXAGON_TOOLCHAIN to Qualcomm's")
    all_flags = (*flags, "-ffreestanding", "-nostdlibinc")
    return Toolchain(name, version, target, compiler, find.tool(lld), find.archiver(), all_flags, linking)


def _qualcomm(name: str, hvx: bool, find: _Finder) -> Toolchain:
    (target, flags), root, sdk = (
        _hexagon(name, hvx),
        find.variable("HEXAGON_TOOLCHAIN"),
        find.variable("HEXAGON_SDK_ROOT"),
    )
    if not root:
        raise CompileError(f"HEXAGON_TOOLCHAIN is not set, here or in {find.runner}. Set it to the SDK's Tools folder")

    def part(variable: str, folder: str, path: str) -> str:
        whole = os.path.join(folder, path)
        if find.runner.is_local and not Path(whole).exists():
            raise CompileError(
                f"{variable} is {folder}, which has no {path}. Install Qualcomm's Hexagon SDK with support for "
                f"{target.features[0]} there, or unset {variable}"
            )
        return whole

    compiler, linker = (
        find.tool(part("HEXAGON_TOOLCHAIN", root, f"bin/hexagon-{tool}")) for tool in ("clang++", "link")
    )
    version, number = find.version(compiler)
    if number < _OLDEST_SDK:
        raise CompileError(
            f"HEXAGON_TOOLCHAIN has {version!r}, but version 8.5 or later is needed. Install a newer SDK"
        )
    libgcc = part("HEXAGON_TOOLCHAIN", root, f"target/hexagon/lib/{target.features[0]}/G0/pic/libgcc.so")
    for path, inner in [("incs", ["stddef"]), (f"rtos/qurt/compute{target.features[0]}/include", ["qurt", "posix"])]:
        flags += [f"-I{part('HEXAGON_SDK_ROOT', sdk, path)}/{folder}" for folder in ("", *inner)] if sdk else []
    try:
        linking = (*shlex.split(os.environ.get("HEXAGON_SHARED_LINK_FLAGS", "")), libgcc)
    except ValueError as error:
        raise CompileError(f"cannot read HEXAGON_SHARED_LINK_FLAGS: {error}") from None
    own = find.first([os.path.join(root, "bin/hexagon-ar")])
    archiver = find.tool(own) if own else find.archiver()
    return Toolchain(name, version, target, compiler, linker, archiver, tuple(flags), linking)
