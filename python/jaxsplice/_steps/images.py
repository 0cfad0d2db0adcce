"""Builds generated C++ into an image, which is a shared library that modules can name."""

import dataclasses
from collections.abc import Sequence

from .. import _kernels, _module, _toolchain
from .._base import observing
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
# These add the tables of lines and of inlined calls, and change no instruction.
_PLACES_FLAGS = ("-gdwarf-4", "-g1")


def recipe_for(sources: Sequence[Source]) -> tuple[_toolchain.Recipe, list[str]]:
    """Return the recipe that builds the sources into one image, and the name of each source's routine there."""
    (first, *others), names = to_files(sources)
    debug_flags = _PLACES_FLAGS if any(source.has_places for source in sources) else ()
    flags = (*_FLAGS, *debug_flags, *_toolchain.flags_for_generated_code())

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
    observing.report(image)
    # The recipe holds all that the code calls, such as callbacks and states, so it must not outlive the image.
    return dataclasses.replace(image, recipe=recipe), names
