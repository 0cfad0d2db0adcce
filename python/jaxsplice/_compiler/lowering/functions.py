"""Lowers a run of equations whose inputs and results are arrays in memory."""

import types
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ... import _compat
from ..ir.expr import Buffer
from .builder import Builder
from .jaxprs import lower_jaxpr
from .tile import Ref, Tile


@dataclass(frozen=True)
class Lowered:
    """A buffer that is both an input and an output is updated in place."""

    inputs: list[Buffer]
    outputs: list[Buffer]


def lower_equations(
    b: Builder,
    eqns: Sequence[Any],
    inputs: Sequence[Any],
    constants: Mapping[Any, np.ndarray],
    outputs: Sequence[Any],
    donated: Collection[Any] = (),
) -> Lowered:
    """Appends them to the builder. The equations may write the inputs that are refs, or are `donated`."""
    jaxpr = types.SimpleNamespace(constvars=[], invars=[*inputs, *constants], outvars=list(outputs), eqns=eqns)

    def new_ref(label: str, v: Any, fixed: bool) -> Ref:
        aval = _compat.physical(v.aval)
        return Ref.dense(Buffer(label, getattr(aval, "dtype", np.dtype(bool)), getattr(aval, "shape", ()), fixed))

    is_ref = [_compat.is_ref_aval(v.aval) for v in inputs]
    written = _compat.written_refs(jaxpr)
    changed = [v in written for v in inputs]
    refs = [new_ref("in", v, fixed=not is_so) for v, is_so in zip(inputs, changed, strict=True)]
    free = {ref.buffer for v, ref in zip(inputs, refs, strict=True) if v in donated}
    b.adopt(free)
    operands: list[Ref | Tile] = [ref if is_so else ref.tile() for ref, is_so in zip(refs, is_ref, strict=True)]
    results = lower_jaxpr(b, jaxpr, [*operands, *map(b.constant, constants.values())])

    free &= {buffer for s in b.body for buffer in s.writes}
    homes: list[Buffer] = []
    groups: dict[tuple[int, ...], list[Any]] = {}  # results of one shape share a pass, and so their common parts
    for v, result in zip(outputs, results, strict=True):
        tile = result.tile() if isinstance(result, Ref) else result
        if tile.whole in free:
            free.remove(tile.whole)
            homes.append(tile.whole)
        else:
            groups.setdefault(tile.shape, []).append((ref := new_ref("out", v, fixed=False), tile))
            homes.append(ref.buffer)
    for pairs in groups.values():
        b.store(pairs)
    return Lowered([ref.buffer for ref in refs], homes)
