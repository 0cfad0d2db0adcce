"""Refs, and functions that take them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax._src import config, core, effects, state
from jax._src.interpreters import partial_eval
from jax._src.state import discharge, indexing, types
from jax.extend.core import find_top_trace

from .avals import Aval

# The steps of a view of a ref, and what `pl.ds` makes.
Indexer, Slice = indexing.NDIndexer, indexing.Slice
Reshape, Transpose, Bitcast = types.ReshapeTransform, types.TransposeTransform, types.BitcastTransform
MEMORY_SPACE_CASTS = tuple(filter(None, [getattr(types, "MemorySpaceCastTransform", None)]))  # JAX 0.10 has none


def is_ref_aval(aval: Any) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)


def is_ref(x: Any) -> bool:
    """Or a view of one."""
    return isinstance(x, state.TransformedRef | jax.Ref) or (isinstance(x, jax.core.Tracer) and is_ref_aval(x.aval))


def split_ref(x: Any) -> tuple[Any, Sequence[Any]]:
    """What a view of a ref is made from, and how."""
    return (x.ref, x.transforms) if isinstance(x, state.TransformedRef) else (x, ())


def assign(ref: Any, value: Any) -> None:
    """Under nested vmaps, JAX 0.10 mixes up the batch axes of `ref[...] = value`, but not those of a sliced write."""
    ref[(Ellipsis,) if jax.__version_info__ < (0, 11) else ...] = value


def buffer_aval(shape: Sequence[int], dtype: Any, as_ref: bool) -> Any:
    return jax.ref.AbstractRef(Aval(tuple(shape), dtype)) if as_ref else Aval(tuple(shape), dtype)


def current_trace() -> Any:
    return find_top_trace(())


def is_staging() -> bool:
    """Whether operations are being recorded in a jaxpr, at any depth of vmap and grad."""
    trace = current_trace()
    while trace is not None and not isinstance(trace, partial_eval.DynamicJaxprTrace):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def has_refs(jaxpr: Any) -> bool:
    return any(isinstance(e, effects.JaxprInputEffect | core.InternalMutableArrayEffect) for e in jaxpr.effects)


def trace_open(function: Callable[..., Any], operands: Sequence[Any]) -> tuple[Any, list[Any]]:
    """A jaxpr that takes what the function captured first, and those values."""
    traced: Any = jax.make_jaxpr(function)(*operands)
    return partial_eval.convert_constvars_jaxpr(traced.jaxpr), list(traced.consts)


def trace_untyped(function: Callable[..., Any], avals: Sequence[Any]) -> tuple[Any, list[Any], frozenset[Any]]:
    """As `trace_open`, and also returns its effects on the world.

    Under shard_map, it does not track which values vary between devices.
    """
    with config._check_vma(False):
        jaxpr, captured = trace_open(function, avals)
    return jaxpr, captured, outward_effects(jaxpr)


def outward_effects(jaxpr: Any) -> frozenset[Any]:
    """Those on the world, and not on refs or other devices. It also takes an equation."""
    internal = effects.JaxprInputEffect | core.InternalMutableArrayEffect | core.NamedAxisEffect
    return frozenset(effect for effect in jaxpr.effects if not isinstance(effect, internal))


def evaluate(closed: Any, operands: Sequence[Any]) -> list[Any]:
    return list(jax.core.eval_jaxpr(getattr(closed, "jaxpr", closed), getattr(closed, "consts", ()), *operands))


def discharged(jaxpr: Any) -> Any:
    """A closed jaxpr that takes values in place of refs, and returns their final values after its results."""
    return discharge.discharge_state(partial_eval.close_jaxpr(jaxpr))


def evaluate_with_refs(jaxpr: Any, values: Sequence[Any], pure: Any = None) -> tuple[list[Any], list[Any]]:
    """Takes a value for each input, ref or not. Returns the results, and each input's final value.

    `pure` stands for `discharged(jaxpr)`.
    """
    results = evaluate(pure or discharged(jaxpr), values)
    finals = iter(results[len(jaxpr.outvars) :])
    inputs = zip(jaxpr.invars, values, strict=True)
    return results[: len(jaxpr.outvars)], [next(finals) if is_ref_aval(v.aval) else x for v, x in inputs]


def named_axes(jaxpr: Any) -> list[Any]:
    """Those that its collectives use."""
    return [effect.name for effect in jaxpr.effects if isinstance(effect, core.NamedAxisEffect)]
