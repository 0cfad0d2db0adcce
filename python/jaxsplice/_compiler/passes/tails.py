"""Splits off the end of a program that is to be sharded: what it does with its sums over the batch.

Each device has only a term of such a sum. To round it, divide it or take its root, the sum must first be whole:

    total = sum over i of x[i]        head: total = sum over i of x[i]
    out = float16(total / count)      then XLA adds the devices' totals
                                      tail: out = float16(total / count)
"""

from collections.abc import Callable

from .. import ir
from ..ir import Buffer, Program, expr, located


def split_tail(program: Program, is_on_batch: Callable[[ir.Statement], bool]) -> tuple[Program, Program | None]:
    """Return the head and the tail, if there is one. The tail reads inputs of the program and results of the head."""
    late = _late_statements(program.body, is_on_batch)
    head, tail = [s for s in program.body if s not in late], [s for s in program.body if s in late]
    if not tail:
        return program, None

    made_early = {s.variable for s in head if isinstance(s, ir.Let)}
    passed = dict.fromkeys(x for s in ir.nested(tail) for x in s.nodes if x in made_early)
    cells = {variable: Buffer("passed", variable.dtype, (), fixed=True) for variable in passed}
    with located(tail[0].location):
        head += [ir.assign(cell, variable) for variable, cell in cells.items()]
        tail[:0] = [ir.Let(variable, expr.load(cell)) for variable, cell in cells.items()]

    own = ir.written(tail)
    needed = expr.in_order({x for s in tail for x in s.reads if x not in own and x.value is None})
    early = [x for x in dict.fromkeys([*program.written, *needed]) if x not in own and x not in program.read]
    finished = [x for x in program.written if x in own]
    return Program(program.name, head, program.read, early), Program(program.name, tail, needed, finished)


def _late_statements(body: ir.Body, is_on_batch: Callable[[ir.Statement], bool]) -> set[ir.Statement]:
    """Return the statements that can run after all others, with no array that both they and others write."""
    early = set(filter(is_on_batch, body))
    while True:
        written = ir.written(early)
        used_later, written_later, needed_later, count = set[Buffer](), set[Buffer](), set[expr.Expr](), len(early)
        for s in reversed(body):
            is_needed = s.writes & (used_later | written) or s.defines & needed_later
            if s in early or is_needed or s.reads & written_later:
                early.add(s)
                used_later |= s.buffers
                written_later |= s.writes
                needed_later |= s.variables
        if len(early) == count:
            return set(body) - early
