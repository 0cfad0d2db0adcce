"""Defines the values that statements are made of: buffers, expressions, and the integer arithmetic of indices.

Expressions are interned. Two that are built from the same parts are one object, so `is` compares them, and a common
subexpression is shared from the start. Only variables are new each time.

Every integer expression has bounds. An Index keeps a sum of multiples in a normal form, in which terms cancel. With
`j < 8`, dividing `i*8 + j` by 8 gives `i` and the remainder `j`, so most reshapes need no division and most accesses
need no check of their bounds.
"""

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

from .dtypes import (
    BOOL,
    FLOAT32,
    INT32,
    INT64,
    NARROW_FLOATS,
    Bounds,
    compute_dtype,
    fits_in,
    is_half,
    is_narrow,
    limits,
)
from .location import Location

# This index is outside any array, but safe to multiply by a stride. It also stands for a length that only the call
# knows.
FAR = 2**40
COMPARISONS = ("eq", "ne", "lt", "le")
# These functions exist for scalars only. The other operations that go lane by lane take one instruction for each.
SCALAR_MATH = {"bessel_i1e", "sinpi", "cospi", "nextafter"}
_LANE_BY_LANE = SCALAR_MATH | {"fma", "population_count", "clz", "mulhi"}
# These bounds mark a count as the length of a row of a sparse array. The estimates take it to be unknown, and not huge.
UNKNOWN_COUNT = (0, 2**31 - 2)
_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Buffer:
    """A dense array in row-major order. Buffers are compared by identity, and `name` is only a stem for printing.

    A `fixed` buffer holds a value, and is no ref: nothing changes it while that value is needed. Lowering may still
    update it in place afterwards, so a pass must look at its stores. A constant has a `value`.
    """

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    fixed: bool = False
    value: np.ndarray | None = None
    serial: int = field(default_factory=_serials.__next__, init=False)  # see `in_order`

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def has_dynamic_length(self) -> bool:
        """A buffer is open if only the call knows the length of its first dimension."""
        return self.shape[:1] == (FAR,)

    @functools.cached_property
    def bounds(self) -> Bounds | None:
        """These are the least and the greatest element of a constant of integers."""
        if self.value is None or self.dtype.kind not in "iu" or not self.size:
            return None
        return int(self.value.min()), int(self.value.max())

    def reshaped(self, shape: Sequence[int]) -> Buffer:
        """Return a new buffer like this one, with the given shape. It shares no memory, and has no `value`."""
        return Buffer(self.name, self.dtype, tuple(shape), self.fixed)


def sorted_buffers(buffers: Iterable[Buffer]) -> list[Buffer]:
    """Return the buffers in the order that they were made, so that generated code does not depend on a set's order."""
    return sorted(buffers, key=lambda buffer: buffer.serial)


@dataclass(frozen=True)
class Lanes:
    """The layout of a loop's vectors: a value for `count` lanes takes several registers of `width` lanes each.

    A mask takes `itemsize` bytes for each lane.
    """

    count: int
    width: int
    itemsize: int


@dataclass(init=False, repr=False, eq=False, slots=True, weakref_slot=True)
class Expr:
    """An operation on scalars or vectors. Make one with the functions of this file or of algebra.py, which intern it.

    `op` is the name of a function in the C++ headers, such as "add", or else one of these:

        op          args                            data
        "const"                                     the value's bytes
        "var"                                       the Lanes, if the variable numbers the lanes of a vector
        "index"     the terms                       an Index
        "load"      the terms, and then any mask    an Access
        "convert"   the value
        "bit_cast"  the value
        "across"    a vector                        the operation that folds the lanes into a scalar

    On a GPU, "across" folds over adjacent threads, and its data is the operation and the number of threads.
    """

    op: str
    dtype: np.dtype
    args: tuple[Expr, ...]
    data: Any
    bounds: Bounds | None  # None unless this is an integer
    variables: frozenset[Expr]  # the variables that it uses, at any depth
    reads: frozenset[Buffer]  # the buffers that it loads from, at any depth
    lane: Expr | None  # the variable that numbers the lanes, if this is a vector
    depth: int  # the length of its longest chain of arguments
    location: Location | None  # the first equation that computed it, which is no part of its identity

    def __init__(self, op: str, dtype: np.dtype, args: tuple[Expr, ...], data: Any, bounds: Bounds | None) -> None:
        self.op, self.dtype, self.args, self.data, self.bounds = op, dtype, args, data, bounds
        self.variables = frozenset([self] if op == "var" else ())
        self.reads = frozenset([data.buffer] if op == "load" else ())
        self.lane = None
        self.depth = 0
        self.location = None
        for arg in args:
            self.variables = _union(self.variables, arg.variables)
            self.reads = _union(self.reads, arg.reads)
            self.lane = self.lane or arg.lane
            self.depth = max(self.depth, arg.depth + 1)
        if op == "across":
            self.lane = None

    @property
    def value(self) -> Any:
        """A constant's value is a NumPy scalar. No other expression has one."""
        return np.frombuffer(self.data, self.dtype)[0]


