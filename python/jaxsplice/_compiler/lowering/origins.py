"""Guesses which operand each result of an equation is an updated version of, and moves reads ahead of updates.

The guesses only choose which memory to offer a loop or a branch, and an order for the equations, so a wrong guess costs
time and never changes a result. Here the loop can update `x` in place only once the read has moved before it:

    before                      after
    y = fori_loop(..., x)       a = x[5]
    a = x[5]                    y = fori_loop(..., x)
"""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

from ... import _compat
from .. import tuning
from .builder import Builder
from .registry import fuses
from .updates import IDENTITIES, VIEWS, is_update

_SAME_ELEMENTS = {*IDENTITIES.split(), *VIEWS.split(), "convert_element_type"}
_MERGES = ("select_n", "add", "add_any", "sub")


class Origin(NamedTuple):
    """A result comes from the `operand` at this position. It `is_updated` if some elements have been replaced."""

    operand: int
    is_updated: bool


def origins(b: Builder, eqn: Any) -> dict[int, Origin]:
    """Return the origin of each result of an equation that has one, by the result's position."""
    name = _compat.name_of(eqn)
    if is_update(eqn) or name in _SAME_ELEMENTS:
        return {0: Origin(0, name not in _SAME_ELEMENTS)} if len(eqn.outvars) == 1 else {}
    if name == "while":
        return _of_carries(
            b,
            eqn.params["body_jaxpr"],
            len(eqn.invars) - len(eqn.outvars),
            eqn.params["body_nconsts"],
            len(eqn.outvars),
        )
    if name == "scan":
        num_consts, num_carries = _compat.scan_counts(eqn)
        return _of_carries(b, eqn.params["jaxpr"], num_consts, num_consts, num_carries)
    if name != "cond" and not _compat.is_call(eqn):
        return {}
    found: dict[int, Origin] = {}
    for jaxpr in eqn.params["branches"] if name == "cond" else [_compat.called_jaxpr(eqn)]:
        skipped = len(eqn.invars) - len(_compat.open_jaxpr(jaxpr)[0].invars)
        for k, origin in _of_jaxpr(b, jaxpr).items():
            if origin.operand + skipped >= 0 and (k not in found or origin.is_updated):
                found[k] = origin._replace(operand=origin.operand + skipped)
    return found


def _of_carries(b: Builder, body: Any, first_operand: int, first_input: int, count: int) -> dict[int, Origin]:
    inside, (jaxpr, _) = _of_jaxpr(b, body), _compat.open_jaxpr(body)
    # A carry that is passed on as it is counts as updated, since that too needs no pass over it.
    is_updated = lambda k: inside.get(k) == (first_input + k, True) or jaxpr.outvars[k] is jaxpr.invars[first_input + k]
    return {k: Origin(first_operand + k, is_updated(k)) for k in range(count)}


def _of_jaxpr(b: Builder, closed: Any) -> dict[int, Origin]:
    jaxpr, _ = _compat.open_jaxpr(closed)
    if jaxpr not in b.origins:
        known = {v: Origin(k, False) for k, v in enumerate(jaxpr.invars) if _is_large(v)}
        for eqn in jaxpr.eqns if known else ():
            sources = [known.get(v) if _is_large(v) else None for v in eqn.invars]
            if _compat.name_of(eqn) in _MERGES:
                cases = sources[1:] if _compat.name_of(eqn) == "select_n" else sources
                if best := max(filter(None, cases), key=lambda origin: origin.is_updated, default=None):
                    known[eqn.outvars[0]] = best
            elif any(sources):
                for k, (operand, is_updated) in origins(b, eqn).items():
                    if source := sources[operand]:
                        known[eqn.outvars[k]] = Origin(source.operand, source.is_updated or is_updated)
        b.origins[jaxpr] = {k: known[v] for k, v in enumerate(jaxpr.outvars) if _is_large(v) and v in known}
    return b.origins[jaxpr]  # type: ignore[no-any-return]


def _is_large(v: Any) -> bool:
    return (
        bool(_compat.variables([v]))
        and isinstance(v.aval, _compat.Aval)
        and _compat.is_static_shape(v.aval.shape)
        and v.aval.size >= tuning.IN_PLACE_SIZE
    )


def reads_first(b: Builder, eqns: Sequence[Any], outputs: Sequence[Any]) -> Sequence[Any]:
    """Return the equations in an order in which an array's readers come before the one equation that updates it."""
    updaters: dict[Any, list[Any]] = collections.defaultdict(list)  # These two are by the root of a variable's views.
    last_reader: dict[Any, Any] = {}
    roots: dict[Any, Any] = {}
    sources: dict[Any, Any] = {}  # A value that stays lazy reads its source when it is itself read.
    for eqn in eqns:
        if not (large := [v for v in eqn.invars if _is_large(v)]):
            continue
        read = [root for v in large for root in (roots.get(v, v), sources.get(v))]
        last_reader |= dict.fromkeys(read, eqn)
        if fuses(eqn) and not _compat.is_call(eqn):
            sources |= dict.fromkeys(eqn.outvars, sources.get(large[0], roots.get(large[0], large[0])))
        for k, (position, is_updated) in origins(b, eqn).items():
            if _is_large(v := eqn.invars[position]) and is_updated:
                updaters[roots.get(v, v)].append(eqn)
            elif _is_large(v) and _compat.name_of(eqn) in _SAME_ELEMENTS:
                roots[eqn.outvars[k]] = roots.get(v, v)
    returned = {roots.get(v, v) for v in _compat.variables(outputs)}
    order = list(eqns)
    for root, (updater, *rivals) in updaters.items():
        if not rivals and root not in returned and last_reader[root] is not updater:
            start, end = order.index(updater), order.index(last_reader[root]) + 1
            if start < end:
                order[start:end] = _after_independent(order[start:end])
    return order


def _after_independent(eqns: Sequence[Any]) -> list[Any]:
    """Return the equations with the first one, and all that depend on it, moved behind the others."""
    first, *others = eqns
    early, late = [], [first]
    late_results, has_late_effects = set(first.outvars), bool(first.effects)
    for eqn in others:
        if (eqn.effects and has_late_effects) or not late_results.isdisjoint(_compat.variables(eqn.invars)):
            late.append(eqn)
            late_results.update(eqn.outvars)
            has_late_effects |= bool(eqn.effects)
        else:
            early.append(eqn)
    return [*early, *late]
