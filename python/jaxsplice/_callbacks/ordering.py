"""Makes JAX keep its promises about effects, in programs that have ours.

Above all, the failure of one program with ordered effects must not fail those that follow it. JAX orders programs by
waiting for a token from the one before, and raises if that one failed. So a program of ours leaves a token that only
waits, and reports its failure once, to jax.effects_barrier.
"""

import contextlib
import enum
import logging
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Token

from .. import _call, _compat, _native
from .._base.once import once
from .._compat import repairs

_LATEST = "jaxsplice"  # a key among the barrier's tokens that JAX's own programs do not overwrite


class Mark(enum.Enum):
    """Put in a program's keepalive list."""

    CALLBACK = enum.auto()
    CHANNEL = enum.auto()


class _Run:
    """One run of a program of ours, as jax.effects_barrier sees it."""

    def __init__(self, tokens: list[Any], has_channel: bool) -> None:
        self._tokens, self._has_channel = tokens, has_channel

    def raise_failure(self) -> None:
        """Waits for it to end. Only the first call raises."""
        failures = []
        for token in self._tokens:
            try:
                token.block_until_ready()
            except jax.errors.JaxRuntimeError as error:
                failures.append(error)
        self._tokens = []
        if failures:
            raise failures[0]

    def block_until_ready(self) -> None:
        self.raise_failure()
        if message := _native.drain_backlogs():
            raise jax.errors.JaxRuntimeError(f"jaxsplice: {message}")

    def forget(self) -> None:
        try:
            self.raise_failure()
        except jax.errors.JaxRuntimeError as error:
            # A callback's failure is in its results, or was logged when it happened.
            if self._has_channel:
                logging.getLogger("jaxsplice").error("an earlier computation failed: %s", error)


class _Forgiving:
    """Stands for the array in a token. JAX only waits for that, and gives the next program a new one."""

    def __init__(self, token: Any) -> None:
        self._token = token

    def block_until_ready(self) -> None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            self._token.block_until_ready()


@once
def install() -> bool:
    """Called on tracing an operation with an effect, so that other programs run in an untouched JAX.

    Returns whether jax.effects_barrier waits for the callbacks that a GPU does not wait for.
    """
    repairs.TOKEN_ONLY_CALLS.install(lambda keepalive: bool(_marks(keepalive)))
    repairs.HOISTED_EFFECTS.install(lambda eqn: bool(eqn.effects) and isinstance(eqn.params.get("op"), _call.Op))
    return repairs.FAILED_TOKENS.install(_after_dispatch)


def _marks(keepalive: Sequence[Any]) -> set[Mark]:
    return {item for item in keepalive if isinstance(item, Mark)}


def mark(ctx: _compat.LoweringContext, kind: Mark) -> None:
    ctx.module_context.add_keepalive(kind)


def _after_dispatch(keepalive: Sequence[Any], ordered_effects: Sequence[Any], devices: Sequence[Any]) -> None:
    if not (marks := _marks(keepalive)):
        return
    tokens, waited_for = _compat.current_tokens(), _compat.barrier_tokens()
    own = [*(tokens[effect] for effect in ordered_effects), *(waited_for[device] for device in devices)]
    run = _Run(own, Mark.CHANNEL in marks)
    for effect in ordered_effects:
        tokens[effect] = Token(_Forgiving(tokens[effect]))
        if effect in waited_for:
            waited_for[effect].forget()
    waited_for.update(dict.fromkeys([*ordered_effects, *devices, _LATEST], run))


def wait_for(effect: Any) -> None:
    """Waits for this thread's earlier programs with an ordered effect."""
    tokens = _compat.current_tokens()
    try:
        if effect in tokens:
            tokens[effect].block_until_ready()
    except jax.errors.JaxRuntimeError:
        del tokens[effect]
        raise


def finish(effect: Any) -> None:
    """Waits for the program of ours that this thread has just started, and raises its failure."""
    if install():
        _compat.barrier_tokens()[effect].raise_failure()
    else:
        wait_for(effect)
