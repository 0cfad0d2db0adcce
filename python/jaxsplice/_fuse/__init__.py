"""js.fuse compiles a JAX function into one call of generated code, which stays one call under transformations.

    api.py        traces the function, and binds the primitive on its jaxpr
    primitive.py  defines that primitive, with its rules for lowering and for vmap
    batching.py   decides whether JAX's own batching would be right for a jaxpr
    elements.py   runs each element of a batch on its own, where JAX's batching would not be right

When JAX lowers the primitive, primitive.py hands the jaxpr to `_partition.dividing.Partition`. That divides it into
pieces, and sends each piece down the route.
"""

from .api import fuse

__all__ = ["fuse"]
