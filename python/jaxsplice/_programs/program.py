"""Makes a JAX operation of a traced program, which either XLA or generated code can call."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import jax
from jax import lax

from .. import _call, _compat
from .._base import observing
from .._compat import Aval, Effect, LoweringContext
from .._compiler.lowering import Plan, Refusal
from .._compiler.target import Gpu, Target, host
from .._partition import splicing
from .._partition.calls import emit_call, plan_call, plan_op
from .._partition.route import TargetSetting, result_avals
from .._steps import cutting, gpu, linking, steps
from .._steps.memory import Var, View
from .._steps.steps import Block


@dataclass(frozen=True, eq=False)
class Recording:
    """A Recording holds the steps of a program as they were traced, before any target is known."""

    arguments: Sequence[Var]
    written: Sequence[Var]  # those of the arguments that some step writes
    steps: Block
    _spliced: dict[Target, Block] = field(default_factory=dict)
    _observed: WeakKeyDictionary[observing.Observer, dict[Target, Block]] = field(default_factory=WeakKeyDictionary)

    def spliced(self, target: Target) -> Block:
        """Return the steps for a target, with each JAX function among them replaced by the steps that run it."""
        # An observer has to see the code being generated, and may want other code than everyone else.
        observer = observing.current()
        cache = self._observed.setdefault(observer, {}) if observer else self._spliced
        if target not in cache:
            block = splicing.splice(self.steps, target)
            cache[target] = gpu.adapt(block) if isinstance(target, Gpu) else block
        return cache[target]

    @functools.cached_property
    def effects(self) -> set[Effect]:
        return _compat.with_unordered_twins(steps.effects(self.steps))


@dataclass(frozen=True, eq=False, repr=False)
class ProgramOp(_call.Op):
    """This operation takes the values of a program's arguments, and returns those of the written ones."""

    name: str
    program: Recording
    results: Sequence[Aval]

    @property
    def effects(self) -> set[Effect]:
        return self.program.effects

    def result_avals(self, avals: Sequence[Aval]) -> Sequence[Aval]:
        return self.results

    def batch(self, operands: Sequence[Any], batched: Sequence[bool]) -> Sequence[Any]:
        """Run the program once for each element, in order."""

        def step(rows: Sequence[Any]) -> Sequence[Any]:
            return _call.bind(self, *(x if row is None else row for x, row in zip(operands, rows, strict=True)))

        return list(lax.map(step, [x if is_batched else None for x, is_batched in zip(operands, batched, strict=True)]))

    def lower(self, ctx: LoweringContext, operands: Sequence[Any]) -> Sequence[Any]:
        platform = _compat.platform_of(ctx)
        block = self.program.spliced(host(platform))
        # A module's own constants are in the host's memory, so on a GPU they all become operands.
        block, lifted = steps.lift_constants(block, larger_than=-1) if platform == "cuda" else (block, {})
        run_module = functools.partial(linking.run_block, self.name, linking.Linker(ctx, linking.Code(block)))
        joined = cutting.Joined(block, [*lifted, *self.program.arguments], self.program.written, run_module)
        return _compat.lower_untyped(
            ctx, jax.sharding.get_abstract_mesh(), functools.partial(joined, *lifted.values()), operands
        )


@plan_op.register
def _plan_call(op: ProgramOp, setting: TargetSetting, eqn: Any) -> Plan:
    """Plan a call of a program from generated code. A program that leaves any step to XLA is refused."""
    program = op.program

    def make_steps(operands: list[View], _: list[View]) -> Block:
        passed = {var: view.var for var, view in zip(program.arguments, operands, strict=True)}
        return steps.map_views(program.spliced(setting.target), lambda x: x._replace(var=passed.get(x.var, x.var)))

    aliases = dict(enumerate(map(program.arguments.index, program.written)))
    plan = plan_call(setting, eqn, lambda b, eqn, *values: emit_call(b, values, result_avals(eqn), make_steps, aliases))
    if reasons := cutting.reasons(program.spliced(setting.target)):
        raise Refusal(f"the program {op.name}, in which {reasons[0]}")
    return plan
