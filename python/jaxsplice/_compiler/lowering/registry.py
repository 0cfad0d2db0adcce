"""The table of rules, one for each primitive, and what the partitioner asks of them.

A rule has two halves. `plan` is asked first, and sees the Setting, but no values. It answers with how the equation will
be lowered, or raises a Refusal. `lower` runs later, just once, and sees the values, but no Setting. So nothing is
lowered to find out whether it can be, and lowering knows nothing of any target.
"""

import enum
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ... import _compat
from ..ir import expr
from ..ir.location import current_line

Lower = Callable[..., Any]  # takes the Builder, the equation and its operands; returns one value or a list


@dataclass(frozen=True)
class Setting:
    """What the code around an equation can do, as far as that decides which rule takes it."""

    platform: str  # as `lax.platform_dependent` names it
    can_call: bool  # kernels, callbacks and FFI handlers, through thunks
    has_lapack: bool
    replaces_xla: bool = False  # then it can give up and have XLA run it, and must match the results of XLA's libraries
    in_branch: bool = False
    grid_axes: Collection[Any] = ()  # the numbers and names of the axes of the Pallas grid around it
    lower_print: Lower | None = None  # for `debug_print` and its kin, in place of a call
    traced: dict[Hashable, Any] = field(default_factory=dict)

    def remembered(self, kind: Hashable, eqn: Any, trace: Callable[[], Any]) -> Any:
        """Return the jaxpr that `trace` gave for an equal equation before, or else gives now."""
        key = kind, eqn.primitive, tuple(sorted(eqn.params.items())), tuple(v.aval for v in eqn.invars), eqn.ctx
        if key not in self.traced:
            self.traced[key] = trace()
        return self.traced[key]


class Plan(NamedTuple):
    """`lower` will lower the equation, and with it the `bodies`, whose equations are planned in the `inner` setting."""

    lower: Lower
    bodies: Sequence[Any] = ()
    inner: Setting | None = None  # if it is not the equation's own


class Refusal(Exception):
    """No rule takes `what`. If it `is_call`, that is someone else's code, which the setting cannot call."""

    def __init__(self, what: str, is_call: bool = False) -> None:
        self.what, self.is_call, self.line = what, is_call, current_line()


class InXla(enum.Enum):
    """How XLA runs a primitive on large arrays, which tells the partitioner what it is up against."""

    FUSED = "as plain array code, which it fuses well"
    LIBRARY = "in a tuned library"
    SOLVER = "in LAPACK or cuSOLVER"
    OTHER = "in a loop or a call of its own"


# Takes the setting and the equation, in which each unused result is a DropVar. None stands for the rule's own `lower`.
Planner = Callable[[Setting, Any], Plan | None]


@dataclass(frozen=True)
class Rule:
    """`group` is its heading in docs/operations.md. A rule that `fuses` emits no statement.

    A PRNG key is an array of its data, with further axes. Only a rule that `takes_keys` is given those.
    """

    lower: Lower | None
    group: str
    plan: Planner | None = None
    in_xla: InXla = InXla.OTHER
    fuses: bool = False
    takes_keys: bool = False


RULES: dict[str, Rule] = {}


def rule(names: str, group: str, **properties: Any) -> Callable[[Lower], Lower]:
    """Register the decorated function as the `lower` of the primitives with these names."""

    def register(lower: Lower) -> Lower:
        RULES.update(dict.fromkeys(names.split(), Rule(lower, group, **properties)))
        return lower

    return register


def planner(names: str, group: str, **properties: Any) -> Callable[[Callable[..., Plan]], Callable[..., Plan]]:
    """Register the decorated function as the `plan` of primitives that have no one way to be lowered."""

    def register(plan: Callable[..., Plan]) -> Callable[..., Plan]:
        RULES.update(dict.fromkeys(names.split(), Rule(None, group, plan, **properties)))
        return plan

    return register


def check_dtypes(avals: Iterable[Any]) -> None:
    for aval in avals:
        if getattr(_compat.physical(aval), "dtype", None) not in expr.DTYPES:
            raise Refusal(f"a value of type {aval}")
