"""Lets a kernel capture arrays, which Pallas forbids, by turning them into inputs.

What a kernel captures is known only once it has been traced, inside pl.pallas_call. So the first attempt assumes that
it captures nothing. If it does, that attempt is abandoned, and a second passes the arrays as further inputs.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental import pallas as pl

from .. import _compat


class _CapturedError(Exception):
    """This carries the arrays that a kernel captures out of the first attempt."""

    def __init__(self, values: list[Any]) -> None:
        self.values = values


def call(kernel: Callable[..., Any], out_shape: Any, options: dict[str, Any], args: Sequence[Any]) -> Any:
    try:
        return pl.pallas_call(_closed(kernel, len(args), 0), out_shape, **options)(*args)
    except _CapturedError as captured:
        values = captured.values
    closed = _closed(kernel, len(args), len(values))
    return pl.pallas_call(closed, out_shape, **_with_inputs(options, len(values)))(*args, *values)


def _closed(kernel: Callable[..., Any], position: int, count: int) -> Callable[..., Any]:
    """Return the kernel in a form that takes the arrays that it captures from `count` more refs, at `position`."""

    def closed(*refs: Any, **named: Any) -> Any:
        kernel_refs = (*refs[:position], *refs[position + count :])
        extra_refs = iter(refs[position : position + count])

        def run(_: Any) -> list[Any]:
            if kernel(*kernel_refs, **named) is not None:
                raise ValueError("a Pallas kernel must return None, and write its results to its output refs")
            return []

        evaluate, captured, _ = _compat.trace_closure(run, [])
        is_array = lambda value: isinstance(jax.typeof(value), _compat.Aval)  # the kernel's refs are captured too
        arrays = list(filter(is_array, captured))
        if len(arrays) != count:
            raise _CapturedError(arrays)
        evaluate([next(extra_refs)[...] if is_array(value) else value for value in captured], [])

    inner = kernel
    while isinstance(inner, functools.partial):
        inner = inner.func
    return _compat.named_like(closed, inner)


def _with_inputs(options: dict[str, Any], count: int) -> dict[str, Any]:
    """Return the options of a pallas_call with specs for `count` more inputs, of which each is one whole block."""

    def extended(specs: Any) -> Any:
        return specs if specs is pl.no_block_spec else (*specs, *[pl.BlockSpec()] * count)

    if options.get("grid_spec") is None:
        return {**options, "in_specs": extended(options.get("in_specs", pl.no_block_spec))}
    spec = copy.copy(options["grid_spec"])
    spec.in_specs = extended(spec.in_specs)
    return {**options, "grid_spec": spec}
