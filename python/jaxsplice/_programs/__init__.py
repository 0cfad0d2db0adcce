"""Buffer programs, and JAX functions as their steps: recording, splicing, cutting and assembly."""

from . import callees  # noqa: F401 (importing it registers its rules)
