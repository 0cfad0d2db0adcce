"""Lets js.enable replace each jaxpr that JAX is about to lower to a whole program. JAX has no public hook for that."""

import functools
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
from jax._src.interpreters import mlir
from jax.extend.core import Var, new_jaxpr_eqn

from .jaxprs import all_equations, closed_as, frames_of, open_jaxpr

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep


class Request(NamedTuple):
    """JAX's request to lower a jaxpr. `lower` fulfils it with that jaxpr, or with another of the same type."""

    name: str
    jaxpr: Any
    platforms: tuple[str, ...]
    is_to_run: bool  # as opposed to being exported, or being read by someone who has put in rules of their own
    has_memory_kinds: bool
    lower: Callable[[Any], Any]


class Interception:
    """While it is installed, `handle` is given each Request, and returns what the request's `lower` has returned."""

    def __init__(self, handle: Callable[[Request], Any]) -> None:
        self._handle = handle
        self._wrapper: Any = None

    def install(self) -> None:
        if self._wrapper is not None:
            return
        original = mlir.lower_jaxpr_to_module

        @functools.wraps(original)
        def wrapper(module_name: str, jaxpr: Any, **options: Any) -> Any:
            parameters = options["lowering_parameters"]
            request = Request(
                module_name.removeprefix("jit(").removesuffix(")").strip("<>"),
                jaxpr,
                tuple(options["platforms"]),
                is_to_run=not (parameters.for_export or parameters.override_lowering_rules),
                has_memory_kinds=not options.get("all_default_mem_kind", True),
                lower=lambda chosen: original(module_name, chosen, **options),
            )
            return self._handle(request)

        mlir.lower_jaxpr_to_module = self._wrapper = wrapper

    def uninstall(self) -> None:
        """Put JAX's own function back. If someone else has wrapped ours since, ours has to stay."""
        wrapper = self._wrapper
        if wrapper and wrapper == mlir.lower_jaxpr_to_module:
            mlir.lower_jaxpr_to_module, self._wrapper = wrapper.__wrapped__, None


def as_one_call(closed: Any, primitive: Any, **params: Any) -> Any:
    """Return a jaxpr of the same type and names, whose one equation has `closed` as its parameter `call_jaxpr`."""
    jaxpr = open_jaxpr(closed)[0]
    operands, results = ([Var(v.aval) for v in side] for side in (jaxpr.invars, jaxpr.outvars))
    eqn = new_jaxpr_eqn(operands, results, primitive, {"call_jaxpr": closed, **params}, jaxpr.effects)
    return closed_as(closed, jaxpr.replace(invars=operands, outvars=results, eqns=[eqn]))


def is_defined_by_jax(jaxpr: Any) -> bool:
    """Return whether a jaxpr was traced from one of JAX's own functions, such as that which runs one primitive."""
    return (open_jaxpr(jaxpr)[0].debug_info.func_filename or "").startswith(_JAX_FOLDER)


def has_users_code(eqns: Iterable[Any]) -> bool:
    """Return whether any code but JAX's made one of the equations, or one of those inside them."""
    return any(map(frames_of, all_equations(eqns)))
