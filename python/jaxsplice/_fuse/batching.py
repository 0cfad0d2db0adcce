"""Follows a batch through a jaxpr, to see whether JAX's batching would run it as each element would on its own.

JAX runs every branch and every trip for all elements, and keeps the right results. That is the quickest way, and is
used wherever nothing can tell the difference. But under vmap, this would print for the negative elements too:

    lax.cond(x > 0, lambda: jax.debug.print("{}", x), lambda: None)

A value "varies" if it may differ between the elements of the batch. The analysis marks the values that vary, equation
by equation, and goes over a loop's body until the marks of its carry stop changing. Under a condition that varies,
some primitives are forbidden. If it meets one of those, the elements must run apart, as elements.py has them do.
"""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import Literal

from .. import _compat

# These run code that the analysis does not look into.
_OPAQUE = ("jaxsplice_call", "jaxsplice_pinned_call", "pure_callback", "ffi_call", "pallas_call")
_EFFECT = "any effect"  # among the names of forbidden primitives, this stands for every equation with an effect
# These must not run for an element that has left a loop, or has taken another branch. The extra work could be seen,
# could fail, or could take very long.
_FORBIDDEN_IN_LOOP = frozenset([_EFFECT, *_OPAQUE, "while"])
_FORBIDDEN_IN_BRANCH = _FORBIDDEN_IN_LOOP | {"scan"}


def _lacks_vmap_method(eqn: Any) -> bool:
    """Return whether an equation calls a callback or a handler whose `vmap_method` is None, which JAX cannot batch."""
    return getattr(eqn.params.get("op"), "vmap_method", eqn.params.get("vmap_method", "")) is None


class Dependence:
    """Works out how a jaxpr depends on the batch, given a flag for each operand that says whether it varies.

    `varies` has such a flag for each result. `must_run_apart` says whether JAX's batching would be wrong, or refuse.
    Each method takes the flags of some operands and the names of the forbidden primitives, and returns the flags
    of the results.
    """

    def __init__(self, closed: Any, operands: Sequence[bool]) -> None:
        self.must_run_apart = False
        self.varies = self._jaxpr(closed, operands, frozenset())

    def _jaxpr(self, closed: Any, operands: Sequence[bool], forbidden: frozenset[str]) -> list[bool]:
        jaxpr = _compat.open_jaxpr(closed)[0]
        varying = {v for v, varies in zip(jaxpr.invars, operands, strict=True) if varies}
        flags = lambda atoms: [not isinstance(v, Literal) and v in varying for v in atoms]
        for eqn in jaxpr.eqns:
            self.must_run_apart |= _compat.name_of(eqn) in forbidden
            results = self._equation(eqn, flags(eqn.invars), forbidden)
            varying.update(v for v, varies in zip(eqn.outvars, results, strict=True) if varies)
        return flags(jaxpr.outvars)

    def _equation(self, eqn: Any, operands: list[bool], forbidden: frozenset[str]) -> list[bool]:
        name = _compat.name_of(eqn)
        if name == "cond":
            return self._cond(eqn, operands, forbidden)
        if name == "while":
            return self._while(eqn, operands, forbidden)
        if name == "scan":
            return self._scan(eqn, operands, forbidden)
        bodies = [] if name == "pallas_call" else _compat.jaxprs_in(eqn)
        if len(bodies) == 1 and (len(bodies[0].invars), len(bodies[0].outvars)) == (len(operands), len(eqn.outvars)):
            return self._jaxpr(bodies[0], operands, forbidden)  # the equation is a plain call
        for body in bodies:
            self._jaxpr(body, [any(operands)] * len(body.invars), forbidden)
        effects = _compat.outward_effects(eqn)
        if effects and _EFFECT in forbidden:
            self.must_run_apart = True
        jax_refuses = _lacks_vmap_method(eqn) or not effects.isdisjoint(_compat.ORDERED_EFFECTS)
        if jax_refuses and any(operands):
            self.must_run_apart = True
        return [any(operands) or bool(effects)] * len(eqn.outvars)

    def _cond(self, eqn: Any, operands: list[bool], forbidden: frozenset[str]) -> list[bool]:
        index_varies, *arguments = operands
        inside = forbidden | _FORBIDDEN_IN_BRANCH if index_varies else forbidden
        branches = [self._jaxpr(branch, arguments, inside) for branch in eqn.params["branches"]]
        return [index_varies or any(flags) for flags in zip(*branches, strict=True)]

    def _scan(self, eqn: Any, operands: list[bool], forbidden: frozenset[str]) -> list[bool]:
        num_constants, num_carried = _compat.scan_counts(eqn)
        constants = operands[:num_constants]
        carry = operands[num_constants : num_constants + num_carried]
        scanned = operands[num_constants + num_carried :]
        while True:
            results = self._jaxpr(eqn.params["jaxpr"], [*constants, *carry, *scanned], forbidden)
            new_carry = _either(carry, results[:num_carried])
            if new_carry == carry:
                return [*carry, *results[num_carried:]]
            carry = new_carry

    def _while(self, eqn: Any, operands: list[bool], forbidden: frozenset[str]) -> list[bool]:
        body_start = eqn.params["cond_nconsts"]
        carry_start = body_start + eqn.params["body_nconsts"]
        carry = operands[carry_start:]
        trips_vary = False
        while True:
            inside = forbidden | _FORBIDDEN_IN_LOOP if trips_vary else forbidden
            (test_varies,) = self._jaxpr(eqn.params["cond_jaxpr"], [*operands[:body_start], *carry], inside)
            results = self._jaxpr(eqn.params["body_jaxpr"], [*operands[body_start:carry_start], *carry], inside)
            new_carry = [True] * len(carry) if test_varies else _either(carry, results)
            if new_carry == carry and test_varies == trips_vary:
                return carry
            carry, trips_vary = new_carry, test_varies


def _either(old: Sequence[bool], new: Sequence[bool]) -> list[bool]:
    return [a or b for a, b in zip(old, new, strict=True)]
