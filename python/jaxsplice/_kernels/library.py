"""The kernels of an image, as Python callables."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from .. import _call, _module, _toolchain
from .._errors import LoadError
from .derivative_code import SUFFIX, Carried, DerivativeCode
from .images import Entry, Function, map_image
from .kernel import Kernel
from .overload import Overload, match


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
    data, inputs = _toolchain.build_with_inputs(recipe)
    image, entries = map_image(data, what, recipe=recipe)
    is_differentiable = any(entry.is_differentiable for entry in entries.values())
    return image, _library(image, entries, what, _toolchain.Snapshot(recipe, inputs) if is_differentiable else None)


def open_library(data: bytes, path: Path) -> Library:
    image, entries = map_image(data, str(path), path)
    return _library(image, entries, str(path), None)


def _library(image: _module.Image, entries: dict[str, Entry], what: str, source: _toolchain.Snapshot | None) -> Library:
    carried = {name + SUFFIX for name, entry in entries.items() if entry.is_differentiable}
    kernels = []
    for name in entries.keys() - carried:
        entry = entries[name]
        try:
            signature = _call.parse_signature(entry.signature)
            overloads = _overloads(signature, entry.functions)
        except ValueError as error:
            raise LoadError(f"kernel {name} in {what}: {error}") from None
        code = None
        if entry.is_differentiable:
            code = DerivativeCode(name, overloads, source or Carried(image, entries[name + SUFFIX]))
        kernels.append(Kernel(image, name, signature, overloads, entry.doc, code))
    return Library(kernels)


def _overloads(signature: _call.Signature, functions: Sequence[Function]) -> tuple[Overload, ...]:
    overloads: dict[str, Overload] = {}
    for index, (flags, params) in enumerate(functions):
        try:
            overload = match(signature, index, flags, params)
        except ValueError as error:
            which = f"function {index + 1}" if len(functions) > 1 else "its function"
            raise ValueError(f'the signature "{signature}" does not match {which}: {error}') from None
        if overloads.setdefault(str(overload), overload) is not overload:
            raise ValueError(f"two of its functions are {overload}, so they cannot be told apart. Remove one")
    return tuple(overloads.values())
