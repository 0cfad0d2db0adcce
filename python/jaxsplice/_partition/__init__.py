"""What is generated, what is a thunk, and what is left to XLA. route.py is the way from a jaxpr to steps."""

from . import calls  # noqa: F401 (importing it registers its rules)
