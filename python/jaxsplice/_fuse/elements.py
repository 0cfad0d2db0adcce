"""This is a vmap that runs each element on its own, for the jaxprs that batching.py finds JAX's batching wrong for.

The equations that are the same for all elements run once. The others become the body of the primitive `each_p`. The
compiler has a rule for that primitive, and the rules in this file are for where it is left to XLA.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Literal, Primitive
from jax.interpreters import batching, mlir

from .. import _compat

# This calls `call_jaxpr` for each of `size` elements. The `mapped` operands have a leading axis, as all results do.
each_p = Primitive("jaxsplice_each")
each_p.multiple_results = True
_compat.define_call_rules(each_p, maps=True)
_DRAWS = ("random_bits", "random_split", "random_fold_in", "random_gamma")


def refers_to_batch(closed: Any, axis: Any) -> bool:
    """Return whether the function itself refers to the batch, so that only JAX's batching will do."""
    jaxpr = _compat.open_jaxpr(closed)[0]
    names = ["custom_vmap_call", "shard_map"]
    if axis.spmd_name:
        names.append("sharding_constraint")
    return axis.name in _compat.named_axes(jaxpr) or _compat.has_primitive(jaxpr, *names)


def uses_xla_generator(closed: Any) -> bool:
    """Return whether the function uses XLA's generator of random bits, which JAX runs once for a whole batch."""

    def draws(eqn: Any) -> bool:
        has_rbg_key = any(_compat.is_key(v.aval) and "rbg" in str(v.aval.dtype) for v in eqn.invars)
        return _compat.name_of(eqn) == "rng_bit_generator" or (has_rbg_key and _compat.name_of(eqn) in _DRAWS)

    return any(map(draws, _compat.all_equations(closed.eqns)))


def map_apart(
    closed: Any, axis: Any, operands: Sequence[Any], dimensions: Sequence[Any], varies: Sequence[bool]
) -> list[Any]:
    """Evaluate a jaxpr for each element of a batch. What all elements share is computed once.

    `dimensions` has the batch axis of each operand, or None. The results that `varies` marks get a leading axis.
    """
    jaxpr, constants = _compat.open_jaxpr(closed)
    values = dict(zip(jaxpr.constvars, constants, strict=True))
    batched = set()  # the variables whose values have a leading axis
    for v, x, dimension in zip(jaxpr.invars, operands, dimensions, strict=True):
        if dimension is None:
            values[v] = x
        else:
            values[v] = batching.bdim_at_front(x, dimension, axis.size, axis.explicit_mesh_axis)
            batched.add(v)
    is_batched = lambda v: not isinstance(v, Literal) and v in batched
    shared, per_element = [], []
    for eqn in jaxpr.eqns:
        if eqn.effects or any(map(is_batched, eqn.invars)):
            per_element.append(eqn)
            batched.update(eqn.outvars)
        else:
            shared.append(eqn)

    shared_results = [v for eqn in shared for v in eqn.outvars]
    prelude = _compat.closed_like(jaxpr.replace(eqns=shared, outvars=shared_results, effects=set()), [], list(values))
    values.update(zip(shared_results, _compat.evaluate(prelude, list(values.values())), strict=True))

    outputs = list(dict.fromkeys(filter(is_batched, jaxpr.outvars)))
    used = {v for eqn in per_element for v in eqn.invars if not isinstance(v, Literal)}.union(outputs)
    inputs = [v for v in values if v in used]
    element = _compat.closed_like(jaxpr.replace(eqns=per_element, outvars=outputs), [], inputs)
    options = {"mapped": tuple(map(is_batched, inputs)), "size": axis.size, "mesh_axis": axis.explicit_mesh_axis}
    values.update(zip(outputs, each_p.bind(*map(values.get, inputs), call_jaxpr=element, **options), strict=True))

    results = []
    for v, result_varies in zip(jaxpr.outvars, varies, strict=True):
        x = v.val if isinstance(v, Literal) else values[v]
        # A result may have been computed for each element, and yet be the same for all of them.
        results.append(_first_element(x) if is_batched(v) and not result_varies else x)
    return results


