"""The counterparts of JAX's callbacks."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
from jax.sharding import Sharding

from .. import _call, _compat
from . import tracing
from .op import CallbackOp


def pure_callback(
    callback: Callable[..., Any],
    result_shape_dtypes: Any,
    *args: Any,
    sharding: Sharding | None = None,
    vmap_method: str | None = None,
    **kwargs: Any,
) -> Any:
    """Calls a Python function without side effects from JAX code, as `jax.pure_callback` does.

    JAX may drop the call if nothing uses its results, or repeat it.

    Args:
      callback: gets `args` and `kwargs` with NumPy arrays for leaves. They are copies, which it may
        keep or change.
      result_shape_dtypes: a pytree of things with a `shape` and a `dtype`, which the results must
        match. A 64-bit result is narrowed to a declared 32-bit dtype if its values fit.
      sharding: a `SingleDeviceSharding` for the device that makes the call.
      vmap_method: "sequential", "sequential_unrolled", "expand_dims", "broadcast_all" or
        "legacy_vectorized". Without one, `jax.vmap` is an error.
    """
    tracing.check_vmap_method(vmap_method)
    declared = tracing.declare(result_shape_dtypes)
    parts, operands = tracing.prepare(callback, "copy", declared, args, kwargs)
    return declared.unflatten(_call.bind(CallbackOp(*parts, vmap_method, sharding), *operands))


def io_callback(
    callback: Callable[..., Any],
    result_shape_dtypes: Any,
    *args: Any,
    sharding: Sharding | None = None,
    ordered: bool = False,
    **kwargs: Any,
) -> Any:
    """Calls a Python function with side effects, as `jax.experimental.io_callback` does.

    The call is never dropped or repeated. Under `jax.vmap` it runs once for each element. With `ordered`,
    calls happen in program order, among JAX's own ordered IO callbacks too, and `jax.vmap` is an error.
    The other arguments are those of `pure_callback`.
    """
    declared = tracing.declare(result_shape_dtypes)
    parts, operands = tracing.prepare(callback, "copy", declared, args, kwargs)
    op = CallbackOp(*parts, "sequential", sharding, _compat.IO_EFFECTS[bool(ordered)])
    return declared.unflatten(_call.bind(op, *operands))


def buffer_callback(
    callback: Callable[..., None],
    result_shape_dtypes: Any,
    *,
    has_side_effect: bool = False,
    vmap_method: str | None = None,
    input_output_aliases: Mapping[int, int] | None = None,
    command_buffer_compatible: bool = False,
) -> Callable[..., Any]:
    """Returns a JAX function that lends XLA's memory to `callback(ctx, out, *args, **kwargs)`, with no copy.

    The leaves of `out` and of the arguments are `Buffer`s. The callback must fill those of `out`, and
    return None. It must not keep any of them, or a view of one; the call fails if it does.

    Args:
      has_side_effect: whether the call must happen even if nothing uses its results.
      input_output_aliases: maps a leaf of the arguments to the leaf of `out` that starts with its value,
        in the same memory.
      command_buffer_compatible: accepted for the sake of JAX's signature. A callback is never part of a CUDA graph.
    """
    tracing.check_callable(callback)
    tracing.check_vmap_method(vmap_method)
    declared = tracing.declare(result_shape_dtypes)
    aliases = tuple(sorted((input_output_aliases or {}).items()))
    effect = _compat.FFI_EFFECT if has_side_effect else None

    def call(*args: Any, **kwargs: Any) -> Any:
        parts, operands = tracing.prepare(callback, "buffer", declared, args, kwargs)
        op = CallbackOp(*parts, vmap_method, side_effect=effect, aliases=aliases)
        _check_aliases(op, operands)
        return declared.unflatten(_call.bind(op, *operands))

    return call


def _check_aliases(op: CallbackOp, operands: list[Any]) -> None:
    given = [(leaf.dtype, jnp.shape(x)) for leaf, x in zip(op.convention.argument_leaves, operands, strict=True)]
    declared = [(leaf.dtype, shape) for leaf, shape in zip(op.convention.result_leaves, op.result_shapes, strict=True)]
    for operand, result in op.aliases:
        if not (0 <= operand < len(given) and 0 <= result < len(declared)):
            problem = f"there are {len(given)} operands and {len(declared)} outputs"
        elif given[operand] != declared[result]:
            problem = "the operand is {}{} and the output is {}{}".format(*given[operand], *declared[result])
        elif [target for _, target in op.aliases].count(result) > 1:
            problem = "another operand aliases that output too"
        else:
            continue
        raise ValueError(f"input_output_aliases maps {operand} to {result}, but {problem}")
