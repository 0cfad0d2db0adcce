"""From a jaxpr to statements over whole arrays. It happens once, with no knowledge of the target."""

from . import rules  # importing the rules registers them
from .builder import NUMBER, Builder
from .expansion import defined_as
from .jaxprs import last_uses, lower_jaxpr
from .pieces import Piece
from .registry import RULES, InXla, Plan, Refusal, Setting, check_dtypes, planner
from .values import LazyArray, Ref, elementwise, uniform
