"""Carries arrays of any JAX dtype through a module, which holds only whole-byte numbers."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._module.dtypes import NUMBERS, carrier


@dataclass(frozen=True)
class Leaf:
    """The type of one array. PRNG keys travel as their data, and small integers one to a byte."""

    dtype: Any

    @property
    def is_key(self) -> bool:
        return not isinstance(self.dtype, np.dtype)

    @property
    def host_dtype(self) -> np.dtype:
        """Of the NumPy array that the C++ side makes or takes."""
        if self.is_key:
            return np.dtype(np.uint32)
        return np.dtype(bool) if self.dtype == jax.float0 else self.dtype

    @property
    def needs_python(self) -> bool:
        """Whether the callable's value is something other than that NumPy array."""
        return self.is_key or self.dtype == jax.float0

    @property
    def carrier_dtype(self) -> np.dtype:
        """Of the buffer in the module."""
        return carrier(self.host_dtype)

    def carrier_shape(self, shape: tuple[Any, ...]) -> tuple[Any, ...]:
        if self.is_key:
            return (*shape, *jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct((), self.dtype)).shape)
        return shape

    def to_carrier(self, value: Any) -> Any:
        """In traced code."""
        if self.is_key:
            return jax.random.key_data(value)
        if self.dtype == jax.float0:
            return jnp.zeros(jnp.shape(value), bool)
        if self.dtype in NUMBERS:
            return value
        return lax.bitcast_convert_type(value, self._bits).astype(np.uint8)

    def from_carrier(self, value: Any) -> Any:
        """In traced code."""
        if self.needs_python:
            return self.from_host(value)
        if self.dtype in NUMBERS:
            return value
        return lax.bitcast_convert_type(value.astype(self._bits), self.dtype)

    def from_host(self, value: Any) -> Any:
        """What the callable receives."""
        if self.is_key:
            return jax.random.wrap_key_data(value, impl=self.key_impl)
        return np.zeros(value.shape, jax.float0) if self.dtype == jax.float0 else value

    def to_host(self, value: Any) -> Any:
        """From what the callable returned. A value of the wrong type is left for the caller to refuse."""
        given = getattr(value, "dtype", None)
        if not self.needs_python or given is None or given != self.dtype:
            return value
        return jax.random.key_data(value) if self.is_key else np.zeros(value.shape, bool)

    @cached_property
    def key_impl(self) -> Any:
        found = []
        jax.eval_shape(lambda key: found.append(jax.random.key_impl(key)), jax.ShapeDtypeStruct((), self.dtype))
        return found[0]

    @property
    def _bits(self) -> np.dtype:
        return np.dtype(f"uint{jax.dtypes.itemsize_bits(self.dtype)}")
