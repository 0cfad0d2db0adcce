"""Chooses a kernel's overload from the dtypes of its operands."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .overload import Overload


class OperandType(NamedTuple):
    dtype: Any
    weak: bool  # a Python scalar, which takes the dtype of what it meets

    def example(self) -> Any:
        """What stands for this type in jnp.result_type."""
        return {"i": 0, "u": 0, "c": 0j}.get(self.dtype.kind, 0.0) if self.weak else self.dtype


@functools.lru_cache(maxsize=1024)
def choose(
    name: str,
    overloads: tuple[Overload, ...],
    types: tuple[OperandType, ...],
    results: tuple[np.dtype, ...] | None,
    x64: bool,
    promotion: str,
) -> Overload:
    """The overload that needs the least promotion. An operand is converted only as jnp would convert it.

    `promotion` is JAX's setting, which jnp reads for itself; it is here for the cache's sake.
    """
    costs = {
        overload: cost
        for overload in overloads
        if results in (None, overload.results) and (cost := _cost(overload, types)) is not None
    }
    usable = [overload for overload in costs if x64 or not is_wide(overload)]
    if usable:
        return min(usable, key=costs.__getitem__)
    given = ", ".join(str(operand.dtype) for operand in types)
    asked = "" if results is None else f" with results ({', '.join(map(str, results))})"
    remedy = (
        '64-bit dtypes need jax.config.update("jax_enable_x64", True)'
        if costs
        else "Convert the operands with .astype, or if the kernel is your own, give it a function for these dtypes"
    )
    raise TypeError(f"{name} cannot take ({given}){asked}. It offers {'; '.join(map(str, overloads))}. {remedy}")


def is_wide(overload: Overload) -> bool:
    return any(jax.dtypes.canonicalize_dtype(dtype) != dtype for dtype in (*overload.operands, *overload.results))


def _join(*examples: Any) -> Any:
    try:
        return jnp.result_type(*examples)
    except (ValueError, TypeError):  # these dtypes do not promote, or promotion is set to strict
        return None


def _inexact(dtype: Any) -> Any:
    """The dtype that jnp.sin would give."""
    if dtype is None or jnp.issubdtype(dtype, jnp.inexact):
        return dtype
    return np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)


def _cost(overload: Overload, types: Sequence[OperandType]) -> float | None:
    if not all(isinstance(operand.dtype, np.dtype) for operand in types):
        return None
    common = _join(*(operand.example() for operand in types)) if types else None
    total = 0.0
    for operand, wanted in zip(types, overload.operands, strict=True):
        if operand.dtype == wanted and not operand.weak:
            continue
        with jax.enable_x64():
            promoted = _join(operand.example(), wanted)
        if not any(dtype is not None and dtype == wanted for dtype in (promoted, common)):
            return None
        cost = _step(operand, wanted, common)
        if cost is None:
            return None
        total += cost * (0.25 if operand.weak else 8)
    return total


def _step(operand: OperandType, wanted: np.dtype, common: Any) -> float | None:
    """How far `wanted` is from an operand's dtype, given that of all the operands together."""
    possible = operand.weak or np.can_cast(operand.dtype, wanted)
    integers = all(dtype is not None and dtype.kind in "iu" for dtype in (wanted, common))
    # Of equal choices, an array takes the narrowest that holds it, and a Python scalar the widest.
    width = (16 - wanted.itemsize if operand.weak else wanted.itemsize) / 32
    choices = [
        (common is not None and wanted == common, 1),
        (wanted == operand.dtype, 2),
        (integers and possible, 3 + width),
        (common is not None and wanted == _inexact(common), 4),
        (wanted == _inexact(operand.dtype), 5),
        # JAX would also promote int32 to float16, but only to meet an operand of that dtype.
        (possible, 6 + width),
    ]
    return next((cost for applies, cost in choices if applies), None)
