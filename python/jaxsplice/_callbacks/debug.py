"""Callbacks that only watch: the counterparts of jax.debug.callback and jax.debug.print."""

import dataclasses
import functools
import string
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import mlir

from .. import _call, _compat
from . import eager, partitioning, tracing
from .adapter import name_of
from .op import CallbackOp

# Up to this size vmap unrolls, as JAX's does at any size. A loop compiles faster, but is compiled even eagerly.
_MAX_UNROLLED = 32


@dataclass(frozen=True, repr=False)
class DebugOp(CallbackOp):
    partitioned: bool = False

    @property
    def observes(self) -> bool:
        return True

    @property
    def needs_devices(self) -> bool:
        return self.partitioned

    def lower(self, ctx: _compat.LoweringContext, operands: Sequence[Any]) -> Sequence[Any]:
        if not (self.partitioned and operands and _compat.automatic_devices(ctx) > 1) or _compat.in_shard_map(ctx):
            return super().lower(ctx, operands)
        callback = self.reference(ctx)
        results: Sequence[Any] = mlir.lower_fun(functools.partial(_on_each_shard, self.name, callback))(ctx, *operands)
        return results

    def batch(self, operands: Sequence[Any], batched: Sequence[bool]) -> Sequence[Any]:
        pairs = list(zip(operands, batched, strict=True))
        size = next(jnp.shape(x)[0] for x, mapped in pairs if mapped)
        if not isinstance(size, int) or size > _MAX_UNROLLED:
            return super().batch(operands, batched)
        for i in range(size):
            _call.bind(self, *(lax.index_in_dim(x, i, keepdims=False) if mapped else x for x, mapped in pairs))
        return []

    def run_eagerly(self, operands: Sequence[Any]) -> Sequence[Any]:
        if all(x.is_fully_addressable for x in operands if isinstance(x, jax.Array)):
            return eager.call_directly(self, operands)
        return eager.call_compiled(self, operands)


def _on_each_shard(name: str, callback: Any, *operands: Any) -> list[Any]:
    # The partitioned call looks pure to XLA until it is split, so something with an effect must use it.
    debug_callback(lambda _: None, partitioning.call_on_shards(name, callback, operands))
    return []


def debug_callback(
    callback: Callable[..., Any] | None = None,
    *args: Any,
    ordered: bool = False,
    partitioned: bool = False,
    **kwargs: Any,
) -> Any:
    """Calls a Python function to watch values, as `jax.debug.callback` does.

    It passes through every transformation, and what the function returns is ignored. Leaves that are not
    arrays or numbers reach it unchanged. Without a `callback`, this returns a function that takes one
    and its arguments.

    Args:
      ordered: whether calls happen in program order, among JAX's own ordered debug callbacks too.
      partitioned: whether each device calls it with its own shards, in place of one call with whole arrays.
    """
    call = functools.partial(_debug_callback, bool(ordered), bool(partitioned))
    return _now_or_later(call, callback, args, kwargs)


def debug_print(
    fmt: str | None = None,
    *args: Any,
    ordered: bool = False,
    partitioned: bool = False,
    skip_format_check: bool = False,
    **kwargs: Any,
) -> Any:
    """Prints `fmt.format(*args, **kwargs)` with the values of a run, as `jax.debug.print` does.

    With `skip_format_check`, unused arguments are no error, and follow a `fmt` that has no fields.
    The rest is as for `debug_callback`.
    """

    def call(fmt: str, /, *args: Any, **kwargs: Any) -> None:
        if not isinstance(fmt, str):
            raise TypeError(
                f'debug_print takes a format string first, such as "x = {{}}", but got {type(fmt).__name__}'
            )
        if not skip_format_check:
            _FormatCheck().vformat(fmt, args, kwargs)
        _debug_callback(bool(ordered), bool(partitioned), _printer(fmt), *args, **kwargs)

    return _now_or_later(call, fmt, args, kwargs)


def _now_or_later(call: Callable[..., None], first: Any, args: Any, kwargs: Any) -> Any:
    if first is not None:
        return call(first, *args, **kwargs)
    if args or kwargs:
        raise TypeError("the first argument is missing or None, but others were given")
    return call


def _debug_callback(ordered: bool, partitioned: bool, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    tracing.check_callable(fn)
    name = name_of(fn)
    # Each call there is a program of its own, and JAX has no ordered debug effect on several devices.
    ordered = ordered and not _compat.in_eager_shard_map()
    tree: Any
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {i: array for i, leaf in enumerate(leaves) if (array := _as_operand(leaf)) is not None}
    if len(arrays) < len(leaves):
        fixed = [None if i in arrays else leaf for i, leaf in enumerate(leaves)]
        fn, args, kwargs = _with_fixed_leaves(fn, tree, fixed), tuple(arrays.values()), {}
    else:
        args, kwargs = tree.unflatten(arrays.values())
    parts, operands = tracing.prepare(fn, "debug", tracing.declare(None), args, kwargs)
    op = DebugOp(*parts, "sequential", side_effect=_compat.DEBUG_EFFECTS[ordered], partitioned=partitioned)
    _call.bind(dataclasses.replace(op, name=name), *operands)


def _as_operand(leaf: Any) -> Any:
    try:
        aval = jax.typeof(leaf)
    except (TypeError, OverflowError):
        return None
    return leaf if isinstance(aval, _compat.Aval) else leaf[...]  # a mutable reference


def _with_fixed_leaves(fn: Callable[..., Any], tree: Any, fixed: list[Any]) -> Callable[..., Any]:
    def call(*arrays: Any) -> Any:
        rest = iter(arrays)
        args, kwargs = tree.unflatten([next(rest) if leaf is None else leaf for leaf in fixed])
        return fn(*args, **kwargs)

    return call


class _FormatCheck(string.Formatter):
    """Finds a format's mistakes while tracing, when the values cannot be formatted yet."""

    def get_value(self, key: int | str, args: Sequence[Any], kwargs: Any) -> Any:
        try:
            return super().get_value(key, args, kwargs)
        except LookupError:
            raise ValueError(f"the format of debug_print has the field {key!r}, but no such argument") from None

    def format_field(self, value: Any, format_spec: str) -> str:
        return ""

    def check_unused_args(self, used_args: Any, args: Sequence[Any], kwargs: Any) -> None:
        for kind, keys in [("positional", range(len(args))), ("keyword", kwargs)]:
            if unused := [key for key in keys if key not in used_args]:
                raise ValueError(
                    f"Unused {kind} arguments to debug_print: {unused}. Give each a field in the format, which "
                    "must be a plain string and not an f-string"
                )


def _printer(fmt: str) -> Callable[..., None]:
    options = np.get_printoptions()
    has_fields = any(field is not None for _, field, _, _ in string.Formatter().parse(fmt))

    def text(args: Any, kwargs: Any) -> str:
        return fmt.format(*args, **kwargs) if has_fields else " ".join([fmt.format(), *map(str, args)])

    def debug_print(*args: Any, **kwargs: Any) -> None:
        # NumPy keeps these per thread, and XLA's threads do not have the user's.
        if np.get_printoptions() == options:
            line = text(args, kwargs)
        else:
            with np.printoptions(**options):  # type: ignore[arg-type]
                line = text(args, kwargs)
        sys.stdout.write(line + "\n")

    return debug_print
