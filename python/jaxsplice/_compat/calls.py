"""Derivatives and dead code for a primitive that calls the closed jaxpr in its parameter `call_jaxpr`.

With a parameter `mapped`, the primitive calls it for each place along a leading axis. All results have that axis, and
so do the operands that `mapped` marks. The jaxpr takes no refs.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax._src import effects, source_info_util
from jax._src.interpreters import ad, batching
from jax._src.interpreters import partial_eval as pe
from jax.extend import core

from .jaxprs import closed_like, open_jaxpr


def define_call_rules(primitive: Any, maps: bool) -> None:
    """JAX's own rules also follow its newer kinds of primitive, so they are taken where they exist and fit."""
    if not maps and hasattr(core, "register_call_primitive_rules"):
        core.register_call_primitive_rules(primitive)
        return
    primitive.is_high = lambda *_, **__: False  # the compiler expands such primitives itself
    ad.primitive_jvps[primitive] = functools.partial(_jvp, primitive)
    ad.primitive_transposes[primitive] = functools.partial(_transpose, primitive)
    pe.custom_partial_eval_rules[primitive] = functools.partial(_split, primitive)
    pe.partial_eval_jaxpr_custom_rules[primitive] = _split_checkpointed
    pe.dce_rules[primitive] = _without_dead_code


def batch_jaxpr(closed: Any, axis: Any, dimensions: Sequence[int | None]) -> tuple[Any, Sequence[int | None]]:
    """As jax.vmap does. Also returns where each result has the axis, if anywhere."""
    return batching.batch_jaxpr2(closed, axis, tuple(dimensions))


def _mapped(params: dict[str, Any]) -> Sequence[bool]:
    return tuple(params.get("mapped", [False] * len(params["call_jaxpr"].in_avals)))


def _calling(params: dict[str, Any], closed: Any, mapped: Iterable[bool]) -> dict[str, Any]:
    return params | {"call_jaxpr": closed} | ({"mapped": tuple(mapped)} if "mapped" in params else {})


def _chosen(items: Iterable[Any], flags: Iterable[bool], wanted: bool = True) -> list[Any]:
    return [item for item, flag in zip(items, flags, strict=True) if flag == wanted]


def _result_avals(primitive: Any, operands: Sequence[Any], params: dict[str, Any]) -> Sequence[Any]:
    avals: Sequence[Any] = primitive.abstract_eval(*(x.aval for x in operands), **params)[0]
    return avals


def _jvp(primitive: Any, primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, list[Any]]:
    moving, mapped = [not isinstance(t, ad.Zero) for t in tangents], _mapped(params)
    closed, moved = ad.jvp_jaxpr(params["call_jaxpr"], moving, False)
    both = _calling(params, closed, [*mapped, *_chosen(mapped, moving)])
    values = iter(primitive.bind(*primals, *_chosen(tangents, moving), **both))
    results = list(itertools.islice(values, len(moved)))
    pairs = zip(results, moved, strict=True)
    return results, [next(values) if has else ad.Zero(jax.typeof(x).to_tangent_aval()) for x, has in pairs]


