"""NumPy's optional dimensions, such as n? in "(n?,k),(k)->(n?)". Code gets a missing one with size 1."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from .signature import Core, Signature


class Missing:
    """The optional dimensions that one call lacks."""

    def __init__(self, signature: Signature, operands: Sequence[Any]) -> None:
        self._signature, self._names = signature, set[Any]()
        if not signature.optional:
            return
        for core, operand in zip(signature.operands, operands, strict=True):
            for dim in core:
                if dim in signature.optional and jnp.ndim(operand) < len(core) - len(self._axes(core)):
                    self._names.add(dim)

    def _axes(self, core: Core) -> list[int]:
        """Counted from the end."""
        return [axis - len(core) for axis, dim in enumerate(core) if dim in self._names]

    def add(self, operands: Sequence[Any]) -> Sequence[Any]:
        if not self._names:
            return operands
        pairs = zip(operands, map(self._axes, self._signature.operands), self._signature.operands, strict=True)
        # One with too few axes stays as it is, for the signature's error.
        return [lax.expand_dims(x, axes) if jnp.ndim(x) + len(axes) >= len(core) else x for x, axes, core in pairs]

    def remove(self, results: Sequence[Any]) -> Sequence[Any]:
        if not self._names:
            return results
        return [lax.squeeze(x, self._axes(core)) for x, core in zip(results, self._signature.results, strict=True)]
