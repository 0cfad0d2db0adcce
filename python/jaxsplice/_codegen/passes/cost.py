"""A rough count of operations, to tell whether waking threads can pay, and which version of a kernel is faster."""

import math
from collections.abc import Callable

from .. import expr, ir
from ..expr import Expr, Index

THREADED = 400_000  # fewer operations than this take less time than waking a thread
_UNKNOWN_TRIPS = 100
_RARELY = 0.1
_LANES = 8
_LONG = dict.fromkeys(["erf", "exp", "exp2", "expm1", "log", "log1p", "logistic", "tanh"], 30) | {
    "div": 8,
    "rsqrt": 16,
    "sqrt": 12,
}


def estimate(body: list[ir.Statement]) -> float:
    """Operations on single elements, if every branch is taken."""
    return _total(body, _elements, lambda _: 1)


def instructions(body: list[ir.Statement]) -> float:
    """Operations on vectors, however empty they are."""
    return _total(body, _vectors, lambda branch: _RARELY if branch.is_rare or branch.condition.op == "eq" else 1)


def _total(body: list[ir.Statement], each: Callable[[ir.Statement], int], chance: Callable[[ir.If], float]) -> float:
    def of(statement: ir.Statement) -> float:
        match statement:
            case ir.Loop(_, count, inner):
                return sum(map(of, inner)) * (int(count.value) if count and count.op == "const" else _UNKNOWN_TRIPS)
            case ir.If(_, inner):
                return sum(map(of, inner)) * chance(statement)
        return each(statement)

    return sum(map(of, body))


def _elements(statement: ir.Statement) -> int:
    if isinstance(statement, ir.Matmul):
        return math.prod(statement.sizes)
    each = sum(1 for _ in expr.walk(ir.expressions(statement)))
    return each * math.prod(extent.bounds[1] for _, extent in ir.axes_of(statement))


def _vectors(statement: ir.Statement) -> int:
    if isinstance(statement, ir.Matmul):
        m, n, k = statement.sizes
        return 400 + (3 * m + 4) * k * 2 * math.ceil(n / (2 * _LANES))
    *outer, (lane, extent) = ir.axes_of(statement) or [(expr.var(), Index(1))]
    length, nodes = extent.bounds[1], list(expr.walk(ir.expressions(statement)))
    nodes = [x for x in nodes if x.op not in ("const", "var", "index") and (length == 1 or lane in x.variables)]
    accesses = [(x.data[1], expr.mask_of(x)) for x in nodes if x.op == "load"]
    accesses += [(store.offset, store.mask) for store in getattr(statement, "stores", ())]
    scattered = [(offset, mask) for offset, mask in accesses if not _is_adjacent(offset, lane)]
    is_scalar = any(mask for _, mask in scattered) or getattr(statement, "ordered", False)
    trips = length if is_scalar else length // _LANES + length % _LANES // 4 + length % 4
    row = trips * (sum(_LONG.get(x.op, 1) for x in nodes) + 1)
    # Elements that are far apart compete for the same few places in the cache.
    row += length * sum(16 if abs(offset.terms.get(lane, 0)) >= 512 else 4 for offset, _ in scattered)
    row += 10 * min(length, 4 * _LANES).bit_length() * isinstance(statement, ir.Reduce)
    return row * math.prod(extent.bounds[1] for _, extent in outer)


def _is_adjacent(offset: Index, lane: Expr) -> bool:
    return all(abs(factor) == 1 if term is lane else lane not in term.free() for term, factor in offset.terms.items())
