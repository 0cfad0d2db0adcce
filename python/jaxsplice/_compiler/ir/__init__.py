"""The one IR of all stages: statements over arrays, whose elements are scalar expressions."""

from .algebra import MATH, UNROUNDED, all_of, apply, compare, is_in_range, negated, neutral
from .expr import BOOL, FAR, INT32, INT64, TRUE, Access, Buffer, Expr, Index, Lanes, Point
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
