"""Compiles a LibraryPlan into a shared library, a static library and a header.

Each library has its own copy of the runtime. The symbols of its objects are given the library's name as a prefix, so
that several libraries can be linked into one program.
"""

import dataclasses
import hashlib
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .. import _module, _toolchain
from .._base.errors import CompileError
from .._base.files import replacing
from .._base.locations import cpp_dir
from .._module import reader
from .._toolchain import Toolchain, cache, elf, hexagon, processes
from . import manifest
from .glue import Glue, unit_prefix
from .plan import Unit

FREESTANDING = ("-fno-exceptions", "-fno-rtti", "-fno-stack-protector", "-fno-threadsafe-statics")


def build_files(glue: Glue, tools: Toolchain, out_dir: Path) -> list[Path]:
    """Build the shared library, the static library and the header, and return their paths in that order.

    Nothing is written to `out_dir` unless all three build.
    """
    name, units = glue.name, glue.plan.units
    with (
        tempfile.TemporaryDirectory(prefix="jaxsplice-") as folder,
        processes.pool() as pool,
    ):
        work = Path(folder)
        header = work / f"{name}.h"
        header.write_text(glue.header())
        jobs = [pool.submit(_compile_unit, tools, unit, work, unit_prefix(name, i)) for i, unit in enumerate(units)]
        objects = _core_objects(glue, tools, work)
        objects += [path for job in jobs for path in job.result()]
        shared = tools.link_shared(objects, work / f"lib{name}.so", flags=_link_flags(glue, tools))
        built = [shared, tools.archive(objects, work / f"lib{name}.a"), header]
        out_dir.mkdir(parents=True, exist_ok=True)
        for path in built:
            with path.open("rb") as file, replacing(out_dir / path.name) as copy:
                shutil.copyfileobj(file, copy)
        return [out_dir / path.name for path in built]


def _core_objects(glue: Glue, tools: Toolchain, work: Path) -> list[Path]:
    """Build the objects that every library has: the runtime, the entry point, the module and the weights."""
    name = glue.name
    module = _module.write(glue.plan.module)
    blob, offset = manifest.pack(_manifest_fields(glue, tools), module)
    source = work / "entry.cpp"
    source.write_text(glue.source(offset, len(module), reader.count_slices(module)))
    portable = _portable(tools)
    code = [
        _compile_runtime(portable, work / "runtime.o"),
        portable.compile(source, work / "entry.o", include_dirs=[cpp_dir()], flags=FREESTANDING),
    ]
    _prefix_symbols(code, f"{name}_jaxsplice_", kept={f"{name}_run".encode(), f"{name}_error".encode()})
    return [
        *code,
        tools.pack(blob, work / "module.o", symbol=f"{name}_module"),
        tools.pack(glue.plan.weights, work / "weights.o", symbol=f"{name}_weights"),
    ]


def _link_flags(glue: Glue, tools: Toolchain) -> list[str]:
    recipes = [_for_target(tools, unit.recipe) for unit in glue.plan.units if unit.digest]
    if tools.name.startswith("hexagon"):
        return [flag for recipe in recipes for flag in recipe.bare_link_flags()]
    flags = [flag for recipe in recipes for flag in recipe.own_link_flags()]
    return [*flags, "-Wl,-z,defs", f"-Wl,-soname,lib{glue.name}.so"]


def _manifest_fields(glue: Glue, tools: Toolchain) -> dict[str, object]:
    return {
        "name": glue.name,
        "target": " ".join([tools.name, *glue.target.features]),
        "compiler": tools.version,
        "arrays": [f"{label}: {var.whole}" for var, label in glue.arrays.items()],
        "workspace_bytes": glue.workspace_bytes,
        "weight_bytes": len(glue.plan.weights),
    }


def _portable(tools: Toolchain) -> Toolchain:
    """Return the toolchain without its flags for a particular CPU.

    That suits the code that runs before the CPU has been checked, and that vectors would only make larger.
    """
    if tools.name == "host":
        tuned = set(tools._target.flags)
    else:
        tuned = {flag for flag in tools._compile_flags if "hvx" in flag or flag == "-fvectorize"}
    return dataclasses.replace(tools, _compile_flags=tuple(flag for flag in tools._compile_flags if flag not in tuned))


def _compile_runtime(tools: Toolchain, output: Path) -> Path:
    """Compile the runtime as one object, or take it from the cache."""
    root = cpp_dir()
    files = sorted(path for part in ("include", "runtime", "standalone") for path in (root / part).rglob("*.[hc]*"))
    flags = (*FREESTANDING, "-Os" if tools.name.startswith("hexagon") else "-O2")

    def make() -> bytes:
        source = output.with_suffix(".cpp")
        source.write_text("".join(f'#include "{path.relative_to(root)}"\n' for path in files if path.suffix == ".cc"))
        return tools.compile(source, output, include_dirs=[root], flags=flags).read_bytes()

    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    key = [digest, tools.version, tools._compiler.command, tools._compile_flags, flags]
    output.write_bytes(cache.remembered(key, make))
    return output


def _for_target(tools: Toolchain, recipe: _toolchain.Recipe) -> _toolchain.Recipe:
    """Return the recipe without the flags that are about this machine's CPU, unless this machine is the target."""
    if tools.name == "host":
        return recipe
    return dataclasses.replace(recipe, flags=tuple(flag for flag in recipe.flags if not flag.startswith("-m")))


def _compile_unit(tools: Toolchain, unit: Unit, work: Path, prefix: str) -> list[Path]:
    """Compile the sources of a unit, and return their objects, whose symbols then start with `prefix`."""
    if unit.digest and not _toolchain.still_builds(unit.recipe, unit.digest):
        raise CompileError(
            f"the source of the kernel {unit.kernels[0]} has changed or gone since it was loaded, so the library would "
            "differ from the function. Load it again"
        )
    recipe = _for_target(tools, unit.recipe)
    defines = [f"-D{define}" for define in (*recipe.defines, "JAXSPLICE_DETAIL_STANDALONE")]
    objects = []
    for i, source in enumerate([*recipe.sources, *recipe.write_inline(work, prefix)]):
        flags = [*defines, *recipe.own_flags(source.suffix == ".c"), "-fno-lto"]
        objects.append(tools.compile(source, work / f"{prefix}{i}.o", include_dirs=recipe.include_dirs, flags=flags))
    _prefix_symbols(objects, prefix)
    parsed = [elf.Object(path.read_bytes()) for path in objects]
    lacking = hexagon.missing_from_cpp(name for item in parsed for name in item.names(defined=False))
    if lacking and tools._target.triple == "hexagon" and tools._linker.command[0].rpartition("/")[2] != "hexagon-link":
        raise CompileError(
            f"the kernel {unit.kernels[0]} needs a built C++ library, which only Qualcomm's SDK has for Hexagon: "
            f"{', '.join(lacking[:3])}. Use Context::scratch for memory, Context::fail for errors, and give std::sort "
            "a comparison of your own"
        )
    return objects


def _prefix_symbols(paths: Sequence[Path], prefix: str, kept: set[bytes] | None = None) -> None:
    """Put a prefix on each symbol that these objects define, except the `kept` ones. The files are rewritten."""
    objects = [elf.Object(path.read_bytes()) for path in paths]
    symbols = set().union(*(item.names(defined=True) for item in objects)) - (kept or set())
    for path, item in zip(paths, objects, strict=True):
        path.write_bytes(item.renamed(symbols, prefix.encode()))
