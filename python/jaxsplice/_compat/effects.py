"""JAX's own effects, so that our callbacks are ordered against JAX's, and the tokens that carry that order."""

from collections.abc import Callable, Collection
from typing import Any

import jax
from jax._src import dispatch
from jax.experimental import io_callback
from jax.extend.core import Effect


def _effect_of(operation: Callable[[], Any]) -> Effect:
    effects: set[Effect] = set(jax.make_jaxpr(operation)().effects)
    return effects.pop()


# Both by `ordered`.
IO_EFFECTS = {
    False: _effect_of(lambda: io_callback(print, None)),
    True: _effect_of(lambda: io_callback(print, None, ordered=True)),
}
DEBUG_EFFECTS = {
    False: _effect_of(lambda: jax.debug.callback(print)),
    True: _effect_of(lambda: jax.debug.callback(print, ordered=True)),
}
FFI_EFFECT = _effect_of(jax.ffi.ffi_call("jaxsplice", (), has_side_effect=True))
_UNORDERED_TWINS = {effects[True]: effects[False] for effects in (IO_EFFECTS, DEBUG_EFFECTS)}
ORDERED_EFFECTS = tuple(_UNORDERED_TWINS)


def with_unordered_twins(effects: Collection[Effect]) -> set[Effect]:
    """A function from `.compile()` passes no tokens from its second call on, unless it has an unordered effect too."""
    return {*effects, *(_UNORDERED_TWINS[effect] for effect in effects if effect in ORDERED_EFFECTS)}


def current_tokens() -> dict[Effect, Any]:
    """This thread's tokens, from the latest program that had each ordered effect."""
    return dispatch.runtime_tokens.current_tokens


def barrier_tokens() -> dict[Any, Any]:
    """The other things that jax.effects_barrier waits for on this thread. JAX keeps one for each device."""
    return dispatch.runtime_tokens.output_runtime_tokens
