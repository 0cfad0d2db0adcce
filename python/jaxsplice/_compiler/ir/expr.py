"""Scalar expressions, and the integer arithmetic of indices. Equal expressions are one object."""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from .location import Location

BOOL, INT32, INT64, FLOAT32 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.int64), np.dtype(np.float32)
FAR = 2**40  # outside any array, but safe to multiply by a stride. It also stands for a length that only the call knows
NARROW_INTEGERS = frozenset(np.dtype(getattr(ml_dtypes, name)) for name in ("int2", "uint2", "int4", "uint4"))
_FLOAT8S = "e3m4 e4m3 e4m3b11fnuz e4m3fn e4m3fnuz e5m2 e5m2fnuz"
NARROW_FLOATS = frozenset(np.dtype(name) for name in ("float4_e2m1fn", *(f"float8_{x}" for x in _FLOAT8S.split())))
_PLAIN = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex64 complex128"
DTYPES = frozenset([*map(np.dtype, _PLAIN.split()), *NARROW_INTEGERS, *NARROW_FLOATS])
COMPARISONS = ("eq", "ne", "lt", "le")
Bounds = tuple[int, int]
_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Buffer:
    """A dense array. A `fixed` one does not change once it has been filled, and a constant has a `value`."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    fixed: bool = False
    value: np.ndarray | None = None
    serial: int = field(default_factory=_serials.__next__, init=False)  # puts a set of buffers in a lasting order

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_open(self) -> bool:
        return self.shape[:1] == (FAR,)

    def reshaped(self, shape: Sequence[int]) -> Buffer:
        return Buffer(self.name, self.dtype, tuple(shape), self.fixed)


def in_order(buffers: Iterable[Buffer]) -> list[Buffer]:
    return sorted(buffers, key=lambda buffer: buffer.serial)


@dataclass(frozen=True)
class Lanes:
    """A value for `count` lanes takes several registers of `width` lanes. A mask has `itemsize` bytes a lane."""

    count: int
    width: int
    itemsize: int


class Expr:
    """`op` is "const", "var", "index", "load", "convert", "bit_cast", "across", or a function in the C++ headers.

    `data` is a constant's bytes, an Index, a load's Access, an operation to fold with, or a variable's Lanes. On a GPU,
    "across" folds over adjacent threads, and its data is the operation and their number.
    `bounds` are those of an integer, inclusive. `lane` is the variable that numbers the lanes, if this is a vector.
    `location` is that of the first equation that computed it, and is no part of its identity.
    """

    __slots__ = "__weakref__ args bounds data depth dtype lane location op reads variables".split()  # noqa: SIM905

    def __init__(self, op: str, dtype: np.dtype, args: tuple[Expr, ...], data: Any, bounds: Bounds | None) -> None:
        self.op, self.dtype, self.args, self.data, self.bounds = op, dtype, args, data, bounds
        self.variables: frozenset[Expr] = frozenset([self] if op == "var" else ())
        self.reads: frozenset[Buffer] = frozenset([data.buffer] if op == "load" else ())
        self.lane: Expr | None = None
        self.depth: int = 0
        self.location: Location | None = None
        for arg in args:
            self.variables, self.reads = _union(self.variables, arg.variables), _union(self.reads, arg.reads)
            self.lane, self.depth = self.lane or arg.lane, max(self.depth, arg.depth + 1)
        if op == "across":
            self.lane = None

    @property
    def value(self) -> Any:
        return np.frombuffer(self.data, self.dtype)[0]


def locate(root: Expr, location: Location | None) -> Expr:
    """Give the location to those operations of an expression that have none yet, and return the expression."""
    pending = [root] if location else []
    while pending:
        x = pending.pop()
        if x.location is None and x.args and (x.variables or x.reads):  # any other may be shared between programs
            x.location = location
            pending += x.args
    return root


def _union(a: frozenset[Any], b: frozenset[Any]) -> frozenset[Any]:
    """Shares a set where it can, because most nodes have those of an argument."""
    if a is b or b <= a:
        return a
    return b if a <= b else a | b


_known: weakref.WeakValueDictionary[Any, Expr] = weakref.WeakValueDictionary()


@functools.cache
def limits(dtype: np.dtype) -> Bounds | None:
    return (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)) if dtype.kind in "iu" else None


def within(bounds: Bounds | None, dtype: np.dtype) -> bool:
    ends = limits(dtype)
    return bounds is not None and ends is not None and ends[0] <= bounds[0] and bounds[1] <= ends[1]


def node(op: str, dtype: np.dtype, args: tuple[Expr, ...], data: Any = None, bounds: Bounds | None = None) -> Expr:
    """Return the expression just as it is given. `apply` and `convert` also simplify.

    The bounds are part of its identity, because a caller may know bounds that hold only where it uses the value.
    """
    key = (op, dtype, args, data, bounds if within(bounds, dtype) else limits(dtype))
    if (found := _known.get(key)) is None:
        found = _known[key] = Expr(*key)
    return found


def const(value: Any, dtype: Any) -> Expr:
    array = np.asarray(value).astype(dtype)
    bounds = (int(array), int(array)) if array.dtype.kind in "iu" else None
    return node("const", array.dtype, (), array.tobytes(), bounds)


TRUE, FALSE = const(True, BOOL), const(False, BOOL)


def var(dtype: np.dtype = INT64, bounds: Bounds | None = None, lane: Expr | None = None) -> Expr:
    variable = Expr("var", dtype, (), None, bounds or limits(dtype))
    variable.lane = lane
    return variable


def counter(count: int) -> Expr:
    return var(bounds=(0, max(count - 1, 0)))


def lane_counter(lanes: Lanes) -> Expr:
    variable = Expr("var", INT32, (), lanes, (0, lanes.count - 1))
    variable.lane = variable
    return variable


def is_half(dtype: np.dtype) -> bool:
    return dtype.itemsize == 2 and dtype.kind not in "iu"


def is_narrow(dtype: np.dtype) -> bool:
    return dtype.itemsize == 1 and dtype.kind not in "iub"


def computed_in(dtype: np.dtype) -> np.dtype:
    """The type that its arithmetic is done in. Each result is then rounded."""
    if dtype.itemsize > 2 or dtype.kind in "iub":
        return dtype
    return INT32 if dtype in NARROW_INTEGERS else FLOAT32


def _convert_unusual(x: Expr, dtype: np.dtype) -> Expr:
    """From or to a complex or a narrow type, in the few steps that passes/plain_types.py knows."""
    if is_narrow(x.dtype):
        return convert(node("convert", computed_in(x.dtype), (x,)), dtype)
    if dtype.kind == "c":
        return const(x.value, dtype) if x.op == "const" else node("convert", dtype, (x,))
    if x.dtype.kind == "c":
        return convert(node("real", np.dtype(f"f{x.dtype.itemsize // 2}"), (x,)), dtype)
    if dtype in NARROW_FLOATS:
        is_rounded_twice = x.dtype.itemsize >= 4 and x.dtype != FLOAT32
        return node(
            "convert", dtype, (node("round_to_odd", FLOAT32, (x,)) if is_rounded_twice else convert(x, FLOAT32),)
        )
    wide = convert(x, INT32)
    if x.dtype.kind not in "iub":  # a float saturates
        wide = convert(_clamp(wide, ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max), INT32)
    return node("convert", dtype, (wide,))


def convert(x: Expr, dtype: np.dtype) -> Expr:
    if x.dtype == dtype:
        return x
    if "c" in (x.dtype.kind, dtype.kind) or is_narrow(x.dtype) or is_narrow(dtype):
        return _convert_unusual(x, dtype)
    if x.op == "const" and (x.dtype == BOOL or within(x.bounds, dtype) or (x.bounds and dtype in ("f4", "f8"))):
        return const(x.value, dtype)
    if x.op == "const" and dtype == FLOAT32 and is_half(x.dtype):
        return const(x.value, dtype)
    if x.dtype == INT64 and dtype.kind not in "iu" and within(x.bounds, INT32):
        x = convert(x, INT32)  # a vector holds twice as many of these
    if is_half(dtype) and x.dtype != FLOAT32 and x.dtype.itemsize >= 4:
        x = node("round_to_odd", FLOAT32, (x,))  # so that it is rounded only once
    elif FLOAT32 not in (x.dtype, dtype) and (is_half(x.dtype) or is_half(dtype)):
        x = convert(x, FLOAT32)
    if x.op == "index" and dtype in (INT32, INT64) and within(x.bounds, dtype):
        return node("index", dtype, x.args, x.data, x.bounds)
    if x.op == "convert" and dtype.kind in "iu" and within(x.args[0].bounds, x.dtype):
        return convert(x.args[0], dtype)
    return node("convert", dtype, (x,), None, (0, 1) if x.dtype == BOOL else x.bounds)


def bit_cast(x: Expr, dtype: np.dtype) -> Expr:
    if x.op == "const":
        return const(np.frombuffer(x.data, dtype)[0], dtype)
    return x if x.dtype == dtype else node("bit_cast", dtype, (x,))


class Access(NamedTuple):
    buffer: Buffer
    point: Point

    @property
    def offset(self) -> Index:
        return flatten(self.point, self.buffer.shape)

    @property
    def terms(self) -> tuple[Expr, ...]:
        return tuple(dict.fromkeys(term for index in self.point for term in index.terms))

    def stride(self, variable: Expr | None) -> int | None:
        """Return how many elements it moves when the variable grows by one, or None if that follows no pattern."""
        terms = self.offset.terms
        if any(term is not variable and variable in term.variables for term in terms):
            return None
        return terms.get(variable, 0) if variable else 0

    @property
    def is_spread(self) -> bool:
        """Whether it is a vector's, and the elements of the lanes are not side by side."""
        return any(x.lane and (x.lane is not x or factor != 1) for x, factor in self.offset.terms.items())

    @property
    def is_inside(self) -> bool:
        """Whether that is certain, even without the checks that come before it."""
        return not self.buffer.is_open and all(map(Index.is_inside, self.point, self.buffer.shape))