def locate(root: Expr, location: Location | None) -> Expr:
    """Give the location to those operations of an expression that have none yet, and return the expression."""
    pending = [root] if location else []
    while pending:
        x = pending.pop()
        # An operation without variables or loads may be shared between programs, so it gets no location.
        if x.location is None and x.args and (x.variables or x.reads):
            x.location = location
            pending += x.args
    return root


def _union(a: frozenset[Any], b: frozenset[Any]) -> frozenset[Any]:
    """Return `a | b`, as one of the two sets if possible. Most expressions can share the sets of an argument."""
    if a is b or b <= a:
        return a
    return b if a <= b else a | b


_interned: weakref.WeakValueDictionary[Any, Expr] = weakref.WeakValueDictionary()


def node(op: str, dtype: np.dtype, args: tuple[Expr, ...], data: Any = None, bounds: Bounds | None = None) -> Expr:
    """Return the interned expression with these parts, without simplifying it as `apply` and `convert` do.

    Bounds that do not fit the dtype are replaced by its whole range, since the value may then wrap. The bounds are part
    of an expression's identity, because a caller may know bounds that hold only where it uses the value.
    """
    key = (op, dtype, args, data, bounds if fits_in(bounds, dtype) else limits(dtype))
    if (x := _interned.get(key)) is None:
        x = _interned[key] = Expr(*key)
    return x


def const(value: Any, dtype: Any) -> Expr:
    return _integer_constant(value, dtype) if type(value) is int else _constant(value, dtype)


def _constant(value: Any, dtype: Any) -> Expr:
    array = np.asarray(value).astype(dtype)
    bounds = (int(array), int(array)) if array.dtype.kind in "iu" else None
    return node("const", array.dtype, (), array.tobytes(), bounds)


_integer_constant = functools.lru_cache(1024)(_constant)
TRUE, FALSE = const(True, BOOL), const(False, BOOL)


def var(dtype: np.dtype = INT64, bounds: Bounds | None = None, lane: Expr | None = None) -> Expr:
    """Return a new variable. With `lane`, it holds a vector whose lanes that variable numbers."""
    variable = Expr("var", dtype, (), None, bounds or limits(dtype))
    variable.lane = lane
    return variable


def counter(count: int) -> Expr:
    """Return a new variable for an axis or a loop, which takes the values from 0 to `count - 1`."""
    return var(bounds=(0, max(count - 1, 0)))


def lane_counter(lanes: Lanes) -> Expr:
    """Return a new variable that numbers the lanes of a vector."""
    variable = Expr("var", INT32, (), lanes, (0, lanes.count - 1))
    variable.lane = variable
    return variable


def is_lane_by_lane(x: Expr) -> bool:
    """Return whether an operation has no version for vectors, because it is rare or has no instruction."""
    return x.op in _LANE_BY_LANE


def _may_exceed_float32(dtype: np.dtype) -> bool:
    """Return whether a value of this real dtype may have more significant bits than a float32 has."""
    return dtype.itemsize >= 4 and dtype != FLOAT32


