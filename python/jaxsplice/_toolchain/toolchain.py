"""The steps of a build, for the host or for another target."""

import os
import re
import tempfile
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._base.errors import CompileError
from .._base.locations import include_dir
from . import hexagon
from .build import source_arguments
from .compiler import Compiler
from .recipe import COMPILE_FLAGS
from .runners import Argument
from .target import Target

PathLike = str | os.PathLike[str]
Linker = Callable[[Path, list[Path], list[str]], None]
_INCLUDE = re.compile(rb'^\s*#\s*include\s*[<"]([^>"\n]+)', re.MULTILINE)

_linkers: dict[str, Linker] = {}


def register_linker(target: str, linker: Linker | None) -> None:
    """Has `linker(output, objects, flags)` link shared libraries for a target, in place of its toolchain.

    `target` is a name such as "hexagon-v68", or "hexagon" for all versions. None removes the linker.
    """
    if not re.fullmatch(r"host|x86_64|aarch64|hexagon(-v\d\d)?", str(target)) or not (
        linker is None or callable(linker)
    ):
        raise TypeError("register_linker takes the name of a target, and then a function or None")
    _linkers.pop(target, None)
    _linkers.update({target: linker} if linker else {})


@dataclass(frozen=True, repr=False)
class Toolchain:
    """The tools for one target, from `jaxsplice.aot.toolchain`. Each step returns the path of its output."""

    name: str
    version: str
    _target: Target
    _compiler: Compiler
    _linker: Compiler
    _archiver: Compiler
    _compile_flags: tuple[str, ...]
    _link_flags: tuple[str, ...]
    # Given the objects and a folder to work in, the archives that must be linked after them.
    _support: Callable[[Sequence[Path], Path], list[Path]] = lambda objects, folder: []

    __module__ = "jaxsplice.aot"

    def __repr__(self) -> str:
        return f"<jaxsplice toolchain for {self.name}: {self.version}>"

    def compile(
        self, source: PathLike, output: PathLike, *, include_dirs: Iterable[PathLike] = (), flags: Iterable[str] = ()
    ) -> Path:
        """Compiles C++17, or a .c file as C, to an object. It can include jaxsplice's headers."""
        path, folders = _existing(source), [include_dir(), *map(_absolute, include_dirs)]
        language = ["-x", "c", "-std=gnu11"] if path.suffix == ".c" else ["-x", "c++", "-std=gnu++17"]
        searched = [word for folder in folders for word in ("-I", folder)]
        with tempfile.TemporaryDirectory(prefix="jaxsplice-") as work:
            *options, read = source_arguments(path, Path(work, "utf8"))
            inputs = [] if self._compiler.runner.is_local else _with_includes(Path(read), [path.parent, *folders])
            arguments = [
                *language,
                *COMPILE_FLAGS,
                *self._compile_flags,
                *searched,
                *_words(flags),
                *options,
                "-c",
                read,
            ]
            failure = f"cannot compile {path} for {self.name}"
            if self._target.triple == "hexagon":
                inputs = [self._mended(arguments, failure, inputs, Path(work, "mended.ll"))]
                arguments = [
                    *self._compile_flags,
                    "-w",
                    "-O2",
                    "-fPIC",
                    "-Xclang",
                    "-disable-llvm-passes",
                    "-c",
                    *inputs,
                ]
            return self._make(self._compiler, arguments, failure, inputs, output)

    def _mended(self, arguments: list[Argument], failure: str, inputs: list[Path], output: Path) -> Path:
        to_text = lambda *more: self._make(
            self._compiler, [*arguments, *more, "-S", "-emit-llvm"], failure, inputs, output
        )
        if hexagon.needs_scalar_code(to_text().read_bytes()):
            warnings.warn(
                f"{Path(arguments[-1]).name} is built without HVX, because the compiler would get its vectors of bools "
                "wrong. They come from such things as any() and all()",
                stacklevel=3,
            )
            to_text(*hexagon.SCALAR_FLAGS)
        output.write_bytes(hexagon.keep_nans(output.read_bytes()))
        return output

    def pack(self, data: bytes | bytearray, output: PathLike, *, symbol: str) -> Path:
        """Makes an object with `data` as the read-only array `symbol`, and its length as the uint64 `symbol_size`."""
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", symbol):
            raise ValueError(f"the symbol must be a C identifier, but got {symbol!r}")
        with tempfile.TemporaryDirectory(prefix="jaxsplice-") as work:
            blob, source = Path(work, "jaxsplice.blob"), Path(work, "pack.s")
            blob.write_bytes(data)
            lines = ['.section .note.GNU-stack,"",%progbits', f'.section .rodata.{symbol},"a",%progbits']
            arrays = [
                (symbol, f'.incbin "{blob.name}"'),
                (f"{symbol}_size", f".long {len(data) % 2**32}, {len(data) >> 32}"),
            ]
            for name, contents in arrays:
                lines += [f".globl {name}", f".type {name},%object", ".balign 128", f"{name}:", contents]
                lines += [f".size {name},.-{name}"]
            source.write_text("\n".join([*lines, ""]))
            flags = [flag for flag in self._compile_flags if flag.startswith(("--target", "-mv", "-mcpu"))]
            arguments: list[Argument] = [*flags, "-I", Path(work), "-c", source]
            return self._make(self._compiler, arguments, f"cannot pack {symbol}", [source, blob], output)

    def link_shared(self, objects: Iterable[PathLike], output: PathLike, *, flags: Iterable[str] = ()) -> Path:
        """Links objects into a shared library, with the linker that is registered for the target, if any."""
        paths = _all_existing(objects)
        if linker := _linkers.get(self.name) or _linkers.get(self.name.partition("-")[0]):
            _absolute(output).unlink(missing_ok=True)
            linker(_absolute(output), paths, _words(flags))
            if not _absolute(output).is_file():
                raise CompileError(f"the linker that is registered for {self.name} did not write {output}")
            return _absolute(output)
        return self._link(paths, output, ["-shared", *_words(flags)])

    def archive(self, objects: Iterable[PathLike], output: PathLike) -> Path:
        """Gathers objects into a static library."""
        paths, library = _all_existing(objects), _absolute(output)
        library.unlink(missing_ok=True)
        self._archiver.run(["qcsD", library, *paths], f"cannot make {library}", paths, [library])
        return library

    def _link(self, objects: list[Path], output: PathLike, flags: Sequence[str]) -> Path:
        with tempfile.TemporaryDirectory(prefix="jaxsplice-") as work:
            support = self._support(objects, Path(work))
            arguments: list[Argument] = [*self._link_flags, *objects, *flags, *support]
            return self._make(self._linker, arguments, f"cannot link for {self.name}", [*objects, *support], output)

    @staticmethod
    def _make(
        tool: Compiler, arguments: Sequence[Argument], failure: str, inputs: list[Path], output: PathLike
    ) -> Path:
        path = _absolute(output)
        tool.run([*arguments, "-o", path], failure, inputs, [path])
        if not path.is_file():
            raise CompileError(f"{failure}: {tool.command[0]} made no file")
        return path


def _absolute(path: PathLike) -> Path:
    return Path(path).expanduser().absolute()


def _existing(path: PathLike) -> Path:
    if not _absolute(path).is_file():
        raise CompileError(f"there is no file {_absolute(path)}")
    return _absolute(path)


def _all_existing(paths: PathLike | Iterable[PathLike]) -> list[Path]:
    return list(map(_existing, [paths] if isinstance(paths, str | os.PathLike) else paths))


def _words(flags: Iterable[str]) -> list[str]:
    if isinstance(flags, str):
        raise TypeError(f"flags must be a list with one word in each item, such as {flags.split()}")
    return list(flags)


def _with_includes(source: Path, folders: list[Path]) -> list[Path]:
    """The files that a container must be given. An #include of a macro is not followed."""
    found = [source]
    for path in found:
        for name in _INCLUDE.findall(path.read_bytes()):
            candidates = (Path(os.path.abspath(folder / os.fsdecode(name))) for folder in (path.parent, *folders))
            found += [header for header in dict.fromkeys(candidates) if header.is_file() and header not in found]
    return found
