"""From a jaxpr to statements over whole arrays. It happens once, with no knowledge of the target."""

from . import rules  # noqa: F401 (importing the rules registers them)