def _round_to_odd(x: Expr) -> Expr:
    """Return a float32 that rounds to any shorter float just as `x` would, which avoids the error of rounding twice."""
    return node("round_to_odd", FLOAT32, (x,))


def _convert_complex_or_narrow(x: Expr, dtype: np.dtype) -> Expr:
    """Convert from or to a complex or a narrow type, using only the few conversions that passes/plain_types.py has."""
    if is_narrow(x.dtype):
        return convert(node("convert", compute_dtype(x.dtype), (x,)), dtype)
    if dtype.kind == "c":
        return const(x.value, dtype) if x.op == "const" else node("convert", dtype, (x,))
    if x.dtype.kind == "c":
        return convert(node("real", np.dtype(f"f{x.dtype.itemsize // 2}"), (x,)), dtype)
    if dtype in NARROW_FLOATS:
        single = _round_to_odd(x) if _may_exceed_float32(x.dtype) else convert(x, FLOAT32)
        return node("convert", dtype, (single,))
    wide = convert(x, INT32)
    if x.dtype.kind not in "iub":  # A float saturates, whereas an integer wraps.
        wide = convert(_clamp(wide, ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max), INT32)
    return node("convert", dtype, (wide,))


def convert(x: Expr, dtype: np.dtype) -> Expr:
    """Return the value in another dtype. Constants are folded, and integer conversions that change nothing cancel."""
    if x.dtype == dtype:
        return x
    if "c" in (x.dtype.kind, dtype.kind) or is_narrow(x.dtype) or is_narrow(dtype):
        return _convert_complex_or_narrow(x, dtype)
    if x.op == "const" and (x.dtype == BOOL or fits_in(x.bounds, dtype) or (x.bounds and dtype in ("f4", "f8"))):
        return const(x.value, dtype)
    if x.op == "const" and dtype == FLOAT32 and is_half(x.dtype):
        return const(x.value, dtype)
    if x.dtype == INT64 and dtype.kind not in "iu" and fits_in(x.bounds, INT32):
        x = convert(x, INT32)  # A vector holds twice as many of these.
    # A 16-bit float is converted only from or to a float32.
    if is_half(dtype) and _may_exceed_float32(x.dtype):
        x = _round_to_odd(x)
    elif FLOAT32 not in (x.dtype, dtype) and (is_half(x.dtype) or is_half(dtype)):
        x = convert(x, FLOAT32)
    if x.op == "index" and dtype in (INT32, INT64) and fits_in(x.bounds, dtype):
        return node("index", dtype, x.args, x.data, x.bounds)
    if x.op == "convert" and dtype.kind in "iu" and fits_in(x.args[0].bounds, x.dtype):
        return convert(x.args[0], dtype)
    return node("convert", dtype, (x,), None, (0, 1) if x.dtype == BOOL else x.bounds)


def bit_cast(x: Expr, dtype: np.dtype) -> Expr:
    if x.op == "const":
        return const(np.frombuffer(x.data, dtype)[0], dtype)
    return x if x.dtype == dtype else node("bit_cast", dtype, (x,))


class Access(NamedTuple):
    """One element of a buffer. `point` has an Index for each dimension."""

    buffer: Buffer
    point: Point

    @property
    def offset(self) -> Index:
        """The offset is counted in elements, from the start of the buffer."""
        return flatten(self.point, self.buffer.shape)

    @property
    def terms(self) -> tuple[Expr, ...]:
        return tuple(dict.fromkeys(term for index in self.point for term in index.terms))

    def stride(self, variable: Expr | None) -> int | None:
        """Return by how many elements the access moves when the variable grows by one, or None if that is irregular."""
        terms = self.offset.terms
        if any(term is not variable and variable in term.variables for term in terms):
            return None
        return terms.get(variable, 0) if variable else 0

    @property
    def is_spread(self) -> bool:
        """An access is spread if it is a vector's, and the elements of the lanes are not side by side in memory."""
        return any(x.lane and (x.lane is not x or factor != 1) for x, factor in self.offset.terms.items())

    @property
    def is_inside(self) -> bool:
        """This says whether the element is sure to be inside the buffer, even without the checks that come first."""
        return not self.buffer.has_dynamic_length and all(map(Index.is_inside, self.point, self.buffer.shape))


