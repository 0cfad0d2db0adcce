"""Compiles a run of ordinary equations into one kernel."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from .. import _compat, _compiler
from .._compiler.cpp.types import stored_dtype
from . import memory, steps
from .memory import View
from .steps import Step, Use

_PACKED_BYTES = 4096  # a constant of up to this size joins the kernel's own, and so takes none of its parameters


def fuse(
    name: str,
    eqns: Sequence[Any],
    inputs: Mapping[Any, View],
    outputs: Sequence[Any],
    place: Callable[[Any], View],
    target: _compiler.Target,
) -> list[Step] | None:
    """`place` gives an output its memory. Returns None, before any work, if one kernel cannot take the arrays."""
    constants = {v: _contents(view) for v, view in inputs.items() if _is_packed(v, view)}
    arrays = [v for v in inputs if v not in constants]
    if len(arrays) + len(outputs) > _compiler.MAX_PARAMETERS - 2:
        return None
    body, buffers = _compiler.lower_equations(name, eqns, arrays, constants, outputs)
    homes = {buffer: inputs[v] if v in inputs else place(v) for v, buffer in buffers.items()}
    read, written = [buffer for buffer in homes if buffer.fixed], [buffer for buffer in homes if not buffer.fixed]
    if not written:
        return []
    source = _compiler.compile_program(_compiler.Program(name, body, read, written), target, give_scratch=True)
    flat = lambda buffer: homes[buffer]._replace(shape=(buffer.size,), dtype=stored_dtype(buffer.dtype))
    uses = [Use(flat(buffer)) for buffer in read]
    if source.constants:
        uses.append(Use(memory.constant(np.frombuffer(source.constants, np.uint8))))
    uses += [Use(flat(buffer), True) for buffer in written]
    if source.given_bytes:
        uses.append(Use(memory.Var((source.given_bytes,), np.dtype(np.uint8)).whole, True))
    return [Step(steps.Generated(source), uses)]


def _is_packed(v: Any, view: View) -> bool:
    return view.var.data is not None and view.nbytes <= _PACKED_BYTES and not _compat.is_ref_aval(v.aval)


def _contents(view: View) -> np.ndarray:
    assert view.var.data is not None
    return np.frombuffer(view.var.data[view.offset : view.offset + view.nbytes], view.dtype).reshape(view.shape)
