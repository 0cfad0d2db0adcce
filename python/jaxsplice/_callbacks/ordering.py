"""Makes JAX keep its promises about effects, in programs that have ours.

Above all, the failure of one program with ordered effects must not fail those that follow it.
JAX orders programs by waiting for a token from the one before, and raises if that one failed. When the
token came from a program of ours, this waits first, and drops it if it failed.
"""

import enum
import logging
import threading
from typing import Any

import jax

from .. import _call, _compat, _native
from .._once import once


class Mark(enum.Enum):
    """Put in a program's keepalive list."""

    CALLBACK = enum.auto()
    CHANNEL = enum.auto()


class _Latest(threading.local):
    def __init__(self) -> None:
        self.tokens: dict[Any, tuple[Any, set[Mark]]] = {}  # by effect


_latest = _Latest()


@once
def install() -> None:
    """Called on tracing an operation with an effect, so that other programs run in an untouched JAX."""
    _compat.watch_effectful_runs(_before, _after)
    _compat.keep_tokens_in_compiled_calls()
    _compat.clear_tokens_after_failed_barrier()
    _compat.extend_barrier(_drain)
    _compat.inline_token_only_calls(lambda keepalive: bool(_marks(keepalive)))
    _compat.keep_in_scans(lambda eqn: bool(eqn.effects) and isinstance(eqn.params.get("op"), _call.Op))


def _drain() -> None:
    if failure := _native.drain_backlogs():
        raise jax.errors.JaxRuntimeError(f"jaxsplice: {failure}")


def _marks(keepalive: Any) -> set[Mark]:
    return {item for item in keepalive or () if isinstance(item, Mark)}


def mark(ctx: _compat.LoweringContext, kind: Mark) -> None:
    ctx.module_context.add_keepalive(kind)


def wait_for(effect: Any) -> None:
    """Waits for this thread's earlier programs with an ordered effect."""
    tokens = _compat.current_tokens()
    try:
        if effect in tokens:
            tokens[effect].block_until_ready()
    except jax.errors.JaxRuntimeError as error:
        token, marks = _latest.tokens.get(effect, (None, set()))
        if tokens.pop(effect) is not token:
            raise
        # A callback's failure is in its results, or was logged when it happened.
        if Mark.CHANNEL in marks:
            logging.getLogger("jaxsplice").error("an earlier computation failed: %s", error)


def _before(program: Any) -> None:
    for effect in program.ordered_effects:
        if effect in _latest.tokens and _latest.tokens[effect][0] is _compat.current_tokens().get(effect):
            wait_for(effect)


def _after(program: Any) -> None:
    if program.ordered_effects and (marks := _marks(program.keepalive)):
        _latest.tokens.update({effect: (_compat.current_tokens()[effect], marks) for effect in program.ordered_effects})
