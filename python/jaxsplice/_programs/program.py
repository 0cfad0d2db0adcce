"""A traced program as a JAX operation."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
from jax import lax

from .. import _call, _compat, _compiler, _toolchain
from .._compat import Aval, Effect, LoweringContext
from . import cutting, gpu, linking, splicing, steps
from .memory import Var
from .steps import Block


@dataclass(frozen=True, eq=False)
class Program:
    arguments: Sequence[Var]
    written: Sequence[Var]  # of the arguments
    steps: Block
    _spliced: dict[str, Block] = field(default_factory=dict)

    def spliced(self, platform: str) -> Block:
        if platform not in self._spliced:
            target = _compiler.target_for(_toolchain.host_target()) if platform == "cpu" else None
            block = splicing.splice(self.steps, target)
            self._spliced[platform] = block if platform == "cpu" else gpu.adapt(block)
        return self._spliced[platform]

    @functools.cached_property
    def effects(self) -> set[Effect]:
        return _compat.with_unordered_twins(steps.effects(self.steps))


@dataclass(frozen=True, eq=False, repr=False)
class ProgramOp(_call.Op):
    """Takes the values of the arguments, and returns those of the written ones."""

    name: str
    program: Program
    results: Sequence[Aval]

    @property
    def effects(self) -> set[Effect]:
        return self.program.effects

    def result_avals(self, avals: Sequence[Aval]) -> Sequence[Aval]:
        return self.results

    def batch(self, operands: Sequence[Any], batched: Sequence[bool]) -> Sequence[Any]:
        pairs = list(zip(operands, batched, strict=True))
        step = lambda row: _call.bind(self, *(row[i] if mapped else x for i, (x, mapped) in enumerate(pairs)))
        return list(lax.map(step, [x if mapped else None for x, mapped in pairs]))

    def lower(self, ctx: LoweringContext, operands: Sequence[Any]) -> Sequence[Any]:
        block = self.program.spliced(platform := _compat.platform_of(ctx))
        # A module's own constants are in the host's memory.
        block, lifted = steps.lift_constants(block, larger_than=-1) if platform == "cuda" else (block, {})
        run_module = functools.partial(linking.run_block, self.name, linking.Linker(ctx, linking.Code(block)))
        joined = cutting.Joined(block, [*lifted, *self.program.arguments], self.program.written, run_module)
        return _compat.lower_untyped(
            ctx, jax.sharding.get_abstract_mesh(), functools.partial(joined, *lifted.values()), operands
        )
