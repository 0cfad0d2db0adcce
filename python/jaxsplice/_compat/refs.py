"""Refs, and functions that take them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import config, core, custom_derivatives, effects, state
from jax._src.interpreters import partial_eval
from jax._src.state import discharge

from .avals import Aval


def is_ref_aval(aval: Any) -> bool:
    return isinstance(aval, state.AbstractRef)


def is_ref(x: Any) -> bool:
    """Or a view of one."""
    return isinstance(x, state.TransformedRef | core.Ref) or (isinstance(x, core.Tracer) and is_ref_aval(x.aval))


def split_ref(x: Any) -> tuple[Any, Sequence[Any]]:
    """What a view of a ref is made from, and how."""
    return (x.ref, x.transforms) if isinstance(x, state.TransformedRef) else (x, ())


def buffer_aval(shape: Sequence[int], dtype: Any, as_ref: bool) -> Any:
    return state.AbstractRef(Aval(tuple(shape), dtype)) if as_ref else Aval(tuple(shape), dtype)


def current_trace() -> Any:
    return core.trace_ctx.trace


def trace_untyped(function: Callable[..., Any], avals: Sequence[Any]) -> tuple[Any, list[Any], frozenset[Any]]:
    """A jaxpr that takes what the function captured first; those values; and its effects on the world.

    Under shard_map, it does not track which values vary between devices.
    """
    with config._check_vma(False):
        traced: Any = jax.make_jaxpr(function)(*avals)
    internal = effects.JaxprInputEffect | core.InternalMutableArrayEffect | core.NamedAxisEffect
    outward = frozenset(effect for effect in traced.effects if not isinstance(effect, internal))
    return partial_eval.convert_constvars_jaxpr(traced.jaxpr), list(traced.consts), outward


def evaluate(closed: Any, operands: Sequence[Any]) -> list[Any]:
    return list(core.eval_jaxpr(getattr(closed, "jaxpr", closed), getattr(closed, "consts", ()), *operands))


def evaluate_with_refs(jaxpr: Any, values: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Takes a value for each input, ref or not. Returns the results, and each input's final value."""
    pure = discharge.discharge_state(partial_eval.close_jaxpr(jaxpr))
    results = evaluate(pure, values)
    finals = iter(results[len(jaxpr.outvars) :])
    inputs = zip(jaxpr.invars, values, strict=True)
    return results[: len(jaxpr.outvars)], [next(finals) if is_ref_aval(v.aval) else x for v, x in inputs]


def named_axes(jaxpr: Any) -> list[Any]:
    """Those that its collectives use."""
    return [effect.name for effect in jaxpr.effects if isinstance(effect, core.NamedAxisEffect)]


def with_shape(ref: Any, shape: Sequence[int]) -> Any:
    """The type of a ref like this one, in the same memory space."""
    return ref.update(inner_aval=Aval(tuple(shape), ref.dtype))


def allow_refs_in_custom_jvp() -> None:
    """JAX can remove the refs from a custom_vjp function, but has no rule for a custom_jvp one. The same serves."""

    def rule(*args: Any, jvp_jaxpr_fun: Any, **params: Any) -> Any:
        return discharge.custom_vjp_call_discharge(*args, fwd_jaxpr_thunk=None, bwd=None, out_trees=None, **params)

    if custom_derivatives.custom_jvp_call_p not in discharge._discharge_rules:
        discharge.register_discharge_rule(custom_derivatives.custom_jvp_call_p)(rule)
