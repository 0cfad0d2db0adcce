"""Pallas kernels, compiled for the CPU and for CUDA."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import jax

from ._pallas import claims, promises
from ._pallas.autotune import Tuned, combinations

__all__ = ["CompilerParams", "Tuned", "autotune", "enable", "pallas_call"]


@dataclass(frozen=True)
class CompilerParams:
    """`dimension_semantics` has "parallel" or "arbitrary" for each axis of the grid.

    "parallel" is a promise that the steps along an axis are independent. An "arbitrary" axis is
    still spread over threads if the compiler can prove that.
    """

    dimension_semantics: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.dimension_semantics is None:
            return
        kinds = tuple(promises.semantics_of(self))
        if not set(kinds) <= {"parallel", "arbitrary"}:
            raise ValueError(
                f'dimension_semantics must list "parallel" or "arbitrary", not {self.dimension_semantics!r}'
            )
        object.__setattr__(self, "dimension_semantics", kinds)


def pallas_call(kernel: Callable[..., None], out_shape: Any, **options: Any) -> Callable[..., Any]:
    """Takes the arguments of `pl.pallas_call`. The kernel is compiled for a CPU or a GPU, unless `interpret` is set.

    On a TPU it goes to JAX's own back end, and so it does on a GPU if `compiler_params` are Mosaic GPU's or Triton's.
    The kernel may capture arrays.
    """
    from ._pallas import capture  # importing Pallas is slow

    claims.claim_marked_calls()
    semantics: list[str] = []
    if isinstance(options.get("compiler_params"), CompilerParams):
        semantics = promises.semantics_of(options.pop("compiler_params"))
    options["metadata"] = {**(options.get("metadata") or {}), promises.MARK: " ".join(semantics)}

    def call(*args: Any) -> Any:
        return capture.call(kernel, out_shape, options, args)

    return jax.jit(call, inline=True)


def autotune(
    fn: Callable[..., Any] | None = None,
    candidates: Iterable[Mapping[str, Any]] | None = None,
    *,
    progress: bool = True,
    **ranges: Iterable[Any],
) -> Any:
    """Returns a function of arrays that calls `fn(*arrays, **keywords)` with the keywords that make it fastest.

    The first call for each combination of shapes times every candidate. The choice is remembered on disk, for that
    code and this CPU. Without `fn`, this is a decorator.

    Args:
      candidates: dicts of keywords to try.
      progress: whether to print each result to standard error.
      ranges: for each keyword, a list of values. Every combination is tried.
    """
    if fn is not None and not callable(fn):
        raise TypeError(f"autotune takes a function first, but got {type(fn).__name__}")
    listed = combinations(candidates, ranges)
    return (lambda fn: Tuned(fn, listed, progress)) if fn is None else Tuned(fn, listed, progress)


class _Switch(AbstractContextManager[None]):
    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        claims.switch_off(self)


def enable() -> AbstractContextManager[None]:
    """From now on, `pl.pallas_call` is compiled on the CPU too. In a `with` statement, until that ends.

    It is also compiled for an NVIDIA GPU, where JAX has no back end of its own for the call.
    What counts is when a function is compiled, which is at its first call. It applies to all threads.
    """
    switch = _Switch()
    claims.switch_on(switch)
    return switch
