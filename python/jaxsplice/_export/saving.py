"""Exports a function, and gathers what its modules refer to."""

import dataclasses
import platform
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from .. import _call, _compat, _kernels, _module, _toolchain
from .._base.errors import CompileError
from .._callbacks import pickles
from . import programs
from .container import Contents

# JAX cannot export a function that has an ordered effect and no argument.
PLACEHOLDER = {"placeholder": np.False_}
# By an image's digest: those that can stand in for it, from a file that was loaded.
known_variants: dict[bytes, list[_module.Image]] = {}


def gather(
    fn: Callable[..., Any],
    specs: Sequence[Any],
    platforms: Sequence[str] | None,
    may_pickle: bool,
    vjp_order: int,
    version: str,
) -> Contents:
    checks = [jax.export.DisabledSafetyCheck.custom_call(target) for target in _call.TARGETS]
    # A new function, because JAX would otherwise reuse what it lowered under other settings.
    jitted = jax.jit(_compat.named_like(lambda *args, **_: fn(*args), fn), keep_unused=True)
    extra = {} if jax.tree.leaves(specs) else PLACEHOLDER
    with pickles.saving(may_pickle) as state, _call.recording() as emitted:
        exported = jax.export.export(jitted, platforms=platforms, disabled_checks=checks)(*specs, **extra)
        program, effects = programs.serialize(exported, vjp_order)
    made_with = {"python": platform.python_version(), "jax": jax.__version__, "jaxsplice": version}
    _, modules = programs.deserialize(Contents(program, effects, [], [], made_with), "its own export")
    keys = programs.callbacks(modules, _module.CallbackKind.PICKLED)
    blobs = [state.pickles.get(key) or pickles.loaded[key][0] for key in keys]
    # Unlike those that were read back, the images that were emitted know how generated code was built.
    uses = programs.images(emitted)
    variants = list(map(_variants, (uses.get(digest, use) for digest, use in programs.images(modules).items())))
    return Contents(program, effects, variants, blobs, made_with)


def _variants(use: _module.Launch | _module.Routine | _module.Ptx) -> list[_module.Image]:
    """The image, and one for the oldest CPU of its architecture and for any GPU."""
    image, recipe = use.image, use.image.recipe or _kernels.recipes.get(use.image.digest)
    if not image.features or image.digest in known_variants:
        return known_variants.get(image.digest, [image, *image.stand_ins])
    try:
        if recipe is None:
            raise CompileError("it came from load_library")
        if not _toolchain.still_builds(recipe, image.digest):
            raise CompileError("its source has changed or gone since it was loaded")
        oldest = _toolchain.Target(image.triple)
        recipe = recipe.rewritten(oldest) if recipe.rewritten else recipe
        flags = tuple(flag for flag in recipe.flags if not flag.startswith(("-march", "-mcpu", "-mtune")))
        data = _toolchain.build(dataclasses.replace(recipe, target=oldest, flags=flags))
    except CompileError as error:
        warnings.warn(
            f"the export will need a machine with {', '.join(image.features)}, because the kernel {use.name} cannot be "
            f"built for an older one: {str(error).splitlines()[0]}",
            stacklevel=4,
        )
        return [image]
    return [image, _module.Image(data, image.triple, _toolchain.target_of(data, use.name).features)]
