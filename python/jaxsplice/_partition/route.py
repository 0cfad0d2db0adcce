"""The one route from equations to a step that runs them, which every front end takes.

refusal()   asks the rules whether they take an equation, and keeps their plans
lower()     lowers a piece by those plans, once
generate()  runs the compiler's passes, and makes a step of the source text
"""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.extend.core import DropVar

from .. import _compat
from .._compiler import pipeline
from .._compiler.ir import Buffer, Location, Program, expr, located, location
from .._compiler.lowering.builder import Builder
from .._compiler.lowering.expansion import expanded
from .._compiler.lowering.jaxprs import last_uses
from .._compiler.lowering.pieces import Lowered, Piece, lower_piece
from .._compiler.lowering.registry import RULES, Lower, Plan, Refusal, Setting, check_dtypes
from .._compiler.lowering.values import LazyArray, uniform
from .._compiler.target import Cpu, Target
from .._steps import memory, steps
from .._steps.memory import Var, View
from .._steps.steps import Step, Use


@dataclass(frozen=True, kw_only=True)
class TargetSetting(Setting):
    """A Setting that also has the target, for the rules outside the compiler, whose thunks may hold generated code."""

    target: Target


class Route:
    """For the equations of one function, and one target. `debug` prints each stage.

    Generated code calls thunks wherever it can, unless `may_call` is false. `abilities` are further fields of Setting.
    """

    def __init__(self, target: Target, debug: bool = False, may_call: bool = True, **abilities: Any) -> None:
        self.target, self.debug = target, debug
        can_call = may_call and isinstance(target, Cpu)
        has_lapack = can_call and isinstance(target, Cpu) and not target.is_standalone
        self._setting = TargetSetting(target.platform, can_call, has_lapack, target=target, **abilities)
        self._plans: dict[Any, Lower] = {}

    def refusal(self, eqns: Sequence[Any], needed: Container[Any], outer: Location) -> Refusal | None:
        """Return why the compiler does not take these equations, or None. `needed` has the variables that are used."""
        try:
            with located(outer):
                self._plan_all(eqns, needed, self._setting)
        except Refusal as refusal:
            return refusal
        return None

    def _plan_all(self, eqns: Sequence[Any], needed: Container[Any], setting: Setting) -> None:
        for eqn in eqns:
            results = [v if v in needed else DropVar(v.aval) for v in eqn.outvars]
            with location.inside(eqn):
                plan = _plan(setting, eqn if results == eqn.outvars else eqn.replace(outvars=results))
                self._plans[eqn] = plan.lower
                for body, _ in map(_compat.open_jaxpr, plan.bodies):
                    self._plan_all(body.eqns, last_uses(body.eqns, body.outvars), plan.inner or setting)

    def lower(self, piece: Piece, devices: int = 1) -> Lowered:
        """The route must have found no refusal for the piece's equations."""
        return lower_piece(piece, self._plans, devices)

    def generate(self, program: Program, homes: Mapping[Buffer, View], most_seconds: float = math.inf) -> Step:
        """The step uses what the program reads, any constants, what it writes, and any scratch, in that order."""
        source = pipeline.compile_program(program, self.target, self.debug, most_seconds)
        uses = [Use(homes[buffer]) for buffer in program.read]
        if source.constants:
            uses.append(Use(memory.constant(np.frombuffer(source.constants, np.uint8))))
        uses += [Use(homes[buffer], written=True) for buffer in program.written]
        if source.given_bytes:
            uses.append(Use(Var((source.given_bytes,), np.dtype(np.uint8)).whole, written=True))
        return Step(steps.Generated(source), uses)


def zeros(b: Builder, eqn: Any, *_: Any) -> list[LazyArray]:
    """Lower an equation whose results are empty, or are never reached."""
    return [uniform(expr.const(0, x.dtype), x.shape) for x in (_compat.physical(v.aval) for v in eqn.outvars)]


def _plan(setting: Setting, eqn: Any) -> Plan:
    avals = [v.aval for v in (*eqn.invars, *eqn.outvars)]
    check_dtypes(avals)
    results = [_compat.physical(v.aval) for v in eqn.outvars]
    if not eqn.effects and all(isinstance(aval, _compat.Aval) and aval.size == 0 for aval in results):
        return Plan(zeros)
    found = RULES.get(_compat.name_of(eqn))
    if found is None or (not found.takes_keys and any(map(_compat.is_key, avals))):
        return expanded(setting, eqn)
    if plan := found.plan and found.plan(setting, eqn):
        return plan
    assert found.lower is not None
    return Plan(found.lower, _compat.jaxprs_in(eqn))
