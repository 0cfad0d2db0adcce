"""The host's side of a channel."""

import itertools
import operator
import threading
import weakref
from collections.abc import Iterator
from types import TracebackType
from typing import Any, Self

import jax
import numpy as np

from .. import _native
from .._base.errors import ChannelClosedError, ChannelTimeoutError
from .._module.dtypes import DTYPES, NUMBERS
from .leaves import Leaf
from .results import show


class Channel:
    """A bounded, ordered queue of arrays or pytrees between running computations and Python threads.

    Traced code uses `send` and `recv`; Python uses `put`, `get` or iteration. As a context manager, it
    closes on leaving.

    Args:
      name: for messages, and for an export to find it by.
      capacity: how many items it holds before `put` and `send` wait.
      timeout: how many seconds a `send` or `recv` waits before it fails the computation. None is for ever.
    """

    __module__ = "jaxsplice"

    def __init__(self, name: str, capacity: int = 64, *, timeout: float | None = 300.0) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a channel's name must be a str, but got {name!r}")
        if not 1 <= operator.index(capacity) < 2**63:
            raise ValueError(f"a channel's capacity must be at least 1, but got {capacity}")
        self._name = name
        self._capacity = capacity
        self._timeout = _checked(timeout)
        self._queue = _native.Channel(name.encode(errors="backslashreplace").decode(), capacity)
        self._lock = threading.Lock()
        # The queue knows a structure by a text. Leaves are listed only if NumPy's view of them is not enough.
        self._texts: dict[tuple[Any, tuple[Leaf | None, ...]], str] = {}
        self._structures: dict[str, tuple[Any, tuple[Leaf | None, ...]]] = {}
        _by_age[next(_serials)] = self

    @property
    def name(self) -> str:
        """As it was given."""
        return self._name

    @property
    def capacity(self) -> int:
        """How many items it can hold."""
        return self._capacity

    @property
    def closed(self) -> bool:
        """Whether it refuses new items."""
        return self._queue.closed()

    def qsize(self) -> int:
        """How many items are waiting."""
        return self._queue.size()

    def put(self, x: Any, timeout: float | None = None) -> None:
        """Adds a copy of `x`, waiting for room for up to `timeout` seconds, or for ever.

        Raises:
          ChannelClosedError, ChannelTimeoutError: `x` was not added.
        """
        values, tree = jax.tree.flatten(x)
        pairs = [self._to_array(value) for value in values]
        text = self._structure_text(tree, [leaf for leaf, _ in pairs])
        numbers = [NUMBERS[leaf.carrier_dtype] for leaf, _ in pairs]
        if status := self._queue.put(text, [array for _, array in pairs], numbers, _checked(timeout)):
            raise self._failure(status, "full", timeout)

    def get(self, timeout: float | None = None) -> Any:
        """Removes the oldest item, waiting for one for up to `timeout` seconds, or for ever.

        Raises:
          ChannelClosedError: the channel is closed, and every item has been taken.
          ChannelTimeoutError: no item came.
        """
        item = self._queue.get(DTYPES, None if timeout is None else _checked(timeout))
        if type(item) is np.ndarray:
            return item
        if isinstance(item, int):
            raise self._failure(item, "empty", timeout)
        text, arrays = item
        tree, leaves = self._structures[text]
        for i, leaf in enumerate(leaves):
            if leaf is not None:
                arrays[i] = leaf.from_host(arrays[i].view(leaf.host_dtype))
        return tree.unflatten(arrays)

    def close(self) -> None:
        """Makes every later `put` and `send` fail, and wakes all who wait. Queued items can still be taken."""
        self._queue.close()

    def __iter__(self) -> Iterator[Any]:
        """Yields items until the channel is closed and empty."""
        while True:
            try:
                item = self.get()
            except ChannelClosedError:
                return
            yield item

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled callback that uses a channel gets the one of that name where it is loaded."""
        return named, (self._name, self._capacity, self._timeout)

    def __repr__(self) -> str:
        return f"<jaxsplice channel {self._name!r}, {self.qsize()} of {self._capacity} items{', closed' * self.closed}>"

    def _to_array(self, value: Any) -> tuple[Leaf, np.ndarray]:
        if isinstance(value, jax.core.Tracer):
            raise TypeError(f"put got a traced value. In traced code, use jaxsplice.send(<{self._name}>, x)")
        if isinstance(value, jax.Array) and not isinstance(value.dtype, np.dtype):
            return Leaf(value.dtype), np.asarray(jax.random.key_data(value), order="C")
        array = np.asarray(value, order="C")
        if not array.dtype.isnative:
            array = array.astype(array.dtype.newbyteorder("="))
        if array.dtype not in NUMBERS and (array.dtype.kind != "V" or array.dtype.itemsize != 1):
            raise TypeError(
                f"the channel {self._name!r} carries numeric arrays, but got {type(value).__name__} of {array.dtype}"
            )
        return Leaf(array.dtype), array

    def _structure_text(self, tree: Any, leaves: Any) -> str:
        structure = tree, tuple(None if leaf.dtype in NUMBERS else leaf for leaf in leaves)
        with self._lock:
            if structure not in self._texts:
                text = "".join([show(tree), *(f" with {leaf.dtype}" for leaf in structure[1] if leaf)])
                text = text.encode(errors="backslashreplace").decode()
                if text in self._structures:
                    text += f" (another, number {len(self._structures)})"
                self._texts[structure], self._structures[text] = text, structure
            return self._texts[structure]

    def _failure(self, status: int, state: str, timeout: float | None) -> Exception:
        if status == _native.CLOSED:
            return ChannelClosedError(f"the channel {self._name!r} is closed{' and empty' * (state == 'empty')}")
        return ChannelTimeoutError(f"the channel {self._name!r} was still {state} after {timeout} s")


_serials = itertools.count()
_by_age: weakref.WeakValueDictionary[int, Channel] = weakref.WeakValueDictionary()


def named(name: str, capacity: int, timeout: float | None) -> Channel:
    """The newest open channel with the name, or else a new one. Saved pickles call this, so it must stay."""
    channels = (reference() for reference in reversed(_by_age.valuerefs()))
    found = next((channel for channel in channels if channel and channel.name == name and not channel.closed), None)
    return found or Channel(name, capacity, timeout=timeout)


def _checked(timeout: float | None) -> float | None:
    if timeout is not None and not timeout >= 0:
        raise ValueError(f"a timeout must be None or at least 0 seconds, but got {timeout}")
    return None if timeout is None else float(timeout)
