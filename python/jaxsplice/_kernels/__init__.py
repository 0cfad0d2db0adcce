"""C++ kernels as JAX operations."""

from .derivative_code import ON_DEMAND, SUFFIX
from .derivative_rules import DerivativeOp
from .images import recipes
from .kernel import Kernel
from .library import Library, build_image, open_library
from .op import KernelOp, cpu_only

__all__ = [
    "ON_DEMAND",
    "SUFFIX",
    "DerivativeOp",
    "Kernel",
    "KernelOp",
    "Library",
    "build_image",
    "cpu_only",
    "open_library",
    "recipes",
]
