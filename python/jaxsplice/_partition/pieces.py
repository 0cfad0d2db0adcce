"""Compiles a piece, and gives the one equation that runs it in its place."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
from jax.extend.core import DropVar

from .. import _call, _compat
from .._callbacks.leaves import Leaf
from .._compat import Aval, Effect, LoweringContext
from .._compiler.ir import Buffer, Program
from .._compiler.lowering import Piece
from .._compiler.passes.sharding import in_parts
from .._module.dtypes import carrier
from .._steps import assembly, linking, steps
from .._steps.memory import Var
from .._steps.steps import Step
from .route import Route
from .sharded import Sharded


@dataclass(frozen=True, eq=False, repr=False)
class _PieceOp(_call.Op):
    name: str
    code: linking.Code
    step: Step
    interface: assembly.Interface
    results: Sequence[Aval]
    sharded: Sharded | None

    @property
    def effects(self) -> set[Effect]:
        return _compat.with_unordered_twins(steps.effects([self.step]))

    def result_avals(self, avals: Sequence[Aval]) -> Sequence[Aval]:
        return self.results

    def batch(self, operands: Sequence[Any], batched: Sequence[bool]) -> NoReturn:
        raise AssertionError("this op is made during lowering, after any vmap")

    def lower(self, ctx: LoweringContext, operands: Sequence[Any]) -> Sequence[Any]:
        link, mesh = linking.Linker(ctx, self.code), jax.sharding.get_abstract_mesh()
        run = lambda *values: linking.run_block(self.name, link, [self.step], self.interface, 0, values)
        if self.sharded:
            run, mesh = functools.partial(self.sharded.run, self.name, link), jax.sharding.AbstractMesh((), ())

        def on_bytes(*values: Any) -> list[Any]:
            """XLA packs numbers of under eight bits, and generated code does not."""
            results = zip(run(*(Leaf(x.dtype).to_carrier(x) for x in values)), self.results, strict=True)
            return [Leaf(_compat.physical(aval).dtype).from_carrier(x) for x, aval in results]

        return _compat.lower_untyped(ctx, mesh, on_bytes, operands)


class Pieces:
    """The compiled pieces of one function. Their C++ is built together, when any of it is first needed."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self.steps: list[Step] = []
        self.count = 0  # a piece that is sharded may have two steps
        self._code = linking.Code(self.steps)

    def add(self, piece: Piece, devices: int = 1, most_seconds: float = math.inf) -> Any:
        """Return an equation from the piece's inputs to its outputs, which XLA may spread over so many `devices`.

        Its further results are the other inputs that it changes, and then any flag that says that it gave up.
        """
        program, inputs, outputs = self._route.lower(piece, devices)
        known = dict(zip([*inputs, *outputs], [*piece.inputs, *piece.outputs], strict=True))
        avals = {x: known[x].aval if x in known else Aval(x.shape, x.dtype) for x in (*program.read, *program.written)}
        axes = [(x, k) for x in inputs for k, names in enumerate(avals[x].sharding.spec.partitions) if names]
        if parts := in_parts(program, devices, axes) if devices > 1 else None:
            step, interface = self._new_step(parts.program, parts.program.read, {})
            tail = self._new_step(parts.tail, parts.tail.read, {}) if parts.tail else None
            sharded = Sharded(parts, step, tail, program.written)
        else:
            (step, interface), sharded = self._new_step(program, inputs, avals, most_seconds), None
        self.count += 1
        op = _PieceOp(piece.name, self._code, step, interface, [avals[x] for x in program.written], sharded)
        further = [DropVar(avals[x]) for x in program.written[len(outputs) :]]
        return _call.equation(op, piece.inputs, [*piece.outputs, *further], like=piece.eqns[0])

    def _new_step(
        self, program: Program, operands: Sequence[Buffer], avals: dict[Buffer, Any], most_seconds: float = math.inf
    ) -> tuple[Step, assembly.Interface]:
        """Give each array a variable. Its type is its buffer's, unless `avals` has it, with any symbolic size."""
        types = {x: _compat.physical(avals.get(x, x)) for x in (*program.read, *program.written)}
        homes = {x: Var(like.shape, carrier(like.dtype), loops=0) for x, like in types.items()}
        self.steps.append(self._route.generate(program, {x: var.whole for x, var in homes.items()}, most_seconds))
        return self.steps[-1], assembly.Interface([homes[x] for x in operands], [homes[x] for x in program.written])
