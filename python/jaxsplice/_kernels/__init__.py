"""C++ kernels as JAX operations."""

from .kernel import Kernel, KernelOp, cpu_only
from .library import Library, build_image, open_image, recipes

__all__ = ["Kernel", "KernelOp", "Library", "build_image", "cpu_only", "open_image", "recipes"]
