"""The arrays of a pallas_call, and the sizes that only the call knows."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .. import _compat
from .._codegen import expr
from .._codegen.builder import Builder
from .._codegen.expr import INT64, OPEN_SIZE, Buffer, Expr, Index, apply
from .._codegen.lower import check_dtype, unsupported
from .._codegen.tile import Ref
from .._module.records import MAX_RANK
from .blocks import Array


class Arrays:
    """An input that aliases an output is that output."""

    def __init__(self, b: Builder, avals: Sequence[Any], params: dict[str, Any], written: set[int]) -> None:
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
        self.prefetched = self.inputs[: mapping.num_index_operands]
        if any(item.rows for item in self.prefetched):
            raise unsupported(b, "a prefetched array whose size is symbolic")
        given = iter(self.bounds)
        is_known = lambda size: isinstance(size, int | np.integer) or jax.export.is_symbolic_dim(size)
        self.grid = [self._size(size) if is_known(size) else _count_in(next(given).buffer) for size in mapping.grid]

    def _size(self, size: Any) -> Expr:
        if not jax.export.is_symbolic_dim(size):
            return expr.const(size, INT64)
        return _count_in(self.symbols.setdefault(size, Buffer("size", np.dtype(np.int32), 1, fixed=True)))

    def _array(self, name: str, aval: Any, fixed: bool) -> Array:
        if _compat.is_static_shape(aval.shape):
            return Array(Buffer(name, aval.dtype, math.prod(aval.shape), fixed), tuple(map(int, aval.shape)))
        if not _compat.is_static_shape(aval.shape[1:]) or aval.dtype == bool:
            raise unsupported(self._b, f"an array of {aval}: only the first axis of a numeric array can be symbolic,")
        return Array(Buffer(name, aval.dtype, OPEN_SIZE, fixed), aval.shape, Index.of(self._size(aval.shape[0])))


def _count_in(scalar: Buffer) -> Expr:
    return apply("max", expr.convert(Ref.dense(scalar, ()).tile().scalar(), INT64), expr.const(0, INT64))
