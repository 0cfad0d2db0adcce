"""Between a user's rule, which sees pytrees, and a linear map, which sees the arrays that have derivatives."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from .. import _compat


class Space:
    """The tangents of a pytree. It holds no value, so it can outlive the trace that it was made in."""

    def __init__(self, value: Any) -> None:
        self._tree: Any
        leaves, self._tree = jax.tree.flatten(value)
        self._avals: list[Any] = [jax.typeof(leaf) for leaf in leaves]
        self._active = [i for i, aval in enumerate(self._avals) if jnp.issubdtype(aval.dtype, jnp.inexact)]
        self.avals = tuple(self._avals[i].to_tangent_aval().update(weak_type=False) for i in self._active)

    def pick(self, value: Any) -> list[Any]:
        leaves = self._tree.flatten_up_to(value)
        return [
            lax.convert_element_type(leaves[i], aval.dtype) for i, aval in zip(self._active, self.avals, strict=True)
        ]

    def fill(self, arrays: Sequence[Any], rest: Any = None) -> Any:
        """Integer leaves come from `rest`, or else get JAX's empty tangent."""
        others = None if rest is None else self._tree.flatten_up_to(rest)
        given = dict(zip(self._active, arrays, strict=True))
        other = lambda i: _no_tangent(self._avals[i].shape) if others is None else others[i]
        return self._tree.unflatten([given[i] if i in given else other(i) for i in range(len(self._avals))])

    def fit(self, rule: str, value: Any, sums: bool) -> list[Any]:
        """Checks what a rule returned. With `sums`, it undoes the broadcasting of operands."""
        node = self._tree.node_data()
        if node and node[0] in (tuple, list) and isinstance(value, tuple | list):
            value = node[0](value)
        try:
            leaves = self._tree.flatten_up_to(value)
        except ValueError as error:
            raise TypeError(f"{rule} must return the structure {self._tree}, but {error}") from None
        return [_fit(rule, i, leaves[i], aval, sums) for i, aval in zip(self._active, self.avals, strict=True)]


def _fit(rule: str, index: int, value: Any, aval: Any, sums: bool) -> Any:
    if value is None:
        return ad.zeros_like_aval(aval)
    if not isinstance(value, jax.Array | np.ndarray | np.generic | int | float | complex):
        raise TypeError(f"{rule} must return an array or None as value {index}, but returned {type(value).__name__}")
    value = jnp.asarray(value)
    given, extra = value.shape, value.ndim - aval.ndim
    if sums and extra >= 0 and given != aval.shape:
        value = value.sum(tuple(range(extra)))
        value = value.sum(tuple(axis for axis, size in enumerate(aval.shape) if size == 1), keepdims=True)
    if value.shape != aval.shape:
        raise ValueError(f"{rule} must return the shape {aval.shape} as value {index}, but returned {given}")
    if jnp.iscomplexobj(value) and not jnp.issubdtype(aval.dtype, jnp.complexfloating):
        value = value.real
    return _compat.place_like(lax.convert_element_type(value, aval.dtype), aval, sums)


def _no_tangent(shape: Sequence[Any]) -> Any:
    is_symbolic = any(map(jax.export.is_symbolic_dim, shape))
    return lax.broadcast(np.zeros((), jax.float0), shape) if is_symbolic else np.zeros(shape, jax.float0)
