"""Self-contained exports: one file with a function and the kernels, programs and callbacks in it."""

import operator
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ._base.errors import LoadError
from ._export import container, loading, programs, saving
from ._export.loading import Function

__all__ = ["Function", "load", "save"]


def save(
    path: str | os.PathLike[str],
    fn: Callable[..., Any],
    *specs: Any,
    platforms: Sequence[str] | None = None,
    pickle_callbacks: bool = False,
    vjp_order: int = 0,
) -> None:
    """Writes `fn` to a file that runs with no source, cache or compiler. The file appears whole or not at all.

    Args:
      specs: its arguments, as for `jax.export.export`. Shapes may be symbolic.
      platforms: as for `jax.export.export`.
      pickle_callbacks: whether a callback that has no registered name is saved with cloudpickle, or refused.
      vjp_order: how many times `jax.grad` can be applied to the loaded function.
    """
    from . import __version__

    if not isinstance(path, str | os.PathLike) or not callable(fn):
        raise TypeError("save takes a path, a function, and then the function's arguments")
    if operator.index(vjp_order) < 0:
        raise ValueError(f"vjp_order cannot be negative, but got {vjp_order}")
    platforms = [platforms] if isinstance(platforms, str) else platforms
    contents = saving.gather(fn, specs, platforms, pickle_callbacks, vjp_order, __version__)
    container.write(Path(path).expanduser().resolve(), contents)


def load(path: str | os.PathLike[str], trust: bool = False) -> Function:
    """Returns the function that `save` wrote.

    Args:
      trust: must be True if the file holds native code or pickles. Those can do anything that you can.

    Raises:
      LoadError: the file is missing, damaged, not trusted, or not for this machine.
    """
    try:
        data = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from None
    contents = container.read(data, str(path))
    loading.load_code(contents, str(path), trust)
    return Function(*programs.deserialize(contents, str(path)))
