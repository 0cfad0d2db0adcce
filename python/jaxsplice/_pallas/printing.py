"""pl.debug_print. The kernel appends values to a log, and a callback formats them when it has finished."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._compat import Aval
from .._compiler.ir import INT64, Buffer, Index, apply, expr
from .._compiler.lowering import Builder, LazyArray, Ref, elementwise, uniform

WORDS = 1 << 20
AVAL = Aval((2 * WORDS,), np.dtype(np.int32))  # of a log as JAX sees it, which may have no integers of 64 bits


class Log:
    """Two words count those wanted and those kept. An entry is its print's number, then a word for each element."""

    def __init__(self) -> None:
        self._prints: list[tuple[Any, list[tuple[tuple[int, ...], np.dtype]]]] = []
        self.buffer = Buffer("log", INT64, (WORDS,))

    def _words(self, start: Index, shape: Sequence[int] = ()) -> Ref:
        return Ref(tuple(shape), self.buffer, lambda point: (start + expr.flatten(point, shape),))

    def clear(self, b: Builder) -> None:
        for k in (0, 1):
            b.store([(self._words(Index(k)), uniform(expr.const(2, INT64)))])

    def append(self, b: Builder, eqn: Any, *tiles: LazyArray) -> list[LazyArray]:
        wanted = self._words(Index())
        place = b.index(wanted.read())
        end = (place + 1 + sum(tile.size for tile in tiles)).expr()
        b.store([(wanted, uniform(end))])
        with b.when(apply("le", end, expr.const(WORDS, INT64))):
            b.store([(self._words(Index(1)), uniform(end))])
            for tile in [uniform(expr.const(len(self._prints), INT64)), *tiles]:
                bits = expr.BOOL if tile.dtype == expr.BOOL else np.dtype(f"i{tile.dtype.itemsize}")
                widen = lambda x, bits=bits: expr.convert(expr.bit_cast(x, bits), INT64)
                b.store([(self._words(place, tile.shape), elementwise(widen, [tile], INT64))])
                place += tile.size
        self._prints.append((eqn, [(tile.shape, tile.dtype) for tile in tiles]))
        return []

    def replay(self, halves: np.ndarray) -> None:
        words, place = halves.view(np.int64), 2
        while place < words[1]:
            (eqn, types), place, values = self._prints[words[place]], place + 1, []
            for shape, dtype in types:
                size = int(np.prod(shape))
                values.append(words[place : place + size].astype(f"i{dtype.itemsize}").view(dtype).reshape(shape))
                place += size
            eqn.primitive.impl(*values, **eqn.params)
        if words[0] > words[1]:
            print(f"jaxsplice: a kernel printed over {WORDS:,} values, and the rest were dropped", file=sys.stderr)
