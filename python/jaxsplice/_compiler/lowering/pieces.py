"""The entry to lowering: makes a Program of a piece, whose inputs and results are arrays in memory."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from ... import _compat
from .. import ir
from ..ir import FAR, Buffer, Location, Program, expr, located
from .builder import Builder
from .jaxprs import lower_equations
from .registry import Lower
from .values import LazyArray, Ref


@dataclass(frozen=True)
class Piece:
    """Adjacent equations that become one routine, or one series of launches on a GPU.

    The `inputs` and the `constants` are all the variables that they take from outside. They may change the inputs that
    are `written`, which they see as refs, and may reuse the memory of those that are `donated`.
    """

    name: str
    location: Location
    eqns: Sequence[Any]
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    constants: Mapping[Any, np.ndarray] = field(default_factory=dict)
    written: Collection[Any] = ()
    donated: Collection[Any] = ()


class Lowered(NamedTuple):
    """A piece's program, and the buffers of its inputs and outputs. A buffer in both lists is updated in place."""

    program: Program
    inputs: list[Buffer]
    outputs: list[Buffer]


def lower_piece(piece: Piece, plans: Mapping[Any, Lower], devices: int = 1) -> Lowered:
    """`plans` has the function that lowers each equation. The piece may later be sharded over so many `devices`."""
    b = Builder(plans, devices)
    inputs = {v: _buffer_for("in", v, fixed=v not in piece.written) for v in piece.inputs}
    donated = {inputs[v] for v in inputs if v in piece.donated}
    b.adopt(donated)
    refs = {v: Ref.dense(buffer) for v, buffer in inputs.items()}
    given = {v: ref if v in piece.written or _compat.is_ref_aval(v.aval) else ref.read() for v, ref in refs.items()}
    with located(piece.location):
        given |= {v: b.constant(value) for v, value in piece.constants.items()}
        results = lower_equations(b, piece.eqns, given, piece.outputs)
    outputs = _store_results(b, piece, results, free=(donated & ir.written(b.body)) | b.result_buffers)
    changed = ir.written(b.body)
    read = [x for x in inputs.values() if x.fixed and x not in changed]
    written = dict.fromkeys([*outputs, *(x for x in inputs.values() if x not in read), *filter(None, [b.gave_up])])
    return Lowered(Program(piece.name, b.body, read, list(written), b.gave_up), list(inputs.values()), outputs)


def _buffer_for(name: str, v: Any, fixed: bool) -> Buffer:
    aval = _compat.physical(v.aval)
    shape = tuple(FAR if jax.export.is_symbolic_dim(size) else size for size in getattr(aval, "shape", ()))
    return Buffer(name, getattr(aval, "dtype", expr.BOOL), shape, fixed)


def _store_results(b: Builder, piece: Piece, results: Sequence[LazyArray | Ref], free: set[Buffer]) -> list[Buffer]:
    """Return a buffer for each result. A result that is all of a `free` buffer stays there."""
    homes: list[Buffer] = []
    makers = {v: Location(eqn, piece.location) for eqn in piece.eqns for v in eqn.outvars}
    # Results of one shape are stored by one statement, so that they share what they have in common.
    stores: dict[tuple[int, ...], tuple[Location, list[tuple[Ref, LazyArray]]]] = {}
    for v, result in zip(piece.outputs, results, strict=True):
        value = result.read() if isinstance(result, Ref) else result
        if value.whole in free and value.whole not in homes:
            homes.append(value.whole)
        else:
            homes.append(_buffer_for("out", v, fixed=False))
            place = piece.location if isinstance(v, Literal) else makers.get(v, piece.location)
            stores.setdefault(value.shape, (place, []))[1].append((Ref.dense(homes[-1]), value))
    for place, pairs in stores.values():
        with located(place):
            b.store(pairs)
    return homes
