"""Writes the code of a counting sort, with which a pass inspects indices before a loop."""

from collections.abc import Callable

from .. import ir
from ..ir import INT32, Buffer, Expr, Index, apply, expr

# Such a function gives the key of the item with this number, and any condition without which the item is left out.
KeyOf = Callable[[Index], tuple[Index, Expr | None]]


def element(buffer: Buffer, index: Index, below: int) -> Index:
    """Return an element of a buffer of one dimension, all of whose elements are from 0 to `below - 1`."""
    return Index.of(expr.load(buffer, (index,), bounds=(0, below - 1)))


def tabulate(code: ir.Body, name: str, size: int, value_at: Callable[[Index], Index]) -> Buffer:
    """Append code that fills a new buffer of integers, and return the buffer."""
    buffer, (axes, point) = Buffer(name, INT32, (size,)), ir.new_axes([size])
    code.append(ir.Map(axes, [ir.Store(buffer, point, expr.convert(value_at(*point).expr(), INT32))]))
    return buffer


def count_keys(code: ir.Body, items: int, keys: int, key_of: KeyOf) -> Buffer:
    """Append code that counts the items with each key, and return the buffer of the counts."""
    counts = tabulate(code, "counts", keys, lambda _: Index())
    code.append(_for_each_item(items, keys, key_of, lambda _, key: [_increment(counts, key)]))
    return counts


def starts_of(code: ir.Body, keys: int, count_of: Callable[[Index], Index]) -> Buffer:
    """Append code that sums the counts before each key, and return the buffer of the sums. Its last is the total."""
    starts, key = tabulate(code, "starts", keys + 1, lambda _: Index()), expr.counter(keys)
    total = apply("add", expr.load(starts, (Index.of(key),)), expr.convert(count_of(Index.of(key)).expr(), INT32))
    code.append(ir.Loop(key, Index(keys), [ir.assign(starts, total, (Index.of(key) + 1,))]))
    return starts


def place_items(code: ir.Body, items: int, starts: Buffer, key_of: KeyOf) -> tuple[Buffer, Buffer]:
    """Append code that sorts the items stably. Return the item at each position, and each item's position.

    Both have 0 in place of the items that are left out.
    """
    keys = starts.size - 1
    order, positions = (tabulate(code, name, items, lambda _: Index()) for name in ("order", "positions"))
    free = tabulate(code, "free", keys, lambda key: element(starts, key, items + 1))

    def place(number: Index, key: Index) -> ir.Body:
        position = element(free, key, items)
        return [
            ir.assign(order, expr.convert(number.expr(), INT32), (position,)),
            ir.assign(positions, expr.convert(position.expr(), INT32), (number,)),
            _increment(free, key),
        ]

    code.append(_for_each_item(items, keys, key_of, place))
    return order, positions


def _for_each_item(items: int, keys: int, key_of: KeyOf, make_body: Callable[[Index, Index], ir.Body]) -> ir.Loop:
    number, variable = expr.counter(items), expr.counter(keys)
    key, is_kept = key_of(Index.of(number))
    body = [ir.Let(variable, key.expr()), *make_body(Index.of(number), Index.of(variable))]
    return ir.Loop(number, Index(items), [ir.If(is_kept, body)] if is_kept else body)


def _increment(buffer: Buffer, index: Index) -> ir.Statement:
    return ir.assign(buffer, apply("add", expr.load(buffer, (index,)), expr.const(1, INT32)), (index,))
