"""js.fuse: a JAX function as one call of generated code, which stays so under transformations."""

from .api import fuse
from .primitive import partition_of

__all__ = ["fuse", "partition_of"]
