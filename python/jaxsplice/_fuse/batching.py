"""Follows a batch through a jaxpr, to see whether JAX's batching would run it as each element would on its own.

JAX runs every branch and every trip for all elements, and keeps the right results. That is the quickest way, and is
used wherever nothing can tell the difference.
"""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import Literal

from .. import _compat

_OPAQUE = ("jaxsplice_call", "jaxsplice_pinned_call", "pure_callback", "ffi_call", "pallas_call")
_EFFECT = "any effect"
# What must not run for an element that has left a loop, or has taken another branch. It could be seen, fail or last.
_AFTER_A_LOOP = frozenset([_EFFECT, *_OPAQUE, "while"])
_IN_A_BRANCH = _AFTER_A_LOOP | {"scan"}


def _lacks_vmap_method(eqn: Any) -> bool:
    return getattr(eqn.params.get("op"), "vmap_method", eqn.params.get("vmap_method", "")) is None


class Dependence:
    """`varies` says which results differ between elements, given which operands do."""

    def __init__(self, closed: Any, operands: Sequence[bool]) -> None:
        self.must_run_apart = False
        self.varies = self._through(closed, operands, frozenset())

    def _through(self, closed: Any, operands: Sequence[bool], forbidden: frozenset[str]) -> list[bool]:
        jaxpr = _compat.open_jaxpr(closed)[0]
        varying = {v for v, varies in zip(jaxpr.invars, operands, strict=True) if varies}
        flags = lambda atoms: [not isinstance(v, Literal) and v in varying for v in atoms]
        for eqn in jaxpr.eqns:
            self.must_run_apart |= _compat.name_of(eqn) in forbidden
            results = self._results(eqn, flags(eqn.invars), forbidden)
            varying.update(v for v, varies in zip(eqn.outvars, results, strict=True) if varies)
        return flags(jaxpr.outvars)

    def _results(self, eqn: Any, operands: list[bool], forbidden: frozenset[str]) -> list[bool]:
        name, params, count = _compat.name_of(eqn), eqn.params, len(eqn.outvars)
        if name == "cond":
            inside = forbidden | _IN_A_BRANCH if operands[0] else forbidden
            branches = [self._through(branch, operands[1:], inside) for branch in params["branches"]]
            return [operands[0] or any(flags) for flags in zip(*branches, strict=True)]
        if name == "while":
            return self._while(params, operands, forbidden)
        if name == "scan":
            first, carries = _compat.scan_counts(eqn)
            while True:
                results = self._through(params["jaxpr"], operands, forbidden)
                carried = _either(operands[first : first + carries], results)
                if carried == operands[first : first + carries]:
                    return [*carried, *results[carries:]]
                operands = [*operands[:first], *carried, *operands[first + carries :]]
        inner = [] if name == "pallas_call" else _compat.jaxprs_in(eqn)
        if len(inner) == 1 and (len(inner[0].invars), len(inner[0].outvars)) == (len(operands), count):
            return self._through(inner[0], operands, forbidden)
        for jaxpr in inner:
            self._through(jaxpr, [any(operands)] * len(jaxpr.invars), forbidden)
        effects = _compat.outward_effects(eqn)
        is_refused = _lacks_vmap_method(eqn) or not effects.isdisjoint(_compat.ORDERED_EFFECTS)
        self.must_run_apart |= (bool(effects) and _EFFECT in forbidden) or (any(operands) and is_refused)
        return [any(operands) or bool(effects)] * count

    def _while(self, params: dict[str, Any], operands: list[bool], forbidden: frozenset[str]) -> list[bool]:
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carried, is_uneven = operands[second:], False
        while True:
            inside = forbidden | _AFTER_A_LOOP if is_uneven else forbidden
            (differs,) = self._through(params["cond_jaxpr"], [*operands[:first], *carried], inside)
            results = self._through(params["body_jaxpr"], [*operands[first:second], *carried], inside)
            updated = [True] * len(carried) if differs else _either(carried, results)
            if (updated, differs) == (carried, is_uneven):
                return carried
            carried, is_uneven = updated, differs


def _either(old: Sequence[bool], new: Sequence[bool]) -> list[bool]:
    return [a or b for a, b in zip(old, new, strict=False)]
