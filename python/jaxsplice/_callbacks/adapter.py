"""Fits a user's callable to the flat calls that the C++ side makes."""

import functools
import logging
import re
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import numpy as np

from .. import _compat
from . import loans, looping, results
from .convention import Convention
from .device_loans import DeviceBuffer, DeviceContext
from .leaves import Leaf

_last_error: BaseException | None = None


def last_error() -> BaseException | None:
    """The exception that the latest failed callback raised, or None if none has failed.

    JAX reports a failure with an exception of its own, which holds only the text of this one.
    """
    return _last_error


class Adapter:
    """The C++ side calls `function` with one NumPy array for each argument, of the dtypes in `dtypes`.

    It copies the results out itself if they are as declared, after `flatten` unless that is None.
    Anything else goes through `conform`. It passes any exception to `report`.

    With a `lent_type`, it instead passes arrays of that type over XLA's memory, results first. If any is
    still in use afterwards, it copies each of `views_of` them out, and calls `refuse_kept`.
    """

    views_of = staticmethod(loans.views_of)

    def __init__(self, name: str, fn: Callable[..., Any], convention: Convention) -> None:
        self._name, self._fn = name, fn
        self._convention = convention
        self.dtypes = tuple(leaf.host_dtype for leaf in (*convention.argument_leaves, *convention.result_leaves))
        self.lent_type = loans.Buffer if convention.style == "buffer" else None
        fit: Any = {"buffer": _lending, "update": _updating}.get(convention.style, _flat)
        self.function = fit(fn, convention)
        if convention.loop:
            kind = looping.Elements if convention.loop.vectorize else looping.Parts
            self.function = functools.partial(kind, self.function, convention)
        self.flatten: Callable[[Any], Sequence[Any]] | None = convention.results.flatten_up_to
        if (
            convention.style == "debug"
            or convention.loop
            or any(leaf.needs_python for leaf in convention.result_leaves)
        ):
            self.flatten = _no_leaves
        elif convention.results.num_nodes == 1:
            self.flatten = None
        if convention.x64 != _compat.x64_enabled_globally():
            self.function = _with_x64(self.function, convention.x64)

    def conform(self, result: Any, shapes: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
        if self._convention.style == "debug":
            return []
        if isinstance(result, looping.Elements | looping.Parts):
            return result.conform(self._name, shapes)
        return results.conform(self._name, result, self._convention, shapes)

    def call_on_device(self, stream: int, device: int, addresses: list[int], shapes: list[tuple[int, ...]]) -> None:
        """In place of `function`, for a buffer callback on a GPU. The arguments come first."""
        count, places = (
            len(self._convention.argument_leaves),
            enumerate(zip(addresses, shapes, self.dtypes, strict=True)),
        )
        lent = [DeviceBuffer(*place, k >= count, stream, device) for k, place in places]
        function = _with_x64(_lending(self._fn, self._convention, DeviceContext(stream)), self._convention.x64)
        try:
            if function(*lent[count:], *lent[:count]) is not None:
                self.refuse_result()
        finally:
            for buffer in lent:
                buffer.take_back()

    def refuse_result(self) -> NoReturn:
        raise TypeError(f"{self._name} must write its results into `out` and return None, but returned something")

    def refuse_kept(self, index: int) -> NoReturn:
        count = len(self._convention.result_leaves)
        raise BufferError(
            f"{self._name} kept a view of its {f'output {index}' if index < count else f'operand {index - count}'}, "
            "but that is XLA's memory, lent for the length of the call. Keep a copy, from np.array, instead"
        )

    def report(self, error: BaseException) -> str:
        """Records a failure, and returns the message for JAX's exception."""
        global _last_error
        _last_error = error
        summary = traceback.format_exception_only(error)[-1].strip()
        if isinstance(error, AttributeError) and isinstance(error.obj, np.ndarray):
            summary += ". It gets NumPy arrays; use jnp.asarray where it needs JAX's"
        if self._convention.style == "gufunc" and re.search(
            "converted to Python scalars|truth value of an array", summary
        ):
            summary += ". If it takes just one element of a batch, pass vectorize=True to host_op"
        text = f"the callback {self._name} failed with {summary}\n\n{''.join(traceback.format_exception(error))}"
        text = text.encode(errors="backslashreplace").decode()
        # A program that returns nothing has no result whose use would raise.
        if not self._convention.result_leaves and isinstance(error, Exception):
            logging.getLogger("jaxsplice").error("%s", text)
        return text


def _no_leaves(result: Any) -> list[Any]:
    return []


def name_of(fn: Callable[..., Any]) -> str:
    """The same in every run of a program, so never a repr, which may hold an address."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    name = getattr(fn, "__qualname__", None) or getattr(fn, "__name__", None)
    return name if isinstance(name, str) else type(fn).__qualname__


def _flat(fn: Callable[..., Any], convention: Convention) -> Callable[..., Any]:
    leaves, unflatten = convention.argument_leaves, convention.arguments.unflatten

    def call(*arrays: Any) -> Any:
        args, kwargs = unflatten(arrays)
        return fn(*args, **kwargs)

    flat = fn if convention.is_positional else call
    if not any(leaf.needs_python for leaf in leaves):
        return flat
    return lambda *arrays: flat(*map(Leaf.from_host, leaves, arrays))


def _lending(fn: Callable[..., Any], convention: Convention, context: Any = None) -> Callable[..., Any]:
    count, context = len(convention.result_leaves), context or loans.ExecutionContext()
    if convention.is_positional and convention.results == jax.tree.structure(0):
        return functools.partial(fn, context)

    def call(*arrays: Any) -> Any:
        args, kwargs = convention.arguments.unflatten(arrays[count:])
        return fn(context, convention.results.unflatten(arrays[:count]), *args, **kwargs)

    return call


def _updating(fn: Callable[..., Any], convention: Convention) -> Callable[..., Any]:
    read_only = [k for k in range(len(convention.argument_leaves)) if k not in convention.updated]

    def call(*arrays: Any) -> Any:
        for k in read_only:
            arrays[k].flags.writeable = False
        returned = fn(*arrays)
        for item in returned if isinstance(returned, tuple | list) else [returned]:
            if isinstance(item, np.ndarray | np.number | jax.Array) and not any(item is array for array in arrays):
                raise TypeError("it returned an array, which goes nowhere. Write into an argument, as in x[...] = ...")
        return tuple(arrays[k] for k in convention.updated)

    return call


def _with_x64(function: Callable[..., Any], enabled: bool) -> Callable[..., Any]:
    """JAX inside the callback then keeps the dtypes that the callback was traced with."""

    def call(*arrays: Any) -> Any:
        with jax.enable_x64(enabled):
            return function(*arrays)

    return call
