"""Moves a long axis to the end of each temporary whose last axis is too short for a vector, as in a batch of points.

Vectors can then be loaded whole along the long axis. This is `jnp.concatenate([x, -x], 1).sum(1)`. Before:

    map i < 100, j < 2
      tmp[i, j] <- in[i, j]
    map k < 100, l < 2
      tmp[k, l + 2] <- neg(in[k, l])
    reduce add over m < 4 for n < 100
      out[n] <- tmp[n, m]

After:

    map i < 100, j < 2
      tmp[j, i] <- in[i, j]
    map k < 100, l < 2
      tmp[l + 2, k] <- neg(in[k, l])
    reduce add over m < 4 for n < 100
      out[n] <- tmp[m, n]

Inputs, results and the buffers that a Call sees keep their layouts. An axis moves only if a statement that writes the
buffer runs along it, so one that only a loop steps through stays where it is.
"""

import collections
from collections.abc import Mapping, Set

from .. import ir, tuning
from ..analysis.products import factors_of
from ..ir import Access, Buffer, Index, Rewriter, expr


def with_axis_last(items: tuple, axis: int) -> tuple:  # type: ignore[type-arg]
    return (*items[:axis], *items[axis + 1 :], items[axis])


def moving_last(replacements: Mapping[Buffer, tuple[Buffer, int]]) -> Rewriter:
    """Return a Rewriter that replaces buffers. Each maps to its replacement, and to the axis that moves to the end."""

    def move(access: Access) -> Access:
        if access.buffer not in replacements:
            return access
        replacement, axis = replacements[access.buffer]
        return Access(replacement, with_axis_last(access.point, axis))

    return Rewriter({}, move)


def with_free_layout(body: ir.Body, local: Set[Buffer]) -> set[Buffer]:
    """Return the local buffers that no Call sees, whose layout is therefore free."""
    return set(local).difference(*(s.buffers for s in ir.leaves(body) if isinstance(s, ir.Call)))


def put_long_axes_last(body: ir.Body, local: Set[Buffer]) -> ir.Body:
    narrow = {x for x in with_free_layout(body, local) if len(x.shape) > 1 and x.shape[-1] <= tuning.SHORT_AXIS}
    swept: dict[Buffer, set[int]] = collections.defaultdict(set)  # the long axes that a buffer's writers run along
    for s in ir.leaves(body):
        if narrow.isdisjoint(s.writes):
            continue
        for buffer, point in s.accesses:
            if buffer in narrow and buffer in s.writes:
                long_axes = (k for k, size in enumerate(buffer.shape) if size >= tuning.LONG_AXIS)
                swept[buffer].update(k for k in long_axes if not s.defines.isdisjoint(point[k].terms))
    replacements = {}
    for buffer in expr.sorted_buffers(swept):
        if swept[buffer]:
            longest = max(sorted(swept[buffer], reverse=True), key=lambda k: min(buffer.shape[k], tuning.AMPLE_AXIS))
            replacements[buffer] = buffer.reshaped(with_axis_last(buffer.shape, longest)), longest
    return moving_last(replacements).where_used(body, replacements)


def orient_products(body: ir.Body, local: Set[Buffer]) -> ir.Body:
    """Store a matrix product transposed if all of its readers run along its columns.

    The micro-kernels are as fast either way round. JAX writes the gradient of a layer's weights in this way. This is
    `w - (x.T @ y).T`. Before:

        reduce add over i < 20 for j < 32, k < 48
          tmp[j, k] <- unrounded_mul(in[i, j], in1[i, k])
        map l < 48, m < 32
          out[l, m] <- sub(in2[l, m], tmp[m, l])

    After:

        reduce add over i < 20 for j < 32, k < 48
          tmp[k, j] <- unrounded_mul(in[i, j], in1[i, k])
        map l < 48, m < 32
          out[l, m] <- sub(in2[l, m], tmp[l, m])
    """
    products = {
        s.store.buffer for s in ir.leaves(body) if isinstance(s, ir.Reduce) and factors_of(s) and len(s.axes) > 1
    }
    wanted = collections.defaultdict[Buffer, set[int | None]](set)  # the axes that a buffer's readers run along
    for s in ir.leaves(body):
        for x in s.nodes if not products.isdisjoint(s.reads) else ():
            if x.op == "load" and x.data.buffer in products:
                along = Index(0, {s.axes[-1][0]: 1}) if isinstance(s, ir.Map) and s.axes else None
                wanted[x.data.buffer].add(x.data.point.index(along) if along in x.data.point else None)
    replacements = {}
    for buffer in expr.sorted_buffers(with_free_layout(body, local) & wanted.keys()):
        axis = len(buffer.shape) - 2
        if wanted[buffer] == {axis} and buffer.shape[axis] >= tuning.LONG_AXIS:
            replacements[buffer] = buffer.reshaped(with_axis_last(buffer.shape, axis)), axis
    return moving_last(replacements).where_used(body, replacements)
