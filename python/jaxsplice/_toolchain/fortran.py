"""Compiles the Fortran sources of a recipe with gfortran."""

import graphlib
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .._base.errors import CompileError
from . import fortran_text, processes
from .compiler import Compiler, find_tool
from .recipe import COMPILE_FLAGS, Recipe, is_fortran
from .runners import Argument, Done, Runner

_REMEDY = "Install gfortran (on Debian or Ubuntu: apt-get install gfortran), or set FC to it"
# A thread of XLA's has the usual stack of 8 MiB. Local arrays go there, so that threads do not share them, as long as
# each has at most 1 MiB and all together have at most _STACK_BYTES. Others are in static memory.
_ON_THE_STACK = (f"-fmax-stack-var-size={1 << 20}", "-fstack-usage")
_STACK_BYTES = 4 << 20

# As in fortran_allocations.h.
_WRAPPED = [f"-Wl,--wrap={name}" for name in ("malloc", "calloc", "realloc", "free")]
_INTRINSIC_MODULES = re.compile(r"iso_(c_binding|fortran_env)|ieee_(arithmetic|exceptions|features)|omp_lib(_kinds)?")
_ALLOCATING_INTRINSICS = re.compile(r"(pack|reshape|spread|shift|transpose)\(")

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
    prototypes: str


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


def write_allocator(work: Path) -> Path:
    path = work / "fortran_allocations.cpp"
    path.write_text("#define JAXSPLICE_DETAIL_WRAPS_MALLOC\n#include <jaxsplice/detail/fortran_allocations.h>\n")
    return path


def compile_all(gfortran: Compiler, recipe: Recipe, work: Path) -> Built:
    """Each file is compiled after those whose modules it uses."""
    sources = list(filter(is_fortran, recipe.sources))
    folders = {source: [source.parent, *recipe.search_dirs()] for source in sources}
    read = {source: _with_includes(source, folders[source]) for source in sources}
    whole = {source: "\n".join(files.values()) for source, files in read.items()}
    inputs = [path for files in read.values() for path in files]
    inputs += [path for source in sources for path in _outside_modules(source, whole, folders[source])]

    tool, objects, notes, prototypes = Compiler(gfortran.command, _InFolder(work)), [], b"", ""
    commands: dict[Path, list[str]] = {}
    for i, source in enumerate(_in_order(whole)):
        copy = work / f"fortran{i}{fortran_text.suffix_for_gfortran(source)}"
        name = re.sub(r'["\\]', r"\\\g<0>", str(source)).replace("\n", "?")
        text = fortran_text.with_harmless_comments(read[source][source], fortran_text.is_fixed_form(source))
        copy.write_bytes(f'# 1 "{name}"\n{text}\n'.encode(errors="surrogateescape"))
        objects.append(str(copy.with_suffix(".o")))
        searched = [f"-I{folder}" for folder in dict.fromkeys(folders[source]) if folder.is_dir()]
        arguments = [*_flags(recipe, source, whole[source]), *searched, copy.name]
        prototypes += _examine(tool, arguments, source, read[source])
        commands[source] = [*arguments, "-c", "-o", objects[-1]]
        notes += _compile(tool, recipe, source, [*_ON_THE_STACK, *commands[source]])
    if _stack_bytes(work) > _STACK_BYTES:  # gfortran's own limit keeps all but small arrays off the stack
        notes = b"".join(_compile(tool, recipe, source, arguments) for source, arguments in commands.items())
    if _keeps_its_allocations(recipe, whole):
        joined = str(work / "fortran.o")
        tool.run(["-r", "-nostdlib", *_WRAPPED, *objects, "-o", joined], "cannot link the Fortran sources together")
        objects = [joined]
    library = Path(os.fsdecode(tool.run(["-print-file-name=libgfortran.so"], "cannot run gfortran").stdout).strip())
    found_at = ["-Xlinker", f"-rpath={library.resolve().parent}"]
    return Built([*objects, str(library), *found_at], inputs, notes, prototypes)


def _keeps_its_allocations(recipe: Recipe, whole: Mapping[Path, str]) -> bool:
    """Whether each block that the Fortran allocates has its owner where the runtime looks, and no other code frees it.

    Only then can the runtime tell which blocks a STOP has abandoned. Any doubt answers no, which costs only a leak.
    """
    code = "\n".join(fortran_text.without_comments(whole[path], fortran_text.is_fixed_form(path)) for path in whole)
    squeezed = re.sub(r"[\s&]", "", code.lower())
    if "pointer" in squeezed:  # its target may have been handed to C
        return False
    # An allocatable can be another library's, through a module or an interface, or C's, through a descriptor.
    outside_modules = _names(_USED, code) - _names(_DEFINED, code)
    interfaces = re.findall(r"(?<!end)interface.*?endinterface", squeezed)
    if not all(map(_INTRINSIC_MODULES.fullmatch, outside_modules)) or recipe.mentions("CFI_"):
        return False
    if any("allocatable" in interface for interface in interfaces):
        return False
    # A component can lie in a block from gfortran's runtime, or in a C++ object.
    has_components = "allocatable" in squeezed.rpartition("endtype")[0]
    if has_components and (_ALLOCATING_INTRINSICS.search(squeezed) or recipe.mentions("State<")):
        return False
    return not any(flag.startswith("-flto") for flag in recipe.flags)  # whose objects have no calls to wrap yet


def _examine(tool: Compiler, arguments: Sequence[str], source: Path, files: dict[Path, str]) -> str:
    """Refuse a line that is too long, and return the C prototypes of the procedures, as far as gfortran has them."""
    options = ["-fsyntax-only", "-Wline-truncation", "-fno-diagnostics-show-caret", "-fc-prototypes"]
    given = [word for word in arguments if word != "-w"]
    done = tool.runner.run([*tool.command, *given, *options, "-fc-prototypes-external"], (), ())
    fortran_text.check_truncations(done.stderr.decode(errors="replace"), source, files)
    return done.stdout.decode(errors="replace")


def _compile(tool: Compiler, recipe: Recipe, source: Path, arguments: Sequence[str]) -> bytes:
    """Return the compiler's warnings."""
    said = tool.run([*arguments, *([] if recipe.is_serial else ["-Wsurprising"])], f"cannot compile {source}").stderr
    if array := _MADE_STATIC.search(said.decode(errors="replace")):
        raise CompileError(
            f"cannot compile {source} for threads: its local array {array[1]} is too large for the stack, so they "
            "would share it. Leave out serial=False, or make the array allocatable"
        )
    return said


def _stack_bytes(work: Path) -> int:
    """Return the size of all the procedures' frames together, from what -fstack-usage wrote."""
    reports = (path.read_bytes() for path in work.glob("fortran*.su"))
    return sum(int(size) for report in reports for size in re.findall(rb"\t(\d+)\t", report))


def _flags(recipe: Recipe, source: Path, text: str) -> list[str]:
    flags = [*COMPILE_FLAGS, *recipe.rounding_flags, *recipe.target.flags, *(f"-D{x}" for x in recipe.defines)]
    flags.append("-std=legacy" if fortran_text.is_fixed_form(source) else "-ffree-line-length-none")
    if recipe.is_checked and not fortran_text.has_sizes_of_one(text, fortran_text.is_fixed_form(source)):
        flags.append("-fcheck=bounds")
    return [*flags, *recipe.fortran_flags()]


def _with_includes(source: Path, folders: Sequence[Path]) -> dict[Path, str]:
    """The text of a file, and of all that it may include."""
    found: dict[Path, str] = {}
    waiting = [source]
    while waiting:
        path = waiting.pop()
        found[path] = fortran_text.text_of(path)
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
