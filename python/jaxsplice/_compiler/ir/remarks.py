"""Defines remarks, which tell the user in plain words what was done with a line of theirs.

js.profile and js.describe show them. They are worked out only while one of those is watching.
"""

import enum
from typing import NamedTuple

from .location import Location


class Kind(enum.Enum):
    """What a stretch of time goes to, in the words that the user sees."""

    GENERATED = "generated code"
    COPY = "copies of whole arrays"
    THREADS = "starting threads"
    KERNEL = "kernels"
    CALLBACK = "Python callbacks"
    LAPACK = "LAPACK"
    XLA = "XLA's part"
    DISPATCH = "JAX's dispatch"
    BUILDING = "building"
    REST = "Python and XLA"


class Remark(NamedTuple):
    kind: Kind
    text: str


class Work(NamedTuple):
    """Some of a routine's operations, with an estimate of the instructions that they take in one call."""

    location: Location
    remark: Remark
    instructions: float


class Explanation(NamedTuple):
    """All the work of one routine, or of one series of launches."""

    name: str
    work: list[Work]


def array_type(dtype: object, shape: tuple[int, ...]) -> str:
    return f"{dtype}[{','.join(map(str, shape))}]"
