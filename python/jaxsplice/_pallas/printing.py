"""pl.debug_print. The kernel appends values to a log, and a callback formats them when it has finished."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._compiler.ir import expr
from .._compiler.ir.algebra import apply
from .._compiler.ir.expr import INT64, Buffer, Index
from .._compiler.lowering.builder import Builder
from .._compiler.lowering.tile import Ref, Tile, elementwise, uniform

WORDS = 1 << 20


class Log:
    """Two words count those wanted and those kept. An entry is its print's number, then a word for each element."""

    def __init__(self, b: Builder) -> None:
        self._b = b
        self._prints: list[tuple[Any, list[tuple[tuple[int, ...], np.dtype]]]] = []
        self.buffer = Buffer("log", INT64, (WORDS,))

    def __bool__(self) -> bool:
        return bool(self._prints)

    def _words(self, start: Index, shape: Sequence[int] = ()) -> Ref:
        return Ref(tuple(shape), self.buffer, lambda point: (start + expr.flatten(point, shape),))

    def clear(self) -> None:
        for k in (0, 1):
            self._b.store([(self._words(Index(k)), uniform(expr.const(2, INT64)))])

    def append(self, eqn: Any, tiles: Sequence[Tile]) -> None:
        b, wanted = self._b, self._words(Index())
        place = b.index(wanted.tile())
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
