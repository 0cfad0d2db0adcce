"""Setting up on first use."""

import functools
import threading
from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")


def once(function: Callable[[], _Result]) -> Callable[[], _Result]:
    """Keeps the result of the first call that succeeds. Unlike with functools.cache, other threads wait for it."""
    lock, cached = threading.Lock(), functools.cache(function)

    @functools.wraps(function)
    def call() -> _Result:
        with lock:
            return cached()

    return call
