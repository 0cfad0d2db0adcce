"""Compiles a plan into a shared library, a static one and a header."""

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
    """The shared library, the static library and the header. Nothing is written to `out_dir` unless all build."""
    name, plan = glue.name, glue.plan
    with (
        tempfile.TemporaryDirectory(prefix="jaxsplice-") as folder,
        processes.pool() as pool,
    ):
        work = Path(folder)
        (header := work / f"{name}.h").write_text(glue.header())
        units = [
            pool.submit(_compile_unit, tools, unit, work, unit_prefix(name, i)) for i, unit in enumerate(plan.units)
        ]
        module = _module.write(plan.module)
        blob, offset = manifest.pack(_fields(glue, tools), module)
        (source := work / "entry.cpp").write_text(glue.source(offset, len(module), reader.count_slices(module)))
        portable = _portable(tools)
        own = [
            _runtime(portable, work / "runtime.o"),
            portable.compile(source, work / "entry.o", include_dirs=[cpp_dir()], flags=FREESTANDING),
        ]
        _rename(own, f"{name}_jaxsplice_", kept={f"{name}_run".encode(), f"{name}_error".encode()})
        own.append(tools.pack(blob, work / "module.o", symbol=f"{name}_module"))
        own.append(tools.pack(plan.weights, work / "weights.o", symbol=f"{name}_weights"))
        objects = [*own, *(path for unit in units for path in unit.result())]
        recipes = [_for_target(tools, unit.recipe) for unit in plan.units if unit.digest]
        if tools.name.startswith("hexagon"):
            flags = [flag for recipe in recipes for flag in recipe.bare_link_flags()]
        else:
            flags = [flag for recipe in recipes for flag in recipe.own_link_flags()]
            flags += ["-Wl,-z,defs", f"-Wl,-soname,lib{name}.so"]
        shared = tools.link_shared(objects, work / f"lib{name}.so", flags=flags)
        built = [shared, tools.archive(objects, work / f"lib{name}.a"), header]
        out_dir.mkdir(parents=True, exist_ok=True)
        for path in built:
            with path.open("rb") as file, replacing(out_dir / path.name) as copy:
                shutil.copyfileobj(file, copy)
        return [out_dir / path.name for path in built]


def _fields(glue: Glue, tools: Toolchain) -> dict[str, object]:
    return {
        "name": glue.name,
        "target": " ".join([tools.name, *glue.target.features]),
        "compiler": tools.version,
        "arrays": [f"{label}: {var.whole}" for var, label in glue.arrays.items()],
        "workspace_bytes": glue.workspace_bytes,
        "weight_bytes": len(glue.plan.weights),
    }


def _portable(tools: Toolchain) -> Toolchain:
    """For the code that runs before the CPU has been checked, and that vectors would only make larger."""
    if tools.name == "host":
        tuned = set(tools._target.flags)
    else:
        tuned = {flag for flag in tools._compile_flags if "hvx" in flag or flag == "-fvectorize"}
    return dataclasses.replace(tools, _compile_flags=tuple(flag for flag in tools._compile_flags if flag not in tuned))


def _runtime(tools: Toolchain, output: Path) -> Path:
    root = cpp_dir()
    files = sorted(path for part in ("include", "runtime", "standalone") for path in (root / part).rglob("*.[hc]*"))
    flags = (*FREESTANDING, "-Os" if tools.name.startswith("hexagon") else "-O2")

    def make() -> bytes:
        source = output.with_suffix(".cpp")
        source.write_text("".join(f'#include "{path.relative_to(root)}"\n' for path in files if path.suffix == ".cc"))
        return tools.compile(source, output, include_dirs=[root], flags=flags).read_bytes()

    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    output.write_bytes(
        cache.remembered([digest, tools.version, tools._compiler.command, tools._compile_flags, flags], make)
    )
    return output


def _for_target(tools: Toolchain, recipe: _toolchain.Recipe) -> _toolchain.Recipe:
    """Without the flags that are about this machine's CPU."""
    foreign = ("-m",) * (tools.name != "host")
    return dataclasses.replace(recipe, flags=tuple(flag for flag in recipe.flags if not flag.startswith(foreign)))


def _compile_unit(tools: Toolchain, unit: Unit, work: Path, prefix: str) -> list[Path]:
    if unit.digest and not _toolchain.still_builds(unit.recipe, unit.digest):
        raise CompileError(
            f"the source of the kernel {unit.kernels[0]} has changed or gone since it was loaded, so the library would "
            "differ from the function. Load it again"
        )
    recipe = _for_target(tools, unit.recipe)
    sources, objects = [*recipe.sources, *recipe.write_inline(work, prefix)], []
    for i, source in enumerate(sources):
        defines = [f"-D{define}" for define in (*recipe.defines, "JAXSPLICE_DETAIL_STANDALONE")]
        flags = [*defines, *recipe.own_flags(source.suffix == ".c"), "-fno-lto"]
        objects.append(tools.compile(source, work / f"{prefix}{i}.o", include_dirs=recipe.include_dirs, flags=flags))
    _rename(objects, prefix)
    parsed = [elf.Object(path.read_bytes()) for path in objects]
    lacking = hexagon.missing_from_cpp(name for item in parsed for name in item.names(defined=False))
    if lacking and tools._target.triple == "hexagon" and tools._linker.command[0].rpartition("/")[2] != "hexagon-link":
        raise CompileError(
            f"the kernel {unit.kernels[0]} needs a built C++ library, which only Qualcomm's SDK has for Hexagon: "
            f"{', '.join(lacking[:3])}. Use Context::scratch for memory, Context::fail for errors, and give std::sort "
            "a comparison of your own"
        )
    return objects


def _rename(paths: Sequence[Path], prefix: str, kept: set[bytes] | None = None) -> None:
    objects = [elf.Object(path.read_bytes()) for path in paths]
    chosen = set().union(*(item.names(defined=True) for item in objects)) - (kept or set())
    for path, item in zip(paths, objects, strict=True):
        path.write_bytes(item.renamed(chosen, prefix.encode()))
