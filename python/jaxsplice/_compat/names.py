"""The names by which primitives are recognised. Another library may well call its own "sort" or "logistic"."""

import functools
import sys
from typing import Any

from jax.extend.core import Primitive

_known: set[Primitive] = set()


@functools.cache
def primitive_name(primitive: Any) -> str:
    """Return the name of one of JAX's primitives or ours. Any other gets a name that none of those has."""
    if primitive.name.startswith("jaxsplice_"):
        return str(primitive.name)
    if primitive not in _known:  # its module may have been imported since the last look
        modules = [module for name, module in list(sys.modules.items()) if name.startswith("jax.")]
        values = (value for module in modules for value in list(getattr(module, "__dict__", {}).values()))
        _known.update(value for value in values if issubclass(type(value), Primitive))
    return str(primitive.name) if primitive in _known else f"another library's {primitive.name}"


def name_of(eqn: Any) -> str:
    """Return the name by which the equation's primitive is recognised."""
    return primitive_name(eqn.primitive)
