"""The one route from the equations of a jaxpr to generated code that runs them.

js.fuse, Pallas, `call_jax` and `aot.build` are the *front ends*, and all take this route. A *piece* is some adjacent
equations that are compiled together. A *step* is a piece's source text with the memory that it runs on, from which
`_steps` makes a module. A front end goes like this, as `_splice_step` in splicing.py does:

    route = Route(target)
    if refusal := route.plan(eqns, Nesting(jaxpr), location):  # Ask the rules how they would lower each equation.
        ...                                                    # Leave the equations to XLA, or raise an error.
    piece = Piece(name, location, eqns, inputs, outputs)
    program, input_buffers, output_buffers = route.lower(piece)
    step = route.generate(program, views)                      # `views` gives each of those buffers its memory.

A primitive that has no rule is planned as the jaxpr that JAX itself lowers it to (see lowering/expansion.py), and is
refused only if that cannot be read.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.extend.core import DropVar

from .. import _compat
from .._base import collector, observing
from .._compiler import pipeline
from .._compiler.ir import Buffer, Location, Program, expr, located, location
from .._compiler.lowering.builder import Builder
from .._compiler.lowering.expansion import expanded
from .._compiler.lowering.pieces import Lowered, Piece, lower_piece
from .._compiler.lowering.registry import RULES, Lower, Plan, Refusal, Setting, check_dtypes
from .._compiler.lowering.values import LazyArray, uniform
from .._compiler.target import Cpu, Target
from .._steps import memory, steps
from .._steps.memory import Var, View
from .._steps.steps import Step, Use
from .reachability import Nesting, never_runs


@dataclass(frozen=True, kw_only=True)
class TargetSetting(Setting):
    """A Setting that also has the target, which the rules in `_compiler` must not know.

    The rule for a buffer program inside a piece needs it, to compile that program's own `call_jax` steps.
    """

    target: Target


class Route:
    """Compiles the equations of one function for one target. `debug` prints each stage.

    Generated code calls thunks wherever it can, unless `may_call` is false. `abilities` are further fields of
    Setting, such as `replaces_xla`.
    """

    def __init__(self, target: Target, debug: bool = False, may_call: bool = True, **abilities: Any) -> None:
        self.target = target
        self.debug = debug
        can_call = may_call and isinstance(target, Cpu)
        has_lapack = may_call and isinstance(target, Cpu) and not target.is_standalone  # a library links none
        self._setting = TargetSetting(
            target.platform, can_call=can_call, has_lapack=has_lapack, target=target, **abilities
        )
        # One equation may be planned in several settings, as JAX shares the jaxprs of its functions. A setting decides
        # whether an equation is taken, but within one route never how, so one entry for each equation is enough.
        # A jaxpr has an entry of its own if it is refused, but never runs.
        self._plans: dict[Any, Lower] = {}

    @observing.stage("partitioning")
    def plan(self, eqns: Sequence[Any], nesting: Nesting, outer: Location) -> Refusal | None:
        """Plan how to lower these equations, and return None. Or else return why the compiler does not take them.

        They are among those of `nesting.jaxpr`, and `outer` is the location of the code around them.
        """
        try:
            with located(outer):
                self._plan_all(eqns, nesting, self._setting)
        except Refusal as refusal:
            return refusal
        return None

    def _plan_all(self, eqns: Sequence[Any], nesting: Nesting, setting: Setting) -> None:
        """Record a plan for each equation, and for those in its bodies, or raise the first Refusal."""
        for eqn in eqns:
            # A rule may take an equation only because some result is unused, so it is shown those as DropVars.
            results = [v if v in nesting.used else DropVar(v.aval) for v in eqn.outvars]
            with location.inside(eqn):
                plan = _plan(setting, eqn if results == eqn.outvars else eqn.replace(outvars=results))
                self._plans[eqn] = plan.lower
                inner = plan.inner or setting
                for body in plan.bodies:
                    self._plan_body(Nesting(body, eqn, nesting, inner.grid), inner)

    def _plan_body(self, body: Nesting, setting: Setting) -> None:
        try:
            self._plan_all(body.jaxpr.eqns, body, setting)
        except Refusal as refusal:
            if not never_runs(body):
                raise
            self._plans[body.jaxpr] = functools.partial(_unreachable, refusal.what)

    @observing.stage("lowering")
    @collector.paused()
    def lower(self, piece: Piece, devices: int = 1) -> Lowered:
        """Lower a piece to the IR. `plan` must already have returned None for each of its equations."""
        return lower_piece(piece, self._plans, devices)

    @collector.paused()
    def generate(self, program: Program, views: Mapping[Buffer, View], most_seconds: float = math.inf) -> Step:
        """Return a step that runs the program's generated code on the `views` of its buffers.

        The step uses what the program reads, any constants, what it writes, and any scratch, in that order. For a GPU,
        this raises TooSlowError if the code is expected to take over `most_seconds`.
        """
        source = pipeline.compile_program(program, self.target, self.debug, most_seconds)
        uses = [Use(views[buffer]) for buffer in program.read]
        if source.constants:
            uses.append(Use(memory.constant(np.frombuffer(source.constants, np.uint8))))
        uses += [Use(views[buffer], written=True) for buffer in program.written]
        if source.given_bytes:  # of scratch
            uses.append(Use(Var((source.given_bytes,), np.dtype(np.uint8)).whole, written=True))
        return Step(steps.Generated(source), uses)


def zeros(b: Builder, eqn: Any, *_: Any) -> list[LazyArray]:
    """Lower an equation to zeros, because its results are empty, or because it comes after a GPU has given up."""
    return [uniform(expr.const(0, aval.dtype), aval.shape) for aval in result_avals(eqn)]


def _unreachable(what: str, b: Builder, jaxpr: Any) -> list[LazyArray]:
    """Lower a body that never runs. Its check nearly always folds away with the branch, and is only a safeguard."""
    b.check(expr.FALSE, f"jaxsplice has reached {what}, which it cannot compile")
    return zeros(b, jaxpr)


def result_avals(eqn: Any) -> list[Any]:
    """Return the types of an equation's results as they are in memory, where a PRNG key is an array of its data."""
    return [_compat.physical(v.aval) for v in eqn.outvars]


def _plan(setting: Setting, eqn: Any) -> Plan:
    """Return the plan for one equation, or raise a Refusal. An equation that has no rule is expanded into others."""
    avals = [v.aval for v in (*eqn.invars, *eqn.outvars)]
    check_dtypes(avals)
    if not eqn.effects and all(isinstance(aval, _compat.Aval) and aval.size == 0 for aval in result_avals(eqn)):
        return Plan(zeros)
    rule = RULES.get(_compat.name_of(eqn))
    if rule is None or (not rule.takes_keys and any(map(_compat.is_key, avals))):
        return expanded(setting, eqn)
    if rule.plan and (plan := rule.plan(setting, eqn)):
        return plan
    assert rule.lower is not None
    return Plan(rule.lower, _compat.jaxprs_in(eqn))
