"""One C++ function of a kernel, checked against the kernel's signature."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._call import Signature
from .._call.signature import format_core

_DENSE, GRID, _LAUNCHER, DIFFERENTIABLE, MAKER, _CHANGES_STATE = 1, 2, 4, 8, 32, 128  # as in abi.h


class Kind(enum.IntEnum):
    """As in abi.h."""

    IN = 0
    OUT = 1
    INOUT = 2
    STRING = 3
    STATE = 4


class Form(enum.IntEnum):
    """As in abi.h."""

    PLAIN = 0
    FIELD = 1
    KEY = 2
    STATE = 3


class Meaning(NamedTuple):
    """What Python gives for a parameter."""

    form: Form = Form.PLAIN
    place: int = 0  # among the parameters of its argument
    name: str = ""  # of a field, or of a state's type
    enumerators: tuple[tuple[str, int], ...] = ()


class Param(NamedTuple):
    kind: Kind
    dtype: np.dtype
    rank: int
    meaning: Meaning = Meaning()

    def __str__(self) -> str:
        if self.kind in (Kind.STRING, Kind.STATE):
            return f"a {self.kind.name.lower()}"
        role = {Kind.IN: "an input", Kind.OUT: "an output", Kind.INOUT: "an in-place array"}[self.kind]
        return f"{role} of rank {self.rank}"


@dataclass(frozen=True)
class Overload:
    index: int
    operands: tuple[np.dtype, ...]
    results: tuple[np.dtype, ...]
    attributes: tuple[Param, ...]
    in_place: tuple[int, ...]
    is_dense: bool
    runs_on_gpu: bool
    changes_state: bool

    def __str__(self) -> str:
        return " -> ".join(f"({', '.join(map(str, side))})" for side in (self.operands, self.results))


def match(signature: Signature, index: int, flags: int, params: Sequence[Param]) -> Overload:
    """Raises ValueError, saying where the function and the signature part."""
    num_operands = len(signature.operands)
    in_place = tuple(i for i, param in enumerate(params[:num_operands]) if param.kind == Kind.INOUT)
    fresh = signature.results[len(in_place) :]
    expected = num_operands + len(fresh) + len(signature.attributes)
    if len(params) != expected or len(in_place) > len(signature.results):
        raise ValueError(
            f"the function has {len(params)} parameters, but the signature needs {expected}: {num_operands} for "
            f"operands, {len(fresh)} for results that are not in place, and {len(signature.attributes)} for attributes"
            ". What it returns counts as the last result"
        )
    wanted = [
        *(({Kind.IN, Kind.INOUT}, core, "an operand", "js::In", "a value") for core in signature.operands),
        *(({Kind.OUT}, core, "a result", "js::Out", "a reference") for core in fresh),
    ]
    for i, (kinds, core, role, view, scalar) in enumerate(wanted):
        if params[i].kind not in kinds or params[i].rank != len(core):
            remedy = f"{view}<T, {len(core)}>" if core else scalar
            raise ValueError(
                f"parameter {i + 1} is {params[i]}, but the signature makes it {role} of shape "
                f"{format_core(core)}, which needs {remedy}"
            )
    for i, name in enumerate(signature.attributes, len(wanted)):
        if params[i].kind not in (Kind.IN, Kind.STRING, Kind.STATE):
            raise ValueError(f"parameter {i + 1} is {params[i]}, but the signature makes it the attribute {name}")
    for result, i in enumerate(in_place):
        if signature.operands[i] != signature.results[result]:
            raise ValueError(f"parameter {i + 1} is updated in place, so result {result} must have its shape")
    results = [*(params[i] for i in in_place), *params[num_operands : len(wanted)]]
    return Overload(
        index,
        tuple(param.dtype for param in params[:num_operands]),
        tuple(param.dtype for param in results),
        tuple(params[len(wanted) :]),
        in_place,
        is_dense=bool(flags & _DENSE),
        runs_on_gpu=bool(flags & (GRID | _LAUNCHER)),
        changes_state=bool(flags & _CHANGES_STATE),
    )
