"""The compiler, from a piece of a jaxpr to the C++ or CUDA of a routine. pipeline.py lists its passes in order."""

from . import lowering  # noqa: F401 (importing it registers the rules)
