"""Compiles a piece, and gives the one equation that runs it in its place."""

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
from .._compiler.passes.sharding import cut_into_parts
from .._module.dtypes import carrier
from .._steps import assembly, linking, steps
from .._steps.memory import Var
from .._steps.steps import Step
from .route import Route
from .sharded import Sharded


@dataclass(frozen=True, eq=False, repr=False)
class _PieceOp(_call.Op):
    """Runs the step of a compiled piece as a module. If the piece is `sharded`, the step runs one of its parts."""

    name: str
    code: linking.Code
    step: Step
    interface: assembly.Interface
    results: Sequence[Aval]
    sharded: Sharded | None
    captured: Sequence[Any]  # the values of the last inputs, which are no operands of the equation

    @property
    def effects(self) -> set[Effect]:
        return _compat.with_unordered_twins(steps.effects([self.step]))

    def result_avals(self, avals: Sequence[Aval]) -> Sequence[Aval]:
        return self.results

    def batch(self, operands: Sequence[Any], batched: Sequence[bool]) -> NoReturn:
        raise AssertionError("this op is made during lowering, after any vmap")

    def lower(self, ctx: LoweringContext, operands: Sequence[Any]) -> Sequence[Any]:
        link = linking.Linker(ctx, self.code)

        def run(*values: Any) -> list[Any]:
            # XLA packs numbers of under eight bits, and generated code does not, so they travel in a wider type.
            carried = [Leaf(x.dtype).to_carrier(x) for x in (*values, *self.captured)]
            if self.sharded:
                outputs: Sequence[Any] = self.sharded.run(self.name, link, carried)
            else:
                outputs = linking.run_block(self.name, link, [self.step], self.interface, loops=0, values=carried)
            dtypes = [_compat.physical(aval).dtype for aval in self.results]
            return [Leaf(dtype).from_carrier(x) for x, dtype in zip(outputs, dtypes, strict=True)]

        mesh = jax.sharding.AbstractMesh((), ()) if self.sharded else jax.sharding.get_abstract_mesh()
        return _compat.lower_untyped(ctx, mesh, run, operands)


class Pieces:
    """The compiled pieces of one function. Their C++ is built together, when any of it is first needed."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self.steps: list[Step] = []
        self.count = 0  # This may be less than len(steps), since a sharded piece may have two steps.
        self._code = linking.Code(self.steps)  # It shares the list, and so sees the steps that are added later.

    def add(self, piece: Piece, devices: int = 1, most_seconds: float = math.inf) -> Any:
        """Compile a piece, and return an equation that runs it, which XLA may spread over so many `devices`.

        The equation takes the piece's inputs. Its results are the piece's outputs, then the other inputs that the piece
        changes, and then any flag that says that it gave up. `most_seconds` is as for `Route.generate`.
        """
        program, inputs, outputs = self._route.lower(piece, devices)
        jaxpr_vars = dict(zip([*outputs, *inputs], [*piece.outputs, *piece.inputs], strict=False))
        avals = {
            buffer: jaxpr_vars[buffer].aval if buffer in jaxpr_vars else Aval(buffer.shape, buffer.dtype)
            for buffer in (*program.read, *program.written)
        }
        sharded_axes = [(x, k) for x in inputs for k, names in enumerate(avals[x].sharding.spec.partitions) if names]
        if devices > 1 and (parts := cut_into_parts(program, devices, sharded_axes)):
            step, interface = self._add_step(parts.program, parts.program.read, {})
            tail = self._add_step(parts.tail, parts.tail.read, {}) if parts.tail else None
            sharded = Sharded(parts, step, tail, program.written)
        else:
            step, interface = self._add_step(program, inputs, avals, most_seconds)
            sharded = None
        self.count += 1
        captured = [value for value, _ in piece.captured]
        op = _PieceOp(piece.name, self._code, step, interface, [avals[x] for x in program.written], sharded, captured)
        unused_results = [DropVar(avals[x]) for x in program.written[len(outputs) :]]
        return _call.equation(op, piece.inputs, [*piece.outputs, *unused_results], like=piece.eqns[0])

    def _add_step(
        self, program: Program, operands: Sequence[Buffer], avals: dict[Buffer, Any], most_seconds: float = math.inf
    ) -> tuple[Step, assembly.Interface]:
        """Generate a program's code, and return its step and the interface of a module that runs only that step.

        Each buffer gets a variable of its own type, or of its type in `avals`, which keeps any symbolic size.
        """
        types = {x: _compat.physical(avals.get(x, x)) for x in (*program.read, *program.written)}
        variables = {x: Var(like.shape, carrier(like.dtype), loops=0) for x, like in types.items()}
        step = self._route.generate(program, {x: var.whole for x, var in variables.items()}, most_seconds)
        self.steps.append(step)
        return step, assembly.Interface([variables[x] for x in operands], [variables[x] for x in program.written])
