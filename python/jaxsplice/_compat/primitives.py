"""Defining primitives, and the caches that hold them."""

import functools
from collections.abc import Callable
from typing import Any

from jax._src import dispatch, util
from jax._src.interpreters import mlir, partial_eval

apply_primitive: Callable[..., Any] = dispatch.apply_primitive


def register_lowering(primitive: Any, default: Callable[..., Any], by_platform: dict[str, Any] | None = None) -> None:
    """Uncached, so that each call site keeps its own name and its own live callbacks."""

    # JAX's own choice between uncached rules fails on several platforms, because it has the results in a tuple.
    def choose(ctx: Any, *operands: Any, **params: Any) -> Any:
        inner, rules, fallback = ctx.replace(avals_out=list(ctx.avals_out)), by_platform or {}, default
        if len(ctx.platforms or ctx.module_context.platforms) > 1:
            rules, fallback = {name: _passing_tokens(rule) for name, rule in rules.items()}, _passing_tokens(default)
        effects: Any = list(ctx.tokens_in.effects())
        results = mlir.lower_per_platform(inner, str(primitive), rules, fallback, effects, *operands, **params)
        if inner.tokens_out is not None:
            ctx.set_tokens_out(inner.tokens_out)
        return results

    mlir.register_lowering(primitive, choose if by_platform else default, cacheable=False)


def _passing_tokens(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Every branch of the choice must return each token that it was given."""

    def lower(ctx: Any, *operands: Any, **params: Any) -> Any:
        results = rule(ctx, *operands, **params)
        if ctx.tokens_out is None:
            ctx.set_tokens_out(ctx.tokens_in)
        return results

    return lower


def cache_weakly(kind: type) -> None:
    """Keeps JAX's caches from prolonging the life of a primitive's parameters of this type."""
    util.weakref_cache_key_types.add(kind)


def small_cache(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps the latest few results, until jax.clear_caches."""
    cached: Callable[..., Any] = util.cache(max_size=32, trace_context_in_key=False)(function)
    return cached


def require_devices(primitive: Any) -> None:
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def set_remat_rule(primitive: Any, rule: Callable[..., Any]) -> None:
    partial_eval.partial_eval_jaxpr_custom_rules[primitive] = rule


def set_pallas_cpu_rule(rule: Callable[..., Any]) -> None:
    """`rule` gets JAX's own rule first. Pallas's registry of back ends ignores the CPU."""
    from jax._src.pallas import pallas_call

    jaxs_rule = pallas_call._pallas_call_lowering
    register_lowering(pallas_call.pallas_call_p, jaxs_rule, {"cpu": functools.partial(rule, jaxs_rule)})
