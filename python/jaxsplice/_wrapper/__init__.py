"""Functions that jaxsplice makes from a user's, and that pickle whenever those do."""

import contextvars
import functools
import inspect
import pickle
import pkgutil
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import cloudpickle

_Made = tuple[Callable[..., Any], Sequence[Any], Mapping[str, Any]]
_by_value = contextvars.ContextVar("by_value", default=False)


class Wrapper:
    """Stands for `function`, which `make(*args, **kwargs)` has made. Pickles name this class, so it cannot move."""

    # functools.wraps copies a __dict__, which therefore holds only names and the doc.
    __slots__ = ("__dict__", "__weakref__", "_function", "_made")
    __name__: str
    __qualname__: str

    def __init__(self, function: Callable[..., Any], make: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        self._function = function
        self._made: _Made = make, args, kwargs
        functools.update_wrapper(self, function, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<jaxsplice {self._made[0].__name__} of {self.__qualname__}>"

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """As a decorator, it has taken the name by which pickle would find the user's function."""
        if not _by_value.get() and self._has_its_name():
            if self.__module__ not in ("__main__", "__mp_main__"):
                return pkgutil.resolve_name, (f"{self.__module__}:{self.__qualname__}",)
            token = _by_value.set(True)
            try:
                return pickle.loads, (cloudpickle.dumps(self),)
            finally:
                _by_value.reset(token)
        # The state comes afterwards, since a rule may refer to the function that it is for.
        return object.__new__, (type(self),), self._made

    def __setstate__(self, made: _Made) -> None:
        make, args, kwargs = made
        Wrapper.__init__(self, make(*args, **kwargs)._function, make, *args, **kwargs)

    def _has_its_name(self) -> bool:
        found: object = sys.modules.get(self.__module__)
        for name in self.__qualname__.split("."):
            found = inspect.getattr_static(found, name, None)
        return found is self
