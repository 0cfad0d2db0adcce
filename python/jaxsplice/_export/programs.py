"""Opens JAX's serialized export, and finds the modules in it."""

import functools
from collections.abc import Iterator
from typing import Any

import jax

from .. import _call, _compat, _module
from .._base.errors import LoadError, UnsupportedError
from .container import Contents

# JAX cannot serialize its own effects, so they are taken out and listed by these names.
_EFFECTS = {
    "io": _compat.IO_EFFECTS[False],
    "ordered io": _compat.IO_EFFECTS[True],
    "debug": _compat.DEBUG_EFFECTS[False],
    "ordered debug": _compat.DEBUG_EFFECTS[True],
    "ffi": _compat.FFI_EFFECT,
}


def serialize(exported: Any, vjp_order: int) -> tuple[bytes, list[list[list[str]]]]:
    names, listed = {effect: name for name, effect in _EFFECTS.items()}, []

    def without_effects(order: Any) -> Any:
        sides = order.ordered_effects, order.unordered_effects
        if unknown := {*sides[0], *sides[1]} - set(names):
            raise UnsupportedError(f"cannot export a function with the effect {unknown.pop()}")
        listed.append([[names[effect] for effect in side] for side in sides])
        return _compat.with_effects(order, (), (), without_effects)

    return bytes(without_effects(exported).serialize(vjp_order=vjp_order)), listed


def _with_effects(listed: list[list[list[str]]], order: Any) -> Any:
    ordered, unordered = (tuple(_EFFECTS[name] for name in side) for side in listed[0])
    twins = _compat.with_unordered_twins(ordered) - {*ordered, *unordered}  # older files do not list them
    unordered += tuple(effect for effect in _EFFECTS.values() if effect in twins)
    return _compat.with_effects(order, ordered, unordered, functools.partial(_with_effects, listed[1:]))


def deserialize(contents: Contents, what: str) -> tuple[Any, list[_module.Module]]:
    """With the distinct modules of the function and of its derivatives."""
    try:
        exported = _with_effects(contents.effects, jax.export.deserialize(bytearray(contents.program)))
        found = dict.fromkeys(data for order in _orders(exported) for data in _module_bytes(order))
    except Exception as error:
        raise LoadError(
            f"JAX {jax.__version__} cannot read {what}, which was saved with JAX {contents.made_with['jax']}: {error}. "
            "It needs that JAX or a later one, and any pytree types of its arguments to be registered"
        ) from error
    return exported, list(map(_module.read, found))


def _orders(exported: Any) -> Iterator[Any]:
    yield exported
    if exported.has_vjp():
        yield from _orders(exported.vjp())


def _module_bytes(exported: Any) -> list[bytes]:
    with _compat.parsed_export(exported) as program:
        return [data for data, _ in _call.find_modules(program)]


def callbacks(modules: list[_module.Module], kind: _module.CallbackKind) -> dict[str, bytes]:
    """The data of each, by key."""
    calls = (thunk for module in modules for thunk in _module.walk(module.root) if isinstance(thunk, _module.Call))
    return {call.callback.key: call.callback.data for call in calls if call.callback.kind == kind}


def images(modules: list[_module.Module]) -> dict[bytes, _module.Launch | _module.Routine | _module.Ptx]:
    """A use of each, by digest."""
    thunks = (thunk for module in modules for thunk in _module.walk(module.root))
    return {
        thunk.image.digest: thunk
        for thunk in thunks
        if isinstance(thunk, _module.Launch | _module.Routine | _module.Ptx)
    }
