"""Runs a piece on several devices, as equal parts along a leading axis that XLA's batch partitioner spreads.

passes/sharding.py has divided the piece into a *head*, which runs once for each part of the batch, and perhaps a
*tail*, which runs once on sums over the whole batch. This file reshapes the arrays around them, in JAX. With 4 parts
along axis 1, a [3, 8] operand becomes [4, 3, 2], and each run of the head sees one [3, 2].
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import _call, _module
from .._compat import LoweringContext
from .._compiler.ir import Buffer
from .._compiler.passes.sharding import Parts, Whole
from .._steps import assembly, linking, steps
from .._steps.steps import Step


@dataclass(frozen=True)
class Sharded:
    """A piece in parts. The step `head` runs one part, and the step in `tail` runs once the parts have been joined."""

    parts: Parts
    head: Step
    tail: tuple[Step, assembly.Interface] | None
    results: Sequence[Buffer]

    def run(self, name: str, link: linking.Linker, values: Sequence[Any]) -> list[Any]:
        """Return the JAX values of `results`, given those of the buffers that the head reads."""
        parts = self.parts
        arrays = dict(zip(parts.head.read, values, strict=True))
        operands = [_split(x, parts.shares[buffer], parts.count) for buffer, x in arrays.items()]
        part_numbers = jnp.arange(parts.count, dtype=np.int32)
        _, constants = steps.lift_constants([self.head], larger_than=0)
        results = _call.bind(self._head_op(name, link), *operands, part_numbers, *constants.values())
        # Any further result is the head's scratch.
        for buffer, x in zip(parts.head.written, results, strict=False):
            arrays[buffer] = _join(x, parts.shares[buffer])
        if parts.tail and self.tail:
            step, interface = self.tail
            operands = [arrays[buffer] for buffer in parts.tail.read]
            results = linking.run_block(name, link, [step], interface, loops=0, values=operands)
            arrays.update(zip(parts.tail.written, results, strict=True))
        return [arrays[buffer] for buffer in self.results]

    def _head_op(self, name: str, link: linking.Linker) -> "_PartsOp":
        read = [use.view for use in self.head.uses if not use.written]
        written = [use.view for use in self.head.uses if use.written]
        signature = _call.Signature(tuple(view.shape for view in read), tuple(view.shape for view in written))
        dtypes = tuple(view.dtype for view in written)
        return _PartsOp(
            name, signature, keyword_sizes=(), result_dtypes=dtypes, in_place=(), link=link, action=self.head.action
        )


@dataclass(frozen=True, repr=False)
class _PartsOp(_call.GufuncOp):
    """Runs a routine once for each part, with the parts as the batch axis of a generalised ufunc."""

    link: linking.Linker
    action: steps.Action

    def thunk(self, ctx: LoweringContext, operands: Sequence[Any], results: Sequence[Any]) -> _module.Thunk:
        routine = self.link(self.action, (*operands, *results))
        assert isinstance(routine, _module.Routine)
        return dataclasses.replace(routine, in_parts=True)


def _split(x: Any, share: int | Whole, count: int) -> Any:
    """Split the axis `share` into `count` parts, along a new leading axis. A whole array is shared by all parts."""
    if isinstance(share, Whole):
        return x
    shape = (*x.shape[:share], count, x.shape[share] // count, *x.shape[share + 1 :])
    return jnp.moveaxis(jnp.reshape(x, shape), share, 0)


def _join(x: Any, share: int | Whole) -> Any:
    """Remove the leading axis of parts: merge it into the axis `share`, sum over it, or keep one of equal copies."""
    if isinstance(share, Whole):
        return x.sum(0, dtype=x.dtype) if share is Whole.SUM else x[0]
    return jax.lax.collapse(jnp.moveaxis(x, 0, share), share, share + 2)
