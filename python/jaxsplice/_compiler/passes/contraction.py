"""Decides, once for each product, whether it is rounded or goes whole into a fused multiply-add.

A tile is computed again wherever it is used. If a product were rounded for a `max` but fused into the subtraction of
that maximum, the difference would not be zero. So a product is fused at all of its uses or at none, and the C++
compiler fuses nothing by itself.

As in XLA, a product that two different sums use is rounded. Error-free transformations count on that: in Veltkamp's
splitting, `t = c * x; high = t - (t - x)`, fusing both differences would give `high == x`.
"""

import collections
import math
from collections.abc import Hashable

from .. import ir
from ..ir import UNROUNDED, Buffer, Expr, Rewriter, apply, expr


def contract_products(body: ir.Body) -> ir.Body:
    statements = list(ir.nested(body))
    kinds = _kinds(statements)
    rounded: set[int] = set()
    rivals: dict[int, set[int]] = collections.defaultdict(set)  # only one side of a sum can be fused
    first_users: dict[int, int] = {}
    for statement in statements:
        roots = statement.roots
        is_sum = isinstance(statement, ir.Reduce) and statement.op == "add"
        rounded.update(kinds[x] for x in roots if _is_product(x) and not is_sum)
        for x in statement.nodes:
            products = [kinds[arg] for arg in x.args if _is_product(arg)]
            rounded.update(kind for kind in products if first_users.setdefault(kind, kinds[x]) != kinds[x])
            if x.op not in ("add", "sub") or any(arg.op == UNROUNDED for arg in x.args):
                rounded.update(products)
            elif len(products) == 2:
                rivals[products[0]].add(products[1])
                rivals[products[1]].add(products[0])
    fused: set[int] = set()
    for x, kind in kinds.items():
        if _is_product(x) and kind not in rounded and kind not in rivals[kind] and rivals[kind].isdisjoint(fused):
            fused.add(kind)

    def replace(old: Expr, new: Expr) -> Expr:
        return apply(UNROUNDED, *new.args) if _is_product(new) and kinds[old] in fused else new

    return Rewriter({}, replace=replace).body(body) if fused else body


def _is_product(x: Expr) -> bool:
    return x.op == "mul" and x.dtype.kind == "f"


def _kinds(statements: list[ir.Statement]) -> dict[Expr, int]:
    """Numbers the expressions, so that two that might compute the same value at some points have the same number."""
    nodes = [statement.nodes for statement in statements]
    writers = collections.Counter(store.buffer for statement in statements for store in statement.own_stores)
    # Two loads can meet only if their constant offsets differ by a multiple of this.
    periods: dict[Buffer, int] = collections.defaultdict(int)
    for access in (x.data for some in nodes for x in some if x.op == "load"):
        periods[access.buffer] = math.gcd(periods[access.buffer], *access.offset.terms.values())
    numbers: dict[Hashable, int] = {}
    kinds: dict[Expr, int] = {}
    held: dict[Buffer, int] = {}  # of a buffer that only keeps a tile

    def kind_of(x: Expr) -> int:
        key: Hashable
        if x.op == "load":
            buffer, offset = x.data.buffer, x.data.offset
            if periods[buffer] == 1 and buffer in held:
                return held[buffer]
            key = buffer, offset.constant % (periods[buffer] or expr.FAR)
        elif x.op in ("var", "index"):
            key = "any index"
        else:
            arguments = [kinds[arg] for arg in x.args]
            key = x.op, x.dtype, x.data, *(sorted(arguments) if x.op in ("add", "mul") else arguments)
        return numbers.setdefault(key, len(numbers))

    for statement, some in zip(statements, nodes, strict=True):
        for x in some:
            if x not in kinds:
                kinds[x] = kind_of(x)
        if isinstance(statement, ir.Let):
            kinds[statement.variable] = kinds[statement.value]
        elif isinstance(statement, ir.Map):
            held |= {s.buffer: kinds[s.value] for s in statement.stores if s.buffer.fixed and writers[s.buffer] == 1}
    return kinds
