"""Compilers, targets and the build cache. Nothing here imports JAX."""

from .build import build, build_with_inputs, has_compiler, still_builds
from .cache import cached_file, remembered
from .recipe import Recipe, flags_for_generated_code
from .snapshot import Snapshot
from .statics import shared_variables, stateful_calls, visible_variables
from .target import Target, check_runs_here, cpu_model, host_gpus, host_target, target_of
from .toolchain import Toolchain

__all__ = [
    "Recipe",
    "Snapshot",
    "Target",
    "Toolchain",
    "build",
    "build_with_inputs",
    "cached_file",
    "check_runs_here",
    "cpu_model",
    "flags_for_generated_code",
    "has_compiler",
    "host_gpus",
    "host_target",
    "remembered",
    "shared_variables",
    "stateful_calls",
    "still_builds",
    "target_of",
    "visible_variables",
]
