"""A loaded image, and the kernels in it."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from .. import _call, _module, _native, _toolchain
from .._errors import LoadError
from .kernel import Kernel
from .overload import Kind, Overload, Param, match

# By an image's digest: how it was built, so that it can be built again for another CPU.
recipes: dict[bytes, _toolchain.Recipe] = {}


class Library:
    """The kernels of one build: `lib.name` or `lib["name"]`. Iterating gives their names."""

    __module__ = "jaxsplice.cpp"

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        vars(self).update(sorted((kernel.__name__, kernel) for kernel in kernels))

    def __getattr__(self, name: str) -> Kernel:
        raise AttributeError(self.__missing(name))

    def __getitem__(self, name: str) -> Kernel:
        if name not in vars(self):
            raise KeyError(self.__missing(name))
        kernel: Kernel = vars(self)[name]
        return kernel

    def __iter__(self) -> Iterator[str]:
        return iter(vars(self))

    def __repr__(self) -> str:
        return f"<jaxsplice library of {', '.join(self)}>"

    def __missing(self, name: str) -> str:
        return f"the library has no kernel {name!r}; it has {', '.join(self)}"


def build_image(recipe: _toolchain.Recipe, what: str) -> tuple[_module.Image, Library]:
    image, library = open_image(_toolchain.build(recipe), what, gpus=recipe.target.gpus)
    recipes[image.digest] = recipe
    return image, library


def open_image(
    data: bytes, what: str, path: Path | None = None, gpus: Sequence[int] = ()
) -> tuple[_module.Image, Library]:
    """Maps the image, which also makes it trusted: modules that hold it can now be compiled."""
    target = _toolchain.target_of(data, what)
    _toolchain.check_runs_here(target, what)
    image = _module.Image(data, target.triple, (*target.features, *(f"sm_{gpu}" for gpu in gpus[:1])))
    try:
        described = _native.load_image(image.digest, image.data, os.fsencode(path or ""))
    except RuntimeError as error:
        raise LoadError(f"cannot load {what}: {error}") from None
    if not described:
        raise LoadError(f"{what} has no kernels. Define one with JAXSPLICE_KERNEL(name, signature, function)")
    kernels = []
    for *texts, functions in described:
        name, text, doc = (item.decode(errors="replace") for item in texts)  # type: ignore[attr-defined]
        try:
            signature = _call.parse_signature(text)
            kernels.append(Kernel(image, name, signature, _overloads(signature, functions), doc))
        except ValueError as error:
            raise LoadError(f"kernel {name} in {what}: {error}") from None
    return image, Library(kernels)


def _overloads(
    signature: _call.Signature, functions: list[tuple[int, list[tuple[int, int, int]]]]
) -> tuple[Overload, ...]:
    overloads: dict[str, Overload] = {}
    for index, (flags, raw) in enumerate(functions):
        params = [Param(Kind(kind), _module.DTYPES[dtype], rank) for kind, dtype, rank in raw]
        try:
            overload = match(signature, index, flags, params)
        except ValueError as error:
            which = f"function {index + 1}" if len(functions) > 1 else "its function"
            raise ValueError(f'the signature "{signature}" does not match {which}: {error}') from None
        if overloads.setdefault(str(overload), overload) is not overload:
            raise ValueError(f"two of its functions are {overload}, so they cannot be told apart. Remove one")
    return tuple(overloads.values())
