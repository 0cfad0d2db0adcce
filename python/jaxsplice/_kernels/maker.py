"""A function from JAXSPLICE_STATE, as a Python callable."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import _call, _native
from .._base.errors import Error
from . import attributes
from .arguments import Arguments
from .kernel import Member
from .overload import Kind, Param
from .source import Source
from .state import Resource, State, resource_of

# A key is the same in each run of a program, so that JAX's compilation cache hits.
_ordinals = itertools.count()


class Maker(Member):
    def __init__(self, source: Source, name: str, signature: _call.Signature, params: Sequence[Param]) -> None:
        super().__init__(source, name)
        self._type_name = params[0].meaning.name
        self._signature, self._params = signature, params[1:]
        self._arguments = Arguments(signature, params)
        self._listed = str(signature).partition("; ")[2]
        self.__doc__ = f"{name}({self._listed})\n\nMakes a {self._type_name}, and returns its jaxsplice.cpp.State."

    def __repr__(self) -> str:
        return f"<jaxsplice maker {self.__name__}({self._listed})>"

    def __call__(self, /, *values: Any, **keywords: Any) -> State:
        name, names, image = self.__name__, self._signature.attributes, self._source.image
        placed = dict(zip(names, values, strict=False))
        given = {**self._signature.defaults, **placed, **keywords}
        if len(values) > len(names) or placed.keys() & keywords.keys() or given.keys() != set(names):
            raise TypeError(
                f"{name} takes ({self._listed}), but got {len(values)} positional arguments and {[*keywords]}"
            )
        converted: list[Any] = []
        flat = self._arguments.flatten_attributes(name, given)
        for key, value, param in zip(self._arguments.flat.attributes, flat, self._params, strict=True):
            label = f"the argument {key} of {name}"
            if param.kind == Kind.STATE:
                converted.append(resource_of(label, value, param, image).native)
            else:
                converted.append(np.require(attributes.to_array(label, value, param), requirements=["C", "A"]))
        key = f"{name}#{next(_ordinals)}"
        try:
            made = _native.make_state(image.digest, name, converted, key, self._source.why_serial is not None)
        except RuntimeError as error:
            raise Error(str(error)) from None
        return State(Resource(key, self._type_name, image, made))
