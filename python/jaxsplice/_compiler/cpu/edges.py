"""Peels the edges off a stencil, so that the vectors in its interior need no masks and no selects.

A roll or a pad is read in place, by loads that are masked near its edges. This is `x + jnp.roll(x, 1)`. Before:

    loop i < 128
      lanes lane < 32
        v = lt((i*32 + lane), 1)
        v1 = add(in[i*32 + lane], select(v, in[4095], in[i*32 + lane + -1] if bit_not(v)))
        out[i*32 + lane] <- v1

After, with a test of whether all lanes are in the interior:

    loop i < 128
      if bit_not(lt((i*32), 1))
        lanes lane < 32
          out[i*32 + lane] <- add(in[i*32 + lane], in[i*32 + lane + -1])
      if lt((i*32), 1)
        lanes lane < 32
          v = lt((i*32 + lane), 1)
          v1 = add(in[i*32 + lane], select(v, in[4095], in[i*32 + lane + -1] if bit_not(v)))
          out[i*32 + lane] <- v1

Only the conditions in the masks of loads count, and only if they compare positions. A loop over lanes is left alone if
it is long, or if few of its vectors lie in the interior.
"""

import random
from collections.abc import Set

from .. import ir, tuning
from ..analysis.cost import size_in_lines
from ..ir import BOOL, TRUE, Buffer, Expr, Index, Rewriter, all_of, expr, located, negated
from ..ir.rewrite import fresh_copy


def peel_edges(body: ir.Body, local: Set[Buffer]) -> ir.Body:
    result: ir.Body = []
    for s, private in ir.with_locals(body, local):
        with located(s.location):
            if isinstance(s, ir.Loop) and s.variable.lane:
                result += _peeled(s, private)
            else:
                result.append(s.replace(body=peel_edges(s.body, private)) if isinstance(s, ir.Region) else s)
    return result


def _peeled(loop: ir.Loop, local: Set[Buffer]) -> ir.Body:
    conditions = _edge_conditions(loop)
    if not conditions or size_in_lines(loop.body) > tuning.MAX_STENCIL_LINES:
        return [loop]
    # Each condition is monotonic in the lane, so it has one value in all lanes if the first and the last agree.
    ends = [Rewriter({loop.variable: Index(lane)}) for lane in (0, loop.variable.data.count - 1)]
    points = _sample_points({v for condition in conditions for v in condition.variables} - {loop.variable})
    is_often = lambda x, share: sum(point.expr(x) is TRUE for point in points) >= share * len(points)
    usual = {x: is_often(ends[0].expr(x), 0.5) for x in conditions}
    is_interior = all_of(end.expr(x if holds else negated(x)) for x, holds in usual.items() for end in ends)
    if not is_often(is_interior, tuning.INTERIOR_SHARE):
        return [loop]
    interior = Rewriter({x: expr.const(holds, BOOL) for x, holds in usual.items()}).body(loop.body)
    return [ir.If(is_interior, [loop.replace(body=fresh_copy(interior, local))]), ir.If(negated(is_interior), [loop])]


def _edge_conditions(loop: ir.Loop) -> list[Expr]:
    """Return the comparisons in the masks of a loop's loads that vary in it only by a multiple of the lane."""
    lane = loop.variable
    masks = (expr.mask_of(x) for s in ir.leaves(loop.body) for x in s.nodes if x.op == "load")

    def is_linear(x: Expr) -> bool:
        is_known = expr.is_modest(x) and not x.reads and x.variables.isdisjoint(loop.defines - {lane})
        return is_known and all(term is lane or lane not in term.variables for term in Index.of(x).terms)

    return [x for x in expr.walk(filter(None, masks)) if x.op in ("lt", "le") and all(map(is_linear, x.args))]


def _sample_points(variables: Set[Expr]) -> list[Rewriter]:
    """Return rewriters that each give the variables some values within their bounds. They are the same in every run."""
    ranges = {v: v.bounds for v in variables if v.bounds}
    points = []
    for k in range(tuning.EDGE_SAMPLES):
        values = {v: random.Random(hash((k, bounds))).randint(*bounds) for v, bounds in ranges.items()}
        points.append(Rewriter({v: Index(value) for v, value in values.items()}))
    return points
