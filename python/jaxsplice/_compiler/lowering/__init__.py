"""Lowering turns a jaxpr into statements over whole arrays. It happens once, with no knowledge of the target.

To write a rule, read values.py, builder.py and registry.py, in that order.

    values.py      lazy arrays and refs, which rules take and return
    builder.py     the Builder, with which rules emit statements
    registry.py    the table of rules, and how to add one
    rules/         the rules themselves
    pieces.py      the entry, which makes a Program of a piece
    jaxprs.py      the walk over equations, which calls each equation's rule
    patches.py     updates that have not been written yet; updates.py decides when they are
    origins.py     which operand a result is an update of, and an order in which reads come first
    bodies.py      what the rules for loops and branches share
    demand.py      which values the walk stores, because they would be computed several times
    expansion.py   plans that replace an equation by a jaxpr of simpler ones
    definitions/   primitives that are written in JAX
    stablehlo.py   the way back from StableHLO to a jaxpr, for primitives without a rule; attributes.py serves it
"""

from . import rules  # importing the rules registers them
from .builder import NUMBER, Builder
from .expansion import defined_as
from .jaxprs import last_uses, lower_jaxpr
from .pieces import Piece
from .registry import RULES, InXla, Plan, Refusal, Setting, check_dtypes, planner
from .updates import is_update
from .values import LazyArray, Ref, elementwise, uniform
