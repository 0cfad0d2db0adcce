"""Neighbouring steps of a grid that run as one task."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .._codegen import expr, ir
from .._codegen.builder import Builder
from .._codegen.expr import INT64, Buffer, Expr, Index, apply
from .._codegen.rewrite import Rewriter
from .._codegen.rules.indexing import all_of
from .._codegen.tile import Ref
from .blocks import Block

MIN_TASKS = 4


def last_step(axis: Expr) -> int:
    return (axis.bounds or (0, 0))[1]


@dataclass
class Parts:
    """What it takes to lower a kernel again. Its refs are the `scalars`, the `blocks` and the `scratch`."""

    b: Builder
    jaxpr: Any
    mapping: Any
    axes: Sequence[Expr]
    scalars: Sequence[Ref]
    blocks: Sequence[Block]
    scratch: Sequence[Ref]
    outputs: Sequence[Buffer]


class Groups:
    """Each has `factors[k]` steps along axis k, from `firsts[k]` on. `variables` number them."""

    def __init__(self, parts: Parts, factors: Sequence[int]) -> None:
        axes = self.axes = parts.axes
        self.factors, self.blocks = factors, parts.blocks
        self._counts = [last_step(axis) + 1 for axis in axes]
        self.variables = [
            expr.var(bounds=(0, (n - 1) // f)) if f > 1 else axis
            for axis, n, f in zip(axes, self._counts, factors, strict=True)
        ]
        self.firsts = {k: Index(0, {self.variables[k]: f}) for k, f in enumerate(factors) if f > 1}
        self.moving = {axes[k] for k in self.firsts}

    @property
    def move_evenly(self) -> bool:
        """Whether each block moves forwards by a fixed distance from step to step."""
        terms = [item for block in self.blocks for start in block.starts for item in start.terms.items()]
        return all(term in self.moving and factor > 0 for term, factor in terms if term.free() & self.moving)

    @property
    def is_whole(self) -> Expr:
        """Whether all of this group's steps are in the grid, and their blocks in their arrays."""
        ends = [
            Rewriter({self.axes[k]: first + last * (self.factors[k] - 1) for k, first in self.firsts.items()})
            for last in (0, 1)
        ]
        conditions = [ends[1].index(Index.of(self.axes[k])).test_inside(self._counts[k]) for k in self.firsts]
        conditions += [block.is_whole(list(map(end.index, block.starts))) for block in self.blocks for end in ends]
        return all_of(conditions)

    def step_by_step(self, body: list[ir.Statement]) -> list[ir.Statement]:
        """Runs `body` for each step of a group that is in the grid."""
        for k, first in self.firsts.items():
            within = expr.var(bounds=(0, self.factors[k] - 1))
            place = (first + Index.of(within)).expr()
            inside = ir.If(apply("lt", place, expr.const(self._counts[k], INT64)), [ir.Let(self.axes[k], place), *body])
            body = [ir.Loop(within, expr.const(self.factors[k], INT64), [inside])]
        return body


@dataclass
class Joined:
    """A version of the kernel for the groups that are whole. `setup` holds for all of a task's steps."""

    groups: Groups
    setup: list[ir.Statement]
    step: list[ir.Statement]
    scratch: list[Buffer]
