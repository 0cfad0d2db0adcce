"""Turns a pallas_call into loops: one for each axis of the grid, around the kernel's body.

An axis gets an independent loop if its steps are proven to keep apart, or if the user has promised that they do and
no conflict can be seen. Those loops go outside, and the others run in order inside them. A matrix product over the
grid (i, j, k), whose steps along k add to one block of the output, becomes:

    each i
      each j
        clear the scratch
        loop k
          the index maps, and then the kernel
"""

from collections.abc import Iterator, Sequence
from typing import Any

from .. import _compat
from .._compiler import ir
from .._compiler.analysis.conflicts import Trips
from .._compiler.analysis.independence import are_trips_disjoint
from .._compiler.analysis.liveness import count_axes_without_carry
from .._compiler.ir import INT32, Buffer, Expr, Index, all_of, compare, expr
from .._compiler.lowering import Builder, Ref, lower_jaxpr, uniform
from .._compiler.lowering.rules.refs import allocate
from .._compiler.passes.dead_code import remove_dead_code
from . import edges
from .arrays import Arrays
from .blocks import Array, Block
from .promises import promised_axes


def lower_grid(b: Builder, arrays: Arrays, params: dict[str, Any], log: Buffer | None = None) -> None:
    """Emit the loops of a call. If the kernel prints to the `log`, its steps run in order."""
    grid = _Grid(b, arrays, params, log)
    promised = promised_axes(params)
    step = [*_restore_scalars(b, arrays, grid.axes, promised), *grid.tied_step()]
    proven = grid.proven_axes()
    prints = any(log in s.writes for s in step)
    # Steps that share a block by atomics could not share a copy of it.
    may_promise = not any(block.ragged and not block.array.buffer.fixed for block in grid.blocks)
    parallel, in_order = list[ir.Axis](), list[ir.Axis]()
    for axis, size, is_proven, is_promised in zip(grid.axes, arrays.grid, proven, promised, strict=True):
        is_independent = is_proven or (is_promised and may_promise and not grid.visibly_depends(axis, step))
        if size == Index(1):
            continue
        if is_independent and not prints:
            parallel.append((axis, size))
        else:
            in_order.append((axis, size))
    for array in grid.outputs_with_gaps():
        array.clear(b)
    b.body += ir.in_loops(parallel, [*grid.clearing, *ir.in_loops(in_order, step)], independent=True)


def _restore_scalars(b: Builder, arrays: Arrays, axes: Sequence[Expr], promised: list[bool]) -> ir.Body:
    """Return statements that undo the kernel's writes to prefetched scalars, at each place on the first parallel axis.

    A TPU's cores share out that axis, and each may change its own copy of the prefetched scalars.
    """
    refs = [Ref.dense(array.buffer) for array in arrays.prefetched if not array.buffer.fixed]
    if not refs or not any(promised):
        return []
    originals = [b.copy(ref.read(), fixed=True).read() for ref in refs]
    with b.separate_body() as body:
        for ref, original in zip(refs, originals, strict=True):
            b.store([(ref, original)])
    later_axes = axes[promised.index(True) + 1 :]
    return [ir.If(all_of(compare("eq", Index.of(axis), 0) for axis in later_axes), body)]


