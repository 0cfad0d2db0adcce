"""Computes the indices and the values of a long scatter beforehand, so that only its stores run one by one.

This is `zeros(999).at[x.astype(int)].add(jnp.sin(x), mode="clip")`. Before:

    map i < 999
      out[i] <- 0.0
    map j < 500 in order
      v = min(max(int32(in[j]), 0), 998)
      out[v] <- add(out[v], sin(in[j]))

After:

    map i < 999
      out[i] <- 0.0
    map j < 500
      prepared[j] <- min(max(int32(in[j]), 0), 998)
      prepared1[j] <- sin(in[j])
    map k < 500 in order
      out[prepared[k]] <- add(out[prepared[k]], prepared1[k])

What is cheap stays in the scatter, and so does what varies along a window, since the scatter has vectors there.
"""

from .. import ir, tuning
from ..analysis.cost import instructions
from ..ir import UNROUNDED, Buffer, Expr, Index, Rewriter, expr
from ..ir.rewrite import with_new_axes


def prepare_scatters(body: ir.Body) -> ir.Body:
    return ir.transform_leaves(body, _prepared)


def row_axes(scatter: ir.Map) -> list[ir.Axis]:
    """Return the axes of a scatter that pick its indices. Its other axes are windows."""
    picking = {v for term in scatter.stores[0].targets[0].terms if term.op != "var" for v in term.variables}
    return [axis for axis in scatter.axes if axis[0] in picking]


def _prepared(s: ir.Statement) -> ir.Body:
    if not isinstance(s, ir.Map) or not s.ordered or len(s.stores) != 1 or ir.is_opaque(s):
        return [s]
    (store,) = s.stores
    rows = row_axes(s)
    windows = s.defines - {v for v, _ in rows}
    shape = tuple(extent.most for _, extent in rows)
    updates = ir.Map(rows, []).points
    if updates <= tuning.SHORT_AXIS or any(extent.terms for _, extent in rows):
        return [s]

    def can_move(x: Expr) -> bool:
        is_of_rows = not x.variables.isdisjoint(s.defines) and x.variables.isdisjoint(windows)
        return is_of_rows and store.buffer not in x.reads and x.op != UNROUNDED

    movable = set(filter(can_move, s.nodes))
    outermost = (y for x in expr.walk(s.roots, movable) for y in x.args if y in movable)
    parts = [
        x for x in dict.fromkeys([*outermost, *(x for x in s.roots if x in movable)]) if x.op not in ("var", "index")
    ]
    each = sum(instructions(x, tuning.CPU_INSTRUCTIONS) for x in expr.walk(parts))
    if each < tuning.MIN_PREPARED_INSTRUCTIONS or updates * each < tuning.MIN_PREPARED_WORK:
        return [s]
    point = tuple(Index(0, {v: 1}) for v, _ in rows)
    arrays = {
        x: Buffer("prepared", x.dtype, shape) for x in parts if x.op != "load" or x.data.terms != tuple(dict(rows))
    }
    stores = [ir.Store(buffer, point, x) for x, buffer in arrays.items()]
    loads = {x: expr.load(buffer, point, bounds=x.bounds) for x, buffer in arrays.items()}
    return [*with_new_axes(ir.Map(rows, stores)), *Rewriter(loads).statement(s)]
