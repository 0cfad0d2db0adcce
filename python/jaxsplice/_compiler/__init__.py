"""The compiler, from a jaxpr to the C++ of a kernel. pipeline.py lists its stages, and each has a folder."""

from .axes.parts import Parts, Whole, in_parts
from .cpp.source import Source
from .images import build_image, recipe_for
from .ir.program import Program
from .lowering.builder import Builder, Calls, UncompilableError
from .lowering.functions import lower_equations
from .pipeline import compile_program
from .scheduling.rivals import faster_in_xla, holds_library
from .target import Target, standalone, target_for

__all__ = [
    "Builder",
    "Calls",
    "Parts",
    "Program",
    "Source",
    "Target",
    "UncompilableError",
    "Whole",
    "build_image",
    "compile_program",
    "faster_in_xla",
    "holds_library",
    "in_parts",
    "lower_equations",
    "recipe_for",
    "standalone",
    "target_for",
]
