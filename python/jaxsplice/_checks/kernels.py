"""Checks for what only native code gets wrong: indices out of range, and races between threads."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .. import _kernels
from .compare import assert_same

# A batch grows until it takes so long that threads are sure to overlap, or its arrays reach this size.
_RACE_SECONDS, _RACE_BYTES = 0.01, 64 << 20
_GROWTH, _REPEATS = 16, 4


def check_indices(f: Callable[..., Any], args: Sequence[Any]) -> bool:
    """Runs `f` with every kernel that has its source built as by `checked=True`. Returns whether it has any kernel."""
    with _kernels.with_checked_indices() as met:
        try:
            lowered = jax.jit(lambda *xs: f(*xs)).lower(*args)
        except jax.errors.JAXTypeError:  # the check of jit reports that it cannot be traced
            return False
    if met:
        try:
            jax.block_until_ready(lowered.compile()(*args))
        except jax.errors.JaxRuntimeError as error:
            # Any other failure shows again without checks, unless it is from this build's having its own globals.
            if any(words in str(error) for words in (" is out of range for ", " upper bound ", " lower bound ")):
                raise AssertionError(str(error)) from None
    return bool(met)


def check_threads(mapped: Callable[..., Any], rows: Sequence[Any], expected: Any) -> None:
    """`mapped` gives `expected` for a few `rows`. It must also for many copies of them."""
    row_bytes = sum(x.nbytes for x in jax.tree.leaves((rows, expected)))
    most, copies = max(_RACE_BYTES // max(row_bytes, 1), 1), 1
    while copies < most:
        copies = min(copies * _GROWTH, most)
        tiled, wanted = jax.tree.map(lambda x, n=copies: jnp.tile(x, (n, *[1] * (x.ndim - 1))), (rows, expected))
        jax.block_until_ready(mapped(*tiled))
        start = time.perf_counter()
        jax.block_until_ready(mapped(*tiled))
        if time.perf_counter() - start > _RACE_SECONDS:
            break
    for _ in range(_REPEATS if copies > 1 else 0):
        try:
            assert_same(mapped(*tiled), wanted, "on a large batch")
        except AssertionError as error:
            raise AssertionError(f"{error}. If the code is not thread-safe, load it with serial=True") from None
