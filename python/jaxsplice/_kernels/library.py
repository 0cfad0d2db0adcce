"""The kernels of an image, as Python callables."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .. import _call
from .._base.errors import LoadError
from .arguments import Arguments
from .derivative_code import SUFFIX, Carried, DerivativeCode
from .images import Function
from .kernel import Kernel
from .maker import Maker
from .overload import MAKER, Meaning, Overload, match
from .source import Source


class Library:
    """The kernels of one build: `lib.name` or `lib["name"]`. Iterating gives their names."""

    __module__ = "jaxsplice.cpp"
    __slots__ = ("__dict__", "__source", "__weakref__")  # the dict holds only kernels

    def __init__(self, source: Source) -> None:
        self.__source = source
        carried = {name + SUFFIX for name, entry in source.entries.items() if entry.is_differentiable}
        for name in sorted(source.entries.keys() - carried):
            try:
                vars(self)[name] = member = _member(source, name)
            except ValueError as error:
                raise LoadError(f"kernel {name} in {source.what}: {error}") from None
            member._library = self

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickle, (self.__source.to_plain(),)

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


def unpickle(fields: Mapping[str, Any]) -> Library:
    """Pickles refer to this by its module and name, so neither may change."""
    return Library(Source.from_plain(fields))


def _member(source: Source, name: str) -> Kernel | Maker:
    entry = source.entries[name]
    declared = _call.parse_signature(entry.signature)
    arguments, overloads = match_functions(declared, entry.functions)
    if entry.functions[0].flags & MAKER:
        return Maker(source, name, declared, entry.functions[0].params)
    code = None
    if entry.is_differentiable:
        carried = source.entries.get(name + SUFFIX)
        origin = Carried(source.image, carried) if carried else source.snapshot
        assert origin is not None
        code = DerivativeCode(name, overloads, origin, source.variables_of_derivatives)
    return Kernel(source, name, declared, arguments, overloads, code)


def match_functions(
    signature: _call.Signature, functions: Sequence[Function]
) -> tuple[Arguments, tuple[Overload, ...]]:
    meanings = {tuple(param.meaning for param in params if param.meaning != Meaning()) for _, params in functions}
    if len(meanings) > 1:
        raise ValueError("its functions differ in their structs, enums or states. Make them separate kernels")
    arguments = Arguments(signature, functions[0].params)
    overloads: dict[str, Overload] = {}
    for index, (flags, params) in enumerate(functions):
        try:
            overload = match(arguments.flat, index, flags, params)
        except ValueError as error:
            which = f"function {index + 1}" if len(functions) > 1 else "its function"
            raise ValueError(f'the signature "{signature}" does not match {which}: {error}') from None
        if overloads.setdefault(str(overload), overload) is not overload:
            raise ValueError(f"two of its functions are {overload}, so they cannot be told apart. Remove one")
    return arguments, tuple(overloads.values())
