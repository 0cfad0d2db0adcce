"""The compiler, from a jaxpr to the C++ of a kernel. pipeline.py lists its stages, and each has a folder."""

from .cpp.source import MAX_PARAMETERS, Source
from .images import build_image, recipe_for
from .lowering.builder import UncompilableError
from .lowering.functions import lower_equations
from .pipeline import Program, compile_program
from .target import Target, target_for

__all__ = [
    "MAX_PARAMETERS",
    "Program",
    "Source",
    "Target",
    "UncompilableError",
    "build_image",
    "compile_program",
    "lower_equations",
    "recipe_for",
    "target_for",
]
