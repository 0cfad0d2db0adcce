"""Native code that the process already has, as JAX operations."""

from .api import native_op
from .names import import_named

__all__ = ["import_named", "native_op"]
