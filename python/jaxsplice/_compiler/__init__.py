"""The compiler, from a jaxpr to the C++ or CUDA of a kernel. pipeline.py lists its stages, and each has a folder."""

from .axes.parts import Parts, Whole, in_parts
from .cpp.cuda import CudaSource, TooManyArraysError
from .cpp.source import Source
from .gpu.rivals import has_loop, holds_loop, xla_seconds
from .gpu.thunks import launch_thunks
from .images import build_image, recipe_for
from .ir.program import Program
from .lowering.builder import Builder, Calls, UncompilableError
from .lowering.functions import lower_equations
from .pipeline import TooSlowError, compile_for_gpu, compile_program
from .scheduling.rivals import faster_in_xla, holds_library
from .target import Target, standalone, target_for

__all__ = [
    "Builder",
    "Calls",
    "CudaSource",
    "Parts",
    "Program",
    "Source",
    "Target",
    "TooManyArraysError",
    "TooSlowError",
    "UncompilableError",
    "Whole",
    "build_image",
    "compile_for_gpu",
    "compile_program",
    "faster_in_xla",
    "has_loop",
    "holds_library",
    "holds_loop",
    "in_parts",
    "launch_thunks",
    "lower_equations",
    "recipe_for",
    "standalone",
    "target_for",
    "xla_seconds",
]
