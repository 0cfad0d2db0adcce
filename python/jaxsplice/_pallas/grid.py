"""Lowers a pallas_call to the tile IR: the arrays, one step of the grid, and the loops around it."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from .. import _compat
from .._codegen import expr, ir, rules  # noqa: F401 (importing the rules registers them)
from .._codegen.builder import Builder
from .._codegen.expr import INT64, Buffer, Expr, Index, apply
from .._codegen.lower import check_dtype, lower_jaxpr, unsupported
from .._codegen.passes import cost
from .._codegen.passes.dead_code import remove_dead_code
from .._codegen.rules.indexing import all_of
from .._codegen.rules.refs import allocate
from .._codegen.source import OPEN_SIZE, Tasks
from .._codegen.tile import Ref, uniform
from .blocks import Array, Block
from .independence import axes_without_carry, is_independent
from .printing import Log

# Fewer operations than this take less time than waking a thread.
_THREADED_COST = 400_000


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
    mapping, jaxpr = params["grid_mapping"], params["jaxpr"]
    b = Builder()
    b.location = jaxpr.debug_info.func_src_info.rpartition(" at ")[2]
    if params["mesh"] is not None:
        raise unsupported(b, "a kernel over a mesh of cores")
    for aval in (*avals, *params["out_avals"], *mapping.scratch_avals):
        check_dtype(b, aval)
    log = Log(b)
    b.on_debug = log.append
    skipped, num_scalars = mapping.num_dynamic_grid_bounds, mapping.num_index_operands
    num_inputs = len(avals) - skipped
    uses = [_compat.uses_of(jaxpr, v) for v in jaxpr.invars]
    written = {k for k, (_, writes) in enumerate(uses) if writes}
    aliases = dict(params["input_output_aliases"])

    symbols: dict[Any, Buffer] = {}

    def symbolic(size: Any) -> Expr:
        buffer = symbols.setdefault(size, Buffer("size", np.dtype(np.int32), 1, fixed=True))
        return apply("max", expr.convert(Ref.dense(buffer, ()).tile().scalar(), INT64), expr.const(0, INT64))

    def array(name: str, aval: Any, fixed: bool) -> Array:
        if _compat.is_static_shape(aval.shape):
            return Array(Buffer(name, aval.dtype, math.prod(aval.shape), fixed), tuple(map(int, aval.shape)))
        if not _compat.is_static_shape(aval.shape[1:]) or aval.dtype == bool:
            raise unsupported(b, f"an array of {aval}: only the first axis of a numeric array can be symbolic,")
        return Array(Buffer(name, aval.dtype, OPEN_SIZE, fixed), aval.shape, Index.of(symbolic(aval.shape[0])))

    outputs = [array("out", aval, False) for aval in params["out_avals"]]
    bounds = [array("bound", aval, True) for aval in avals[:skipped]]
    inputs = [
        outputs[aliases[k]] if k in aliases else array("in", aval, k not in written)
        for k, aval in enumerate(avals[skipped:])
    ]
    given = iter(Ref.dense(item.buffer, ()).tile().scalar() for item in bounds)
    sizes = [
        expr.const(size, INT64)
        if isinstance(size, int | np.integer)
        else symbolic(size)
        if jax.export.is_symbolic_dim(size)
        else apply("max", expr.convert(next(given), INT64), expr.const(0, INT64))
        for size in mapping.grid
    ]
    axes = [expr.var(bounds=(0, max(min(size.bounds[1], 2**31) - 1, 0))) for size in sizes]  # type: ignore[index]
    b.grid = _names(mapping, axes, sizes)
    scratch = [allocate(b, aval) for aval in mapping.scratch_avals]
    prologue, b.body = b.body, []

    if any(item.rows for item in inputs[:num_scalars]):
        raise unsupported(b, "a prefetched array whose size is symbolic")
    scalars = [Ref.dense(item.buffer, item.shape) for item in inputs[:num_scalars]]
    indices = [*(uniform(expr.convert(axis, np.dtype(np.int32))) for axis in axes), *scalars]
    blocks = {}
    for k, (item, spec) in enumerate(
        zip([*inputs, *outputs][num_scalars:], mapping.block_mappings, strict=True), num_scalars
    ):
        reads, writes = uses[k]
        # An input block keeps its values while the output that it aliases is written.
        overwritten = uses[num_inputs + aliases[k]][1] if k in aliases else []
        private = bool(reads and overwritten and not writes and reads[-1] >= overwritten[0])
        blocks[k] = Block(b, item, spec, indices, private)

    def run_kernel(whole: bool) -> list[ir.Statement]:
        with contextlib.ExitStack() as stack:
            refs = [stack.enter_context(block.opened(whole, k in written)) for k, block in blocks.items()]
            lower_jaxpr(b, jaxpr, [*scalars, *refs, *scratch])
        return b.body

    # Only the steps at a ragged edge pay for copies, at the price of a second version of the kernel.
    is_whole, versions = all_of([block.is_whole() for block in blocks.values()]), []
    for whole, condition in [(True, is_whole), (False, apply("bit_not", is_whole))]:
        if is_whole.op != "const" or bool(is_whole.value) == whole:
            with b.inside(ir.If(condition)):
                versions.append(run_kernel(whole))
    step, b.body = b.body, prologue
    changed = [item for item in (*inputs, *outputs) if not item.buffer.fixed]
    remove_dead_code(step, [log.buffer, *(item.buffer for item in changed)])

    free = min((axes_without_carry(ref.buffer, body, axes) for ref in scratch for body in versions), default=len(axes))
    provable = all(item.buffer.fixed for item in inputs[:num_scalars])  # their accesses are not recorded
    proven = [provable and k < free and is_independent(axis, changed) for k, axis in enumerate(axes)]
    declared = _declared(mapping, semantics)
    # Steps that share a block by atomics could not share a copy of it.
    if any(blocks[k].may_overhang for k in written if k in blocks):
        declared = proven
    parallel = [not log and (proven[k] or declared[k]) for k in range(len(axes))]
    if log:
        log.clear()
    task, num_tasks, body = _loops(step, axes, sizes, parallel)
    steps = math.prod(int(size.value) if size.op == "const" else 100 for size in sizes)
    threaded = any(parallel) and cost.estimate(versions[0]) * steps > _THREADED_COST
    operands, results = ([item.buffer for item in side] for side in ([*bounds, *inputs], outputs))
    lasting = [ref.buffer for ref in scratch]
    return Kernel(
        operands, results, b.constants, symbols, log, Tasks(body, prologue, lasting, task, num_tasks, threaded)
    )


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


def _loops(
    step: list[ir.Statement], axes: list[Expr], sizes: list[Expr], parallel: list[bool]
) -> tuple[Expr, Expr, list[ir.Statement]]:
    """The parallel axes become one task number. Each task runs the others in order."""
    b, task = Builder(), expr.var(bounds=(0, 2**62))
    rest, count = task, expr.const(1, INT64)
    for axis, size, is_parallel in reversed(list(zip(axes, sizes, parallel, strict=True))):
        if is_parallel:
            b.body.append(ir.Let(axis, apply("rem", rest, size)))
            rest, count = apply("div", rest, size), apply("mul", count, size)
    with contextlib.ExitStack() as stack:
        for axis, size, is_parallel in zip(axes, sizes, parallel, strict=True):
            if not is_parallel:
                stack.enter_context(b.inside(ir.Loop(axis, size)))
        b.body += step
    return task, count, b.body
