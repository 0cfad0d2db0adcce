"""Compiles a run of ordinary equations into one kernel."""

import math
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .. import _compat
from .._codegen import expr, passes, rules, source  # noqa: F401 (importing the rules registers them)
from .._codegen.builder import Builder
from .._codegen.emit import stored_dtype
from .._codegen.lower import check_dtype, lower_jaxpr
from .._codegen.tile import Ref
from . import memory, steps
from .memory import View
from .steps import Step, Use


def generated_step(code: source.Source, buffers: Sequence[expr.Buffer], homes: Mapping[expr.Buffer, View]) -> Step:
    flat = lambda buffer: homes[buffer]._replace(shape=(buffer.size,), dtype=stored_dtype(buffer.dtype))
    uses = [Use(flat(buffer), not buffer.fixed) for buffer in buffers]
    if code.given_bytes:
        uses.append(Use(memory.Var((code.given_bytes,), stored_dtype(expr.BOOL)).whole, True))
    return Step(steps.Generated(code), uses)


def fuse(
    name: str, eqns: Sequence[Any], inputs: Mapping[Any, View], outputs: Sequence[Any], place: Callable[[Any], View]
) -> list[Step] | None:
    """`place` gives an output its memory. Returns None if there are too many arrays for one kernel."""
    jaxpr = types.SimpleNamespace(constvars=[], invars=list(inputs), outvars=list(outputs), eqns=eqns)
    b = Builder()
    b.location = _compat.user_line(eqns[0]) or name
    homes: dict[expr.Buffer, View] = {}

    def ref(label: str, view: View, fixed: bool) -> Ref:
        check_dtype(b, _compat.buffer_aval(view.shape, view.dtype, False))
        buffer = expr.Buffer(label, view.dtype, math.prod(view.shape), fixed)
        homes[buffer] = view
        return Ref.dense(buffer, view.shape)

    operands: list[Any] = []
    for v, view in inputs.items():
        is_ref = _compat.is_ref_aval(v.aval)
        operand = ref("in", view, not (is_ref and _compat.uses_of(jaxpr, v)[1]))
        operands.append(operand if is_ref else operand.tile())
    groups: dict[tuple[int, ...], list[Any]] = {}  # results of one shape share a pass, and so their common parts
    for v, result in zip(outputs, lower_jaxpr(b, jaxpr, operands), strict=True):
        tile = result.tile() if isinstance(result, Ref) else result
        groups.setdefault(tile.shape, []).append((ref("out", place(v), False), tile))
    for pairs in groups.values():
        b.store(pairs)
    homes |= {buffer: memory.constant(value) for buffer, value in b.constants.items()}
    if len(homes) > source.MAX_ARRAYS:
        return None
    read, written = ([buffer for buffer in homes if buffer.fixed == side] for side in (True, False))
    if not written:
        return []
    passes.optimise(b.body, homes)
    code = source.to_source(source.Tasks(b.body), name, read, written, give_scratch=True)
    return [generated_step(code, [*read, *written], homes)]
