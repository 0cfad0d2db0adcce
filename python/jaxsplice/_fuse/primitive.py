"""The primitive that holds a fused function's jaxpr. Each transformation makes another of its kind."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, xla

from .. import _compat
from .._base.errors import UnsupportedError
from .._call.registration import PLATFORMS
from .._compiler.target import host
from .._partition.dividing import Partition, Why
from . import elements
from .batching import Dependence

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


def partition_of(params: dict[str, Any], platform: str, devices: int, debug: bool = False) -> Partition:
    """For this machine's CPU, or for a GPU."""
    name = params["name"].strip("<>")
    return Partition(name, params["call_jaxpr"], host(platform), devices, not params["strict"], debug)


def _lower_fused(ctx: _compat.LoweringContext, *operands: Any, **params: Any) -> Any:
    if (platform := _compat.platform_of(ctx)) not in params["platforms"]:
        return _lower_plainly(ctx, *operands, **params)
    partition = partition_of(params, platform, _compat.automatic_devices(ctx), params["debug"])
    if params["strict"]:
        _require_one_module(partition)
    # A function and its derivative often have the same cuts, and one warning is enough for a program.
    reported = _compat.notes(ctx, "lines that were left to XLA")
    partition.warn([cut for cut in partition.cuts if cut.source not in reported])
    reported.update(cut.source for cut in partition.cuts if cut.why is Why.UNSUPPORTED)
    return _lower_plainly(ctx, *operands, call_jaxpr=partition.jaxpr)


def _require_one_module(partition: Partition) -> None:
    """Under a shard_map, that is one for each device."""
    cuts = [cut for cut in partition.cuts if cut.what != "the primitive shard_map" or partition.pieces.count > 1]
    if cuts:
        cut = next((cut for cut in cuts if cut.why is Why.UNSUPPORTED), cuts[0])
        remedy = "Call it in a shard_map" if cut.why is Why.SPREAD else "Write that part with other operations"
        raise UnsupportedError(
            f"cannot fuse {partition.name} into one module, because of {cut}: {cut.why.value}. {remedy}, or drop "
            "strict=True to leave it to XLA"
        )


def _lower_plainly(ctx: _compat.LoweringContext, *operands: Any, call_jaxpr: Any, **_: Any) -> Any:
    return mlir.lower_fun(lambda *values: _compat.evaluate(call_jaxpr, values))(ctx, *operands)


def _batch(axis: Any, operands: Sequence[Any], dimensions: Sequence[Any], **params: Any) -> tuple[Any, Sequence[Any]]:
    closed = params["call_jaxpr"]
    if all(dimension is None for dimension in dimensions) and not elements.needs_batch(closed, axis):
        return fuse_p.bind(*operands, **params), [None] * len(closed.out_avals)
    dependence = Dependence(closed, [dimension is not None for dimension in dimensions])
    if dependence.must_run_apart and axis.size != 0 and not elements.needs_batch(closed, axis):
        batched, found = _batched_apart(closed, axis, operands, dimensions, dependence.varies)
    else:
        batched, found = _compat.batch_jaxpr(closed, axis, dimensions)
    return fuse_p.bind(*operands, **{**params, "call_jaxpr": batched}), found


def _batched_apart(
    closed: Any, axis: Any, operands: Sequence[Any], dimensions: Sequence[Any], varies: Sequence[bool]
) -> tuple[Any, Sequence[int | None]]:
    """Return a jaxpr that runs each element on its own, and the results' batch axes.

    JAX's batching shows in two ways, which are kept wherever JAX can batch the function. It draws all the bits of a
    batch of rbg keys from the first, and it makes some weak types strong.
    """
    is_weak, draws_together = [aval.weak_type for aval in closed.out_avals], elements.draws_together(closed)
    if draws_together or any(is_weak):
        with contextlib.suppress(NotImplementedError, ValueError):  # JAX refuses to batch some effects
            batched, found = _compat.batch_jaxpr(closed, axis, dimensions)
            if draws_together:
                return batched, found
            is_weak = [aval.weak_type for aval in batched.out_avals]

    def each(*values: Any) -> list[Any]:
        results = elements.map_apart(closed, axis, values, dimensions, varies)
        triples = zip(results, closed.out_avals, is_weak, strict=True)
        return [lax.convert_element_type(x, x.dtype) if aval.weak_type and not weak else x for x, aval, weak in triples]

    return jax.make_jaxpr(each)(*map(jax.typeof, operands)), [0 if differs else None for differs in varies]


fuse_p.def_impl(_run)
_compat.register_lowering(fuse_p, _lower_plainly, dict.fromkeys(PLATFORMS, _lower_fused))
batching.fancy_primitive_batchers[fuse_p] = _batch
