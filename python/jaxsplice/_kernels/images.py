"""Maps an image into the process, and lists what is in it."""

import os
from pathlib import Path
from typing import NamedTuple

from .. import _module, _native, _toolchain
from .._errors import LoadError
from .overload import DIFFERENTIABLE, Kind, Param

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
        described = _native.load_image(image.digest, image.data, os.fsencode(path or ""))
    except RuntimeError as error:
        raise LoadError(f"cannot load {what}: {error}") from None
    if not described:
        raise LoadError(f"{what} has no kernels. Define one with JAXSPLICE_KERNEL(name, signature, function)")
    entries = {}
    for *texts, listed in described:
        name, signature, doc = (item.decode(errors="replace") for item in texts)  # type: ignore[attr-defined]
        functions = [
            Function(flags, [Param(Kind(kind), _module.DTYPES[dtype], rank) for kind, dtype, rank in params])
            for flags, params in listed
        ]
        entries[name] = Entry(signature, doc, functions)
    if recipe:
        recipes[image.digest] = recipe
    return image, entries
