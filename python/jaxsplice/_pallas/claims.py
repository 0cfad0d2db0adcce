"""Decides which pallas_calls jaxsplice compiles: those that it made and marked, and all while `enable` is on."""

import threading
from collections.abc import Callable
from typing import Any

from . import cores, lowering
from .promises import MARK

_lock = threading.Lock()
_switches: set[object] = set()  # one for each `enable` that has not ended
_has_marked_calls = False
_undo: Callable[[], None] | None = None  # takes our rules back, while JAX has them


def claim_marked_calls() -> None:
    global _has_marked_calls
    _has_marked_calls = True
    _update()


def switch_on(switch: object) -> None:
    _switches.add(switch)
    _update()


def switch_off(switch: object) -> None:
    _switches.discard(switch)
    _update()


def _update() -> None:
    """Give JAX our rules, or take them back, so that it has them only while some call may need them."""
    from .._compat import pallas  # importing Pallas is slow

    global _undo
    with _lock:
        is_needed = _has_marked_calls or bool(_switches)
        if is_needed and _undo is None:
            _undo = pallas.take_pallas_calls(_our_platforms, lowering.lower, cores.as_pallas_call)
        elif not is_needed and _undo is not None:
            _undo()
            _undo = None


def _our_platforms(params: dict[str, Any]) -> tuple[str, ...]:
    """Return the platforms for which jaxsplice compiles a call with these parameters.

    On a GPU, a call that names one of JAX's back ends goes to that back end. A call that jaxsplice did not make goes to
    JAX's default back end, if there is one.
    """
    from .._compat import pallas

    is_marked = MARK in (params["metadata"] or {})
    if params["interpret"] or not (is_marked or _switches):
        return ()
    if pallas.names_gpu_back_end(params):
        return ("cpu",)
    return ("cpu", "cuda") if is_marked or not pallas.has_default_gpu_back_end() else ("cpu",)
