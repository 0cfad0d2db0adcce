"""Scalar expressions, and the integer arithmetic of indices. Equal expressions are one object."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

BOOL, INT64, FLOAT32 = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float32)
OPEN_SIZE = 2**62  # of a buffer whose length only the call knows
Bounds = tuple[int, int]


@dataclass(frozen=True, eq=False)
class Buffer:
    """Flat memory. A `fixed` one does not change after it is first filled."""

    name: str
    dtype: np.dtype
    size: int
    fixed: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    """`op` is "const", "var", "index", "load", "convert", "bit_cast", or a function in the C++ headers."""

    op: str
    dtype: np.dtype
    args: tuple[Expr, ...]
    data: Any  # a constant's bytes; an Index; or for a load, (Buffer, Index), with args ending in any mask
    bounds: Bounds | None  # of an integer, inclusive
    variables: frozenset[Expr]

    @property
    def value(self) -> Any:
        return np.frombuffer(self.data, self.dtype)[0]

    def free(self) -> frozenset[Expr]:
        return frozenset([self]) if self.op == "var" else self.variables


_known: weakref.WeakValueDictionary[Any, Expr] = weakref.WeakValueDictionary()


def _limits(dtype: np.dtype) -> Bounds | None:
    return (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)) if dtype.kind in "iu" else None


def _within(bounds: Bounds | None, dtype: np.dtype) -> bool:
    limits = _limits(dtype)
    return bounds is not None and limits is not None and limits[0] <= bounds[0] and bounds[1] <= limits[1]


def _make(op: str, dtype: np.dtype, args: tuple[Expr, ...], data: Any = None, bounds: Bounds | None = None) -> Expr:
    key = (op, dtype, args, data)
    if (found := _known.get(key)) is None:
        variables = frozenset().union(*(arg.free() for arg in args))
        found = _known[key] = Expr(
            op, dtype, args, data, bounds if _within(bounds, dtype) else _limits(dtype), variables
        )
    return found


def const(value: Any, dtype: Any) -> Expr:
    array = np.asarray(value).astype(dtype)
    bounds = (int(array), int(array)) if array.dtype.kind in "iu" else None
    return _make("const", array.dtype, (), array.tobytes(), bounds)


def var(dtype: np.dtype = INT64, bounds: Bounds | None = None) -> Expr:
    return Expr("var", dtype, (), None, bounds or _limits(dtype), frozenset())


def is_half(dtype: np.dtype) -> bool:
    return dtype.itemsize == 2 and dtype.kind not in "iu"


def convert(x: Expr, dtype: np.dtype) -> Expr:
    if x.dtype == dtype:
        return x
    if is_half(dtype) and x.dtype != FLOAT32 and x.dtype.itemsize >= 4:
        x = _make("round_to_odd", FLOAT32, (x,))  # so that it is rounded only once
    elif FLOAT32 not in (x.dtype, dtype) and (is_half(x.dtype) or is_half(dtype)):
        x = convert(x, FLOAT32)
    if x.op == "const" and (_within(x.bounds, dtype) or (dtype == FLOAT32 and x.dtype.itemsize <= 4)):
        return const(x.value, dtype)
    return _make("convert", dtype, (x,), None, (0, 1) if x.dtype == BOOL else x.bounds)


def with_arguments(x: Expr, args: tuple[Expr, ...]) -> Expr:
    """The same operation on arguments that take no values but those that its own do."""
    return _make(x.op, x.dtype, args, x.data, x.bounds)


def bit_cast(x: Expr, dtype: np.dtype) -> Expr:
    return x if x.dtype == dtype else _make("bit_cast", dtype, (x,))


def _exact_bounds(op: str, args: Sequence[Expr]) -> Bounds | None:
    """Of the result in unlimited integers."""
    if len(args) < 2 or args[-1].bounds is None or args[-2].bounds is None:
        return None
    (a, b), (c, d) = args[-2].bounds, args[-1].bounds
    products = (a * c, a * d, b * c, b * d)
    rules = {
        "add": (a + c, b + d),
        "sub": (a - d, b - c),
        "mul": (min(products), max(products)),
        "min": (min(a, c), min(b, d)),
        "max": (max(a, c), max(b, d)),
        "select": (min(a, c), max(b, d)),
    }
    if a >= 0 and c > 0:
        rules |= {"div": (a // d, b // c), "rem": (0, min(b, d - 1))}
    return rules.get(op)


def _decide(op: str, a: Expr, b: Expr) -> bool | None:
    if a.bounds is None or b.bounds is None:
        return None
    less, more = a.bounds[1] < b.bounds[0], a.bounds[0] > b.bounds[1]
    at_most, at_least = a.bounds[1] <= b.bounds[0], a.bounds[0] >= b.bounds[1]
    equal = at_most and at_least
    yes, no = {"lt": (less, at_least), "le": (at_most, more), "eq": (equal, less or more), "ne": (less or more, equal)}[
        op
    ]
    return True if yes else False if no else None


def apply(op: str, *args: Expr) -> Expr:
    """16-bit floats are computed in float32, and rounded after each operation."""
    dtype = args[-1].dtype
    if op == "select" and args[0].op == "const":
        return args[1 if args[0].value else 2]
    if is_half(dtype) and op != "nextafter":
        result = apply(op, *(convert(x, FLOAT32) if x.dtype == dtype else x for x in args))
        return result if result.dtype == BOOL else convert(result, dtype)
    if op in ("eq", "ne", "lt", "le"):
        answer = _decide(op, *args)
        return _make(op, BOOL, args) if answer is None else const(answer, BOOL)
    if dtype == BOOL and op == "bit_not" and args[0].op == "const":
        return const(not args[0].value, BOOL)
    if dtype == BOOL:
        op = {"add": "bit_or", "max": "bit_or", "mul": "bit_and", "min": "bit_and"}.get(op, op)
        for known, other in (args, args[::-1]) if op in ("bit_and", "bit_or") else ():
            if known.op == "const":
                return other if bool(known.value) == (op == "bit_and") else known
    bounds = _exact_bounds(op, args)
    if bounds is not None and bounds[0] == bounds[1] and _within(bounds, dtype):
        return const(bounds[0], dtype)
    return _make(op, dtype, args, None, bounds)


def unrounded_product(a: Expr, b: Expr) -> Expr:
    """Only for one side of a sum or a difference, which then is a fused multiply-add."""
    return _make("unrounded_mul", a.dtype, (a, b))


def term_of_sum(a: Expr, b: Expr) -> Expr:
    """A product inside a matrix product, which nothing else can see."""
    return unrounded_product(a, b) if a.dtype.kind == "f" else apply("mul", a, b)


def load(buffer: Buffer, offset: Index, mask: Expr | None = None) -> Expr:
    """Where `mask` is false, it touches no memory and gives zero."""
    return _make("load", buffer.dtype, (*offset.terms, *([mask] if mask else [])), (buffer, offset))


def mask_of(load: Expr) -> Expr | None:
    return load.args[-1] if len(load.args) > len(load.data[1].terms) else None


def walk(roots: Iterable[Expr]) -> Iterator[Expr]:
    """Each expression once, after its arguments."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, ready = stack.pop()
        if ready:
            yield node
        elif node not in seen:
            seen.add(node)
            stack += [(node, True), *((arg, False) for arg in reversed(node.args))]


