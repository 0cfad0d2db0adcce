"""Defines the primitive that holds a fused function's jaxpr, as its parameter `call_jaxpr`.

Each of JAX's transformations rewrites that jaxpr and binds the primitive again, so the result is fused too. The other
parameters are the function's `name`, and the options `strict`, `platforms` and `debug` of js.fuse.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, xla

from .. import _compat
from .._base import observing
from .._base.errors import UnsupportedError
from .._call.registration import PLATFORMS
from .._compiler.target import host
from .._partition.cuts import CutReason
from .._partition.dividing import Partition
from . import elements
from .batching import Dependence

_WITH_DEBUG = ("jaxsplice_fuse", "pallas_call")

fuse_p = Primitive("jaxsplice_fuse")
fuse_p.multiple_results = True
fuse_p.def_effectful_abstract_eval(lambda *_, call_jaxpr, **__: (call_jaxpr.out_avals, call_jaxpr.effects))
_compat.define_call_rules(fuse_p, maps=False)


def _run(*operands: Any, **params: Any) -> Any:
    if not _compat.checks_floats():
        return xla.apply_primitive(fuse_p, *operands, **params)
    try:  # JAX has seen a NaN, and is running the function again to find out where
        return _compat.evaluate(params["call_jaxpr"], operands)
    except FloatingPointError as error:
        error.args = (f"{error}, in the fused function {params['name']}",)
        raise


def _lower_fused(ctx: _compat.LoweringContext, *operands: Any, **params: Any) -> Any:
    platform, observer = _compat.platform_of(ctx), observing.current()
    if platform not in params["platforms"] or (observer and observer.leaves_all_to_xla):
        return _lower_in_xla(ctx, *operands, **params)
    # A fused function or a Pallas call inside this one is compiled as part of it, so its `debug` holds for the whole.
    inside = _compat.all_equations(params["call_jaxpr"].eqns)
    debug = params["debug"] or any(x.params["debug"] for x in inside if _compat.name_of(x) in _WITH_DEBUG)
    name, devices, for_speed = params["name"].strip("<>"), _compat.automatic_devices(ctx), not params["strict"]
    partition = Partition(name, params["call_jaxpr"], host(platform), devices, for_speed=for_speed, debug=debug)
    observing.report(partition)
    if params["strict"]:
        _require_one_module(partition)
    partition.log()
    # A function and its derivative often have the same cuts, and one warning is enough for a program.
    reported = _compat.notes(ctx, "lines that were left to XLA")
    partition.warn([cut for cut in partition.cuts if cut.source not in reported])
    reported.update(cut.source for cut in partition.cuts if cut.why is CutReason.UNSUPPORTED)
    # In this jaxpr, each piece has become one call of a module.
    return _lower_in_xla(ctx, *operands, call_jaxpr=partition.jaxpr)


def _require_one_module(partition: Partition) -> None:
    """Raise an error if the function has a cut. A shard_map around a single piece is allowed: each device runs that."""
    cuts = [cut for cut in partition.cuts if cut.what != "the primitive shard_map" or partition.pieces.count > 1]
    if cuts:
        cut = next((cut for cut in cuts if cut.why is CutReason.UNSUPPORTED), cuts[0])
        remedy = "Call it in a shard_map" if cut.why is CutReason.SPREAD else "Write that part with other operations"
        raise UnsupportedError(
            f"cannot fuse {partition.name} into one module, because of {cut}: {cut.why.value}. {remedy}, or drop "
            "strict=True to leave it to XLA"
        )


def _lower_in_xla(ctx: _compat.LoweringContext, *operands: Any, call_jaxpr: Any, **_: Any) -> Any:
    return mlir.lower_fun(lambda *values: _compat.evaluate(call_jaxpr, values))(ctx, *operands)


def _batch(axis: Any, operands: Sequence[Any], dimensions: Sequence[Any], **params: Any) -> tuple[Any, Sequence[Any]]:
    closed = params["call_jaxpr"]
    if all(dimension is None for dimension in dimensions) and not elements.refers_to_batch(closed, axis):
        return fuse_p.bind(*operands, **params), [None] * len(closed.out_avals)
    dependence = Dependence(closed, [dimension is not None for dimension in dimensions])
    if dependence.must_run_apart and axis.size != 0 and not elements.refers_to_batch(closed, axis):
        batched, result_dimensions = _batched_apart(closed, axis, operands, dimensions, dependence.varies)
    else:
        batched, result_dimensions = _compat.batch_jaxpr(closed, axis, dimensions)
    return fuse_p.bind(*operands, **{**params, "call_jaxpr": batched}), result_dimensions


def _batched_apart(
    closed: Any, axis: Any, operands: Sequence[Any], dimensions: Sequence[Any], varies: Sequence[bool]
) -> tuple[Any, Sequence[int | None]]:
    """Return a jaxpr that runs each element on its own, and the results' batch axes.

    JAX's batching shows in two ways, which are kept wherever JAX can batch the function. It draws all the bits of a
    batch of rbg keys from the first, and it makes some weak types strong.
    """
    stays_weak = [aval.weak_type for aval in closed.out_avals]
    uses_xla_generator = elements.uses_xla_generator(closed)
    if uses_xla_generator or any(stays_weak):
        with contextlib.suppress(NotImplementedError, ValueError):  # JAX refuses to batch some effects
            batched, result_dimensions = _compat.batch_jaxpr(closed, axis, dimensions)
            if uses_xla_generator:
                return batched, result_dimensions
            stays_weak = [aval.weak_type for aval in batched.out_avals]

    def each(*values: Any) -> list[Any]:
        results = elements.map_apart(closed, axis, values, dimensions, varies)
        return [
            lax.convert_element_type(x, x.dtype) if aval.weak_type and not is_weak else x
            for x, aval, is_weak in zip(results, closed.out_avals, stays_weak, strict=True)
        ]

    batched = jax.make_jaxpr(each)(*map(jax.typeof, operands))
    return _compat.defined_like(batched, closed), [0 if differs else None for differs in varies]


fuse_p.def_impl(_run)
_compat.register_lowering(fuse_p, _lower_in_xla, dict.fromkeys(PLATFORMS, _lower_fused))
batching.fancy_primitive_batchers[fuse_p] = _batch
