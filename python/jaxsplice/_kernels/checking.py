"""Has the kernels that are lowered meanwhile check their indices, for check_op."""

import contextlib
import contextvars
from collections.abc import Iterator

from .. import _module, _toolchain
from .images import map_image, recipes

# Each image that has been lowered, with the one that took its place.
_met: contextvars.ContextVar[dict[_module.Image, _module.Image] | None] = contextvars.ContextVar("met", default=None)


@contextlib.contextmanager
def with_checked_indices() -> Iterator[dict[_module.Image, _module.Image]]:
    met: dict[_module.Image, _module.Image] = {}
    token = _met.set(met)
    try:
        yield met
    finally:
        _met.reset(token)


def image_for(image: _module.Image) -> _module.Image:
    met = _met.get()
    if met is None:
        return image
    if image not in met:
        met[image] = _checked(image)
    return met[image]


def _checked(image: _module.Image) -> _module.Image:
    recipe = recipes.get(image.digest)
    if recipe is None or recipe.has_cuda or recipe.is_checked or not _toolchain.still_builds(recipe, image.digest):
        return image
    return map_image(_toolchain.build(recipe.with_checks(True)), "the checked kernels")[0]
