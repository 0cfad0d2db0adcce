"""Compilers, targets and the build cache. Nothing here imports JAX."""

from .build import build, still_builds
from .recipe import Recipe
from .target import Target, check_runs_here, cpu_model, host_gpus, host_target, target_of
from .toolchain import Toolchain

__all__ = [
    "Recipe",
    "Target",
    "Toolchain",
    "build",
    "check_runs_here",
    "cpu_model",
    "host_gpus",
    "host_target",
    "still_builds",
    "target_of",
]
