"""C++ functions as JAX operations."""

import dataclasses
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from . import _toolchain
from ._base import locations
from ._base.errors import LoadError
from ._kernels import ON_DEMAND, Kernel, Library, Source, State
from ._toolchain import nvcc

__all__ = ["Kernel", "Library", "State", "include_dir", "load", "load_inline", "load_library"]

_Path = str | os.PathLike[str]
_Defines = Mapping[str, object] | Iterable[str]


def load(
    sources: _Path | Iterable[_Path],
    *,
    include_dirs: _Path | Iterable[_Path] = (),
    flags: Iterable[str] = (),
    libraries: _Path | Iterable[_Path] = (),
    defines: _Defines = (),
    serial: bool | None = None,
    checked: bool | None = None,
) -> Library:
    """Builds source files for this CPU, or takes them from the cache, and returns their kernels.

    Call it again after an edit to get the new code. Kernels that were loaded earlier keep theirs.

    Args:
      sources: a path, or several. A `.c` file is C, a `.cu` file is CUDA, a `.f` or `.f90` file and its kin are
        Fortran, and any other is C++17.
      include_dirs: folders to search for headers.
      flags: more arguments for the compiler and the linker, one word each, such as `"-std=c++20"`.
      libraries: names, such as `"gsl"` for `-lgsl`, or the paths of shared or static libraries.
      defines: macros, as `{"N": 4, "FLAG": None}` or `["N=4", "FLAG"]`.
      serial: whether calls take turns with all other serial code in the process. By default they do if the code has
        global or static variables, or can change a `js::State`. False promises that it is thread-safe all the same.
      checked: whether an index that is out of range, of a view or a Fortran array, fails the call. By default it does,
        except in a `.cu` file. True refuses such a file.

    Raises:
      CompileError: there is no compiler, or it refused the source.
      LoadError: a signature does not match its function, or the source has no kernel.
    """
    paths = tuple(dict.fromkeys(map(_source_path, _listed(sources))))
    if not paths:
        raise ValueError("load needs at least one source file")
    recipe = _recipe(include_dirs, flags, libraries, defines, sources=paths)
    return _build(recipe, ", ".join(map(str, paths)), serial, checked)


def load_inline(
    source: str,
    *,
    include_dirs: _Path | Iterable[_Path] = (),
    flags: Iterable[str] = (),
    libraries: _Path | Iterable[_Path] = (),
    defines: _Defines = (),
    cuda: bool = False,
    serial: bool | None = None,
    checked: bool | None = None,
) -> Library:
    """Like `load`, for C++ in a string, or with `cuda`, CUDA. Messages call it inline.cpp or inline.cu."""
    if not isinstance(source, str):
        raise TypeError(f"load_inline takes C++ source as a str, but got {type(source).__name__}. For a file, use load")
    recipe = _recipe(include_dirs, flags, libraries, defines, inline=source, inline_is_cuda=bool(cuda))
    return _build(recipe, "the inline source", serial, checked)


def load_library(library: _Path | ModuleType, *, serial: bool | None = None) -> Library:
    """Returns the kernels of a shared library that is already built. This needs no compiler.

    Args:
      library: the library's path, or an imported extension module, such as one from cppimport. Its
        kernels then share their globals with the module.
      serial: as for `load`.

    Raises:
      LoadError: it is missing or damaged, has no kernels, or is built for another CPU.
    """
    if isinstance(library, ModuleType):
        if not getattr(library, "__file__", None):
            raise LoadError(f"the module {library.__name__} has no file")
        library = str(library.__file__)
    path = _absolute(library)
    try:
        data = path.read_bytes()
    except OSError as error:
        raise LoadError(f"cannot read the library {path}: {error.strerror}") from None
    return Library(Source.opened(data, path, _setting(serial)))


def include_dir() -> str:
    """The folder that holds jaxsplice/kernel.h, for a build of your own."""
    return str(locations.include_dir())


def _listed(items: Any) -> list[Any]:
    return [items] if isinstance(items, str | bytes | os.PathLike) else list(items)


def _absolute(path: _Path) -> Path:
    return Path(os.path.expanduser(os.fsdecode(path))).absolute()


def _source_path(source: _Path) -> Path:
    path = _absolute(source)
    if re.search(r"JAXSPLICE_(KERNEL|DIFFERENTIABLE)\w*\(", str(path)) and not os.path.exists(path):
        raise ValueError("load takes the paths of source files. For source in a string, use load_inline")
    if path.suffix in (".so", ".a", ".o"):
        raise ValueError(f"{path} is already built. Use load_library for kernels, or libraries= for what they call")
    return path


def _library(item: _Path) -> str | Path:
    is_name = isinstance(item, str) and os.sep not in item and not item.endswith((".a", ".o", ".so"))
    return str(item).removeprefix("-l") if is_name else _absolute(item)


def _macros(defines: _Defines) -> list[str]:
    if not isinstance(defines, Mapping):
        return _listed(defines)
    values = {name: int(value) if isinstance(value, bool) else value for name, value in defines.items()}
    return [name if value is None else f"{name}={value}" for name, value in values.items()]


def _recipe(include_dirs: Any, flags: Any, libraries: Any, defines: _Defines, **source: Any) -> _toolchain.Recipe:
    if isinstance(flags, str):
        raise TypeError(f"flags must be a list with one word in each item, such as {flags.split()}")
    return _toolchain.Recipe(
        _toolchain.host_target(),
        include_dirs=tuple(map(_absolute, _listed(include_dirs))),
        defines=(*_macros(defines), ON_DEMAND),
        flags=tuple(map(os.fspath, flags)),
        libraries=tuple(map(_library, _listed(libraries))),
        **source,
    )


def _build(recipe: _toolchain.Recipe, what: str, serial: bool | None, checked: bool | None) -> Library:
    if recipe.has_cuda:
        if checked:
            raise ValueError("checked=True cannot check the code of a GPU. Run it under compute-sanitizer instead")
        gpus = nvcc.buildable(_toolchain.host_gpus())
        recipe = dataclasses.replace(recipe, target=dataclasses.replace(recipe.target, gpus=gpus))
    serial = _setting(serial)
    if checked is not None:
        recipe = recipe.with_checks(bool(checked))
    recipe = dataclasses.replace(recipe, is_serial=serial is not False)
    return Library(Source.built(recipe.with_guards(), what, serial))


def _setting(serial: object) -> bool | None:
    return None if serial is None else bool(serial)