class _Grid:
    """Lowers one step in terms of the variables `axes`, and finds out how the steps depend on each other.

    `blocks` has the inputs' blocks and then the outputs'. `clearing` prepares the scratch, and must come before each
    run of steps that are in order.
    """

    def __init__(self, b: Builder, arrays: Arrays, params: dict[str, Any], log: Buffer | None) -> None:
        self._b, self._arrays = b, arrays
        mapping, jaxpr = params["grid_mapping"], params["jaxpr"]
        uses = _compat.ref_uses(jaxpr.eqns)
        self._ref_uses = [uses[v] for v in jaxpr.invars]
        self.axes = [expr.counter(min(size.most, 2**31)) for size in arrays.grid]  # a program id is an int32
        self._written_arrays = [array for array in (*arrays.inputs, *arrays.outputs) if not array.buffer.fixed]
        scalars = [Ref.dense(array.buffer) for array in arrays.prefetched]
        with b.separate_body() as self.clearing:
            scratch = [allocate(b, aval) for aval in mapping.scratch_avals]
        self._scratch = [ref.buffer for ref in scratch]

        outer_grid = b.grid
        positions = axis_names(mapping)
        b.grid = {name: (Index.of(self.axes[k]).expr(), arrays.grid[k].expr()) for name, k in positions.items()}
        with b.separate_body() as self._index_maps:
            self.blocks = list(self._make_blocks(mapping.block_mappings, scalars))
        with b.separate_body() as body:
            lower_jaxpr(b, jaxpr, [*scalars, *(block.ref for block in self.blocks), *scratch])
        b.grid = outer_grid

        self._output_blocks = self.blocks[len(self.blocks) - len(arrays.outputs) :]
        self._results = [*(array.buffer for array in self._written_arrays), *filter(None, [log])]
        stand_ins = [block.stand_in for block in self.blocks if block.stand_in]
        self._kernel = remove_dead_code(body, [*self._results, *self._scratch, *stand_ins])

    def _make_blocks(self, mappings: Sequence[Any], scalars: list[Ref]) -> Iterator[Block]:
        indices = [*(uniform(expr.convert(Index.of(axis).expr(), INT32)) for axis in self.axes), *scalars]
        blocked = [*self._arrays.inputs, *self._arrays.outputs][len(scalars) :]
        first_blocks: dict[Buffer, Block] = {}
        for k, (array, mapping) in enumerate(zip(blocked, mappings, strict=True), len(scalars)):
            block = Block(self._b, array, mapping, indices, is_private=self._is_read_after_overwriting(k))
            twin = first_blocks.setdefault(array.buffer, block)
            if twin is not block and not twin.is_private and (twin.ragged or block.ragged):
                _reconcile_stand_ins(twin, block)
            yield block

    def _is_read_after_overwriting(self, k: int) -> bool:
        """Return whether the kernel only reads its ref `k`, and may do so after writing the output that it aliases.

        An input block must keep its values while that output is written.
        """
        if k not in self._arrays.aliases:
            return False
        reads, writes = self._ref_uses[k]
        overwrites = self._ref_uses[len(self._arrays.inputs) + self._arrays.aliases[k]].writes
        return bool(reads and overwrites and not writes and reads[-1] >= overwrites[0])

    def _num_axes_without_carry(self) -> int:
        """Return the number of leading axes along which no scratch carries a value from one step to the next."""
        return min(
            (count_axes_without_carry(x, self._kernel, self.axes) for x in self._scratch), default=len(self.axes)
        )

    def tied_step(self) -> ir.Body:
        """Return the statements of one step, with the stand-ins of its blocks tied to their arrays."""
        # Scratch must stay whole if it might pass from a short step to a long one.
        ragged_axes = {v for block in self.blocks for k in block.ragged for v in block.starts[k].variables}
        passed_on = [] if ragged_axes <= set(self.axes[: self._num_axes_without_carry()]) else self._scratch
        step = None
        if any(block.ragged for block in self.blocks) and not any(block.is_private for block in self.blocks):
            step = edges.without_overhang(self._kernel, self.blocks, [*self._results, *passed_on])
        if step is None:
            lasting = [*self._results, *self._scratch, *self._keep_overhangs()]
            step = edges.on_copies(self._b, self._kernel, self.blocks, lasting)
        return [*self._index_maps, *step]

    def _keep_overhangs(self) -> Iterator[Buffer]:
        """Make the ragged outputs that the kernel reads back keep their overhangs, and yield their stand-ins.

        Each stand-in is filled once, along with the scratch.
        """
        read = {buffer for s in self._kernel for buffer in s.reads}
        for block in self._output_blocks:
            if block.ragged and block.stand_in in read and block.array not in self._arrays.inputs:
                block.keeps_overhang = True
                with self._b.separate_body() as filling:
                    block.fill(self._b)
                self.clearing += filling
                yield block.stand_in

    def outputs_with_gaps(self) -> Iterator[Array]:
        """Yield the fresh outputs that may be left unwritten in part, or be read before they are written."""
        grid = list(zip(self.axes, self._arrays.grid, strict=True))
        for block in self._output_blocks:
            if block.array not in self._arrays.inputs and not block.is_covered_by(self._kernel, grid):
                yield block.array

    def proven_axes(self) -> list[bool]:
        """Return, for each axis, whether the steps along it are proven to be independent.

        Call this after `tied_step`, because only then do the arrays know all the points at which they are touched.
        """
        without_carry = self._num_axes_without_carry()
        provable = all(array.buffer.fixed for array in self._arrays.prefetched)  # their accesses are not recorded
        is_apart = lambda axis: all(are_trips_disjoint(array.touched, axis) for array in self._written_arrays)
        return [provable and k < without_carry and is_apart(axis) for k, axis in enumerate(self.axes)]

    def visibly_depends(self, axis: Expr, step: ir.Body) -> bool:
        """Return whether steps along an axis visibly share scratch, or a block that they write without atomics."""
        steps = Trips(self.axes)
        written = {store.buffer for s in ir.nested(step) for store in s.own_stores if not store.atomic}
        first = len(self._arrays.prefetched)
        writers = [block for k, block in enumerate(self.blocks, first) if self._ref_uses[k].writes]
        blocks = [block for block in writers if block.array.buffer in written]
        shares_block = any(steps.shares_block(axis, block.starts, block.sizes, self._index_maps) for block in blocks)
        return shares_block or any(steps.shares_scratch(axis, buffer, self._kernel) for buffer in self._scratch)


def _reconcile_stand_ins(aliased: Block, output: Block) -> None:
    """Give two blocks of one array the same stand-in if they coincide. Otherwise, make the input's a private copy."""
    if (aliased.starts, aliased.sizes) == (output.starts, output.sizes):
        output.stand_in = aliased.stand_in
    else:
        aliased.is_private = True
        aliased.stand_in = aliased.stand_in or aliased.array.buffer.reshaped(aliased.sizes)


def axis_names(mapping: Any) -> dict[Any, int]:
    """Return the place in the grid of each axis, by its number and by its name. An axis of vmap has no number."""
    all_axes = range(len(mapping.grid))
    user_axes = [k for k in all_axes if k not in mapping.vmapped_dims]
    names = mapping.grid_names or ()
    named_axes = all_axes if len(names) == len(all_axes) else user_axes
    return {**dict(enumerate(user_axes)), **dict(zip(names, named_axes, strict=False))}
