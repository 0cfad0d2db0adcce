"""Callables that travel in an export as pickles. A module names one by its digest."""

import contextlib
import contextvars
import hashlib
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from .. import _module, _native
from .._base.errors import LoadError, UnsupportedError
from . import environment
from .adapter import Adapter
from .convention import Convention


@dataclass
class Saving:
    """The state of one jaxsplice.export.save."""

    may_pickle: bool
    pickles: dict[str, bytes] = field(default_factory=dict)
    channels: dict[str, object] = field(default_factory=dict)


_saving: contextvars.ContextVar[Saving | None] = contextvars.ContextVar("saving", default=None)
# By digest: the pickle, and its name, callable and any convention. Only what the user has trusted gets here.
loaded: dict[str, tuple[bytes, tuple[str, Callable[..., Any], Convention | None]]] = {}


@contextlib.contextmanager
def saving(may_pickle: bool) -> Iterator[Saving]:
    token = _saving.set(state := Saving(may_pickle))
    try:
        yield state
    finally:
        _saving.reset(token)


def current() -> Saving | None:
    return _saving.get()


def reference(
    state: Saving, name: str, fn: Callable[..., Any], convention: Convention, has_effect: bool
) -> _module.Callback:
    import cloudpickle

    try:
        data = convention.to_json()  # unlike JAX's trees, this does not depend on its version
    except TypeError:
        data = b""
    try:
        blob = cloudpickle.dumps((name, fn, None if data else convention))
    except Exception as error:
        raise UnsupportedError(
            f"cannot pickle the callback {name}: {error}. Give it a name with jaxsplice.register_callback instead"
        ) from error
    key = hashlib.sha256(blob).hexdigest()
    state.pickles[key] = blob
    return _module.Callback(_module.CallbackKind.PICKLED, key, data, has_effect)


def trust(blob: bytes) -> None:
    try:
        loaded[hashlib.sha256(blob).hexdigest()] = blob, pickle.loads(blob)
    except Exception as error:
        raise LoadError(
            f"a callback could not be unpickled: {error!r}. Install the packages that it uses, in the same versions"
        ) from error


def _resolve(key: bytes, data: bytes) -> Adapter:
    if (found := loaded.get(key.decode(errors="replace"))) is None:
        raise LoadError("the module calls a pickle that is not trusted. Use jaxsplice.export.load(path, trust=True)")
    environment.prepare()
    name, fn, convention = found[1]
    return Adapter(name, fn, convention or Convention.from_json(data))


_native.set_resolver(_module.CallbackKind.PICKLED, _resolve)
