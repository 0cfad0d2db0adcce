"""The inside of JAX's exports."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from jax.extend.mlir import ir
from jax.interpreters import mlir


@contextlib.contextmanager
def parsed_export(exported: Any) -> Iterator[Any]:
    with mlir.make_ir_context() as context, ir.Location.unknown():
        context.enable_multithreading(False)  # a process that forked later would wait for threads that it lacks
        yield exported.mlir_module(serialized=False)


def with_effects(exported: Any, ordered: Any, unordered: Any, change_vjp: Callable[[Any], Any]) -> Any:
    get_vjp = (lambda _: change_vjp(exported.vjp())) if exported.has_vjp() else None
    return dataclasses.replace(exported, ordered_effects=ordered, unordered_effects=unordered, _get_vjp=get_vjp)
