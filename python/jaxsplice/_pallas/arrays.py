"""Gives the arrays of a pallas_call their memory, and finds the sizes that are known only when the call runs.

The operands of a call come in this order: the dynamic bounds of the grid, the prefetched scalars, and the inputs that
have blocks. After those, lowering.py adds the value of each symbolic size.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .. import _compat
from .._compiler.ir import FAR, Buffer, Index, expr
from .._compiler.lowering import Builder, LazyArray, Ref, Refusal, check_dtypes
from .._module.records import MAX_RANK
from .blocks import Array


def symbolic_sizes(avals: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    """Return the sizes of a call's arrays and grid whose values only an exported function's caller gives."""
    sizes = [size for aval in (*params["out_avals"], *avals) for size in aval.shape]
    sizes += params["grid_mapping"].grid
    return list(dict.fromkeys(filter(jax.export.is_symbolic_dim, sizes)))


def check_arrays(avals: Sequence[Any], params: dict[str, Any]) -> None:
    """Refuse a call whose arrays or blocks the compiler cannot take."""
    from jax.experimental import pallas as pl  # importing Pallas is slow

    mapping = params["grid_mapping"]
    check_dtypes(mapping.scratch_avals)
    for aval in (*avals, *params["out_avals"], *mapping.scratch_avals):
        if _compat.is_key(aval):
            raise Refusal(f"a kernel with a ref of {aval.dtype} (pass jax.random.key_data of the key)")
        if len(aval.shape) > MAX_RANK:
            raise ValueError(f"a Pallas kernel takes arrays of at most {MAX_RANK} dimensions; reshape {aval}")
        if not _compat.is_static_shape(aval.shape if aval.dtype == bool else aval.shape[1:]):
            raise Refusal(f"an array of {aval}: only the first axis of a numeric array can be symbolic")
    prefetched = avals[mapping.num_dynamic_grid_bounds :][: mapping.num_index_operands]
    if not all(_compat.is_static_shape(aval.shape) for aval in prefetched):
        raise Refusal("a prefetched array whose size is symbolic")
    for dimension in (x for block in mapping.block_mappings for x in block.block_shape):
        if not isinstance(dimension, pl.Blocked | pl.Squeezed | pl.Element | pl.BoundedSlice):
            raise Refusal(f"a block dimension of the kind {type(dimension).__name__}")
        if not _compat.is_static_shape([getattr(dimension, "block_size", 1)]):
            raise Refusal("a block whose size is symbolic")


class Arrays:
    """Gives each operand and result of a call its memory. An input that aliases an output is that output.

    An operand stays where it is if it is a Ref, or if it is in memory that never changes and the kernel only reads it.
    Any other is copied.

    The `inputs` begin with the `prefetched` scalars. `aliases` maps the index of an input to that of its output, and
    `grid` has the length of each axis of the grid.
    """

    def __init__(self, b: Builder, avals: Sequence[Any], operands: Sequence[Any], params: dict[str, Any]) -> None:
        mapping = params["grid_mapping"]
        symbols = params.get("symbols", ())
        num_arrays = len(operands) - len(symbols)
        self._symbols = {size: _load_size(x.whole) for size, x in zip(symbols, operands[num_arrays:], strict=True)}

        written = written_operands(params)
        given = [self._array(avals[k], _buffer_for(b, operands[k], is_written=k in written)) for k in range(num_arrays)]
        self.inputs = given[mapping.num_dynamic_grid_bounds :]
        self.prefetched = self.inputs[: mapping.num_index_operands]
        self.aliases = dict(params["input_output_aliases"])
        aliased = {output: self.inputs[k] for k, output in self.aliases.items()}
        self.outputs = [aliased.get(k) or self._array(aval) for k, aval in enumerate(params["out_avals"])]

        bounds = (_load_size(array.buffer) for array in given[: mapping.num_dynamic_grid_bounds])
        is_dynamic = lambda size: not (isinstance(size, int | np.integer) or jax.export.is_symbolic_dim(size))
        self.grid = [next(bounds) if is_dynamic(size) else self._size(size) for size in mapping.grid]

    def _size(self, size: Any) -> Index:
        return self._symbols[size] if jax.export.is_symbolic_dim(size) else Index(size)

    def _array(self, aval: Any, buffer: Buffer | None = None) -> Array:
        """Return an Array in this buffer, or in a new one."""
        if _compat.is_static_shape(aval.shape):
            shape = tuple(map(int, aval.shape))
            return Array(buffer or Buffer("out", aval.dtype, shape), shape)
        return Array(buffer or Buffer("out", aval.dtype, (FAR, *aval.shape[1:])), aval.shape, self._size(aval.shape[0]))


def written_operands(params: dict[str, Any]) -> set[int]:
    """Return the indices of the call's operands that the kernel may write, or that alias an output."""
    mapping, jaxpr = params["grid_mapping"], params["jaxpr"]
    refs = jaxpr.invars[: mapping.num_index_operands + mapping.num_inputs]
    written = _compat.written_refs(jaxpr.eqns)
    inputs = {*dict(params["input_output_aliases"]), *(k for k, v in enumerate(refs) if v in written)}
    return {mapping.num_dynamic_grid_bounds + k for k in inputs}


def _buffer_for(b: Builder, operand: LazyArray | Ref, *, is_written: bool) -> Buffer:
    if isinstance(operand, Ref):
        return operand.buffer
    if operand.whole and operand.whole.fixed and not is_written:
        return operand.whole
    copy = Buffer("in", operand.dtype, operand.shape, fixed=not is_written)
    b.store([(Ref.dense(copy), operand)])
    return copy


def _load_size(scalar: Buffer) -> Index:
    return Index.of(expr.load(scalar, (Index(),) * len(scalar.shape))).clamp(0, FAR)
