"""Decides, once for each product, whether it is rounded or goes unrounded into a fused multiply-add.

This is `x * y + 1, x * x - abs(x * x)`. Before:

    map i < 100
      v = mul(in[i], in[i])
      out[i] <- add(mul(in[i], in1[i]), 1.0)
      out1[i] <- sub(v, abs(v))

After:

    map i < 100
      v = mul(in[i], in[i])
      out[i] <- add(unrounded_mul(in[i], in1[i]), 1.0)
      out1[i] <- sub(v, abs(v))

A product stays rounded if anything but a sum uses it. Here `abs` needs `v` rounded, and if `v` were fused into the
subtraction, the difference would not be zero. A lazy array is computed again wherever it is used, so such uses may be
in different statements, as with a `max` and the subtraction of that maximum. So a product is fused at all of its uses
or at none, and the C++ compiler fuses nothing by itself.

As in XLA, a product that two different sums use stays rounded too. Error-free transformations count on that: in
Veltkamp's splitting, `t = c * x; high = t - (t - x)`, fusing both differences would give `high == x`.
"""

import collections
import math
from collections.abc import Hashable

from .. import ir
from ..ir import UNROUNDED, Buffer, Expr, Rewriter, apply, expr


def contract_products(body: ir.Body) -> ir.Body:
    statements = list(ir.nested(body))
    numbers = _value_numbers(statements)
    fused = _products_to_fuse(statements, numbers)

    def replace(old: Expr, new: Expr) -> Expr:
        return apply(UNROUNDED, *new.args) if _is_product(new) and numbers[old] in fused else new

    return Rewriter({}, replace=replace).body(body) if fused else body


def _products_to_fuse(statements: list[ir.Statement], numbers: dict[Expr, int]) -> set[int]:
    """Return the value numbers of the products that can be fused at every use."""
    rounded: set[int] = set()
    rivals: dict[int, set[int]] = collections.defaultdict(set)  # the other sides of a sum, since only one can be fused
    first_user: dict[int, int] = {}
    for s in statements:
        if not (isinstance(s, ir.Reduce) and s.op == "add"):
            rounded.update(numbers[x] for x in s.roots if _is_product(x))
        for x in s.nodes:
            products = [numbers[arg] for arg in x.args if _is_product(arg)]
            for product in products:
                if first_user.setdefault(product, numbers[x]) != numbers[x]:
                    rounded.add(product)
            if x.op not in ("add", "sub") or any(arg.op == UNROUNDED for arg in x.args):
                rounded.update(products)
            elif len(products) == 2:
                rivals[products[0]].add(products[1])
                rivals[products[1]].add(products[0])
    fused: set[int] = set()
    for product in (number for x, number in numbers.items() if _is_product(x)):
        if product not in rounded and product not in rivals[product] and rivals[product].isdisjoint(fused):
            fused.add(product)
    return fused


def _is_product(x: Expr) -> bool:
    return x.op == "mul" and x.dtype.kind == "f"


def _value_numbers(statements: list[ir.Statement]) -> dict[Expr, int]:
    """Number the expressions, so that two that might compute the same value at some points have the same number."""
    writers = collections.Counter(store.buffer for s in statements for store in s.own_stores)
    # Two loads from a buffer can meet only if their constant offsets differ by a multiple of the buffer's period.
    periods: dict[Buffer, int] = collections.defaultdict(int)
    for access in (x.data for s in statements for x in s.nodes if x.op == "load"):
        periods[access.buffer] = math.gcd(periods[access.buffer], *access.offset.terms.values())
    by_key: dict[Hashable, int] = {}
    numbers: dict[Expr, int] = {}
    # A buffer that only stores a lazy array gives its loads the number of that array's expression.
    stored: dict[Buffer, int] = {}

    def number_of(x: Expr) -> int:
        key: Hashable
        if x.op == "load":
            buffer, offset = x.data.buffer, x.data.offset
            if periods[buffer] == 1 and buffer in stored:
                return stored[buffer]
            key = buffer, offset.constant % (periods[buffer] or expr.FAR)
        elif x.op in ("var", "index"):
            key = "any index"
        else:
            arguments = [numbers[arg] for arg in x.args]
            key = x.op, x.dtype, x.data, *(sorted(arguments) if x.op in ("add", "mul") else arguments)
        return by_key.setdefault(key, len(by_key))

    for s in statements:
        for x in s.nodes:
            if x not in numbers:
                numbers[x] = number_of(x)
        if isinstance(s, ir.Let):
            numbers[s.variable] = numbers[s.value]
        elif isinstance(s, ir.Map):
            for store in s.stores:
                if store.buffer.fixed and writers[store.buffer] == 1:
                    stored[store.buffer] = numbers[store.value]
    return numbers
