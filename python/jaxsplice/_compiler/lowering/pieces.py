"""The entry to lowering. It makes a Program of a piece, whose inputs and results are arrays in memory."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from ... import _compat
from .. import ir
from ..ir import BOOL, FAR, Buffer, Location, Program, located
from .builder import Builder
from .jaxprs import lower_equations
from .registry import Lower
from .updates import unpatched
from .values import LazyArray, Ref


@dataclass(frozen=True)
class Piece:
    """Adjacent equations that become one routine, or one series of launches on a GPU.

    The `inputs` and the `constants` are all the variables that the equations take from outside. The equations may
    change the `written` inputs, which they see as refs, and may reuse the memory of the `donated` inputs.

    `captured` has the values and the types of large constants inside the equations. They become further inputs, after
    the others, so that they are not copied into the program.
    """

    name: str
    location: Location
    eqns: Sequence[Any]
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    constants: Mapping[Any, np.ndarray] = field(default_factory=dict)
    written: Collection[Any] = ()
    donated: Collection[Any] = ()
    captured: Sequence[tuple[Any, Any]] = ()


class Lowered(NamedTuple):
    """A piece's program, and the buffers of its inputs and outputs. A buffer in both lists is updated in place."""

    program: Program
    inputs: list[Buffer]
    outputs: list[Buffer]


def lower_piece(piece: Piece, plans: Mapping[Any, Lower], devices: int = 1) -> Lowered:
    """Lower a piece that may later be sharded over `devices` devices. `plans` has the Lower of each equation."""
    b = Builder(plans, devices)
    inputs = {v: _buffer_for("in", v, fixed=v not in piece.written) for v in piece.inputs}
    donated = {inputs[v] for v in inputs if v in piece.donated}
    b.mark_reusable(donated)
    refs = {v: Ref.dense(buffer) for v, buffer in inputs.items()}
    values = {v: ref if v in piece.written or _compat.is_ref_aval(v.aval) else ref.read() for v, ref in refs.items()}
    captured = [Buffer("in", aval.dtype, aval.shape, fixed=True) for _, aval in piece.captured]
    b.captured = {id(value): Ref.dense(x).read() for (value, _), x in zip(piece.captured, captured, strict=True)}
    with located(piece.location):
        values |= {v: b.constant(value) for v, value in piece.constants.items()}
        results = unpatched(b, lower_equations(b, piece.eqns, values, piece.outputs))
    updated_in_place = donated & ir.written(b.body)
    outputs = _store_results(b, piece, results, returnable=updated_in_place | b.result_buffers)

    changed = ir.written(b.body)
    read = [x for x in (*inputs.values(), *captured) if x.fixed and x not in changed]
    written = [*outputs, *(x for x in inputs.values() if x not in read)]
    if b.gave_up:
        written.append(b.gave_up)
    # An input that was updated in place is an output too, and must be listed only once.
    program = Program(piece.name, b.body, read, list(dict.fromkeys(written)), b.gave_up)
    return Lowered(program, [*inputs.values(), *captured], outputs)


def _buffer_for(name: str, v: Any, fixed: bool) -> Buffer:
    """Return a new buffer for a variable. A size that only the call knows becomes FAR."""
    aval = _compat.physical(v.aval)
    shape = tuple(FAR if jax.export.is_symbolic_dim(size) else size for size in getattr(aval, "shape", ()))
    return Buffer(name, getattr(aval, "dtype", BOOL), shape, fixed)


def _store_results(
    b: Builder, piece: Piece, results: Sequence[LazyArray | Ref], returnable: set[Buffer]
) -> list[Buffer]:
    """Store each result in a buffer of its own, and return the buffers.

    A result that is already the whole of a `returnable` buffer stays there.
    """
    buffers: list[Buffer] = []
    defined_at = _definitions(piece.eqns, piece.location)
    # Results of one shape are stored by one statement, so that they share what they have in common.
    by_shape: dict[tuple[int, ...], tuple[Location, list[tuple[Ref, LazyArray]]]] = {}
    for v, result in zip(piece.outputs, results, strict=True):
        value = result.read() if isinstance(result, Ref) else result
        if value.whole in returnable and value.whole not in buffers:
            buffers.append(value.whole)
        else:
            buffer = _buffer_for("out", v, fixed=False)
            buffers.append(buffer)
            location = piece.location if isinstance(v, Literal) else defined_at.get(v, piece.location)
            _, pairs = by_shape.setdefault(value.shape, (location, []))
            pairs.append((Ref.dense(buffer), value))
    for location, pairs in by_shape.values():
        with located(location):
            b.store(pairs)
    return buffers


def _definitions(eqns: Sequence[Any], outer: Location) -> dict[Any, Location]:
    """Return the location of the equation that computes each variable. For a call's result, that is inside the call."""
    locations: dict[Any, Location] = {}
    for eqn in eqns:
        here = Location(eqn, outer)
        locations |= dict.fromkeys(eqn.outvars, here)
        for jaxpr in _compat.jaxprs_in(eqn)[:1] if _compat.is_call(eqn) else ():
            inside, pairs = _definitions(jaxpr.eqns, here), zip(eqn.outvars, jaxpr.outvars, strict=False)
            locations |= {v: inside.get(result, here) for v, result in pairs if not isinstance(result, Literal)}
    return locations