def _first_element(x: Any) -> Any:
    sharding = jax.typeof(x).sharding
    return x.at[0].get(out_sharding=jax.P(*sharding.spec[1:])) if any(sharding.spec[:1]) else x[0]


def _result_avals(*_: Any, call_jaxpr: Any, size: int, mesh_axis: Any, mapped: Any) -> tuple[list[Any], Any]:
    avals = [jax.extend.core.unmapped_aval(size, 0, aval, mesh_axis) for aval in call_jaxpr.out_avals]
    return avals, call_jaxpr.effects


def _one_by_one(*operands: Any, call_jaxpr: Any, mapped: Sequence[bool], size: int, mesh_axis: Any) -> list[Any]:
    """Run the elements in order, as a scan. XLA does this on a CPU."""

    def step(_: None, rows: list[Any]) -> tuple[None, list[Any]]:
        values = [row if is_mapped else x for x, row, is_mapped in zip(operands, rows, mapped, strict=True)]
        return None, _compat.evaluate(call_jaxpr, values)

    def run(*values: Any) -> list[Any]:
        rows = [x if is_mapped else None for x, is_mapped in zip(values, mapped, strict=True)]
        return list(lax.scan(step, None, rows, size)[1])

    if mesh_axis is None:
        return run(*operands)
    # A scan cannot run along a sharded axis, so every device gets the whole batch.
    whole = [_shard_batch(x, None) if is_mapped else x for x, is_mapped in zip(operands, mapped, strict=True)]
    return [_shard_batch(x, mesh_axis) for x in run(*whole)]


def _shard_batch(x: Any, mesh_axis: Any) -> Any:
    return jax.sharding.reshard(x, jax.P(mesh_axis, *jax.typeof(x).sharding.spec[1:]))


def _all_at_once(*operands: Any, call_jaxpr: Any, mapped: Sequence[bool], size: int, mesh_axis: Any) -> list[Any]:
    """Run the elements with JAX's batching, which suits a GPU, unless that would change the effects or JAX refuses."""
    if not _compat.outward_effects(call_jaxpr):
        axes = tuple(0 if is_mapped else None for is_mapped in mapped)
        batched = jax.vmap(lambda *values: _compat.evaluate(call_jaxpr, values), axes, axis_size=size)
        with contextlib.suppress(NotImplementedError):  # JAX has met a callback without a vmap_method
            return _compat.evaluate(jax.make_jaxpr(batched)(*operands), operands)
    return _one_by_one(*operands, call_jaxpr=call_jaxpr, mapped=mapped, size=size, mesh_axis=mesh_axis)


def _batch(axis: Any, operands: Sequence[Any], dimensions: Sequence[Any], **params: Any) -> tuple[Any, Sequence[Any]]:
    """Put a further batch inside each element. This is reached only where JAX's batching suits that batch."""
    inner = [None if k is None else 0 for k in dimensions]
    moved = [
        x if k is None else jax.numpy.moveaxis(x, k, 1 if is_mapped else 0)
        for x, k, is_mapped in zip(operands, dimensions, params["mapped"], strict=True)
    ]
    batched, result_dimensions = _compat.batch_jaxpr(params["call_jaxpr"], axis, inner)
    results = each_p.bind(*moved, **{**params, "call_jaxpr": batched})
    return results, [None if k is None else k + 1 for k in result_dimensions]


def _as_loop(*operands: Any, **params: Any) -> Any:
    return jax.make_jaxpr(lambda *values: _one_by_one(*values, **params))(*operands)


_compat.define_checks(each_p, _as_loop, lambda checked, **_: checked())
_compat.register_lowering(each_p, mlir.lower_fun(_all_at_once), {"cpu": mlir.lower_fun(_one_by_one)})
batching.fancy_primitive_batchers[each_p] = _batch
each_p.def_effectful_abstract_eval(_result_avals)
each_p.def_impl(_one_by_one)
