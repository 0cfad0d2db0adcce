"""vmap that runs each element on its own."""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Literal, Primitive
from jax.interpreters import batching, mlir

from .. import _compat

# Calls `call_jaxpr` for each of `size` elements. The operands that are `mapped` have a leading axis, as all results do.
each_p = Primitive("jaxsplice_each")
each_p.multiple_results = True
_compat.define_call_rules(each_p, maps=True)
_DRAWS = ("random_bits", "random_split", "random_fold_in", "random_gamma")


def needs_batch(closed: Any, axis: Any) -> bool:
    """Whether the function itself refers to the batch, so that only JAX's batching will do."""
    jaxpr = _compat.open_jaxpr(closed)[0]
    names = ("custom_vmap_call", "shard_map", *(["sharding_constraint"] if axis.spmd_name else []))
    return axis.name in _compat.named_axes(jaxpr) or _compat.has_primitive(jaxpr, *names)


def draws_together(closed: Any) -> bool:
    """Whether the function uses XLA's generator of random bits, which JAX runs once for a whole batch."""

    def draws(eqn: Any) -> bool:
        has_rbg_key = any(_compat.is_key(v.aval) and "rbg" in str(v.aval.dtype) for v in eqn.invars)
        return _compat.name_of(eqn) == "rng_bit_generator" or (has_rbg_key and _compat.name_of(eqn) in _DRAWS)

    return any(map(draws, _compat.all_equations(closed.eqns)))


def map_apart(
    closed: Any, axis: Any, operands: Sequence[Any], dimensions: Sequence[Any], varies: Sequence[bool]
) -> list[Any]:
    """The results that `varies` marks get a leading axis. What all elements share is computed once."""
    jaxpr, constants = _compat.open_jaxpr(closed)
    pairs = list(zip(operands, dimensions, strict=True))
    values = [x if k is None else batching.bdim_at_front(x, k, axis.size, axis.explicit_mesh_axis) for x, k in pairs]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *values], strict=True))
    varying = {v for v, (_, k) in zip(jaxpr.invars, pairs, strict=True) if k is not None}
    is_varying = lambda v: not isinstance(v, Literal) and v in varying
    shared, own = [], []
    for eqn in jaxpr.eqns:
        if eqn.effects or any(map(is_varying, eqn.invars)):
            own.append(eqn)
            varying.update(eqn.outvars)
        else:
            shared.append(eqn)

    made = [v for eqn in shared for v in eqn.outvars]
    first = _compat.closed_like(jaxpr.replace(eqns=shared, outvars=made, effects=set()), [], list(known))
    known.update(zip(made, _compat.evaluate(first, list(known.values())), strict=True))
    outputs = list(dict.fromkeys(filter(is_varying, jaxpr.outvars)))
    used = {v for v in (*outputs, *(v for eqn in own for v in eqn.invars)) if not isinstance(v, Literal)}
    inputs = [v for v in known if v in used]
    element = _compat.closed_like(jaxpr.replace(eqns=own, outvars=outputs), [], inputs)
    options = {"mapped": tuple(map(is_varying, inputs)), "size": axis.size, "mesh_axis": axis.explicit_mesh_axis}
    known.update(zip(outputs, each_p.bind(*map(known.get, inputs), call_jaxpr=element, **options), strict=True))
    results = [v.val if isinstance(v, Literal) else known[v] for v in jaxpr.outvars]
    triples = zip(results, jaxpr.outvars, varies, strict=True)
    return [_first(x) if is_varying(v) and not differs else x for x, v, differs in triples]


def _first(x: Any) -> Any:
    sharding = jax.typeof(x).sharding
    return x.at[0].get(out_sharding=jax.P(*sharding.spec[1:])) if any(sharding.spec[:1]) else x[0]


def _result_avals(*_: Any, call_jaxpr: Any, size: int, mesh_axis: Any, mapped: Any) -> tuple[list[Any], Any]:
    avals = [jax.extend.core.unmapped_aval(size, 0, aval, mesh_axis) for aval in call_jaxpr.out_avals]
    return avals, call_jaxpr.effects


def _one_by_one(*operands: Any, call_jaxpr: Any, mapped: Sequence[bool], size: int, mesh_axis: Any) -> list[Any]:
    def step(_: None, rows: list[Any]) -> tuple[None, list[Any]]:
        values = [row if is_mapped else x for x, row, is_mapped in zip(operands, rows, mapped, strict=True)]
        return None, _compat.evaluate(call_jaxpr, values)

    def run(*values: Any) -> list[Any]:
        rows = [x if is_mapped else None for x, is_mapped in zip(values, mapped, strict=True)]
        return list(lax.scan(step, None, rows, size)[1])

    if mesh_axis is None:
        return run(*operands)
    whole = lambda x: jax.sharding.reshard(x, jax.P(None, *jax.typeof(x).sharding.spec[1:]))
    results = run(*(whole(x) if is_mapped else x for x, is_mapped in zip(operands, mapped, strict=True)))
    return [jax.sharding.reshard(x, jax.P(mesh_axis, *jax.typeof(x).sharding.spec[1:])) for x in results]


def _all_at_once(*operands: Any, call_jaxpr: Any, mapped: Sequence[bool], size: int, mesh_axis: Any) -> list[Any]:
    """For XLA on a GPU, unless JAX's batching would change the effects, or refuses."""
    if not _compat.outward_effects(call_jaxpr):
        axes = tuple(0 if is_mapped else None for is_mapped in mapped)
        batched = jax.vmap(lambda *values: _compat.evaluate(call_jaxpr, values), axes, axis_size=size)
        with contextlib.suppress(NotImplementedError):  # it has met a callback without a vmap_method
            return _compat.evaluate(jax.make_jaxpr(batched)(*operands), operands)
    return _one_by_one(*operands, call_jaxpr=call_jaxpr, mapped=mapped, size=size, mesh_axis=mesh_axis)


def _batch(axis: Any, operands: Sequence[Any], dimensions: Sequence[Any], **params: Any) -> tuple[Any, Sequence[Any]]:
    """Only reached where JAX's batching suits the new batch, which then goes inside each element."""
    inner = [None if k is None else 0 for k in dimensions]
    triples = zip(operands, dimensions, params["mapped"], strict=True)
    moved = [x if k is None else jax.numpy.moveaxis(x, k, 1 if is_mapped else 0) for x, k, is_mapped in triples]
    batched, found = _compat.batch_jaxpr(params["call_jaxpr"], axis, inner)
    return each_p.bind(*moved, **{**params, "call_jaxpr": batched}), [None if k is None else k + 1 for k in found]


def _as_loop(*operands: Any, **params: Any) -> Any:
    return jax.make_jaxpr(lambda *values: _one_by_one(*values, **params))(*operands)


_compat.define_checks(each_p, _as_loop, lambda checked, **_: checked())
_compat.register_lowering(each_p, mlir.lower_fun(_all_at_once), {"cpu": mlir.lower_fun(_one_by_one)})
batching.fancy_primitive_batchers[each_p] = _batch
each_p.def_effectful_abstract_eval(_result_avals)
each_p.def_impl(_one_by_one)
