"""C++ kernels as JAX operations."""

from .checking import with_checked_indices
from .derivative_code import ON_DEMAND, SUFFIX
from .derivative_rules import DerivativeOp
from .images import map_image, recipes
from .kernel import Kernel
from .library import Library
from .op import KernelOp
from .source import Source
from .state import State

__all__ = [
    "ON_DEMAND",
    "SUFFIX",
    "DerivativeOp",
    "Kernel",
    "KernelOp",
    "Library",
    "Source",
    "State",
    "map_image",
    "recipes",
    "with_checked_indices",
]
