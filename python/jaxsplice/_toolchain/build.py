"""Builds a shared library from a recipe, or takes it from the cache."""

import hashlib
import os
import re
import tempfile
import time
import warnings
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from .._base import observing, progress
from .._base.errors import CompileError
from . import cache, declarations, fortran, inputs, nvcc, processes, texts, ziglang
from .compiler import Compiler, find_compiler, no_compiler
from .recipe import ENVIRONMENT, Recipe, is_fortran
from .runners import Argument
from .target import cpu_model, host_target


def build(recipe: Recipe) -> bytes:
    return build_with_inputs(recipe)[0]


def build_with_inputs(recipe: Recipe) -> tuple[bytes, inputs.Inputs]:
    recipe_key = _recipe_key(recipe)
    compiler, linker, is_generated = find_compiler(), None, recipe.rewritten is not None
    if compiler is None and is_generated:
        compiler, linker = ziglang.bare_compiler(recipe.target.triple) or (None, None)
    cuda = nvcc.find_nvcc() if recipe.has_cuda else None
    gfortran = fortran.find_gfortran() if recipe.has_fortran else None
    lacking = None
    if compiler is None:
        lacking = no_compiler(is_generated)
    elif recipe.has_cuda and cuda is None:
        lacking = nvcc.no_nvcc()
    elif recipe.has_fortran and gfortran is None:
        lacking = fortran.no_gfortran()
    identities = [part for tool in (compiler, cuda, gfortran) if tool for part in tool.identity]
    tools_key = None if lacking else _digest(identities)
    if found := cache.find(recipe_key, tools_key):
        return found
    if lacking:
        raise lacking
    assert compiler is not None and tools_key is not None
    started = time.time_ns()
    with tempfile.TemporaryDirectory(prefix="jaxsplice-") as work:
        try:
            library, used = _compile(recipe, compiler, cuda or compiler, gfortran, linker, Path(work))
        except CompileError as error:
            raise CompileError(str(error).replace(f"{work}/", "")) from None
    fingerprint = used.fingerprint()
    # A file that was saved meanwhile may or may not have gone into this library.
    if not used.changed_since(started):
        cache.store(recipe_key, tools_key, used, fingerprint, library)
    return library, used


def has_compiler() -> bool:
    """Return whether there is a compiler for generated code."""
    try:
        return bool(find_compiler() or ziglang.bare_compiler(host_target().triple))
    except CompileError:
        return False


def still_builds(recipe: Recipe, digest: bytes) -> bool:
    """Whether its files are still those that gave the library with this SHA-256."""
    try:
        return hashlib.sha256(build(recipe)).digest() == digest
    except CompileError:
        return False


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def _recipe_key(recipe: Recipe) -> str:
    """Covers all that is known before compiling. The entry itself lists the headers and libraries."""
    return _digest(
        [
            [(source, hashlib.sha256(texts.read(source)).digest()) for source in recipe.sources],
            [recipe.inline, *recipe.more_inline] if recipe.more_inline else recipe.inline,
            [recipe.target, recipe.compile_flags(False), recipe.compile_flags(True), recipe.link_flags()],
            [os.environ.get(name) for name in ENVIRONMENT],
            # Flags may hold relative paths, and may ask for more of this CPU than the target names.
            any(not re.fullmatch(r"-[OfmgWw][\w=+-]*", flag) for flag in recipe.flags) and os.getcwd(),
            any("native" in flag for flag in recipe.flags) and cpu_model(),
            *([recipe.target.gpus, recipe.cuda_flags()] if recipe.has_cuda else []),
            *([recipe.fortran_flags(), recipe.is_serial] if recipe.has_fortran else []),
        ]
    )


def source_arguments(source: Path, copy: Path) -> list[Argument]:
    """Compilers read no UTF-16, which some editors save, so they get a copy that stands for the file."""
    if not texts.wide_encoding(texts.read(source)):
        return [source]
    copy.write_bytes(f"#line 1 {texts.c_string(source)}\n{texts.text_of(source)}".encode())
    return ["-iquote", source.parent, copy]


@observing.stage("compiling C++")
def _compile(
    recipe: Recipe, compiler: Compiler, cuda: Compiler, gfortran: Compiler | None, linker: Compiler | None, work: Path
) -> tuple[bytes, inputs.Inputs]:
    """Without a `linker`, the compiler links."""
    sources = [*(source for source in recipe.sources if not is_fortran(source)), *recipe.write_inline(work)]
    if gfortran:
        sources.append(fortran.write_allocator(work))
    objects = [str(work / f"{i}.o") for i in range(len(sources))]
    compiles = list[Future[Any]]()
    to_scan: list[tuple[Path, Compiler, list[Argument], str]] = []
    status = lambda: f"compiling, {sum(x.done() for x in compiles)} of {len(sources)} files done"
    with progress.shown(status), processes.pool() as pool:
        for i, source in enumerate(sources):
            arguments: list[Argument] = [
                *recipe.compile_flags(is_c=source.suffix == ".c"),
                f"-ffile-prefix-map={work}/=",
                *source_arguments(source, work / f"{i}.utf8"),
            ]
            tool, failure = cuda if source.suffix == ".cu" else compiler, f"cannot compile {source}"
            if source.suffix == ".cu":
                arguments = [*nvcc.arguments(recipe, source, texts.text_of(source), work / f"{i}.cu")]
            compiles.append(pool.submit(tool.run, [*arguments, "-c", "-o", objects[i]], failure))
            if i == 0 or recipe.rewritten is None:  # All files of generated code include the same headers.
                to_scan.append((source, tool, arguments, failure))
        # These are short, so they come last, for the core that is free first.
        scans = [pool.submit(tool.run, [*arguments, "-E"], failure) for _, tool, arguments, failure in to_scan]
        built = fortran.compile_all(gfortran, recipe, work) if gfortran else fortran.Built([], [], b"", "")
        for source, done in zip(sources, compiles, strict=True):
            if source.suffix == ".cu":
                nvcc.check_calls(source, done.result().stderr.decode(errors="replace"))
        notes = built.notes + b"".join(done.result().stderr for done in compiles)
        preprocessed = [done.result().stdout for done in scans]
    for (source, _, arguments, _), text in zip(to_scan, preprocessed, strict=True):
        if built.prototypes and source.suffix not in (".c", ".cu"):
            declarations.check(compiler, arguments, text, built.prototypes, work / "declarations.cpp")
    output, listed = work / "kernels.so", ", ".join(map(str, recipe.sources or sources))
    link_flags = [*recipe.link_flags(), *(nvcc.link_flags(cuda) if recipe.has_cuda else ()), "-Wl,--trace"]
    linked = (linker or compiler).run(
        [*objects, *built.to_link, *(["-shared", "-Bsymbolic"] if linker else link_flags), "-o", str(output)],
        f"cannot link {listed} (a source file or one of `libraries` may be missing)",
    )
    if not output.is_file():
        raise CompileError(f"{compiler.command[0]} made no library. Check that it is a C++ compiler, and `flags`")
    if said := (notes + linked.stderr).decode(errors="replace").strip():
        warnings.warn(f"the compiler said:\n{said.replace(f'{work}/', '')}", stacklevel=6)
    return output.read_bytes(), inputs.collect(
        [*sources, *built.inputs], preprocessed, linked.stdout, recipe.search_dirs(), work
    )