def across(op: str, x: Expr) -> Expr:
    """Folds the lanes of a vector into a scalar."""
    if x.lane is None:
        assert op in ("bit_or", "bit_and")
        return x
    return node("across", x.dtype, (x,), op)


def load(buffer: Buffer, point: Point = (), mask: Expr | None = None, bounds: Bounds | None = None) -> Expr:
    """Where `mask` is false, it touches no memory and gives zero. `bounds` are those of all that the buffer holds."""
    access = Access(buffer, point)
    if mask is FALSE:
        return const(0, buffer.dtype)
    if mask is not None and mask is not TRUE:
        return node("load", buffer.dtype, (*access.terms, mask), access)
    if buffer.value is not None and not access.terms and access.is_inside:
        return const(buffer.value[tuple(index.constant for index in point)], buffer.dtype)
    return node("load", buffer.dtype, access.terms, access, bounds)


def mask_of(load: Expr) -> Expr | None:
    return load.args[-1] if load.args and load.args[-1].dtype == BOOL else None


def walk(roots: Iterable[Expr], known: Container[Expr] = ()) -> Iterator[Expr]:
    """Each expression once, after its arguments. It does not enter those that are `known`."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        x, is_ready = stack.pop()
        if is_ready:
            yield x
        elif x not in seen and x not in known:
            seen.add(x)
            stack.append((x, True))
            stack += [(arg, False) for arg in reversed(x.args)]


class Index:
    """A constant plus multiples of integer expressions, in arithmetic that does not wrap."""

    __slots__ = ("_hash", "constant", "terms")

    def __init__(self, constant: int = 0, terms: dict[Expr, int] | None = None) -> None:
        self.constant = int(constant)
        self.terms = {term: factor for term, factor in terms.items() if factor} if terms else {}
        self._hash: int | None = None

    @staticmethod
    def of(x: Expr) -> Index:
        if x.dtype == BOOL:
            x = convert(x, INT32)
        if x.op == "index":
            return Index(x.data.constant, x.data.terms)
        assert x.bounds is not None
        if x.bounds[0] == x.bounds[1] and is_modest(x):
            return Index(x.bounds[0])
        if x.op == "convert" and within(x.args[0].bounds, x.dtype):
            return Index.of(x.args[0])
        return Index(0, {x: 1}) if is_modest(x) else Index.of(_clamp(x, -FAR if x.dtype.kind == "i" else 0, FAR))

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
        return isinstance(other, Index) and self.constant == other.constant and self.terms == other.terms

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((self.constant, frozenset(self.terms.items())))
        return self._hash

    @property
    def bounds(self) -> Bounds:
        low = high = self.constant
        for term, factor in self.terms.items():
            ends = [factor * end for end in term.bounds or ()]
            low, high = low + min(ends), high + max(ends)
        return low, high

    @property
    def most(self) -> int:
        return self.bounds[1]

    @property
    def variables(self) -> frozenset[Expr]:
        return frozenset().union(*(term.variables for term in self.terms))

    def where(self, is_kept: Callable[[Expr], Any]) -> Index:
        """Some of its terms, without the constant."""
        return Index(0, {term: factor for term, factor in self.terms.items() if is_kept(term)})

    def is_inside(self, size: int) -> bool:
        low, high = self.bounds
        return low >= 0 and high < size

    def expr(self) -> Expr:
        low, high = self.bounds
        if low == high:
            return const(low, INT64)
        if self.constant == 0 and list(self.terms.values()) == [1]:
            return convert(next(iter(self.terms)), INT64)
        return node("index", INT64, tuple(self.terms), self, (low, high))

    def _split(self, size: int) -> tuple[Index, Index]:
        """What is plainly a multiple of `size`, divided by it, and the rest."""
        whole = Index(self.constant // size, {t: f // size for t, f in self.terms.items() if f % size == 0})
        return whole, self - whole * size

    def divmod(self, size: int) -> tuple[Index, Index]:
        """Of an index that is not negative. In `quotient * size + remainder`, any division cancels."""
        quotient = self._quotient(size)
        return quotient, self - quotient * size

    def _quotient(self, size: int) -> Index:
        whole, rest = self._split(size)
        if rest.is_inside(size):
            return whole
        if rest.bounds[0] < 0:
            whole, rest = Index(), self
        for step in sorted({math.gcd(factor, size) for factor in rest.terms.values()} - {1, size}, reverse=True):
            steps, small = rest._split(step)
            if small.is_inside(step):  # which can never carry
                return whole + steps._quotient(size // step)
        dtype = INT32 if within(rest.bounds, INT32) and size < 2**31 else INT64
        bounds = (max(rest.bounds[0], 0) // size, rest.bounds[1] // size)
        return whole + Index.of(node("div", dtype, (convert(rest.expr(), dtype), const(size, dtype)), None, bounds))

    def clamp(self, low: int, high: int) -> Index:
        return Index.of(_clamp(self.expr(), low, high))


Point = tuple[Index, ...]


def _clamp(x: Expr, low: int, high: int) -> Expr:
    assert x.bounds is not None
    least, most = (min(max(end, low), high) for end in x.bounds)
    if least == most:
        return const(least, INT64)
    if x.dtype == INT64 and within(x.bounds, INT32):
        x = convert(x, INT32)
    assert x.bounds is not None
    if x.bounds[0] < low:
        x = node("max", x.dtype, (x, const(low, x.dtype)), None, (low, x.bounds[1]))
    if x.bounds is not None and x.bounds[1] > high:
        x = node("min", x.dtype, (x, const(high, x.dtype)), None, (least, high))
    return x


def is_modest(x: Expr) -> bool:
    return x.bounds is not None and x.bounds[0] >= -FAR and x.bounds[1] <= FAR


def flatten(indices: Sequence[Index], shape: Sequence[int]) -> Index:
    offset = Index()
    for index, size in zip(indices, shape, strict=True):
        offset = offset * size + index
    return offset


def unflatten(offset: Index, shape: Sequence[int]) -> Point:
    indices = []
    for size in reversed(shape[1:]):
        offset, index = offset.divmod(size)
        indices.append(index)
    return (offset, *reversed(indices))[: len(shape)]
