"""Traces a function on the arguments that a user would call it with, whichever of them are static."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .. import _compat

# JAX is offered these Python numbers as traced values, in turn, until the function takes them.
_ATTEMPTS: list[tuple[type, ...]] = [(bool, int, float, complex), (float, complex), ()]


@dataclasses.dataclass(frozen=True)
class TracedCall:
    """A function of the `operands` alone, as a jax.stages.Traced. It has never been lowered."""

    traced: Any
    operands: list[Any]
    static_numbers: list[Any]  # the Python numbers among the arguments that were not traced


def trace_call(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> TracedCall:
    """Trace `function(*args, **kwargs)`.

    Arrays are traced, and so are Python numbers if the function allows it, as under jax.jit. Any other leaf of the
    arguments is static. If tracing fails, the integers are made static, and after that all numbers.
    """
    if not callable(function):
        raise TypeError(f"the first argument must be a function, but it is {type(function).__name__}")
    leaves, tree = jax.tree.flatten((args, kwargs))
    numbers = [k for k, leaf in enumerate(leaves) if type(leaf) in _ATTEMPTS[0]]
    arrays = [k for k, leaf in enumerate(leaves) if _is_array(leaf)]

    def trace(places: Sequence[int]) -> TracedCall:
        def call(*operands: Any) -> Any:
            values = dict(zip(places, operands, strict=True))
            args, kwargs = jax.tree.unflatten(tree, [values.get(k, leaf) for k, leaf in enumerate(leaves)])
            # A result may hold more than arrays, as those of Equinox's functions do.
            return [x for x in jax.tree.leaves(function(*args, **kwargs)) if _is_array(x)]

        # The function is a new one, so JAX has cached no lowering of it that would hide the compiler's work.
        operands = [leaves[k] for k in places]
        traced = jax.jit(_compat.named_like(call, function)).trace(*operands)
        return TracedCall(traced, operands, [leaves[k] for k in numbers if k not in places])

    offers = (sorted([*arrays, *(k for k in numbers if type(leaves[k]) in kinds)]) for kinds in _ATTEMPTS)
    *hopeful, last = dict.fromkeys(map(tuple, offers))
    for places in hopeful:
        with contextlib.suppress(Exception):  # A fault that is the function's own is raised by the last attempt.
            return trace(places)
    return trace(last)


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | jax.Ref | jax.ShapeDtypeStruct | jax.core.Tracer | np.ndarray | np.generic)
