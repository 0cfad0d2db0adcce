"""Compiles the Fortran sources of a recipe with gfortran."""

import graphlib
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .._errors import CompileError
from . import processes, texts
from .compiler import Compiler, find_tool
from .recipe import COMPILE_FLAGS, FIXED_FORM, Recipe, is_fortran
from .runners import Argument, Done, Runner

_REMEDY = "Install gfortran (on Debian or Ubuntu: apt-get install gfortran), or set FC to it"
# A thread of XLA's has the usual stack of 8 MiB. gfortran puts a larger local array than this in static memory.
_STACK_ARRAY_BYTES = 1 << 20

# As in fortran_runtime.h.
_WRAPPED = [f"-Wl,--wrap=_gfortran_st_{name}" for name in ("open", "read", "read_done", "write", "write_done")]

_OPTIONS = re.IGNORECASE | re.MULTILINE
_DEFINED = re.compile(r"^[ \t]*(?:module|submodule[ \t]*\(.*\))[ \t]+(\w+)[ \t]*(?:[!;]|$)", _OPTIONS)
_USED = re.compile(r"(?:^|;)[ \t]*use\b[ \t]*(?:,[ \t]*\w+[ \t]*)?(?:::)?[ \t]*(\w+)", _OPTIONS)
_EXTENDED = re.compile(r"^[ \t]*submodule[ \t]*\((?:.*:)?[ \t]*(\w+)[ \t]*\)", _OPTIONS)
_INCLUDED = re.compile(r"""^[ \t]*#?[ \t]*include[ \t]*["'<]([^"'>\n]+)""", _OPTIONS)
_MADE_STATIC = re.compile(r"Array (\S+)(?: at \(1\))? is larger than limit set by")


class Built(NamedTuple):
    to_link: list[str]
    inputs: list[Path]
    notes: bytes


@dataclass
class _InFolder(Runner):
    """gfortran looks for a module in its working folder first, where the user may have a stale one."""

    folder: Path

    def run(self, command: Sequence[Argument], inputs: Collection[Path] = (), outputs: Collection[Path] = ()) -> Done:
        return processes.run(command, cwd=self.folder, env={**os.environ, "LC_ALL": "C"})


def find_gfortran() -> Compiler | None:
    return find_tool("FC", ["gfortran"])


def no_gfortran() -> CompileError:
    return CompileError(f"a source is Fortran, but the PATH has no gfortran. {_REMEDY}")


def write_runtime(work: Path) -> Path:
    path = work / "fortran_runtime.cpp"
    path.write_text("#include <jaxsplice/detail/fortran_runtime.h>\n")
    return path


def compile_all(gfortran: Compiler, recipe: Recipe, work: Path) -> Built:
    """Each file is compiled after those whose modules it uses."""
    sources = list(filter(is_fortran, recipe.sources))
    folders = {source: [source.parent, *recipe.search_dirs()] for source in sources}
    read = {source: _with_includes(source, folders[source]) for source in sources}
    whole = {source: "\n".join(files.values()) for source, files in read.items()}
    inputs = [path for files in read.values() for path in files]
    inputs += [path for source in sources for path in _outside_modules(source, whole, folders[source])]

    tool, objects, notes = Compiler(gfortran.command, _InFolder(work)), [], b""
    for i, source in enumerate(_in_order(whole)):
        copy = work / f"fortran{i}{source.suffix.replace('77', '')}"
        name = re.sub(r'["\\]', r"\\\g<0>", str(source)).replace("\n", "?")
        copy.write_bytes(f'# 1 "{name}"\n{read[source][source]}\n'.encode(errors="surrogateescape"))
        objects.append(str(copy.with_suffix(".o")))
        searched = [f"-I{folder}" for folder in dict.fromkeys(folders[source]) if folder.is_dir()]
        arguments = [*_flags(recipe, source), *searched, "-c", copy.name, "-o", objects[-1]]
        said = tool.run(arguments, f"cannot compile {source}").stderr
        if array := _MADE_STATIC.search(said.decode(errors="replace")):
            raise CompileError(
                f"cannot compile {source} for threads: its local array {array[1]} is too large for the stack, so they "
                "would share it. Pass serial=True, or make the array allocatable"
            )
        notes += said
    library = Path(os.fsdecode(tool.run(["-print-file-name=libgfortran.so"], "cannot run gfortran").stdout).strip())
    found_at = ["-Xlinker", f"-rpath={library.resolve().parent}"]
    return Built([*objects, *_WRAPPED, str(library), *found_at], inputs, notes)


def _flags(recipe: Recipe, source: Path) -> list[str]:
    flags = [*COMPILE_FLAGS, *recipe.target.flags, *(f"-D{define}" for define in recipe.defines)]
    flags.append("-std=legacy" if source.suffix.lower() in FIXED_FORM else "-ffree-line-length-none")
    if not recipe.is_serial:
        flags += [f"-fmax-stack-var-size={_STACK_ARRAY_BYTES}", "-Wsurprising"]
    if recipe.is_checked:
        flags.append("-fcheck=bounds")
    return [*flags, *recipe.fortran_flags()]


def _with_includes(source: Path, folders: Sequence[Path]) -> dict[Path, str]:
    """The text of a file, and of all that it may include."""
    found: dict[Path, str] = {}
    waiting = [source]
    while waiting:
        path = waiting.pop()
        found[path] = re.sub(r"\r\n?", "\n", texts.text_of(path))
        nearby = _existing([path.parent, *folders], _INCLUDED.findall(found[path]))
        waiting += [included for included in nearby if included not in found]
    return found


def _existing(folders: Sequence[Path], names: Iterable[str]) -> list[Path]:
    return [Path(os.path.normpath(folder / name)) for name in names for folder in folders if (folder / name).is_file()]


def _names(pattern: re.Pattern[str], text: str) -> set[str]:
    return {name.lower() for name in pattern.findall(text)}


def _outside_modules(source: Path, whole: Mapping[Path, str], folders: Sequence[Path]) -> list[Path]:
    names = _names(_USED, whole[source]).difference(*(_names(_DEFINED, text) for text in whole.values()))
    return _existing(folders, (f"{name}.mod" for name in names))


def _in_order(whole: Mapping[Path, str]) -> list[Path]:
    homes = {name: source for source, text in whole.items() for name in _names(_DEFINED, text)}
    needs = {
        source: sorted({homes.get(name, source) for name in _names(_USED, text) | _names(_EXTENDED, text)} - {source})
        for source, text in whole.items()
    }
    try:
        return list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError:
        return list(whole)  # the preprocessor may break the cycle, and if not, gfortran names the module