def _transpose(primitive: Any, cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
    closed, mapped = params["call_jaxpr"], _mapped(params)
    jaxpr, constants = open_jaxpr(closed)
    linear = list(map(ad.is_undefined_primal, operands))
    given = [not isinstance(ct, ad.Zero) for ct in cotangents]
    reached: list[bool] = []

    def backward(*values: Any) -> list[Any]:
        rest, incoming = iter(values), (aval.to_ct_aval() for aval in closed.out_avals)
        primals = [
            ad.UndefinedPrimal(a) if is_so else next(rest) for a, is_so in zip(closed.in_avals, linear, strict=True)
        ]
        seeds = [next(rest) if is_given else ad.Zero(aval) for aval, is_given in zip(incoming, given, strict=True)]
        found = ad.backward_pass(jaxpr, False, constants, primals, seeds)
        reached[:] = [is_so and not isinstance(ct, ad.Zero | None) for ct, is_so in zip(found, linear, strict=True)]
        return _chosen(found, reached)

    avals = [
        *_chosen(closed.in_avals, linear, False),
        *(aval.to_ct_aval() for aval in _chosen(closed.out_avals, given)),
    ]
    flags = [*_chosen(mapped, linear, False), *[True] * sum(given)]
    transposed = _calling(params, jax.make_jaxpr(backward)(*avals), flags)
    results = iter(primitive.bind(*_chosen(operands, linear, False), *_chosen(cotangents, given), **transposed))

    def total(cotangent: Any, is_mapped: bool) -> Any:
        return cotangent.sum(0) if "mapped" in params and not is_mapped else cotangent

    return [total(next(results), is_mapped) if has else None for has, is_mapped in zip(reached, mapped, strict=True)]


def _split(primitive: Any, trace: Any, *tracers: Any, **params: Any) -> list[Any]:
    """Runs what is known now, and leaves the rest for later. An operand that the rest needs is not copied."""
    closed, mapped = params["call_jaxpr"], _mapped(params)
    unknown = [not tracer.is_known() for tracer in tracers]
    now, later, is_late, residuals, sources = pe.partial_eval_jaxpr_nounits_fwd(closed, unknown, instantiate=False)
    known = [tracer.pval.get_known() for tracer in _chosen(tracers, unknown, False)]
    values = primitive.bind(*known, **_calling(params, now, _chosen(mapped, unknown, False)))
    early, computed = iter(values), iter(values[len(values) - len(residuals) :])

    at_hand = [*((x, False) for x in closed.consts), *zip(known, _chosen(mapped, unknown, False), strict=True)]
    kept = [(next(computed), True) if k is None else at_hand[k] for k in sources]
    operands = [*(trace.new_instantiated_const(x) for x, _ in kept), *_chosen(tracers, unknown)]
    rest = _calling(params, later, [*(is_mapped for _, is_mapped in kept), *_chosen(mapped, unknown)])
    results = [pe.JaxprTracer(trace, pe.PartialVal.unknown(a), None) for a in _result_avals(primitive, operands, rest)]
    recipe = pe.new_eqn_recipe(trace, operands, results, primitive, rest, later.effects, source_info_util.current())
    for result in results:
        result.recipe = recipe
    if effects.partial_eval_kept_effects.filter_in(later.effects):
        trace.effect_handles.append(pe.EffectHandle(operands, recipe))
    late = iter(results)
    return [next(late if is_so else early) for is_so in is_late]


def _split_checkpointed(saveable: Any, unknown: Sequence[bool], present: Sequence[bool], eqn: Any) -> tuple[Any, ...]:
    """The forward equation, the backward one, two lists about results, and what passes from the first to the second."""
    closed, mapped = eqn.params["call_jaxpr"], _mapped(eqn.params)
    jaxpr, constants = open_jaxpr(closed)
    fixed = [False] * len(constants)
    now, later, is_late, is_redone, count = pe.partial_eval_jaxpr_custom(
        pe.convert_constvars_jaxpr(jaxpr), [*fixed, *unknown], True, False, False, saveable
    )
    known = _chosen(eqn.invars, unknown, False)
    first = _calling(eqn.params, closed_like(now, constants, now.invars), _chosen(mapped, unknown, False))
    avals = _result_avals(eqn.primitive, known, first)
    residuals = [core.Var(aval) for aval in avals[len(avals) - count :]]
    forward = eqn.replace(
        invars=known, outvars=[*_chosen(eqn.outvars, is_late, False), *residuals], params=first, effects=now.effects
    )
    saved, inputs = later.invars[:count], later.invars[count:]
    reordered = closed_like(later, constants, [*inputs[: len(constants)], *saved, *inputs[len(constants) :]])
    backward = eqn.replace(
        invars=[*residuals, *eqn.invars],
        outvars=_chosen(eqn.outvars, is_redone),
        params=_calling(eqn.params, reordered, [*[True] * count, *mapped]),
        effects=later.effects,
    )
    missing = [v for v in _chosen(eqn.invars, present, False) if isinstance(v, core.Var)]
    return forward, backward, is_late, is_redone, [*missing, *residuals]


def _without_dead_code(used: Sequence[bool], *rest: Any) -> tuple[list[bool], Any]:
    eqn = rest[-1]  # newer JAX passes another list before it
    jaxpr, constants = open_jaxpr(eqn.params["call_jaxpr"])
    live, needed = pe.dce_jaxpr(jaxpr, used)
    if not live.eqns and not any(used):
        return needed, None
    params = _calling(eqn.params, core.ClosedJaxpr(live, constants), _chosen(_mapped(eqn.params), needed))
    return needed, eqn.replace(
        invars=_chosen(eqn.invars, needed), outvars=_chosen(eqn.outvars, used), params=params, effects=live.effects
    )
