"""Turns a pallas_call into loops: one for each axis of the grid, around the kernel's body."""

from collections.abc import Iterator, Sequence
from typing import Any

from .. import _compat
from .._compiler import ir
from .._compiler.analysis.conflicts import Trips
from .._compiler.analysis.independence import keep_apart
from .._compiler.analysis.liveness import axes_without_carry
from .._compiler.ir import INT32, Buffer, Expr, Index, all_of, compare, expr
from .._compiler.lowering import Builder, Ref, lower_jaxpr, uniform
from .._compiler.lowering.rules.refs import allocate
from .._compiler.passes.dead_code import remove_dead_code
from . import edges
from .arrays import Arrays
from .blocks import Array, Block
from .promises import promised_axes


def lower_grid(b: Builder, arrays: Arrays, params: dict[str, Any], log: Buffer | None = None) -> None:
    """Appends the loops to the builder. If the kernel prints to the `log`, its steps run in order."""
    grid = _Grid(b, arrays, params, log)
    step = [*_fresh_scalars(b, arrays, grid.axes, promised_axes(params)), *grid.tied_step()]
    proven, prints = grid.proven_axes(), any(log in s.writes for s in step)
    # Steps that share a block by atomics could not share a copy of it.
    may_promise = not any(block.ragged and not block.array.buffer.fixed for block in grid.blocks)
    parallel, in_order = list[ir.Axis](), list[ir.Axis]()
    for axis, size, is_proven, is_promised in zip(grid.axes, arrays.grid, proven, promised_axes(params), strict=True):
        is_free = is_proven or (is_promised and may_promise and not grid.visibly_depends(axis, step))
        if size != Index(1):
            (parallel if is_free and not prints else in_order).append((axis, size))
    for array in grid.outputs_with_gaps():
        array.clear(b)
    b.body += ir.in_loops(parallel, [*grid.clearing, *ir.in_loops(in_order, step)], independent=True)


def _fresh_scalars(b: Builder, arrays: Arrays, axes: Sequence[Expr], promised: list[bool]) -> ir.Body:
    """A TPU's cores share out the first parallel axis, and each may change its own copy of the prefetched scalars."""
    refs = [Ref.dense(array.buffer) for array in arrays.prefetched if not array.buffer.fixed]
    if not refs or not any(promised):
        return []
    originals = [b.copy(ref.read(), fixed=True).read() for ref in refs]
    with b.apart() as body:
        for ref, original in zip(refs, originals, strict=True):
            b.store([(ref, original)])
    return [ir.If(all_of(compare("eq", Index.of(axis), 0) for axis in axes[promised.index(True) + 1 :]), body)]


