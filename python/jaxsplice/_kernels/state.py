"""C++ objects that Python makes, and that kernels take as attributes.

A compiled function that captured a handle keeps its object alive. One that takes the handle as an argument must not:
JAX caches it for good, yet it can never be called again once the handle is closed. So inside such a function, kernels
get a *loan*, which names the object without holding it.
"""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jax

from .. import _call, _compat, _module, _native
from .overload import Param

_LOAN_SUFFIX = " on loan"  # as in loaded_module.cc
# Closing waits this long for calls that may still need the object. After that, a thread waits for them.
_CLOSING_SECONDS = 0.05


@dataclass(eq=False)
class Resource:
    """Whatever holds this keeps the object alive: its handle, and the traces and lowerings that use it."""

    key: str
    type_name: str
    image: _module.Image
    native: _native.StateObject | None  # a loan may have none
    is_open: bool = True
    loan: "Resource | None" = None  # made when a traced function first gets the handle as an argument

    def lend(self) -> "Resource":
        if self.loan is None:
            self.loan = dataclasses.replace(self, key=self.key + _LOAN_SUFFIX, native=None)
        return self.loan


class State:
    """A handle to a C++ object from `JAXSPLICE_STATE`. Pass it to kernels of the same library, as an attribute.

    The object is destroyed once the handle is closed or collected, and every compiled function that captured it is
    gone. A handle is a context manager, and a pytree with no leaves.
    """

    __module__ = "jaxsplice.cpp"

    def __init__(self, resource: Resource) -> None:
        self._type_name = resource.type_name
        self._lender: State | None = None  # the handle that this one stands for in a traced function
        # The finalizer alone holds the resource, so that closing and collecting are one thing.
        self._release = weakref.finalize(self, _release, resource)

    def close(self) -> None:
        """Gives the object up. Using the handle afterwards raises `ValueError`, and closing it again does nothing."""
        self._release()

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return not self._release.alive

    def _resource(self, label: str = "the state") -> Resource:
        if not (pending := self._release.peek()):
            raise ValueError(f"{label}, a {self._type_name}, is closed. Make a new one, or close it later")
        resource: Resource = pending[2][0]
        return resource

    def __enter__(self) -> "State":
        self._resource()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<jaxsplice state {self._type_name}{', closed' * self.closed}>"

    def __deepcopy__(self, _: object) -> "State":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"cannot pickle {self!r}, which is a C++ object. Make it again in the other process")


def _flatten(state: State) -> tuple[tuple[()], State]:
    resource = state._resource()
    if state._lender is None and _compat.is_staging():
        # A traced function has captured the handle and passes it on, so what it calls must keep the object too.
        resource.lend().native = resource.native
    return (), state._lender or state


def _unflatten(state: State, _: Sequence[Any]) -> State:
    if not _compat.is_staging():
        return state
    argument = object.__new__(State)
    vars(argument).update(vars(state), _lender=state)
    return argument


jax.tree_util.register_pytree_node(State, _flatten, _unflatten)


def resource_for_call(label: str, value: Any, param: Param, image: _module.Image) -> Resource:
    resource = resource_of(label, value, param, image)
    return resource.lend() if value._lender is not None and _compat.is_staging() else resource


def resource_of(label: str, value: Any, param: Param, image: _module.Image) -> Resource:
    wanted = param.meaning.name
    if not isinstance(value, State):
        raise TypeError(f"{label} must be a {wanted} that the library has made, but got {type(value).__name__}")
    resource = value._resource(label)
    if resource.type_name != wanted:
        raise TypeError(f"{label} must be a {wanted}, but got a {resource.type_name}")
    if resource.image.digest != image.digest:
        raise TypeError(f"{label} was made by another library, whose {wanted} may differ. Make it with this one")
    return resource


# What calls outside jit have compiled. JAX's own cache would keep their objects for good.
_compiled: dict[_call.Op, tuple[Callable[..., Sequence[Any]], Sequence[Resource]]] = {}


def run_eagerly(op: _call.Op, resources: Sequence[Resource], operands: Sequence[Any]) -> Sequence[Any] | None:
    if not resources:
        return None
    entry = _compiled.get(op) or (jax.jit(lambda *arrays: _call.bind(op, *arrays)), resources)
    if all(resource.is_open for resource in resources):
        _compiled[op] = entry
    with jax.disable_jit(False):
        return list(entry[0](*operands))


def _release(resource: Resource) -> None:
    closed = [resource, *([resource.loan] if resource.loan else [])]
    for each in closed:
        each.is_open = False
    for op, (_, resources) in _compiled.copy().items():
        if any(each in resources for each in closed):
            _compiled.pop(op, None)
    if resource.loan is not None:
        _keep_for_pending_calls(resource)


def _keep_for_pending_calls(resource: Resource) -> None:
    """JAX runs calls in the background, so one that has the object on loan may not have started yet."""
    pending = [x for x in jax.live_arrays() if not x.is_ready()]
    pending += [*_compat.current_tokens().values(), *_compat.barrier_tokens().values()]

    def wait(_kept: Resource) -> None:
        for x in pending:
            with contextlib.suppress(RuntimeError):  # whoever uses the result sees its error
                x.block_until_ready()

    if pending and not threading.main_thread().is_alive():  # Python is ending, and starts no more threads
        resource.lend().native = resource.native
    elif pending:
        thread = threading.Thread(target=wait, args=[resource], daemon=True)
        thread.start()
        thread.join(_CLOSING_SECONDS)
