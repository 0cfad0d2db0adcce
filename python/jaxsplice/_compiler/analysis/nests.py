"""Finds the nests of independent loops, and orders the loops of a nest by how they move through memory."""

from collections.abc import Set

from .. import ir
from ..ir import Buffer, Expr, expr


def flatten_nest(outermost: ir.Loop, local: Set[Buffer]) -> tuple[list[ir.Axis], ir.Body]:
    """Return the independent loops that stand directly inside each other, and the body of the innermost.

    The nest ends before a loop whose count depends on an outer loop of the nest, so the loops can be reordered. They
    are sorted by `distance`: the loop whose results are closest together in memory comes last.
    """
    loops: list[ir.Axis] = []
    body: ir.Body = [outermost]
    while len(body) == 1 and isinstance(loop := body[0], ir.Loop) and loop.independent and loop.count:
        if any(variable in loop.count.variables for variable, _ in loops):
            break
        loops.append((loop.variable, loop.count))
        body = loop.body
    return sorted(loops, key=lambda loop: -result_stride(loop[0], body, local)), body


def result_stride(variable: Expr, body: ir.Body, local: Set[Buffer]) -> int:
    """Return how many elements apart the results of two successive trips are, or FAR if no result moves with the trip.

    The results are the stores to buffers that are not `local`. The one that moves furthest counts.
    """
    stores = (store for s in ir.leaves(body) for store in s.own_stores if store.buffer not in local)
    strides = (abs(store.targets[0].offset.terms.get(variable, 0)) for store in stores)
    return max(strides, default=0) or expr.FAR
