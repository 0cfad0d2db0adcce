"""Defining primitives, and the caches that hold them."""

from collections.abc import Callable
from typing import Any

from jax._src import checkify, dispatch, util
from jax._src.interpreters import mlir as private_mlir
from jax.interpreters import mlir


def register_lowering(primitive: Any, default: Callable[..., Any], by_platform: dict[str, Any] | None = None) -> None:
    """Uncached, so that each call site keeps its own name and its own live callbacks."""
    mlir.register_lowering(
        primitive, per_platform(primitive, default, by_platform) if by_platform else default, cacheable=False
    )


def per_platform(primitive: Any, default: Callable[..., Any], by_platform: dict[str, Any]) -> Callable[..., Any]:
    """JAX's own choice between uncached rules fails on several platforms, because it has the results in a tuple."""

    def choose(ctx: Any, *operands: Any, **params: Any) -> Any:
        inner, rules, fallback = ctx.replace(avals_out=list(ctx.avals_out)), by_platform, default
        if len(ctx.platforms or ctx.module_context.platforms) > 1:
            rules, fallback = {name: _passing_tokens(rule) for name, rule in rules.items()}, _passing_tokens(default)
        effects: Any = list(ctx.tokens_in.effects())
        results = private_mlir.lower_per_platform(inner, str(primitive), rules, fallback, effects, *operands, **params)
        if inner.tokens_out is not None:
            ctx.set_tokens_out(inner.tokens_out)
        return results

    return choose


def _passing_tokens(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Every branch of the choice must return each token that it was given."""

    def lower(ctx: Any, *operands: Any, **params: Any) -> Any:
        results = rule(ctx, *operands, **params)
        if ctx.tokens_out is None:
            ctx.set_tokens_out(ctx.tokens_in)
        return results

    return lower


def define_checks(primitive: Any, body: Callable[..., Any], run: Callable[..., Any]) -> None:
    """For checkify. `body(*operands, **params)` makes a jaxpr, and `run(function, **params)` calls it, checked."""

    def rule(*arguments: Any, **params: Any) -> Any:
        count = len(arguments) - len(params["call_jaxpr"].in_avals)
        (*context, error, enabled), operands = arguments[:count], arguments[count:]  # newer JAX passes a context
        closed = body(*operands, **params)
        return run(lambda: checkify.checkify_jaxpr(*context, closed, enabled, error, *operands), **params)

    checkify.error_checks[primitive] = rule


def cache_weakly(kind: type) -> None:
    """Keeps JAX's caches from prolonging the life of a primitive's parameters of this type."""
    util.weakref_cache_key_types.add(kind)


def small_cache(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps the latest few results, until jax.clear_caches."""
    cached: Callable[..., Any] = util.cache(max_size=32, trace_context_in_key=False)(function)
    return cached


def require_devices(primitive: Any) -> None:
    dispatch.prim_requires_devices_during_lowering.add(primitive)
