"""Lowers a run of equations whose inputs and results are arrays in memory."""

import types
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ... import _compat
from .. import ir
from ..ir.expr import Buffer
from .builder import Builder
from .jaxprs import check_dtype, lower_jaxpr
from .tile import Ref, Tile


def lower_equations(
    name: str, eqns: Sequence[Any], inputs: Sequence[Any], constants: Mapping[Any, np.ndarray], outputs: Sequence[Any]
) -> tuple[ir.Body, dict[Any, Buffer]]:
    """Also returns the buffer of each of the `inputs` and `outputs`. It is `fixed` unless the equations write it."""
    jaxpr = types.SimpleNamespace(constvars=[], invars=[*inputs, *constants], outvars=list(outputs), eqns=eqns)
    b = Builder(_compat.user_line(eqns[0]) or name)
    buffers: dict[Any, Buffer] = {}

    def ref(label: str, v: Any, fixed: bool) -> Ref:
        check_dtype(b, v.aval)
        buffers[v] = Buffer(label, v.aval.dtype, tuple(v.aval.shape), fixed)
        return Ref.dense(buffers[v])

    operands: list[Ref | Tile] = []
    for v in inputs:
        if _compat.is_ref_aval(v.aval):
            operands.append(ref("in", v, fixed=not _compat.uses_of(jaxpr, v)[1]))
        else:
            operands.append(ref("in", v, fixed=True).tile())
    for v, value in constants.items():
        check_dtype(b, v.aval)
        operands.append(b.constant(value))
    groups: dict[tuple[int, ...], list[Any]] = {}  # results of one shape share a pass, and so their common parts
    for v, result in zip(outputs, lower_jaxpr(b, jaxpr, operands), strict=True):
        tile = result.tile() if isinstance(result, Ref) else result
        groups.setdefault(tile.shape, []).append((ref("out", v, fixed=False), tile))
    for pairs in groups.values():
        b.store(pairs)
    return b.body, buffers
