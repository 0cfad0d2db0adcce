"""Refuses kernels that would run other code, in a shared library that they call, than a linked program would.

The system's loader keeps a library for good once it has loaded it, and prefers the symbols that Python already has.
"""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

from .._base.errors import LoadError
from .._toolchain import elf
from .loader import file_with_symbol

# Python's own copies of these are the right ones.
SYSTEM = re.compile(r"(ld-linux.*|lib(c|m|mvec|dl|rt|pthread|gcc_s|stdc\+\+|c\+\+|c\+\+abi|[almt]san|ubsan))\.so")
_LIBRARY_TEMPLATES = re.compile(r"_Z(GV)?Z?N?K?(St|9__gnu_cxx|5Eigen)|_ZT[VTISC]|DW\.ref")
_loaded: dict[Path, bytes] = {}  # the digest that each file had when kernels first used it


def check_libraries(image: bytes, linked: Iterable[str], what: str) -> None:
    """`linked` names the files that went into the image, of which the shared libraries matter here."""
    names = (name for name in linked if re.search(r"\.so(\.\d+)*$", name) and not SYSTEM.match(Path(name).name))
    files = {Path(name): data for name in names if (data := Path(name).read_bytes()).startswith(b"\x7fELF")}
    digests = {path: hashlib.sha256(data).digest() for path, data in files.items()}
    for path, data in files.items():
        if _loaded.get(path) not in (None, digests[path]):
            raise LoadError(
                f"{path} has changed, but this process has loaded it already, and would keep running the old code. "
                "Restart Python, or give the new build another file name, or link a static library"
            )
        _check_symbols(elf.Library(image), path, elf.Library(data), what)
    _loaded.update(digests)


def _without_version(path: str | Path) -> str:
    return Path(path).name.partition(".so")[0]


def _check_symbols(own: elf.Library, path: Path, library: elf.Library, what: str) -> None:
    exported = library.exported()
    # A weak symbol is an inline function or a template's instance, of which any copy will do.
    for name in sorted(own.imported() & {name for name, is_weak in exported.items() if not is_weak}):
        if (holder := file_with_symbol(name)) and _without_version(holder) != _without_version(path):
            raise LoadError(
                f"{what} calls {name} in {path}, but this process has a {name} in {holder}, which would run instead. "
                "Rename it, or link a static library"
            )
    for name in own.variables() or ():
        if exported.get(name) and not _LIBRARY_TEMPLATES.match(name):
            raise LoadError(
                f"{what} and {path} would each have their own copy of the inline variable {name}. Define it in the "
                "library's source and not in its header, or link a static library"
            )
