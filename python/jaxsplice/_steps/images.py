"""Builds generated C++ into an image, which is a shared library that modules can name."""

import dataclasses
import os
import shlex
from collections.abc import Sequence

from .. import _kernels, _module, _toolchain
from .._compiler.emit.source import Source, to_files
from .._compiler.target import target_for

_FLAGS = (
    "-O2",
    "-w",  # a warning about generated code is nothing that the user can act on
    "-Wno-psabi",
    "-ffp-contract=off",  # passes/contraction.py chooses what is fused
    "-fno-builtin",
    "-fno-strict-aliasing",
    "-fno-exceptions",
)


def recipe_for(sources: Sequence[Source]) -> tuple[_toolchain.Recipe, list[str]]:
    """Return the recipe that builds the sources into one image, and the name of each source's routine there."""
    (first, *others), names = to_files(sources)
    flags = (*_FLAGS, *_users_flags())

    def rewritten(machine: _toolchain.Target) -> _toolchain.Recipe:
        """Return the recipe for another machine, with the code generated again to suit its vectors.

        A C++ compiler would take apart any vector that is wider than its target's, element by element.
        """
        target = target_for(machine)
        return recipe_for([source.retarget(target) if source.retarget else source for source in sources])[0]

    recipe = _toolchain.Recipe(
        _toolchain.host_target(), inline=first, more_inline=tuple(others), flags=flags, rewritten=rewritten
    )
    return recipe, names


def build_image(sources: Sequence[Source]) -> tuple[_module.Image, list[str]]:
    """Build the sources and load them into this process. Return the image, and the name of each source's routine."""
    recipe, names = recipe_for(sources)
    image, _ = _kernels.map_image(_toolchain.build(recipe), f"the generated kernel {names[0]}")
    # The recipe holds all that the code calls, such as callbacks and states, so it must not outlive the image.
    return dataclasses.replace(image, recipe=recipe), names


def _users_flags() -> list[str]:
    try:
        return shlex.split(os.environ.get("JAXSPLICE_GENERATED_CXXFLAGS", ""))
    except ValueError as error:
        raise ValueError(f"cannot read JAXSPLICE_GENERATED_CXXFLAGS: {error}. Quote its flags as for a shell") from None
