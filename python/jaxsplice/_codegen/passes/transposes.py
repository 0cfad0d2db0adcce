"""Runs a Map that reads down columns in narrow bands, so that each cache line serves several rows."""

from .. import expr, ir
from ..expr import Index
from ..rewrite import Rewriter, accesses, is_pointwise, is_regular

_BAND = 16


def band_transposes(body: list[ir.Statement]) -> None:
    for block in ir.blocks(body):
        block[:] = [new for statement in block for new in _banded(statement) or [statement]]


def _banded(statement: ir.Statement) -> list[ir.Statement] | None:
    if not isinstance(statement, ir.Map) or len(statement.axes) < 2 or not is_regular(statement):
        return None
    *outer, (row, rows), (column, columns) = statement.axes
    down = lambda offset: offset.terms.get(row) == 1 and offset.terms.get(column, 0) >= _BAND
    if (
        columns.constant < 4 * _BAND
        or not any(down(x) for _, x in accesses(statement))
        or not is_pointwise([statement])
    ):
        return None
    whole, rest = divmod(columns.constant, _BAND)
    band = expr.var(bounds=(0, whole - 1))

    def part(around: list[ir.Axis], first: Index, width: int) -> ir.Statement:
        lane = expr.var(bounds=(0, width - 1))
        axes = [*outer, *around, (row, rows), (lane, Index(width))]
        return Rewriter({column: first + Index.of(lane)}).statement(statement, axes)

    parts = [part([(band, Index(whole))], Index(0, {band: _BAND}), _BAND)]
    return [*parts, part([], Index(whole * _BAND), rest)] if rest else parts
