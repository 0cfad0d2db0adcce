"""Shortens the axes along which only the first elements of some refs exist, if no other element affects those.

The shortening spreads from a dimension to each variable that indexes it, and on to the dimensions that this indexes.
"""

import collections
import dataclasses
from collections.abc import Collection, Mapping, Sequence

from .. import expr, ir
from ..builder import Visit
from ..expr import Buffer, Expr, Index
from ..rewrite import Rewriter, accesses
from .dead_code import remove_dead_code

Dimension = tuple[object, int]  # of a visit's owner


def trim(
    body: list[ir.Statement],
    visits: Sequence[Visit],
    lengths: Mapping[Dimension, int],
    whole: Collection[Buffer],
    lasting: Collection[Buffer],
) -> bool:
    """Returns whether it could. Of the `whole` buffers, only the given `lengths` may be shortened.

    Those and the `lasting` ones are read later.
    """
    before = _variables(body)
    remove_dead_code(body, [*whole, *lasting])
    dead = before - _variables(body)
    visits = [visit for visit in visits if all(index.expr().free().isdisjoint(dead) for index in visit.point)]
    found = _spread(visits, lengths, whole)
    if found is None or not found.keys() <= _variables(body) or not _all_seen(body, visits):
        return False
    places = {(visit.buffer, variable) for visit in visits for index in visit.point for variable in index.terms}
    if not all(_keeps_apart(statement, found, places) for statement in ir.nested(body)):
        return False
    for block in ir.blocks(body):
        block[:] = [_shortened(statement, found) for statement in block]
    return True


def _variables(body: list[ir.Statement]) -> set[Expr]:
    return {variable for statement in ir.nested(body) for variable, _ in ir.axes_of(statement)}


def _spread(
    visits: Sequence[Visit], lengths: Mapping[Dimension, int], whole: Collection[Buffer]
) -> dict[Expr, int] | None:
    """The length of each variable that is reached."""
    indices: dict[Dimension, set[Index]] = collections.defaultdict(set)
    uses: dict[Expr, set[tuple[Dimension, Buffer]]] = collections.defaultdict(set)
    for visit in visits:
        for k, index in enumerate(visit.point):
            indices[visit.owner, k].add(index)
            for variable in index.expr().free():
                uses[variable].add(((visit.owner, k), visit.buffer))
    known, pending, found = dict(lengths), list(lengths), dict[Expr, int]()
    while pending:
        length = known[reached := pending.pop()]
        for index in indices[reached]:
            if index.constant or list(index.terms.values()) != [1]:
                return None
            (variable,) = index.terms
            if found.setdefault(variable, length) != length:
                return None
            for dimension, buffer in uses[variable]:
                if dimension not in known and buffer in whole:
                    return None
                if dimension not in known and dimension[0] is buffer:  # a temporary; inputs need no shortening
                    known[dimension] = length
                    pending.append(dimension)
    return found


def _all_seen(body: list[ir.Statement], visits: Sequence[Visit]) -> bool:
    seen, watched = {(visit.buffer, visit.offset) for visit in visits}, {visit.buffer for visit in visits}
    return all(access in seen for s in ir.nested(body) for access in accesses(s) if access[0] in watched)


def _keeps_apart(statement: ir.Statement, found: Collection[Expr], places: Collection[tuple[Buffer, Expr]]) -> bool:
    """Whether each value of a shortened variable goes to elements of its own."""
    if isinstance(statement, ir.Matmul):
        return statement.variables[2] not in found
    own = [variable for variable, _ in ir.axes_of(statement) if variable in found]
    is_own = lambda store, variable: variable in store.offset.terms and (store.buffer, variable) in places
    return all(not store.atomic and is_own(store, variable) for store in ir.stores(statement) for variable in own)


def _shortened(statement: ir.Statement, found: Mapping[Expr, int]) -> ir.Statement:
    axes = ir.axes_of(statement)
    sizes = {variable: min(found[variable], extent.constant) for variable, extent in axes if variable in found}
    if sizes and isinstance(statement, ir.Matmul):
        m, n, k = (sizes.get(variable, extent.constant) for variable, extent in axes)
        return dataclasses.replace(statement, sizes=(m, n, k))
    if sizes and isinstance(statement, ir.Map | ir.Reduce):
        new = {variable: (expr.var(bounds=(0, size - 1)), Index(size)) for variable, size in sizes.items()}
        rewriter = Rewriter({old: Index(0, {variable: 1}) for old, (variable, _) in new.items()})
        return rewriter.statement(statement, [new.get(axis[0], axis) for axis in statement.axes])
    return statement
