"""Lowers a pallas_call to the tile IR: the arrays, one step of the grid, and the loops around it."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _compat
from .._codegen import expr, ir, passes, rules  # noqa: F401 (importing the rules registers them)
from .._codegen.builder import Builder
from .._codegen.expr import INT64, Buffer, Expr, Index, apply
from .._codegen.lower import lower_jaxpr, unsupported
from .._codegen.passes import cost
from .._codegen.passes.dead_code import remove_dead_code
from .._codegen.rules.indexing import all_of
from .._codegen.rules.refs import allocate
from .._codegen.source import Tasks
from .._codegen.tile import Ref, uniform
from . import edges, joining
from .arrays import Arrays
from .blocks import Block
from .groups import Joined, Parts
from .independence import axes_without_carry, is_independent
from .printing import Log
from .promises import Steps

_OVERHANG = " (a block of this step overhangs its array, and reads there as the least integer)"


@dataclass
class Kernel:
    operands: list[Buffer]
    results: list[Buffer]
    constants: dict[Buffer, np.ndarray]
    symbols: dict[Any, Buffer]  # by symbolic size: a scalar with its value
    log: Log
    tasks: Tasks

    @property
    def read(self) -> list[Buffer]:
        return [buffer for buffer in (*self.operands, *self.symbols.values(), *self.constants) if buffer.fixed]

    @property
    def written(self) -> list[Buffer]:
        """The results, the inputs that the kernel changes, and any log."""
        changed = [buffer for buffer in self.operands if not buffer.fixed and buffer not in self.results]
        return [*self.results, *changed, *[self.log.buffer] * bool(self.log)]


def lower_call(avals: Sequence[Any], params: dict[str, Any], semantics: Sequence[str]) -> Kernel:
    grid = _Grid(avals, params)
    arrays, b = grid.arrays, grid.b
    proven, declared = grid.proven_axes(), _declared(params["grid_mapping"], semantics)
    # Steps that share a block by atomics could not share a copy of it.
    if any(block.may_overhang for k, block in grid.blocks.items() if k in grid.written):
        declared = proven
    parallel = [
        not grid.log and (known or (promised and not grid.visibly_depends(axis)))
        for axis, known, promised in zip(grid.axes, proven, declared, strict=True)
    ]
    steps = math.prod(int(size.value) if size.op == "const" else 100 for size in arrays.grid)
    threaded = any(parallel) and cost.estimate(grid.versions[0]) * steps > cost.THREADED
    in_order = [(axis, size) for axis, size, free in zip(grid.axes, arrays.grid, parallel, strict=True) if not free]
    variables, sizes, scratch = grid.axes, arrays.grid, [ref.buffer for ref in grid.scratch]
    grid.trim_edges(proven)
    passes.optimise(grid.step, grid.outputs)
    body = ir.in_loops(in_order, grid.step)
    if joined := grid.joined([known and free for known, free in zip(proven, parallel, strict=True)], in_order):
        groups, applies = joined.groups, joined.groups.is_whole
        branches = [
            (applies, [*joined.setup, *ir.in_loops(in_order, joined.step)]),
            (apply("bit_not", applies), groups.step_by_step(body)),
        ]
        body = [
            ir.If(condition, branch) for condition, branch in branches if condition.op != "const" or condition.value
        ]
        sizes = [
            expr.const(-(-int(n.value) // f), INT64) if f > 1 else n for n, f in zip(sizes, groups.factors, strict=True)
        ]
        variables, scratch = groups.variables, [*scratch, *joined.scratch]
    if grid.log:
        grid.log.clear()
    task, count, lets = _number_tasks([pair for *pair, free in zip(variables, sizes, parallel, strict=True) if free])
    tasks = Tasks([*lets, *body], b.body, scratch, task, count, threaded)
    operands, results = ([item.buffer for item in side] for side in ([*arrays.bounds, *arrays.inputs], arrays.outputs))
    return Kernel(operands, results, b.constants, arrays.symbols, grid.log, tasks)


class _Grid:
    """One `step` of the grid, in terms of `axes`. The builder is left with the prologue."""

    def __init__(self, avals: Sequence[Any], params: dict[str, Any]) -> None:
        self._mapping, self._jaxpr = mapping, jaxpr = params["grid_mapping"], params["jaxpr"]
        self.b = b = Builder()
        b.location = jaxpr.debug_info.func_src_info.rpartition(" at ")[2]
        if params["mesh"] is not None:
            raise unsupported(b, "a kernel over a mesh of cores")
        self.log = Log(b)
        b.on_debug = self.log.append
        self._uses = [_compat.uses_of(jaxpr, v) for v in jaxpr.invars]
        self.written = {k for k, (_, writes) in enumerate(self._uses) if writes}
        self.arrays = arrays = Arrays(b, avals, params, self.written)
        self.axes = [expr.var(bounds=(0, max(min(Index.of(size).bounds[1], 2**31) - 1, 0))) for size in arrays.grid]
        b.grid = _names(mapping, self.axes, arrays.grid)
        self.scratch = [allocate(b, aval) for aval in mapping.scratch_avals]
        self._scalars = [Ref.dense(item.buffer, item.shape) for item in arrays.prefetched]
        self._changed = [item for item in (*arrays.inputs, *arrays.outputs) if not item.buffer.fixed]

        prologue, b.body = b.body, []
        self.blocks = dict(self._blocks())
        self._maps_are_plain = not b.body  # they read no memory, and cannot leave their arrays
        self.versions = list(self._versions())
        self.step, b.body = b.body, prologue
        remove_dead_code(self.step, self.outputs)

    @property
    def outputs(self) -> list[Buffer]:
        return [self.log.buffer, *(item.buffer for item in self._changed)]

    def _blocks(self) -> Iterator[tuple[int, Block]]:
        """By the place of the kernel's ref."""
        arrays, first = self.arrays, len(self._scalars)
        indices = [*(uniform(expr.convert(axis, np.dtype(np.int32))) for axis in self.axes), *self._scalars]
        pairs = zip([*arrays.inputs, *arrays.outputs][first:], self._mapping.block_mappings, strict=True)
        for k, (item, spec) in enumerate(pairs, first):
            reads, writes = self._uses[k]
            # An input block keeps its values while the output that it aliases is written.
            overwritten = self._uses[len(arrays.inputs) + arrays.aliases[k]][1] if k in arrays.aliases else []
            private = bool(reads and overwritten and not writes and reads[-1] >= overwritten[0])
            yield k, Block(self.b, item, spec, indices, private)

    def _versions(self) -> Iterator[list[ir.Statement]]:
        """One for whole blocks, and one that works on copies for the steps at a ragged edge."""
        is_whole = all_of([block.is_whole() for block in self.blocks.values()])
        for whole, condition in [(True, is_whole), (False, apply("bit_not", is_whole))]:
            if is_whole.op != "const" or bool(is_whole.value) == whole:
                self.b.index_hint = "" if whole else _OVERHANG
                with self.b.inside(branch := ir.If(condition)), contextlib.ExitStack() as stack:
                    refs = [
                        stack.enter_context(block.opened(whole, k in self.written)) for k, block in self.blocks.items()
                    ]
                    lower_jaxpr(self.b, self._jaxpr, [*self._scalars, *refs, *self.scratch])
                yield branch.body
        self.b.index_hint = ""

    def proven_axes(self) -> list[bool]:
        carries = (axes_without_carry(ref.buffer, body, self.axes) for ref in self.scratch for body in self.versions)
        free = min(carries, default=len(self.axes))
        provable = all(item.buffer.fixed for item in self.arrays.prefetched)  # their accesses are not recorded
        return [provable and k < free and is_independent(axis, self._changed) for k, axis in enumerate(self.axes)]

    def visibly_depends(self, axis: Expr) -> bool:
        """Whether steps along it can be seen to share scratch, or a block that they write other than by atomics."""
        steps, stores = Steps(self.axes), [store for part in ir.nested(self.step) for store in ir.stores(part)]
        plainly_written = {store.buffer for store in stores if not store.atomic}
        blocks = [block for k, block in self.blocks.items() if k in self.written and block.buffer in plainly_written]
        return any(steps.share_block(axis, block, self.step) for block in blocks) or any(
            steps.share_scratch(axis, ref.buffer, body) for ref in self.scratch for body in self.versions
        )

    @property
    def _parts(self) -> Parts | None:
        """If the blocks are simple enough for other versions of the kernel."""
        blocks = list(self.blocks.values())
        if not self.arrays.outputs or not self._maps_are_plain or any(block.private for block in blocks):
            return None
        return Parts(self.b, self._jaxpr, self._mapping, self.axes, self._scalars, blocks, self.scratch, self.outputs)

    def trim_edges(self, proven: list[bool]) -> None:
        if self._parts and not self.log:
            versions = edges.trimmed_edges(self._parts, list(itertools.compress(self.axes, proven)))
            self.versions[-1][:] = versions or self.versions[-1]

    def joined(self, independent: list[bool], in_order: list[tuple[Expr, Expr]]) -> Joined | None:
        if not (parts := self._parts):
            return None
        pairs = zip(self.arrays.grid, independent, strict=True)
        counts = [int(size.value) if free and size.op == "const" else None for size, free in pairs]
        largest = max(parts.blocks[-len(self.arrays.outputs) :], key=lambda block: math.prod(block.sizes))
        return joining.join(parts, largest, counts, in_order, self.versions[0])


