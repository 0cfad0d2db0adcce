"""Implements pl.debug_print. The kernel appends values to a log, and a callback formats them once it has finished.

The log is an array of 64-bit words. Its header has two counts, which both include the header: the words that the kernel
wanted to write, and those that it kept because they fitted. Each entry then has the number of its debug_print, and a
word for each element that is printed.
"""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._compat import Aval
from .._compiler.ir import BOOL, INT64, Buffer, Index, apply, expr
from .._compiler.lowering import Builder, LazyArray, Ref, elementwise, uniform

WORDS = 1 << 20
# JAX may have no integers of 64 bits, so it sees each word of a log as two halves.
AVAL = Aval((2 * WORDS,), np.dtype(np.int32))
_WANTED, _KEPT = 0, 1  # the places of the header's counts
_HEADER_WORDS = 2


class Log:
    """A Log holds what one kernel prints. `clear` and `append` emit code, and `replay` runs after each call."""

    def __init__(self) -> None:
        # Each debug_print has its equation here, and the shape and dtype of each of its values.
        self._prints: list[tuple[Any, list[tuple[tuple[int, ...], np.dtype]]]] = []
        self.buffer = Buffer("log", INT64, (WORDS,))

    def _words(self, start: Index, shape: Sequence[int] = ()) -> Ref:
        return Ref(tuple(shape), self.buffer, lambda point: (start + expr.flatten(point, shape),))

    def clear(self, b: Builder) -> None:
        for count in (_WANTED, _KEPT):
            b.store([(self._words(Index(count)), uniform(expr.const(_HEADER_WORDS, INT64)))])

    def append(self, b: Builder, eqn: Any, *values: LazyArray) -> list[LazyArray]:
        """Lower a debug_print, as code that adds an entry to the log if there is room for it."""
        wanted = self._words(Index(_WANTED))
        place = b.index(wanted.read())
        end = (place + 1 + sum(value.size for value in values)).expr()
        b.store([(wanted, uniform(end))])
        with b.when(apply("le", end, expr.const(WORDS, INT64))):
            b.store([(self._words(Index(_KEPT)), uniform(end))])
            for value in [uniform(expr.const(len(self._prints), INT64)), *values]:
                bits = BOOL if value.dtype == BOOL else np.dtype(f"i{value.dtype.itemsize}")
                widen = lambda x, bits=bits: expr.convert(expr.bit_cast(x, bits), INT64)
                b.store([(self._words(place, value.shape), elementwise(widen, [value], INT64))])
                place += value.size
        self._prints.append((eqn, [(value.shape, value.dtype) for value in values]))
        return []

    def replay(self, halves: np.ndarray) -> None:
        """Print the entries of a log that the kernel has filled."""
        words = halves.view(np.int64)
        place = _HEADER_WORDS
        while place < words[_KEPT]:
            eqn, types = self._prints[words[place]]
            place += 1
            values = []
            for shape, dtype in types:
                size = int(np.prod(shape))
                bits = words[place : place + size].astype(f"i{dtype.itemsize}")
                values.append(bits.view(dtype).reshape(shape))
                place += size
            eqn.primitive.impl(*values, **eqn.params)
        if words[_WANTED] > words[_KEPT]:
            print(f"jaxsplice: a kernel printed over {WORDS:,} values, and the rest were dropped", file=sys.stderr)
