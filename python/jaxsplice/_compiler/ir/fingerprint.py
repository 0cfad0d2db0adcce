"""Gives a program a digest that covers all of it, apart from its source lines, and is the same in any process.

Buffers, variables and callees are compared by identity, so each stands for the number that it gets when it is first
met. Statements are read through their dataclass fields, so a new field is covered without a change here, and a value
of an unknown type is an error.
"""

import dataclasses
import enum
import functools
import hashlib
from typing import Any

import numpy as np

from .expr import Buffer, Expr, Index, walk
from .program import Program
from .statements import Call, leaves

_PLAIN = (str, int, bool, bytes, type(None))


def callees_of(program: Program) -> list[Any]:
    """Return each callee once, in the order of the first calls."""
    return list(dict.fromkeys(s.callee for s in leaves(program.body) if isinstance(s, Call)))


def fingerprint(program: Program) -> bytes:
    reader = _Reader(callees_of(program))
    described = reader.describe(program)
    return hashlib.sha256(repr((reader.definitions, described)).encode()).digest()


@functools.cache
def _dtype_name(dtype: np.dtype) -> str:
    return str(dtype)


@functools.cache
def _field_names(kind: type) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.name != "location"]


class _Reader:
    def __init__(self, callees: list[Any]) -> None:
        self.definitions: list[Any] = []  # of the buffers and the expressions
        self._numbers = {callee: k for k, callee in enumerate(callees)}
        self._callee_types = set(map(type, callees))

    def describe(self, x: Any) -> Any:
        """Return a value as nested lists of plain values."""
        kind: Any = type(x)
        if kind in _PLAIN:
            return x
        if kind is Expr or kind is Buffer or kind in self._callee_types:
            if x not in self._numbers:
                self._define(x)
            return "#", self._numbers[x]
        if kind is Index:
            return [x.constant, *((self.describe(term), factor) for term, factor in x.terms.items())]
        if isinstance(x, tuple | list):
            return list(map(self.describe, x))
        if isinstance(x, np.integer | np.bool_ | enum.Enum):
            return repr(x)
        return [kind.__name__, *(self.describe(getattr(x, name)) for name in _field_names(kind))]

    def _define(self, root: Expr | Buffer) -> None:
        if isinstance(root, Buffer):
            self._numbers[root] = number = len(self._numbers)
            contents = None if root.value is None else hashlib.sha256(root.value.tobytes()).digest()
            self.definitions.append((number, root.name, _dtype_name(root.dtype), root.shape, root.fixed, contents))
            return
        for x in walk([root], self._numbers):
            self._numbers[x] = number = len(self._numbers)
            arguments = [self._numbers[arg] for arg in x.args]
            data, lane = self.describe(x.data), self.describe(x.lane)
            self.definitions.append((number, x.op, _dtype_name(x.dtype), arguments, data, x.bounds, lane))
