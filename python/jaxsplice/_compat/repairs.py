"""The three functions of JAX that jaxsplice wraps, each against a fault that JAX's own callbacks have too.

A wrapper changes nothing for a program that holds none of our operations. If this JAX lacks the fault, or any name
that the repair needs, nothing is wrapped, and our operations behave as JAX's own do.
tests/python/test_repairs.py shows each fault.
"""

import functools
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import subjaxprs
from jax.extend.mlir import ir


@dataclass(frozen=True)
class Repair:
    target: str  # the function that is wrapped
    needs: tuple[str, ...]  # the other private names that the wrapper uses
    has_fault: bool  # on the JAX that is installed
    wrapper: Callable[..., Any]  # takes the original, the caller's hook, and then the original's arguments

    @property
    def applies(self) -> bool:
        return self.has_fault and all(map(_exists, (self.target, *self.needs)))

    def install(self, hook: Callable[..., Any]) -> bool:
        """Returns whether it did."""
        if not self.applies:
            return False
        owner_name, _, name = self.target.rpartition(".")
        original = pkgutil.resolve_name(self.target)

        @functools.wraps(original)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            return self.wrapper(original, hook, *args, **kwargs)

        setattr(pkgutil.resolve_name(owner_name), name, wrapped)
        return True


def _exists(name: str) -> bool:
    try:
        pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    return True


def _store_tokens(store: Callable[..., Any], after: Callable[..., None], program: Any, *args: Any) -> None:
    store(program, *args)
    after(program.keepalive or (), program.ordered_effects, program._local_devices)


# The failure of a program with an ordered effect also fails the next such program. On JAX 0.10 it fails every later
# one, and every later jax.effects_barrier. The hook is called when a program with effects has been dispatched, with its
# keepalive list, its ordered effects and its devices.
FAILED_TOKENS = Repair(
    "jax._src.interpreters.pxla.ExecuteReplicated._handle_token_bufs",
    needs=(
        "jax._src.interpreters.pxla.ExecuteReplicated.keepalive",
        "jax._src.interpreters.pxla.ExecuteReplicated.ordered_effects",
        "jax._src.interpreters.pxla.ExecuteReplicated._local_devices",
        "jax._src.dispatch.runtime_tokens.output_runtime_tokens",
    ),
    has_fault=True,
    wrapper=_store_tokens,
)


def _hoist(
    hoist: Callable[..., Any], stays: Callable[[Any], bool], body: Any, constants: Any, residuals: int, *more: Any
) -> Any:
    """Later versions also count residuals of another kind, which are never hoisted."""

    def holds_one(jaxpr: Any) -> bool:
        return bool(jaxpr.effects) and (any(map(stays, jaxpr.eqns)) or any(map(holds_one, subjaxprs(jaxpr))))

    if holds_one(body):
        return body, constants, [False] * residuals, []
    return hoist(body, constants, residuals, *more)


# Differentiating a scan moves an IO effect whose operands never change out of the loop, and drops one that has no
# results. The hook says whether an equation must stay where it is.
HOISTED_EFFECTS = Repair(
    "jax._src.lax.control_flow.loops._scan_known_hoisting",
    needs=(),
    has_fault=jax.__version_info__ < (0, 12, 2),
    wrapper=_hoist,
)

_INLINE = "jax._src.lib.jax_mlir_ext.inlined_func_call"


def _token_only_calls(module: Any) -> list[Any]:
    found = []

    def visit(op: Any) -> Any:
        is_plain_call = op.name == "func.call" and len(op.attributes) == 1
        if is_plain_call and {str(x.type) for x in op.operands} == {"!stablehlo.token"}:
            found.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


def _lower_to_module(lower: Callable[..., Any], is_ours: Callable[[Any], bool], *args: Any, **kwargs: Any) -> Any:
    result = lower(*args, **kwargs)
    if not is_ours(result.keepalive or ()):
        return result
    inline = pkgutil.resolve_name(_INLINE)
    with result.module.context:
        functions = ir.SymbolTable(result.module.operation)
        while calls := _token_only_calls(result.module):
            for call in calls:
                with ir.InsertionPoint(call), call.location:
                    values = inline(functions[call.attributes["callee"].value].operation, list(call.operands))
                for old, new in zip(call.results, values, strict=True):
                    old.replace_all_uses_with(new)
                call.erase()
    return result


# XLA miscompiles a nested jit that takes nothing but tokens: it aborts, or runs a loop in it 51 times. So such calls
# are inlined. The hook says from a program's keepalive list whether it is ours.
TOKEN_ONLY_CALLS = Repair(
    "jax._src.interpreters.mlir.lower_jaxpr_to_module",
    needs=(_INLINE, "jax._src.interpreters.mlir.LoweringResult.keepalive"),
    has_fault=jax.__version_info__ >= (0, 11),
    wrapper=_lower_to_module,
)
