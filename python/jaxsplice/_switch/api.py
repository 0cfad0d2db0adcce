"""This is js.enable itself."""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any

import jax

from .. import _call, _compat
from . import lowering

# The platforms that are fused for. The value is part of jit's cache key, so a function that was compiled under another
# value is compiled again, and its earlier code is still there when that value returns.
_platforms: Any = jax.make_user_context(())  # type: ignore[no-untyped-call]
_interception = _compat.Interception(lambda request: lowering.lower(request, _platforms.value))
_lock = threading.Lock()
_for_good: list["Switch"] = []  # of which the last holds
_in_blocks: list["Switch"] = []


class Switch:
    """What `enable` returns. It holds in every thread, until `with` confines it to one thread and one block."""

    def __init__(self, platforms: tuple[str, ...]) -> None:
        self.platforms = platforms
        self._block = contextlib.ExitStack()
        with _lock:
            _for_good.append(self)
            _apply()

    def __enter__(self) -> None:
        with _lock:
            if self in _for_good:
                _for_good.remove(self)
            _in_blocks.append(self)
            _apply()
        self._block.enter_context(_platforms(self.platforms))

    def __exit__(self, *_: object) -> None:
        self._block.close()
        with _lock:
            _in_blocks.remove(self)
            _apply()

    def __repr__(self) -> str:
        return f"<jaxsplice is on for {' and '.join(self.platforms)}>" if self.platforms else "<jaxsplice is off>"


def _apply() -> None:
    """Set the value for all threads, and leave JAX untouched if no thread has the switch on."""
    in_force = _for_good[-1].platforms if _for_good else ()
    if in_force or any(switch.platforms for switch in _in_blocks):
        _interception.install()
    else:
        _interception.uninstall()
    _platforms.set_global(in_force)


def enable(on: bool = True, *, platforms: Sequence[str] = ("cpu",)) -> Switch:
    """Fuses whatever JAX compiles from now on, whoever called `jit`, if the gain is expected to repay the build.

    `js.enable()` holds for good, in every thread. `with js.enable():` holds in this thread, for that block. Functions
    that were jitted earlier are compiled again. It changes speed and rounding, and nothing else.

    If a function cannot be built, it is left to XLA, and the first such failure gives a `FallbackWarning`. The logger
    `jaxsplice` says, at the level INFO, what was fused, what was left, and why.

    Args:
      on: false turns it off, for good or for a block. Functions that use `fuse` stay fused.
      platforms: as for `fuse`.
    """
    if not isinstance(on, bool):
        raise TypeError(f"enable takes True or False, but got {on!r}. To fuse one function, use jaxsplice.fuse")
    checked = _call.checked_platforms(platforms)
    return Switch(checked if on else ())