class Index:
    """A constant plus multiples of integer expressions, in arithmetic that does not wrap."""

    __slots__ = ("constant", "terms")

    def __init__(self, constant: int = 0, terms: dict[Expr, int] | None = None) -> None:
        self.constant = int(constant)
        self.terms = {term: factor for term, factor in (terms or {}).items() if factor}

    @staticmethod
    def of(x: Expr) -> Index:
        if x.dtype == BOOL:
            x = convert(x, INT64)
        if x.op == "index":
            return Index(x.data.constant, x.data.terms)
        if x.bounds is not None and x.bounds[0] == x.bounds[1] and abs(x.bounds[0]) < 2**40:
            return Index(x.bounds[0])
        if x.op == "convert" and _within(x.args[0].bounds, x.dtype):
            return Index.of(x.args[0])
        if x.op in ("add", "sub", "mul") and _within(_exact_bounds(x.op, x.args), x.dtype) and _is_modest(x):
            a, b = map(Index.of, x.args)
            if x.op != "mul":
                return a + b * (1 if x.op == "add" else -1)
            if not (a.terms and b.terms):
                return a * b.constant if a.terms else b * a.constant
        if not _is_modest(x):  # far outside any array, and still so, but safe to multiply by a stride
            x = apply("min", x, const(2**40, x.dtype))
            x = apply("max", x, const(-(2**40) if x.dtype.kind == "i" else 0, x.dtype))
        return Index(0, {x: 1})

    def __add__(self, other: Index | int) -> Index:
        if not isinstance(other, Index):
            return Index(self.constant + other, self.terms)
        terms = dict(self.terms)
        for term, factor in other.terms.items():
            terms[term] = terms.get(term, 0) + factor
        return Index(self.constant + other.constant, terms)

    def __sub__(self, other: Index | int) -> Index:
        return self + other * -1

    def __mul__(self, factor: int) -> Index:
        return Index(self.constant * factor, {term: old * factor for term, old in self.terms.items()})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and (self.constant, self.terms) == (other.constant, other.terms)

    def __hash__(self) -> int:
        return hash((self.constant, frozenset(self.terms.items())))

    @property
    def bounds(self) -> Bounds:
        ends = [sorted(factor * end for end in term.bounds or ()) for term, factor in self.terms.items()]
        return self.constant + sum(low for low, _ in ends), self.constant + sum(high for _, high in ends)

    def is_inside(self, size: int) -> bool:
        return self.bounds[0] >= 0 and self.bounds[1] < size

    def expr(self) -> Expr:
        return (
            _make("index", INT64, tuple(self.terms), self, self.bounds) if self.terms else const(self.constant, INT64)
        )

    def divmod(self, size: int) -> tuple[Index, Index]:
        """Of an index that is not negative."""
        whole = Index(self.constant // size, {t: f // size for t, f in self.terms.items() if f % size == 0})
        rest = self - whole * size
        if rest.is_inside(size):
            return whole, rest
        kept = whole if rest.bounds[0] >= 0 else Index()
        quotient = kept + Index.of(apply("div", (self - kept * size).expr(), const(size, INT64)))
        # Written so that quotient * size + remainder is this index again.
        return quotient, self - quotient * size

    def clamp(self, low: int, high: int) -> Index:
        if low <= self.bounds[0] and self.bounds[1] <= high:
            return self
        return Index.of(apply("min", apply("max", self.expr(), const(low, INT64)), const(high, INT64)))

    def test_inside(self, size: int) -> Expr:
        return apply("bit_and", apply("le", const(0, INT64), self.expr()), apply("lt", self.expr(), const(size, INT64)))


def _is_modest(x: Expr) -> bool:
    return x.bounds is not None and max(map(abs, x.bounds)) <= 2**40


def flatten(indices: Sequence[Index], shape: Sequence[int]) -> Index:
    return sum((index * math.prod(shape[k + 1 :]) for k, index in enumerate(indices)), Index())


def unflatten(offset: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    indices = []
    for size in reversed(shape[1:]):
        offset, index = offset.divmod(size)
        indices.append(index)
    return (offset, *reversed(indices))[: len(shape)]
