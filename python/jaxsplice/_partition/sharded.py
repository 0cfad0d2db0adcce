"""Runs a piece on several devices, as equal parts along a leading axis that XLA's batch partitioner spreads."""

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
    """`head` runs one of the parts, and `tail` runs `parts.tail` with its interface, once they have been joined."""

    parts: Parts
    head: Step
    tail: tuple[Step, assembly.Interface] | None
    results: Sequence[Buffer]

    def run(self, name: str, link: linking.Linker, *values: Any) -> list[Any]:
        (_, constants), parts = steps.lift_constants([self.head], 0), self.parts
        arrays = dict(zip(parts.head.read, values, strict=True))
        operands = [_cut(x, parts.shares[buffer], parts.count) for buffer, x in arrays.items()]
        read, written = ([use.view for use in self.head.uses if use.written == side] for side in (False, True))
        signature = _call.Signature(*(tuple(view.shape for view in side) for side in (read, written)))  # type: ignore[arg-type]
        op = _PartsOp(name, signature, (), tuple(view.dtype for view in written), (), link, self.head.action)
        results = _call.bind(op, *operands, jnp.arange(parts.count, dtype=np.int32), *constants.values())
        arrays |= {x: _joined(y, parts.shares[x]) for x, y in zip(parts.head.written, results, strict=False)}
        if parts.tail and self.tail:
            step, interface = self.tail
            results = linking.run_block(name, link, [step], interface, 0, [arrays[x] for x in parts.tail.read])
            arrays.update(zip(parts.tail.written, results, strict=True))
        return [arrays[buffer] for buffer in self.results]


@dataclass(frozen=True, repr=False)
class _PartsOp(_call.GufuncOp):
    link: linking.Linker
    action: steps.Action

    def thunk(self, ctx: LoweringContext, operands: Sequence[Any], results: Sequence[Any]) -> _module.Thunk:
        routine = self.link(self.action, (*operands, *results))
        assert isinstance(routine, _module.Routine)
        return dataclasses.replace(routine, in_parts=True)


def _cut(x: Any, share: int | Whole, count: int) -> Any:
    if isinstance(share, Whole):
        return x
    shape = (*x.shape[:share], count, x.shape[share] // count, *x.shape[share + 1 :])
    return jnp.moveaxis(jnp.reshape(x, shape), share, 0)


def _joined(x: Any, share: int | Whole) -> Any:
    if isinstance(share, Whole):
        return x.sum(0, dtype=x.dtype) if share is Whole.SUM else x[0]
    return jax.lax.collapse(jnp.moveaxis(x, 0, share), share, share + 2)
