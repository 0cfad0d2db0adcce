"""Wraps expressions so that they have Python's operators, and a formula can be written as in mathematics.

With `a = Term(x)`, `(2 * a + 1).x` is the Expr `add(mul(2.0, x), 1.0)`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import expr
from .algebra import apply
from .expr import Expr


def _operator(op: str, swapped: bool = False) -> Callable[[Term, Term | float], Term]:
    def method(self: Term, other: Term | float) -> Term:
        return call(op, other, self) if swapped else call(op, self, other)

    return method


@dataclass(frozen=True)
class Term:
    """Wraps the expression `x`. `==` compares the wrappers, so use `equals` and `differs` to build a comparison.

    `>>` is a logical shift, even of a signed integer.
    """

    x: Expr

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swapped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swapped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swapped=True)
    __lt__, __gt__ = _operator("lt"), _operator("lt", swapped=True)
    __le__, __ge__ = _operator("le"), _operator("le", swapped=True)
    __and__, __or__, __xor__ = _operator("bit_and"), _operator("bit_or"), _operator("bit_xor")
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right_logical")
    equals, differs = _operator("eq"), _operator("ne")

    def __neg__(self) -> Term:
        return call("neg", self)

    def __abs__(self) -> Term:
        return call("abs", self)

    def __invert__(self) -> Term:
        return call("bit_not", self)

    def to(self, dtype: Any) -> Term:
        return Term(expr.convert(self.x, np.dtype(dtype)))

    def bits_as(self, dtype: Any) -> Term:
        return Term(expr.bit_cast(self.x, np.dtype(dtype)))

    def like(self, number: float) -> Term:
        """Return a constant with this term's dtype."""
        return Term(expr.const(number, self.x.dtype))


def call(op: str, *args: Term | float) -> Term:
    """Apply an operation to terms. A Python number takes the dtype of the last Term among the arguments."""
    last = next(arg for arg in reversed(args) if isinstance(arg, Term))
    return Term(apply(op, *(arg.x if isinstance(arg, Term) else last.like(arg).x for arg in args)))


def where(condition: Term, chosen: Term | float, other: Term | float) -> Term:
    return call("select", condition, chosen, other)
