"""Prepares the process for callbacks."""

import atexit
import contextlib
import os
import sys
import threading
from typing import Any

import jax

from .. import _compat, _native
from .._base.once import once

_device: Any = None


@once
def prepare() -> None:
    """Makes a private, synchronous device the default one inside callbacks.

    A callback that calls JAX on the caller's device would queue behind the very computation that it is
    part of, and deadlock once the caller has filled that queue.
    """
    global _device
    (_device,) = _compat.make_private_devices(1)
    _native.set_callback_options(_compat.callback_options(_device))


def host_device() -> contextlib.AbstractContextManager[Any]:
    """A context in which this thread's JAX work runs on the private device that callbacks use.

    A thread that serves a channel needs it, if it uses JAX. On the usual device, its work would queue
    behind the computation that is waiting for it.
    """
    prepare()
    context: contextlib.AbstractContextManager[Any] = jax.default_device(_device)
    return context


def _shut_down() -> None:
    """Lets pending effects happen, as JAX does, except after Ctrl-C. Callbacks that have not started by then fail."""
    try:
        if getattr(sys, "last_type", None) is KeyboardInterrupt and not hasattr(sys, "ps1"):
            _native.close_interpreter()
        _native.close_channels()
        if _device is not None:
            # Nobody is left to catch a failure, and what nobody could have seen has been logged.
            with contextlib.suppress(Exception):
                jax.effects_barrier()
    finally:
        _native.close_interpreter()


_native.set_main_thread(threading.main_thread().ident or 0)
os.register_at_fork(after_in_child=lambda: _native.set_main_thread(threading.get_ident()))
atexit.register(_shut_down)
