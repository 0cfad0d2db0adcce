"""Orders a Map's axes by its memory, and joins those that walk it as one, so that short ones fill the vectors."""

from .. import expr, ir
from ..expr import Index
from ..rewrite import Rewriter, is_pointwise, is_regular


def collapse_axes(body: list[ir.Statement]) -> None:
    for statement in ir.nested(body):
        if (
            isinstance(statement, ir.Map)
            and len(statement.axes) > 1
            and is_regular(statement)
            and is_pointwise([statement])
        ):
            strides = statement.stores[0].offset.terms
            statement.axes = [*sorted(statement.axes[:-1], key=lambda axis: -abs(strides[axis[0]])), statement.axes[-1]]
            while len(statement.axes) > 1 and _join_last_two(statement):
                pass


def _join_last_two(statement: ir.Map) -> bool:
    *rest, (outer, rows), (inner, length) = statement.axes
    nodes = list(expr.walk(ir.expressions(statement)))
    indices = [store.offset for store in statement.stores]
    indices += [x.data[1] if x.op == "load" else x.data for x in nodes if x.op in ("load", "index")]
    uses_directly = lambda x: x.op not in ("load", "index") and (outer in x.args or inner in x.args)
    if any(map(uses_directly, nodes)) or any(
        i.terms.get(outer, 0) != i.terms.get(inner, 0) * length.constant for i in indices
    ):
        return False
    size = rows.constant * length.constant
    joined = expr.var(bounds=(0, size - 1))
    rewriter = Rewriter({outer: Index(), inner: Index(0, {joined: 1})})
    statement.stores = list(map(rewriter.store, statement.stores))
    statement.axes = [*rest, (joined, Index(size))]
    return True
