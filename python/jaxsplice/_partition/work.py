"""Counts the work in a jaxpr, and from that estimates its time on a CPU, both under XLA and as generated code.

The estimates come before any lowering, and use nothing that is measured at run time. So they cost little, and what is
decided by them is the same in every run. They are right to within a few times.
"""

import collections
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from jax.extend.core import Literal

from .. import _compat
from .._compiler import tuning
from .._compiler.lowering import is_update

# These equations take no time of their own.
FREE = ("broadcast_in_dim", "reshape", "squeeze", "convert_element_type", "iota")
# These are compiled by jaxsplice in any case.
_COMPILED = ("jaxsplice_fuse", "pallas_call")


class Work(NamedTuple):
    """The amounts in one call. All but the first count each trip of a loop."""

    written: float = 0  # equations that have to be compiled
    executed: float = 0  # equations
    elements: float = 0  # of the results of all equations but the large products
    multiplications: float = 0  # in the large products

    @property
    def xla_seconds(self) -> float:
        return self._seconds(*tuning.XLA_SECONDS)

    @property
    def fused_seconds(self) -> float:
        return self._seconds(*tuning.FUSED_SECONDS)

    def _seconds(self, per_equation: float, per_element: float, per_multiplication: float) -> float:
        return self.executed * per_equation + self.elements * per_element + self.multiplications * per_multiplication

    def repeated(self, times: float) -> "Work":
        return Work(self.written, *(times * amount for amount in self[1:]))


def count_work(eqns: Iterable[Any], unknown_trips: int = tuning.UNKNOWN_TRIPS, skips_compiled: bool = False) -> Work:
    """Return the work of some equations. An outermost loop whose length only the data knows makes `unknown_trips`.

    With `skips_compiled`, fused functions and Pallas calls count for nothing.
    """
    known: dict[tuple[Any, int], Work] = {}  # JAX shares the jaxprs of a function's calls

    def of_jaxpr(jaxpr: Any, guess: int) -> Work:
        if (jaxpr, guess) not in known:
            known[jaxpr, guess] = _total(of_equation(eqn, guess) for eqn in jaxpr.eqns)
        return known[jaxpr, guess]

    def of_equation(eqn: Any, guess: int) -> Work:
        name = _compat.name_of(eqn)
        if skips_compiled and name in _COMPILED:
            return Work()
        if not (bodies := _compat.jaxprs_in(eqn)) or name.startswith(("scatter", "reduce")):
            return _plain_work(eqn)
        inside = _total(of_jaxpr(body, guess if _compat.is_call(eqn) else tuning.UNKNOWN_TRIPS) for body in bodies)
        if name == "cond":  # Each branch is taken to be as likely as any other.
            return inside.repeated(1 / len(bodies))
        return inside.repeated(_trips(eqn, guess))

    return _total(of_equation(eqn, unknown_trips) for eqn in eqns)


def _total(parts: Iterable[Work]) -> Work:
    return Work(*map(sum, zip(*parts, strict=True)))


def _plain_work(eqn: Any) -> Work:
    name = _compat.name_of(eqn)
    if name in FREE:
        return Work(written=1)
    if name == "dot_general" and is_large_product(eqn):
        return Work(1, 1, multiplications=math.prod(product_sizes(eqn)))
    # An update is in place, and a reduction reads more than it writes.
    if is_update(eqn):
        touched = eqn.invars[1:]
    elif name.startswith(("reduce", "dot")):
        touched = eqn.invars
    else:
        touched = eqn.outvars
    return Work(1, 1, elements=sum(math.prod(getattr(v.aval, "shape", ())) for v in touched))


def partly_updated(eqns: Iterable[Any]) -> dict[Any, float]:
    """Return the variables of which the equations change a part, each with about how many elements that is.

    An array that a loop changes much of is left out, because the loop may gain more from a copy with its own layout.
    """
    updated = collections.defaultdict[Any, float](float)
    for eqn in eqns:
        name = _compat.name_of(eqn)
        if is_update(eqn) and not isinstance(eqn.invars[0], Literal):
            updated[eqn.invars[0]] += _plain_work(eqn).elements
        is_loop = name in ("scan", "while")
        for jaxpr in _compat.jaxprs_in(eqn) if is_loop or name == "cond" or _compat.is_call(eqn) else ():
            inside = partly_updated(jaxpr.eqns)
            # The two lists may differ in length, and it is their ends that match.
            for operand, parameter in zip(reversed(eqn.invars), reversed(jaxpr.invars), strict=False):
                is_updated = parameter in inside and operand.aval.shape == parameter.aval.shape
                if is_updated and not isinstance(operand, Literal):
                    elements = inside[parameter] * _trips(eqn, tuning.UNKNOWN_TRIPS)
                    if not is_loop or elements <= tuning.SMALL_PART * operand.aval.size:
                        updated[operand] += elements
    return updated


def _trips(eqn: Any, guess: int) -> int:
    """Return how often an equation runs its body. That is a guess for a `while`, unless it counts up to a literal."""
    if _compat.name_of(eqn) != "while":
        count = eqn.params.get("length", eqn.params.get("size", 1))
        return count if isinstance(count, int) else guess
    test = _compat.open_jaxpr(eqn.params["cond_jaxpr"])[0]
    if [inner.primitive.name for inner in test.eqns] in (["lt"], ["le"]):
        limit = test.eqns[0].invars[1]
        if limit.aval.dtype.kind in "iu" and not limit.aval.shape and isinstance(limit, Literal):
            return max(int(limit.val), 1)
    has_key = any(_compat.is_key(v.aval) for v in eqn.outvars)
    return tuning.SAMPLER_TRIPS if has_key and not _compat.has_users_code(eqn.params["body_jaxpr"].eqns) else guess


def product_sizes(eqn: Any) -> tuple[int, int, int, int]:
    """Return the batch, the rows, the columns and the depth of a dot_general."""
    (summed, _), (batch, _) = eqn.params["dimension_numbers"]
    left, right = (v.aval.shape for v in eqn.invars)
    depth, batch_size = (math.prod(left[k] for k in axes) for axes in (summed, batch))
    rows, columns = (math.prod(shape) // max(depth * batch_size, 1) for shape in (left, right))
    return batch_size, rows, columns, depth


def is_large_product(eqn: Any) -> bool:
    """Return whether XLA's library is faster at a dot_general than generated code is."""
    sizes = product_sizes(eqn)
    return math.prod(sizes) >= tuning.LARGE_PRODUCT and min(sizes[1:]) >= tuning.XLA_LONG_AXIS
