"""The arrays of a pallas_call, and the sizes that only the call knows."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .. import _compat
from .._compiler.ir import expr
from .._compiler.ir.expr import FAR, INT32, Buffer, Index
from .._compiler.lowering.builder import Builder
from .._compiler.lowering.jaxprs import check_dtype
from .._module.records import MAX_RANK
from .blocks import Array


class Arrays:
    """An input that aliases an output is that output. An operand that is only read stays in its home, if it has one."""

    def __init__(
        self,
        b: Builder,
        avals: Sequence[Any],
        params: dict[str, Any],
        written: set[int],
        homes: Sequence[Buffer | None] = (),
    ) -> None:
        mapping, self._b = params["grid_mapping"], b
        for aval in (*avals, *params["out_avals"], *mapping.scratch_avals):
            check_dtype(b, aval)
            if len(aval.shape) > MAX_RANK:
                raise ValueError(f"a Pallas kernel takes arrays of at most {MAX_RANK} dimensions; reshape {aval}")
        self.symbols: dict[Any, Buffer] = {}  # by symbolic size: a scalar with its value
        self.aliases = dict(params["input_output_aliases"])
        self.outputs = [self._array("out", aval, False) for aval in params["out_avals"]]
        self.bounds = [self._array("bound", aval, True) for aval in avals[: mapping.num_dynamic_grid_bounds]]
        self.inputs = [
            self.outputs[self.aliases[k]] if k in self.aliases else self._array("in", aval, k not in written)
            for k, aval in enumerate(avals[len(self.bounds) :])
        ]
        for array, home in zip([*self.bounds, *self.inputs], homes, strict=False):
            if home and array.buffer.fixed:
                array.buffer = home
        self.prefetched = self.inputs[: mapping.num_index_operands]
        if any(item.rows for item in self.prefetched):
            raise b.unsupported("a prefetched array whose size is symbolic")
        given = iter(self.bounds)
        is_known = lambda size: isinstance(size, int | np.integer) or jax.export.is_symbolic_dim(size)
        self.grid = [self._size(size) if is_known(size) else _count_in(next(given).buffer) for size in mapping.grid]

    def _size(self, size: Any) -> Index:
        if not jax.export.is_symbolic_dim(size):
            return Index(size)
        return _count_in(self.symbols.setdefault(size, Buffer("size", INT32, (), fixed=True)))

    def _array(self, name: str, aval: Any, fixed: bool) -> Array:
        if _compat.is_static_shape(aval.shape):
            return Array(Buffer(name, aval.dtype, shape := tuple(map(int, aval.shape)), fixed), shape)
        if not _compat.is_static_shape(aval.shape[1:]) or aval.dtype == bool:
            raise self._b.unsupported(f"an array of {aval}: only the first axis of a numeric array can be symbolic,")
        return Array(Buffer(name, aval.dtype, (FAR, *aval.shape[1:]), fixed), aval.shape, self._size(aval.shape[0]))


def _count_in(scalar: Buffer) -> Index:
    return Index.of(expr.load(scalar, (Index(),) * len(scalar.shape))).clamp(0, FAR)
