"""Computes a derivative by calls of its kernel: chooses the method, and lays the arrays out as abi.h says."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import _call, _compat
from .._call.signature import Core, Shape, core_shape
from .derivative_code import SUFFIX, DerivativeCode, Found, Method, Request, mask
from .op import KernelOp
from .overload import GRID

Group = dict[int, Any]  # arrays, by the index of their operand or result

# Up to this many inputs, a vjp takes one lane of forward mode for each. Beyond, a tape is faster. An elementwise
# function keeps its lanes for longer, because it is vectorised, and lanes that do not meet cost nothing.
_MAX_LANES, _MAX_ELEMENTWISE_LANES = 8, 16
# A sum over a long batch is cut into at least this many parts, for the threads. A part has at least this many rows
# where it can, so that its own cotangent costs little.
_MIN_PARTS, _MIN_ROWS = 32, 64
# What a standalone library's workspace has for a tape, unless told otherwise: so many entries, and more for each value.
_TAPE_ENTRIES, _TAPE_ENTRIES_EACH = 4096, 16

# Dimensions that no user's signature can name.
_ROWS, _WORKSPACE = "#rows", "#workspace"


@dataclass(frozen=True)
class Derivative:
    function: KernelOp
    code: DerivativeCode
    point: Sequence[Any]
    slots: Sequence[Group]
    platform: str

    def jvp(self) -> list[Any]:
        signature = self.function.signature
        request = Request(self._dtype, Method.FORWARD, 1, (), tuple(map(tuple, self.slots)))
        found = self._find(request)
        arrays, cores = self._inputs(found)
        results = self._launch(request, found, arrays, cores, signature.results)
        return [results[i] for i in self.code.results]

    def vjp(self, cotangents: Group, wanted: Mapping[int, tuple[int, ...]], batch: Shape) -> list[Any]:
        """`wanted` has the batch axes to sum over, for each operand of the open slot."""
        signature = self.function.signature
        method, lanes = self._choose(wanted)
        request = Request(self._dtype, method, lanes, tuple(cotangents), (*map(tuple, self.slots), tuple(wanted)))
        found = self._find(request)
        arrays, cores = self._inputs(found)
        for i, (core, dtype) in enumerate(zip(signature.results, self.function.result_dtypes, strict=True)):
            arrays.append(cotangents[i] if i in cotangents else jnp.zeros(self._shape(core), dtype))
            cores.append(core)
        outputs = {
            i: signature.operands[i] if i in wanted else (0,) * len(signature.operands[i]) for i in found.slots[-1]
        }
        if method == Method.SWEEPS:
            results = dict(zip(outputs, self._launch(request, found, arrays, cores, [*outputs.values()]), strict=True))
        else:
            results = self._by_tape(request, found, arrays, cores, outputs, wanted, batch)
        return [results[i].sum([len(batch) + axis for axis in axes], keepdims=True) for i, axes in wanted.items()]

    @property
    def _dtype(self) -> np.dtype:
        return self.function.result_dtypes[self.code.results[0]]

    def _shape(self, core: Core) -> Shape:
        signature = self.function.signature
        sizes = dict(zip(signature.keywords, self.function.keyword_sizes, strict=True))
        for x, names in zip(self.point, signature.operands, strict=True):
            pairs = zip(names[::-1], jnp.shape(x)[::-1], strict=False)
            sizes.update((name, size) for name, size in pairs if isinstance(name, str))
        return core_shape(core, sizes)

    def _size(self, cores: Sequence[Core]) -> Any:
        return sum(math.prod(self._shape(core)) for core in cores)

    def _choose(self, wanted: Mapping[int, Any]) -> tuple[Method, int]:
        signature = self.function.signature
        inputs = self._size([signature.operands[i] for i in wanted])
        most = _MAX_LANES if any((*signature.operands, *signature.results)) else _MAX_ELEMENTWISE_LANES
        if not jax.export.is_symbolic_dim(inputs) and inputs <= most:
            return Method.SWEEPS, max(inputs, 1)
        return (Method.TAPE, 1) if self.platform == "cpu" else (Method.SWEEPS, _MAX_LANES)

    def _find(self, request: Request) -> Found:
        if self.platform == "cuda" and not self.function.runs_on_gpu:
            raise self.function.cpu_only()
        return self.code.find(request)

    def _inputs(self, found: Found) -> tuple[list[Any], list[Core]]:
        """The operands and the tangents. An operand stands in for a tangent that the kernel will ignore."""
        cores = self.function.signature.operands
        places = [(slot, i) for slot, present in zip(self.slots, found.slots, strict=False) for i in present]
        return [*self.point, *(slot.get(i, self.point[i]) for slot, i in places)], [
            *cores,
            *(cores[i] for _, i in places),
        ]

    def _by_tape(
        self,
        request: Request,
        found: Found,
        arrays: Sequence[Any],
        cores: Sequence[Core],
        outputs: Mapping[int, Core],
        wanted: Mapping[int, tuple[int, ...]],
        batch: Shape,
    ) -> Group:
        """One batch axis becomes the kernel's rows, so that a large operand that they share has few cotangents."""

        def launch(arrays: Sequence[Any], own_rows: Sequence[bool], summed: Sequence[bool]) -> Group:
            inputs = [(_ROWS if is_own else 1, *core) for core, is_own in zip(cores, own_rows, strict=True)]
            results = [(1 if is_one else _ROWS, *core) for core, is_one in zip(outputs.values(), summed, strict=True)]
            return dict(zip(outputs, self._launch(request, found, arrays, inputs, results), strict=True))

        rank = len(batch)
        arrays = [
            lax.expand_dims(x, range(rank + len(core) - jnp.ndim(x))) for x, core in zip(arrays, cores, strict=True)
        ]
        axis, runs = self._rows(arrays, wanted, batch)
        if not runs:
            single = [lax.expand_dims(x, [rank]) for x in arrays]
            results = launch(single, [False] * len(arrays), [True] * len(outputs))
            return {i: lax.squeeze(results[i], [rank]) for i in wanted}
        own_rows = [x.shape[axis] != 1 for x in arrays]
        summed = [i not in wanted or axis - rank in wanted[i] for i in outputs]
        pieces = [launch([_fold(x, axis, rank, *run) for x in arrays], own_rows, summed) for run in runs]
        return {i: jnp.concatenate([_unfold(piece[i], axis, rank) for piece in pieces], axis) for i in wanted}

    def _rows(
        self, arrays: Sequence[Any], wanted: Mapping[int, tuple[int, ...]], batch: Shape
    ) -> tuple[int, list[tuple[int, int, int]]]:
        """A batch axis, and any runs along it: each a start, a number of parts and the rows in a part."""
        if not all(_compat.is_static_shape(x.shape) for x in arrays):
            return 0, []
        is_whole = lambda axis: all(jax.typeof(x).sharding.spec[axis] is None for x in arrays)
        options = [
            (self._size([self.function.signature.operands[i]]), batch[axis], len(batch) + axis)
            for i, axes in wanted.items()
            for axis in axes
            if batch[axis] >= 4 and is_whole(len(batch) + axis)
        ]
        if not options:
            return 0, []
        size, length, axis = max(options)
        parts = max(min(length // 2, _MIN_PARTS), length // max(size, _MIN_ROWS))
        parts = 1 << parts.bit_length() - 1  # a power of two is likely to divide over devices
        rows, rest = divmod(length, parts)
        return axis, [(0, parts, rows), *([(parts * rows, rest, 1)] if rest else [])]

    def _launch(
        self, request: Request, found: Found, arrays: Sequence[Any], inputs: Sequence[Core], outputs: Sequence[Core]
    ) -> list[Any]:
        function, params = self.function, found.function.params
        sets = [mask(slot) for slot in request.slots]
        sets.insert(len(sets) if request.method == Method.FORWARD else -1, self.code.result_mask(request.results))
        active = np.array(sets, np.uint64)
        results = params[len(arrays) : len(params) - len(function.attributes) - 1]
        memory = self._memory(request, found)
        signature = _call.Signature(tuple(inputs), (*outputs, (_WORKSPACE,))[: len(results)])
        sizes = dict(zip(function.signature.keywords, function.keyword_sizes, strict=True))
        sizes[_WORKSPACE] = memory if self.platform == "cuda" else 0
        op = KernelOp(
            function.name + SUFFIX,
            signature,
            tuple(sizes[name] for name in signature.keywords),
            tuple(param.dtype for param in results),
            (),
            found.image,
            found.index,
            (*function.attributes, (active.dtype, active.shape, active.tobytes())),
            bool(found.function.flags & GRID),
            scratch_bytes=0 if jax.export.is_symbolic_dim(memory) else memory,
            why_serial=function.why_serial,
            states=function.states,
        )
        return list(_call.bind(op, *arrays)[: len(outputs)])

    def _memory(self, request: Request, found: Found) -> Any:
        """At least the bytes that one element's arrays take as the kernel's numbers, and a guess at those of a tape."""
        inner = request.dtype.itemsize
        for _ in request.slots[1:]:
            inner = 2 * inner + 8  # a value, a slope, and a flag with its padding
        number = 2 * inner + 24 if request.method == Method.TAPE else (found.lanes + 1) * inner + 8
        signature = self.function.signature
        shapes = [self._shape(core) for core in (*signature.operands, *signature.results) if core]
        shapes += [shape for _, shape, _ in self.function.attributes if shape]
        values = sum(map(math.prod, shapes))
        memory = 16 * (values * -(-number // 16) + len(shapes))
        if request.method == Method.TAPE:  # an entry and an adjoint, in blocks that double
            memory += (_TAPE_ENTRIES + _TAPE_ENTRIES_EACH * values) * 2 * (3 * inner + 16)
        return memory


def _fold(x: Any, axis: int, rank: int, start: int, parts: int, rows: int) -> Any:
    """A run along a batch axis, as parts along that axis and rows after the batch."""
    if x.shape[axis] == 1:
        return lax.expand_dims(x, [rank])
    run = lax.slice_in_dim(x, start, start + parts * rows, axis=axis)
    return jnp.moveaxis(run.reshape(*x.shape[:axis], parts, rows, *x.shape[axis + 1 :]), axis + 1, rank)


def _unfold(x: Any, axis: int, rank: int) -> Any:
    return lax.collapse(jnp.moveaxis(x, rank, axis + 1), axis, axis + 2)
