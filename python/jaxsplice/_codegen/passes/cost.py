"""A rough count of operations, to tell whether waking threads can pay."""

import math

from .. import expr, ir

THREADED = 400_000  # fewer operations than this take less time than waking a thread
_UNKNOWN_TRIPS = 100


def estimate(body: list[ir.Statement]) -> int:
    return sum(map(_statement, body))


def _statement(statement: ir.Statement) -> int:
    match statement:
        case ir.Map() | ir.Reduce():
            axes = [*statement.axes, *getattr(statement, "inner", ())]
            each = sum(1 for _ in expr.walk(ir.expressions(statement)))
            return each * math.prod(extent.bounds[1] for _, extent in axes)
        case ir.Matmul(sizes):
            return math.prod(sizes)
        case ir.Loop(_, count, body):
            return estimate(body) * (int(count.value) if count and count.op == "const" else _UNKNOWN_TRIPS)
        case ir.If(_, body):
            return estimate(body)
    return 1
