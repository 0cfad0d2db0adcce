"""Checks that a transformation leaves a function's results as they are."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import _call, _compat
from .._base.errors import UnsupportedError
from .._call import poison
from . import Unavailable, kernels
from .compare import assert_same, is_inexact, widened

Function = Callable[..., Any]


def _compiled(f: Function) -> Any:
    """Never one that JAX has compiled before."""
    return jax.jit(lambda *args: f(*args))


def outputs_written(f: Function, args: Sequence[Any]) -> None:
    results = []
    for byte in (0x00, 0xFF, 0x00):
        with poison.filling_with(byte):
            results.append(_compiled(f)(*args))
    assert_same(results[2], results[0], "the function is not pure: on a second call")
    try:
        assert_same(results[1], results[0], "with other bytes in the outputs beforehand")
    except AssertionError as error:
        raise AssertionError(f"an output is left unwritten, or read before it is written: {error}") from None


def operands_kept(args: Sequence[Any], before: Sequence[Any]) -> None:
    for i, (x, copy) in enumerate(zip(jax.tree.leaves(args), before, strict=True)):
        if widened(x).tobytes() != copy.tobytes():
            raise AssertionError(f"the function wrote to its operand {i}. Have it work on a copy")


def jit(f: Function, args: Sequence[Any]) -> None:
    expected, compiled = f(*args), _compiled(f)
    for context in ("under jit", "on a second call under jit"):
        assert_same(compiled(*args), expected, context)


def _variants(arg: Any, count: int) -> list[Any]:
    """Distinct, but near enough to stay in most functions' domains."""
    return [jax.tree.map(lambda x, k=k: x * (1 - k / 64) if is_inexact(x) else x, arg) for k in range(count)]


def _stack(items: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *xs: jnp.stack(xs), *items)


def _batch(f: Function, args: Sequence[Any], axes: Sequence[int | None], size: int) -> tuple[list[Any], Any]:
    """Batched arguments, and the results of one call for each row."""
    if not jax.tree.leaves(args):
        raise Unavailable("there are no operands")
    columns = [[arg] * size if axis is None else _variants(arg, size) for arg, axis in zip(args, axes, strict=True)]
    expected = _stack([f(*row) for row in zip(*columns, strict=True)])
    return [column[0] if axis is None else _stack(column) for column, axis in zip(columns, axes, strict=True)], expected


def _mapped(f: Function, axes: Sequence[int | None], args: Sequence[Any]) -> Any:
    try:
        return jax.jit(jax.vmap(f, tuple(axes))).trace(*args)
    except UnsupportedError as error:
        raise Unavailable(str(error)) from None


def vmap(f: Function, args: Sequence[Any], has_kernels: bool) -> None:
    together: list[int | None] = [0] * len(args)
    alone = [[0 if i == k else None for i in range(len(args))] for k, arg in enumerate(args) if jax.tree.leaves(arg)]
    for axes in [together, *alone] if len(args) > 1 else [together]:
        batched, expected = _batch(f, args, axes, 3)
        assert_same(_mapped(f, axes, batched).lower().compile()(*batched), expected, f"under vmap with in_axes={axes}")
    if has_kernels:
        kernels.check_threads(jax.jit(jax.vmap(f)), *_batch(f, args, together, 3))


@functools.cache
def _two_devices() -> Sequence[Any]:
    devices = jax.local_devices(backend="cpu")
    return devices[:2] if len(devices) > 1 else _compat.make_private_devices(2)


def sharding(f: Function, args: Sequence[Any]) -> None:
    axes = [0] * len(args)
    batched, expected = _batch(f, args, axes, 4)
    mesh = jax.sharding.Mesh(np.array(_two_devices()), "batch")
    batched = jax.device_put(batched, jax.NamedSharding(mesh, jax.P("batch")))
    compiled = _mapped(f, axes, batched).lower().compile()
    assert_same(compiled(*batched), expected, "sharded over two devices")
    if any(f" {name}(" in compiled.as_text() for name in ("all-gather", "all-reduce")):
        raise Unavailable("the results are right, but the operands are gathered; use a kernel, host_op or shard_map")


def export(f: Function, args: Sequence[Any]) -> None:
    checks = [jax.export.DisabledSafetyCheck.custom_call(target) for target in _call.TARGETS]
    try:
        exported = jax.export.export(_compiled(f), disabled_checks=checks)(*args)
    except (NotImplementedError, ValueError) as error:
        raise Unavailable(str(error)) from None
    assert_same(exported.call(*args), f(*args), "after jax.export")