def across(op: str, x: Expr) -> Expr:
    """Return the scalar that results from folding the lanes of a vector with `op`.

    A scalar stands for equal lanes. It is allowed only with "bit_or" and "bit_and", which leave such lanes as they are.
    """
    if x.lane is None:
        assert op in ("bit_or", "bit_and")
        return x
    return node("across", x.dtype, (x,), op)


def load(buffer: Buffer, point: Point = (), mask: Expr | None = None, bounds: Bounds | None = None) -> Expr:
    """Return an element of a buffer. Where `mask` is false, the load touches no memory and gives zero.

    `bounds` must hold for every element of the buffer.
    """
    access = Access(buffer, point)
    if mask is FALSE:
        return const(0, buffer.dtype)
    if mask is not None and mask is not TRUE:
        return node("load", buffer.dtype, (*access.terms, mask), access)
    if buffer.value is not None and not access.terms and access.is_inside:
        return const(buffer.value[tuple(index.constant for index in point)], buffer.dtype)
    return node("load", buffer.dtype, access.terms, access, buffer.bounds or bounds)


def mask_of(load: Expr) -> Expr | None:
    return load.args[-1] if load.args and load.args[-1].dtype == BOOL else None


def walk(roots: Iterable[Expr], known: Container[Expr] = ()) -> Iterator[Expr]:
    """Yield each expression under the roots once, after its arguments. Skip, and do not enter, those in `known`."""
    seen: set[Expr] = set()
    # Each entry has an expression, and those of its arguments that are still to be visited.
    stack: list[tuple[Expr | None, Iterator[Expr]]] = [(None, iter(roots))]
    while stack:
        for x in stack[-1][1]:
            if x not in seen and x not in known:
                seen.add(x)
                if x.args:
                    stack.append((x, iter(x.args)))
                    break
                yield x
        else:
            if (finished := stack.pop()[0]) is not None:
                yield finished


