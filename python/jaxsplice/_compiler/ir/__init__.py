"""The one IR of all stages: statements over arrays, whose elements are scalar expressions.

A Program has a body, which is a list of statements that run in order. These are all the kinds, as printer.py shows
them. `i < 64` is an axis: a variable, and the number of values that it takes.

    Map      map i < 64, j < 8                     Stores a value at each point of the axes. The points are independent,
               out[i, j] <- neg(in[i, j])          unless the first row ends with `in order`.
    Reduce   reduce add over i < 8 for j < 64      Folds the values along the axes after `over`, and stores one result
               out[j] <- in[j, i]                  for each point of the axes after `for`.
    Let      let v = in[0]                         Gives a variable its value, for the rest of the body.
    If       if lt(v, 0.0)                         Runs the indented body if the condition holds.
    Loop     loop i < 10                           Runs the indented body once for each trip, in order.
             loop                                  Has no count, and runs until a Break.
             each i < 64                           Has independent trips, which a schedule may reorder or run at once.
             threads i < 64                        Has trips that threads share.
             lanes lane < 8                        Has trips that are the lanes of a vector.
    Break    break unless lt(v, 0.0)               Leaves the loop that it stands directly in.
    Check    check lt(v, 0.0): 'not negative'      Fails the call with the message, unless the condition holds.
    Call     call sin(in[0]) -> (out[0])           Runs code that is not generated, such as a kernel, on whole buffers.
    Matmul   matmul 96 x 128 x 64: c[0, 0] <- a[0, 0] @ b[0, 0]      Calls the micro-kernels, on a CPU.
    Barrier  barrier                               Waits for the other threads of the team, on a GPU.

A Map without axes is printed as its stores alone. A Check or a Break with axes is printed under `over i < 64`.

Statements are made of the values in expr.py. A Buffer, such as `in`, is a dense array. An Index, such as `i*8 + j + 1`,
is a sum of multiples. An Access, such as `in[i, j]`, is a buffer with an Index for each dimension. An Expr, such as
`neg(in[i, j])`, is a scalar or a vector. A load or a store that ends with `if ...` is under a mask.

A pass never edits the IR in place. It builds new expressions with `apply`, and copies old ones with a Rewriter.
"""

from .algebra import UNROUNDED, all_of, apply, compare, is_in_range, negated, neutral
from .dtypes import BOOL, INT32, INT64
from .expr import FAR, TRUE, UNKNOWN_COUNT, Access, Buffer, Expr, Index, Lanes, Point
from .location import Location, located
from .program import Program
from .rewrite import Rewriter
from .statements import (
    Argument,
    Axis,
    Barrier,
    Body,
    Break,
    Call,
    Check,
    If,
    Let,
    Loop,
    Map,
    Matmul,
    Matrix,
    Reduce,
    Region,
    Statement,
    Store,
    as_plain_loops,
    assign,
    first_use,
    has_call,
    has_check,
    has_loop,
    in_loops,
    is_opaque,
    leaves,
    nested,
    new_axes,
    overwrites,
    transform,
    transform_leaves,
    with_locals,
    written,
)
