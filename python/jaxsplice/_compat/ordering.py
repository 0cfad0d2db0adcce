"""JAX's effects and tokens, and the wrappers that keep them in order."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax._src import callback, core, debugging, dispatch, ffi
from jax._src.interpreters import mlir, pxla
from jax._src.lax.control_flow import loops
from jax._src.lib import jax_mlir_ext
from jax._src.lib.mlir import ir

Effect = core.Effect
# JAX's own effects, so that our callbacks are ordered against JAX's.
IO_EFFECTS = {False: callback._IOEffect, True: callback._OrderedIOEffect}  # by `ordered`
DEBUG_EFFECTS = {False: debugging.debug_effect, True: debugging.ordered_debug_effect}
FFI_EFFECT = ffi._FfiEffect
ORDERED_EFFECTS = (IO_EFFECTS[True], DEBUG_EFFECTS[True])


def current_tokens() -> dict[Effect, Any]:
    """This thread's tokens, from the latest program that had each ordered effect."""
    return dispatch.runtime_tokens.current_tokens


def watch_effectful_runs(before: Callable[[Any], None], after: Callable[[Any], None]) -> None:
    """Calls these around the dispatch of each program with effects.

    They get an object with the program's `ordered_effects` and its `keepalive` list.
    """
    executor: Any = pxla.ExecuteReplicated
    take_tokens, store_tokens = executor._add_tokens_to_inputs, executor._handle_token_bufs

    def add_tokens_to_inputs(self: Any, *args: Any) -> Any:
        before(self)
        return take_tokens(self, *args)

    def handle_token_bufs(self: Any, *args: Any) -> None:
        store_tokens(self, *args)
        after(self)

    executor._add_tokens_to_inputs, executor._handle_token_bufs = add_tokens_to_inputs, handle_token_bufs


def keep_tokens_in_compiled_calls() -> None:
    """From its second call on, a function from `.compile()` would take a fast path that passes no tokens.

    JAX avoids that only for programs with its own callbacks.
    """
    executable: Any = pxla.MeshExecutable
    create = executable.create_cpp_call

    def create_cpp_call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return None if getattr(self.unsafe_call, "ordered_effects", None) else create(self, *args, **kwargs)

    executable.create_cpp_call = create_cpp_call


def clear_tokens_after_failed_barrier() -> None:
    """JAX 0.10 keeps a failed token, so every later jax.effects_barrier raises again."""
    tokens: Any = dispatch.RuntimeTokenSet
    wait = tokens.block_until_ready

    def block_until_ready(self: Any) -> None:
        try:
            wait(self)
        except jax.errors.JaxRuntimeError:
            waiting = [*self.current_tokens.values(), *self.output_runtime_tokens.values()]
            self.clear()
            for token in waiting:
                with contextlib.suppress(jax.errors.JaxRuntimeError):
                    token.block_until_ready()
            raise

    tokens.block_until_ready = block_until_ready


def extend_barrier(then: Callable[[], None]) -> None:
    """Has jax.effects_barrier call this too."""
    tokens: Any = dispatch.RuntimeTokenSet
    wait = tokens.block_until_ready

    def block_until_ready(self: Any) -> None:
        wait(self)
        then()

    tokens.block_until_ready = block_until_ready


def keep_in_scans(must_stay: Callable[[Any], bool]) -> None:
    """Stops differentiation from rearranging the body of a scan in which an equation `must_stay`.

    JAX otherwise moves an IO effect whose operands never change out of the loop, and drops one without results.
    """
    hoist = loops._scan_known_hoisting

    def holds_one(jaxpr: Any) -> bool:
        return bool(jaxpr.effects) and (any(map(must_stay, jaxpr.eqns)) or any(map(holds_one, core.subjaxprs(jaxpr))))

    def scan_known_hoisting(body: Any, constants: Any, num_residuals: int, *args: Any) -> Any:
        if holds_one(body):
            return body, constants, [False] * num_residuals, []
        return hoist(body, constants, num_residuals, *args)

    loops._scan_known_hoisting = scan_known_hoisting  # type: ignore[assignment]


def inline_token_only_calls(applies: Callable[[Any], bool]) -> None:
    """Inlines nested jits that take nothing but tokens, in each program whose keepalive list `applies`.

    From JAX 0.11, XLA miscompiles those: it aborts, or runs a loop in one of them 51 times.
    """
    lower = mlir.lower_jaxpr_to_module

    def find_calls(module: Any) -> list[Any]:
        found = []

        def visit(op: Any) -> Any:
            only_tokens = lambda: {str(x.type) for x in op.operands} == {"!stablehlo.token"}
            if op.name == "func.call" and len(op.attributes) == 1 and only_tokens():
                found.append(op)
            return ir.WalkResult.ADVANCE

        module.operation.walk(visit)
        return found

    @functools.wraps(lower)
    def lower_jaxpr_to_module(*args: Any, **kwargs: Any) -> Any:
        result: Any = lower(*args, **kwargs)
        if not applies(result.keepalive):
            return result
        with result.module.context:
            functions = ir.SymbolTable(result.module.operation)
            while calls := find_calls(result.module):
                for call in calls:
                    with ir.InsertionPoint(call), call.location:
                        callee = functions[call.attributes["callee"].value].operation
                        values = jax_mlir_ext.inlined_func_call(callee, list(call.operands))
                    for old, new in zip(call.results, values, strict=True):
                        old.replace_all_uses_with(new)
                    call.erase()
        return result

    mlir.lower_jaxpr_to_module = lower_jaxpr_to_module
