"""How a module refers to a callable: as an object of this process, or by a registered name."""

import collections
import hashlib
import itertools
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from .. import _call, _compat, _module, _native
from .._base.errors import LoadError, UnsupportedError
from . import environment, ordering, pickles
from .adapter import Adapter
from .convention import Convention

_Function = TypeVar("_Function", bound=Callable[..., Any])

_ordinals: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)
_registered: dict[str, Callable[..., Any]] = {}


def register_callback(name: str, fn: _Function) -> _Function:
    """Makes callbacks of `fn` refer to it by `name`, and returns `fn`.

    Such a program holds no object of this process, so it can be exported, and runs in any process that
    registers the name. Registering a name again replaces the function for programs compiled afterwards.
    """
    if not isinstance(name, str) or not name or not name.isprintable():
        raise TypeError(f"a callback's name must be a printable, non-empty str, but got {name!r}")
    if not callable(fn):
        raise TypeError(f"the callback {name!r} must be callable, but got {type(fn).__name__}")
    _registered[name] = fn
    _call.register()  # for a program that JAX itself loads
    return fn


def live_key(stem: str) -> str:
    """The same in each run of a program, so that JAX's compilation cache hits; never reused in one."""
    return f"{stem}#{next(_ordinals[stem])}".encode(errors="backslashreplace").decode()


def reference(
    ctx: _compat.LoweringContext, name: str, fn: Callable[..., Any], convention: Convention, has_effect: bool
) -> _module.Callback:
    environment.prepare()
    exporting = _compat.is_exporting(ctx)
    if has_effect and not exporting:
        ordering.mark(ctx, ordering.Mark.CALLBACK)
    obstacle = "it is an object of this process. Give it a name with jaxsplice.register_callback"
    if known := _name_of(fn):
        try:
            return _module.Callback(_module.CallbackKind.NAMED, known, convention.to_json(), has_effect)
        except TypeError as error:
            name, obstacle = known, f"{error}. Use tuples, lists and dicts"
    if exporting and (saving := pickles.current()) and saving.may_pickle:
        return pickles.reference(saving, name, fn, convention, has_effect)
    if exporting:
        raise UnsupportedError(
            f"cannot export the callback {name}: {obstacle}, or pass pickle_callbacks=True to jaxsplice.export.save"
        )
    code = getattr(getattr(fn, "__code__", None), "co_code", b"")
    key = live_key(f"{name}#{hashlib.sha256(code).hexdigest()[:8]}")
    ctx.module_context.add_keepalive(_native.live_callback(key, Adapter(name, fn, convention)))
    return _module.Callback(_module.CallbackKind.LIVE, key, has_effect=has_effect)


def _name_of(fn: Callable[..., Any]) -> str | None:
    # Each look-up of a method makes a new object, so those compare by what they bind.
    is_method = isinstance(fn, types.MethodType | types.BuiltinMethodType)
    matches = (
        name for name, known in reversed(list(_registered.items())) if known is fn or (is_method and fn == known)
    )
    return next(matches, None)


def registered(name: str) -> Callable[..., Any]:
    if name not in _registered:
        raise LoadError(f"no callback is named {name!r}. Call jaxsplice.register_callback({name!r}, fn) first")
    return _registered[name]


def _resolve(key: bytes, convention: bytes) -> Adapter:
    environment.prepare()
    name = key.decode(errors="replace")
    return Adapter(name, registered(name), Convention.from_json(convention))


_native.set_resolver(_module.CallbackKind.NAMED, _resolve)