class _Grid:
    """One step, in terms of `axes`."""

    def __init__(self, b: Builder, arrays: Arrays, params: dict[str, Any], log: Buffer | None) -> None:
        self._b, self._arrays = b, arrays
        self._mapping = mapping = params["grid_mapping"]
        jaxpr = params["jaxpr"]
        uses = _compat.ref_uses(jaxpr.eqns)
        self._uses = [uses[v] for v in jaxpr.invars]
        self.axes = [expr.counter(min(size.most, 2**31)) for size in arrays.grid]
        self._changed = [array for array in (*arrays.inputs, *arrays.outputs) if not array.buffer.fixed]
        scalars = [Ref.dense(array.buffer) for array in arrays.prefetched]
        with b.apart() as self.clearing:
            scratch = [allocate(b, aval) for aval in mapping.scratch_avals]
        self._scratch = [ref.buffer for ref in scratch]
        outer, places = b.grid, axis_names(mapping).items()
        b.grid = {name: (Index.of(self.axes[k]).expr(), arrays.grid[k].expr()) for name, k in places}
        with b.apart() as self._index_maps:
            self.blocks = list(self._blocks(scalars))
        with b.apart() as body:
            lower_jaxpr(b, jaxpr, [*scalars, *(block.ref for block in self.blocks), *scratch])
        b.grid = outer
        self._results = [*(array.buffer for array in self._changed), *filter(None, [log])]
        stand_ins = [block.stand_in for block in self.blocks if block.stand_in]
        self._kernel = remove_dead_code(body, [*self._results, *self._scratch, *stand_ins])

    def _blocks(self, scalars: list[Ref]) -> Iterator[Block]:
        arrays, uses, first = self._arrays, self._uses, len(scalars)
        indices = [*(uniform(expr.convert(Index.of(axis).expr(), INT32)) for axis in self.axes), *scalars]
        pairs = zip([*arrays.inputs, *arrays.outputs][first:], self._mapping.block_mappings, strict=True)
        inputs: dict[Buffer, Block] = {}
        for k, (array, spec) in enumerate(pairs, first):
            reads, writes = uses[k]
            # An input block keeps its values while the output that it aliases is written.
            overwritten = uses[len(arrays.inputs) + arrays.aliases[k]].writes if k in arrays.aliases else []
            private = bool(reads and overwritten and not writes and reads[-1] >= overwritten[0])
            block = Block(self._b, array, spec, indices, private)
            twin = inputs.setdefault(array.buffer, block)
            if twin is not block and not twin.private and (twin.ragged or block.ragged):
                _share_or_part(twin, block)
            yield block

    def _free_of_scratch(self) -> int:
        return min((axes_without_carry(x, self._kernel, self.axes) for x in self._scratch), default=len(self.axes))

    def tied_step(self) -> ir.Body:
        # Scratch must stay whole if it might pass from a short step to a long one.
        ragged = {v for block in self.blocks for k in block.ragged for v in block.starts[k].variables}
        passed_on = [] if ragged <= set(self.axes[: self._free_of_scratch()]) else self._scratch
        step = None
        if any(block.ragged for block in self.blocks) and not any(block.private for block in self.blocks):
            step = edges.without_overhang(self._kernel, self.blocks, [*self._results, *passed_on])
        if step is None:
            lasting = [*self._results, *self._scratch, *self._kept_overhangs()]
            step = edges.on_copies(self._b, self._kernel, self.blocks, lasting)
        return [*self._index_maps, *step]

    def _kept_overhangs(self) -> Iterator[Buffer]:
        """The stand-ins of outputs that the kernel reads back. Each is filled once, along with the scratch."""
        read = {buffer for s in self._kernel for buffer in s.reads}
        for block in self.blocks[len(self.blocks) - len(self._arrays.outputs) :]:
            if block.ragged and block.stand_in in read and block.array not in self._arrays.inputs:
                block.keeps_overhang = True
                with self._b.apart() as filling:
                    block.fill(self._b)
                self.clearing += filling
                yield block.stand_in

    def outputs_with_gaps(self) -> Iterator[Array]:
        """Yield the fresh outputs that may be left unwritten in part, or be read before they are written."""
        arrays, grid = self._arrays, list(zip(self.axes, self._arrays.grid, strict=True))
        for block in self.blocks[len(self.blocks) - len(arrays.outputs) :]:
            if block.array not in arrays.inputs and not block.is_covered_by(self._kernel, grid):
                yield block.array

    def proven_axes(self) -> list[bool]:
        """Once the step has been tied to the arrays."""
        free = self._free_of_scratch()
        provable = all(array.buffer.fixed for array in self._arrays.prefetched)  # their accesses are not recorded
        is_apart = lambda axis: all(keep_apart(array.touched, axis) for array in self._changed)
        return [provable and k < free and is_apart(axis) for k, axis in enumerate(self.axes)]

    def visibly_depends(self, axis: Expr, step: ir.Body) -> bool:
        """Whether steps along it can be seen to share scratch, or a block that they write other than by atomics."""
        steps = Trips(self.axes)
        written = {store.buffer for s in ir.nested(step) for store in s.own_stores if not store.atomic}
        first = len(self._arrays.prefetched)
        writers = [block for k, block in enumerate(self.blocks, first) if self._uses[k][1]]
        blocks = [block for block in writers if block.array.buffer in written]
        shares_block = any(steps.share_block(axis, block.starts, block.sizes, self._index_maps) for block in blocks)
        return shares_block or any(steps.share_scratch(axis, buffer, self._kernel) for buffer in self._scratch)


def _share_or_part(aliased: Block, output: Block) -> None:
    """Two blocks of one array may have stand-ins only if they have the same one, or if the input's is a copy."""
    if (aliased.starts, aliased.sizes) == (output.starts, output.sizes):
        output.stand_in = aliased.stand_in
    else:
        aliased.private = True
        aliased.stand_in = aliased.stand_in or aliased.array.buffer.reshaped(aliased.sizes)


def axis_names(mapping: Any) -> dict[Any, int]:
    """Return the place in the grid of each axis, by its number and by its name. An axis of vmap has no number."""
    every, names = range(len(mapping.grid)), mapping.grid_names or ()
    own = [k for k in every if k not in mapping.vmapped_dims]
    return {**dict(enumerate(own)), **dict(zip(names, every if len(names) == len(every) else own, strict=False))}