def _names(mapping: Any, axes: list[Expr], sizes: list[Expr]) -> dict[Any, tuple[Expr, Expr]]:
    """The kernel does not see the axes that vmap added."""
    own = [(axes[k], sizes[k]) for k in range(len(axes)) if k not in mapping.vmapped_dims]
    names = mapping.grid_names or ()
    named = list(zip(axes, sizes, strict=True)) if len(names) == len(axes) else own
    return {**dict(enumerate(own)), **dict(zip(names, named, strict=False))}


def _declared(mapping: Any, semantics: Sequence[str]) -> list[bool]:
    own = [k for k in range(len(mapping.grid)) if k not in mapping.vmapped_dims]
    if semantics and len(semantics) not in (len(own), len(mapping.grid)):
        raise ValueError(f"dimension_semantics has {len(semantics)} entries, but the grid has {len(own)} axes")
    kinds = dict(zip(own if len(semantics) == len(own) else range(len(semantics)), semantics, strict=True))
    return [kinds.get(k) == "parallel" for k in range(len(mapping.grid))]


def _number_tasks(axes: list[list[Expr]]) -> tuple[Expr, Expr, list[ir.Statement]]:
    """The parallel axes become one task number. Returns that, how many there are, and what sets the axes from it."""
    rest = task = expr.var(bounds=(0, 2**62))
    count, lets = expr.const(1, INT64), list[ir.Statement]()
    for axis, size in reversed(axes):
        lets.append(ir.Let(axis, apply("rem", rest, size)))
        rest, count = apply("div", rest, size), apply("mul", count, size)
    return task, count, lets
