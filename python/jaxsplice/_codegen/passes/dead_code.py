"""Removes the statements whose results nothing uses."""

from collections.abc import Collection

from .. import ir
from ..expr import Buffer


def remove_dead_code(body: list[ir.Statement], outputs: Collection[Buffer]) -> None:
    while True:
        statements = list(ir.nested(body))
        needed = {*outputs, *(buffer for statement in statements for buffer in ir.reads(statement))}
        variables = {v for statement in statements for x in ir.expressions(statement) for v in x.free()}
        for block in ir.blocks(body):
            block[:] = _without_overwritten([s for s in block if _is_needed(s, needed, variables)])
        if sum(1 for _ in ir.nested(body)) == len(statements):
            return


def _is_needed(statement: ir.Statement, buffers: set[Buffer], variables: Collection[object]) -> bool:
    match statement:
        case ir.Map() | ir.Reduce() | ir.Matmul():
            return not buffers.isdisjoint(ir.writes(statement))
        case ir.Let(variable):
            return variable in variables
        case ir.Loop() | ir.If():
            return bool(statement.body)
    return True


def _without_overwritten(block: list[ir.Statement]) -> list[ir.Statement]:
    kept, doomed = list[ir.Statement](), set[Buffer]()
    for statement in reversed(block):
        parts = list(ir.nested([statement]))
        written = {buffer for part in parts for buffer in ir.writes(part)}
        if written <= doomed and all(isinstance(part, ir.Map | ir.If) for part in parts):
            continue
        kept.append(statement)
        if isinstance(statement, ir.Break):
            doomed.clear()
        doomed -= {buffer for part in parts for buffer in ir.reads(part)}
        doomed |= {buffer for buffer in written if ir.overwrites(buffer, statement)}
    return kept[::-1]