class Index:
    """A constant plus multiples of integer expressions, in arithmetic that does not wrap.

    `terms` maps each expression to its factor, which is never zero. So `i*8 + j + 1` is `Index(1, {i: 8, j: 1})`.
    """

    __slots__ = ("_hash", "constant", "terms")

    def __init__(self, constant: int = 0, terms: dict[Expr, int] | None = None) -> None:
        self.constant = int(constant)
        self.terms = {term: factor for term, factor in terms.items() if factor} if terms else {}
        self._hash: int | None = None

    @staticmethod
    def of(x: Expr) -> Index:
        """Return an integer or a bool as an Index. A value that may be beyond FAR is clamped, so that nothing wraps."""
        if x.dtype == BOOL:
            x = convert(x, INT32)
        if x.op == "index":
            return Index(x.data.constant, x.data.terms)
        assert x.bounds is not None
        if x.bounds[0] == x.bounds[1] and is_modest(x):
            return Index(x.bounds[0])
        if x.op == "convert" and fits_in(x.args[0].bounds, x.dtype):
            return Index.of(x.args[0])
        if is_modest(x):
            return Index(0, {x: 1})
        return Index.of(_clamp(x, -FAR if x.dtype.kind == "i" else 0, FAR))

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
            least, most = term.bounds if factor > 0 else term.bounds[::-1]  # type: ignore[index, misc]
            low, high = low + factor * least, high + factor * most
        return low, high

    @property
    def most(self) -> int:
        return self.bounds[1]

    @property
    def variables(self) -> frozenset[Expr]:
        return frozenset().union(*(term.variables for term in self.terms))

    def where(self, is_kept: Callable[[Expr], Any]) -> Index:
        """Return the sum of the terms for which `is_kept` holds, without the constant."""
        return Index(0, {term: factor for term, factor in self.terms.items() if is_kept(term)})

    def is_inside(self, size: int) -> bool:
        """Return whether the index is sure to be at least 0 and less than `size`."""
        low, high = self.bounds
        return low >= 0 and high < size

    def expr(self) -> Expr:
        """Return the index as an int64 expression."""
        low, high = self.bounds
        if low == high:
            return const(low, INT64)
        if self.constant == 0 and list(self.terms.values()) == [1]:
            return convert(next(iter(self.terms)), INT64)
        return node("index", INT64, tuple(self.terms), self, (low, high))

    def _split(self, size: int) -> tuple[Index, Index]:
        """Return `whole` and `rest`, with `self == whole * size + rest`. `whole` has the terms that divide exactly."""
        multiples = {term: factor // size for term, factor in self.terms.items() if factor % size == 0}
        whole = Index(self.constant // size, multiples)
        return whole, self - whole * size

    def divmod(self, size: int) -> tuple[Index, Index]:
        """Return the quotient and the remainder of the index, which must not be negative.

        The remainder is written in terms of the quotient, so any division cancels in `quotient * size + remainder`.
        """
        quotient = self._quotient(size)
        return quotient, self - quotient * size

    def _quotient(self, size: int) -> Index:
        whole, rest = self._split(size)
        if rest.is_inside(size):
            return whole
        if rest.bounds[0] < 0:  # "div" rounds towards zero, so it must not be given a negative part.
            whole, rest = Index(), self
        # A part that stays below a divisor of the size can never carry. With j < 4, (i*4 + j) // 8 is i // 2.
        for divisor in sorted({math.gcd(factor, size) for factor in rest.terms.values()} - {1, size}, reverse=True):
            high_part, low_part = rest._split(divisor)
            if low_part.is_inside(divisor):
                return whole + high_part._quotient(size // divisor)
        dtype = INT32 if fits_in(rest.bounds, INT32) and size < 2**31 else INT64
        bounds = (max(rest.bounds[0], 0) // size, rest.bounds[1] // size)
        return whole + Index.of(node("div", dtype, (convert(rest.expr(), dtype), const(size, dtype)), None, bounds))

    def clamp(self, low: int, high: int) -> Index:
        return Index.of(_clamp(self.expr(), low, high))


Point = tuple[Index, ...]


def _clamp(x: Expr, low: int, high: int) -> Expr:
    """Return an integer limited to `low` and `high`, inclusive. The result may have another integer dtype than `x`."""
    assert x.bounds is not None
    least, most = (min(max(end, low), high) for end in x.bounds)
    if least == most:
        return const(least, INT64)
    if x.dtype == INT64 and fits_in(x.bounds, INT32):
        x = convert(x, INT32)
    elif x.op == "convert" and x.args[0].dtype == np.uint32 and x.dtype == INT64 and low == 0 and high < 2**31:
        return convert(_clamp(x.args[0], low, high), INT32)  # A vector holds twice as many of these.
    assert x.bounds is not None
    if x.bounds[0] < low:
        x = node("max", x.dtype, (x, const(low, x.dtype)), None, (low, x.bounds[1]))
    if x.bounds is not None and x.bounds[1] > high:
        x = node("min", x.dtype, (x, const(high, x.dtype)), None, (least, high))
    return x


def is_modest(x: Expr) -> bool:
    """Return whether an expression is an integer between -FAR and FAR, and so can be a term of an Index."""
    return x.bounds is not None and x.bounds[0] >= -FAR and x.bounds[1] <= FAR


def flatten(indices: Sequence[Index], shape: Sequence[int]) -> Index:
    """Return the row-major offset of a point in an array of this shape."""
    constant, terms = 0, dict[Expr, int]()
    for index, size in zip(indices, shape, strict=True):
        constant = constant * size + index.constant
        for term in terms:
            terms[term] *= size
        for term, factor in index.terms.items():
            terms[term] = terms.get(term, 0) + factor
    return Index(constant, terms)


def unflatten(offset: Index, shape: Sequence[int]) -> Point:
    """Return the point at a row-major offset in an array of this shape."""
    indices = []
    for size in reversed(shape[1:]):
        offset, index = offset.divmod(size)
        indices.append(index)
    return (offset, *reversed(indices)) if shape else ()
