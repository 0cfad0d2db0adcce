"""Defines the report of something that is left to XLA."""

import enum
from typing import Any, NamedTuple

from .._compat import Frame
from .._compiler.ir import Location
from .._compiler.ir.location import at
from .._compiler.ir.remarks import array_type


class CutReason(enum.Enum):
    """The reason for a cut, in the words that the user sees."""

    UNSUPPORTED = "jaxsplice does not compile it"
    FASTER = "XLA is faster at it"
    DEVICES = "it involves other devices"
    CALL = "generated code for a GPU cannot call it"
    SPREAD = "XLA may spread it over several devices"


class Cut(NamedTuple):
    """Something that is left to XLA, with the line that it came from.

    That line may be in a library. `own_line` is then the user's line that called the library.
    """

    what: str
    source: Frame | None
    why: CutReason
    own_line: Frame | None
    # If XLA gets this along with another equation, then this is the cut of that one.
    cause: "Cut | None" = None
    # XLA only splits a shard_map over the devices, and each device's part is still fused.
    is_body_fused: bool = False

    def __str__(self) -> str:
        return self.what + at(self.source)


def cut_at(location: Location, why: CutReason, what: str = "") -> Cut:
    """Return the cut of the equation at a location."""
    return Cut(what or f"the primitive {location.source.primitive.name}", location.line, why, location.own_line)


def cut_for_speed(eqn: Any, cause: list[Any], outer: Location) -> Cut:
    """Return the cut of an equation that XLA is faster at. `cause` is as `xla_cost.faster_in_xla` gives it."""
    location = outer
    for step in cause:
        location = Location(step, location)
    operands = (array_type(v.aval.dtype, v.aval.shape) for v in cause[-1].invars if getattr(v.aval, "shape", ()))
    what = " of ".join(filter(None, [f"the primitive {cause[-1].primitive.name}", " and ".join(operands)]))
    causing = cut_at(location, CutReason.FASTER, what)
    return causing if eqn is cause[0] else cut_at(Location(eqn, outer), CutReason.FASTER)._replace(cause=causing)
