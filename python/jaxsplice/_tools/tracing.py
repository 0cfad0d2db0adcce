"""Traces a function on the arguments that a user would call it with, whichever of them are static."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from .. import _compat

# JAX is offered these Python numbers as traced values, in turn, until the function takes them.
_ATTEMPTS: list[tuple[type, ...]] = [(bool, int, float, complex), (float, complex), ()]


@dataclasses.dataclass(frozen=True)
class TracedCall:
    """A jax.stages.Traced that has never been lowered, and the operands of its jaxpr."""

    traced: Any
    operands: list[Any]
    static_numbers: dict[str, Any]  # the Python numbers among the arguments that were not traced, by name


def trace_call(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> TracedCall:
    """Trace `function(*args, **kwargs)`.

    Arrays are traced, and so are Python numbers if the function allows it, as under jax.jit. Any other leaf of the
    arguments is static. If tracing fails, the integers are made static, and after that all numbers.
    """
    if not callable(function):
        raise TypeError(f"the first argument must be a function, but it is {type(function).__name__}")
    leaves, tree = jax.tree.flatten((args, kwargs))
    paths = [path for path, _ in jax.tree.leaves_with_path((args, kwargs))]
    numbers = [k for k, leaf in enumerate(leaves) if type(leaf) in _ATTEMPTS[0]]
    arrays = [k for k, leaf in enumerate(leaves) if _is_array(leaf)]

    def trace(places: Sequence[int]) -> TracedCall:
        def call(*args: Any, **kwargs: Any) -> Any:
            values = dict(zip(places, jax.tree.leaves((args, kwargs)), strict=True))
            args, kwargs = jax.tree.unflatten(tree, [values.get(k, leaf) for k, leaf in enumerate(leaves)])
            # A result may hold more than arrays, as those of Equinox's functions do.
            return [x for x in jax.tree.leaves(function(*args, **kwargs)) if _is_array(x)]

        # The arguments keep their structure, so that JAX's errors can name them. A static leaf becomes None.
        traced_places = set(places)
        args, kwargs = jax.tree.unflatten(tree, [x if k in traced_places else None for k, x in enumerate(leaves)])
        # The function is a new one, so JAX has cached no lowering of it that would hide the compiler's work.
        call.__name__, call.__wrapped__ = function_name(function), function  # type: ignore[attr-defined]
        static = {_argument_name(function, paths[k]): leaves[k] for k in numbers if k not in traced_places}
        return TracedCall(jax.jit(call).trace(*args, **kwargs), [leaves[k] for k in places], static)

    offers = (sorted([*arrays, *(k for k in numbers if type(leaves[k]) in kinds)]) for kinds in _ATTEMPTS)
    *hopeful, last = dict.fromkeys(map(tuple, offers))
    for places in hopeful:
        with contextlib.suppress(Exception):  # A fault that is the function's own is raised by the last attempt.
            return trace(places)
    return trace(last)


def function_name(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))


def _argument_name(function: Any, path: Sequence[Any]) -> str:
    """Return the name of the leaf at a path in `(args, kwargs)`, such as `options['steps']`."""
    _, argument, *inside = path
    name = argument.key if hasattr(argument, "key") else f"args[{argument.idx}]"
    with contextlib.suppress(AttributeError, IndexError, ValueError):  # It is a keyword, or has no parameter to itself.
        parameters = inspect.signature(function).parameters.values()
        name = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD][argument.idx]
    return f"{name}{jax.tree_util.keystr(tuple(inside))}"


def has_unfused_work(closed: Any) -> bool:
    """Return whether a jaxpr has a loop or other work that is in no fused function."""
    outside = _compat.all_equations(closed.eqns, skipping=["jaxsplice_fuse", "pallas_call"])
    return any(
        not _compat.is_call(eqn) and not _compat.name_of(eqn).startswith(("jaxsplice", "pallas")) for eqn in outside
    )


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | jax.Ref | jax.ShapeDtypeStruct | jax.core.Tracer | np.ndarray | np.generic)
