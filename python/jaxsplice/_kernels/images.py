"""Maps an image into the process, and lists what is in it."""

import os
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from .. import _module, _native, _toolchain
from .._base.errors import LoadError
from .overload import DIFFERENTIABLE, Form, Kind, Meaning, Param

# By an image's digest: how it was built, so that it can be built again for another CPU.
recipes: dict[bytes, _toolchain.Recipe] = {}


class Function(NamedTuple):
    flags: int
    params: list[Param]


class Entry(NamedTuple):
    """A kernel as its image describes it."""

    signature: str
    doc: str
    functions: list[Function]

    @property
    def is_differentiable(self) -> bool:
        return any(function.flags & DIFFERENTIABLE for function in self.functions)


def map_image(
    data: bytes, what: str, path: Path | None = None, recipe: _toolchain.Recipe | None = None
) -> tuple[_module.Image, dict[str, Entry]]:
    """This also makes the image trusted: modules that hold it can now be compiled."""
    target = _toolchain.target_of(data, what)
    _toolchain.check_runs_here(target, what)
    gpus = recipe.target.gpus[:1] if recipe else ()
    image = _module.Image(data, target.triple, (*target.features, *(f"sm_{gpu}" for gpu in gpus)))
    try:
        described = _load(image, path)
    except RuntimeError as error:
        raise LoadError(f"cannot load {what}: {error}") from None
    if not described:
        raise LoadError(f"{what} has no kernels. Define one with JAXSPLICE_KERNEL(name, signature, function)")
    entries = {}
    for *texts, listed in described:
        name, signature, doc = (item.decode(errors="replace") for item in texts)
        functions = [Function(flags, [_param(*fields) for fields in params]) for flags, params in listed]
        entries[name] = Entry(signature, doc, functions)
    if recipe:
        recipes[image.digest] = recipe
    return image, entries


def _load(image: _module.Image, path: Path | None) -> list[Any]:
    """Debuggers and profilers read functions and lines from a file, so code that was built with -g gets one."""
    load = lambda copy: _native.load_image(image.digest, image.data, os.fsencode(path or ""), os.fsencode(copy))
    if b".debug_info\0" not in image.data:
        return load("")
    try:
        return load(_toolchain.cached_file(image.data))
    except (OSError, RuntimeError) as error:
        described = load("")
        warnings.warn(
            f"a debugger will not find this library's lines, as it cannot be loaded from the cache ({error}). Set "
            "JAXSPLICE_CACHE_DIR to a folder that you can write to and run code from",
            stacklevel=6,
        )
        return described


def _param(kind: int, dtype: int, rank: int, meaning: tuple[int, int, bytes, bytes, list[int]]) -> Param:
    form, place, text, names, values = meaning
    name = text.decode(errors="replace")
    if form == Form.STATE:  # the text is that of a template's instance, as in "f() [with Object = Plan]"
        name = name.partition(" = ")[2].removesuffix("]")
    elif form != Form.PLAIN:
        name = _names(name)[place]
    enumerators = tuple(zip(_names(names.decode(errors="replace")), values, strict=True))
    return Param(Kind(kind), _module.DTYPES[dtype], rank, Meaning(Form(form), place, name, enumerators))


def _names(listed: str) -> list[str]:
    """Of a macro's arguments, without their qualifiers."""
    return re.findall(r"(\w+)\s*(?:,|$)", listed)
