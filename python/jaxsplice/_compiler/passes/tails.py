"""Splits a program that is to be sharded into a *head*, which runs on each device, and a *tail*, which runs once.

Each device has only a term of a sum over the batch. To round such a sum, divide it or take its root, it must first be
whole. So XLA adds the devices' terms between the head and the tail. This is `jnp.sqrt(x.sum())`. Before:

    reduce add over i < 400
      tmp[] <- in[i]
    out[] <- sqrt(tmp[])

The head, of which `tmp` is now a result:

    reduce add over i < 400
      tmp[] <- in[i]

The tail:

    out[] <- sqrt(tmp[])

A statement stays in the head if it is on the batch, or if it cannot move past a statement that stays. Loops and
branches are never split.
"""

from collections.abc import Callable

from .. import ir
from ..ir import Buffer, Program, expr, located


def split_tail(program: Program, is_on_batch: Callable[[ir.Statement], bool]) -> tuple[Program, Program | None]:
    """Return the head and the tail, if there is one. The tail reads inputs of the program and results of the head."""
    late = _late_statements(program.body, is_on_batch)
    head = [s for s in program.body if s not in late]
    tail = [s for s in program.body if s in late]
    if not tail:
        return program, None

    # Only buffers pass from one program to the next, so a variable that both use goes through a cell.
    head_variables = {s.variable for s in head if isinstance(s, ir.Let)}
    passed = dict.fromkeys(x for s in ir.nested(tail) for x in s.nodes if x in head_variables)
    cells = {variable: Buffer("passed", variable.dtype, (), fixed=True) for variable in passed}
    with located(tail[0].location):
        head += [ir.assign(cell, variable) for variable, cell in cells.items()]
        tail[:0] = [ir.Let(variable, expr.load(cell)) for variable, cell in cells.items()]

    tail_writes = ir.written(tail)
    tail_inputs = expr.sorted_buffers({x for s in tail for x in s.reads if x not in tail_writes and x.value is None})
    wanted = dict.fromkeys([*program.written, *tail_inputs])
    head_results = [x for x in wanted if x not in tail_writes and x not in program.read]
    tail_results = [x for x in program.written if x in tail_writes]
    return (
        Program(program.name, head, program.read, head_results),
        Program(program.name, tail, tail_inputs, tail_results),
    )


def _late_statements(body: ir.Body, is_on_batch: Callable[[ir.Statement], bool]) -> set[ir.Statement]:
    """Return the statements that can run after all others, with no array that both they and others write."""
    early = set(filter(is_on_batch, body))
    while True:
        count = len(early)
        written = ir.written(early)
        # These sets describe the early statements that come after `s`.
        used_later: set[Buffer] = set()
        written_later: set[Buffer] = set()
        variables_later: set[expr.Expr] = set()
        for s in reversed(body):
            is_needed = s.writes & (used_later | written) or s.defines & variables_later
            if s in early or is_needed or s.reads & written_later:
                early.add(s)
                used_later |= s.buffers
                written_later |= s.writes
                variables_later |= s.variables
        if len(early) == count:
            return set(body) - early
