"""The table of rules, one for each primitive, and what the partitioner asks of them.

A rule has two halves. `plan` is asked first, and sees the Setting, but no values. It answers with how the equation will
be lowered, or raises a Refusal. `lower` runs later, just once, and sees the values, but no Setting. So nothing is
lowered to find out whether it can be, and lowering knows nothing of any target.

Most rules need only a `lower`. It gets the Builder, the equation and a value for each operand, and returns the value
of the result, or a list of values. This would be a whole rule for a primitive named "square":

    @rule("square", "Arithmetic", in_xla=InXla.FUSED, fuses=True)
    def _square(b: Builder, eqn: Any, x: LazyArray) -> LazyArray:
        return elementwise(lambda element: apply("mul", element, element), [x], x.dtype)

`lower` cannot refuse. To leave some equations to XLA, also pass `plan=_refuse_complex`:

    def _refuse_complex(setting: Setting, eqn: Any) -> None:
        if eqn.invars[0].aval.dtype.kind == "c":
            raise Refusal("the square of a complex number")

A primitive that is easier to write in JAX needs only a `plan`:

    @planner("square", "Arithmetic")
    def _square(setting: Setting, eqn: Any) -> Plan:
        return defined_as(setting, eqn, lambda x: x * x)

A rule goes in a module that rules/__init__.py imports. values.py and builder.py explain what `lower` works with.
"""

import enum
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ... import _compat
from ..ir.dtypes import DTYPES
from ..ir.location import current_line

# A Lower takes the Builder, the equation and its operands. It returns one value, or a list of values.
Lower = Callable[..., Any]


@dataclass(frozen=True)
class Setting:
    """Describes what the code around an equation can do, as far as that decides how the equation is lowered."""

    platform: str  # the name that `lax.platform_dependent` uses
    can_call: bool  # whether the code can call kernels, callbacks and FFI handlers, through thunks
    has_lapack: bool
    # Code that replaces XLA's can give up and have XLA run the piece. It must match the results of XLA's libraries.
    replaces_xla: bool = False
    in_branch: bool = False  # whether the equation is inside a `cond`, and so may never run
    # The axes of the enclosing Pallas grid, by number and by name, with their sizes if those are known.
    grid: Mapping[Any, int | None] = field(default_factory=dict)
    lower_print: Lower | None = None  # if set, it lowers `debug_print` and its kin, which then need no call
    _jaxprs: dict[Hashable, Any] = field(default_factory=dict)  # the cache of `remembered`

    def remembered(self, kind: Hashable, eqn: Any, trace: Callable[[], Any]) -> Any:
        """Return `trace()`, which is called only once for each `kind` and all equal equations."""
        key = kind, eqn.primitive, tuple(sorted(eqn.params.items())), tuple(v.aval for v in eqn.invars), eqn.ctx
        if key not in self._jaxprs:
            self._jaxprs[key] = trace()
        return self._jaxprs[key]


class Plan(NamedTuple):
    """Says how one equation will be lowered."""

    lower: Lower
    bodies: Sequence[Any] = ()  # every jaxpr that `lower` will lower, because their equations need plans too
    inner: Setting | None = None  # the setting of the bodies, if it differs from the equation's


class Refusal(Exception):
    """Says that the compiler does not take an equation.

    `what` is a phrase for the user, such as "the primitive foo". `is_call` means that the equation calls someone
    else's code, and that the setting allows no such call.
    """

    def __init__(self, what: str, is_call: bool = False) -> None:
        self.what = what
        self.is_call = is_call
        self.line = current_line()


class InXla(enum.Enum):
    """Says how XLA runs a primitive on large arrays, which tells the partitioner what it is up against."""

    FUSED = "as plain array code, which it fuses well"
    LIBRARY = "in a tuned library"
    SOLVER = "in LAPACK or cuSOLVER"
    OTHER = "in a loop or a call of its own"


# A Planner takes the setting and the equation, in which each unused result is a DropVar. It may return None, to choose
# the rule's own `lower`.
Planner = Callable[[Setting, Any], Plan | None]


@dataclass(frozen=True)
class Rule:
    """Holds what the compiler knows about one primitive. It has a `lower`, a `plan`, or both."""

    lower: Lower | None
    group: str  # the primitive's heading in docs/operations.md
    plan: Planner | None = None
    in_xla: InXla = InXla.OTHER
    fuses: bool = False  # whether the results stay lazy, so that the equation needs no statement of its own
    # A PRNG key is lowered as an array of its data, with further axes. Unless the rule can cope with those axes, an
    # equation on keys is expanded as if it had no rule.
    takes_keys: bool = False


RULES: dict[str, Rule] = {}


def fuses(eqn: Any) -> bool:
    """Return whether an equation's primitive has a rule, and that rule's results stay lazy."""
    name = _compat.name_of(eqn)
    return name in RULES and RULES[name].fuses


def rule(names: str, group: str, **properties: Any) -> Callable[[Lower], Lower]:
    """Register the decorated function as the `lower` of some primitives.

    `names` are separated by spaces. `group` and the `properties` are fields of Rule.
    """

    def register(lower: Lower) -> Lower:
        RULES.update(dict.fromkeys(names.split(), Rule(lower, group, **properties)))
        return lower

    return register


def planner(names: str, group: str, **properties: Any) -> Callable[[Callable[..., Plan]], Callable[..., Plan]]:
    """Register the decorated function as the `plan` of some primitives. The arguments are those of `rule`."""

    def register(plan: Callable[..., Plan]) -> Callable[..., Plan]:
        RULES.update(dict.fromkeys(names.split(), Rule(None, group, plan, **properties)))
        return plan

    return register


def check_dtypes(avals: Iterable[Any]) -> None:
    """Raise a Refusal if the IR has no dtype for one of these JAX types."""
    for aval in avals:
        if getattr(_compat.physical(aval), "dtype", None) not in DTYPES:
            raise Refusal(f"a value of type {aval}")
