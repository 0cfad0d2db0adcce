"""What a front end tells the primitive."""

import abc
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from .._base.errors import DerivativeError
from .._compat import Aval, Effect, LoweringContext, cache_weakly, with_unordered_twins


class Op(abc.ABC):
    """The one parameter of the primitive. Ops are hashable, and equal ops may share compiled code."""

    name: str

    def __init_subclass__(cls) -> None:
        cache_weakly(cls)

    @property
    def effect(self) -> Effect | None:
        return None

    @property
    def effects(self) -> set[Effect]:
        return with_unordered_twins([self.effect] if self.effect else [])

    @property
    def needs_devices(self) -> bool:
        """Whether lowering depends on which devices the program runs on."""
        return False

    @property
    def observes(self) -> bool:
        """Whether it only watches its operands, and so runs wherever they are computed again."""
        return False

    @abc.abstractmethod
    def result_avals(self, avals: Sequence[Aval]) -> Sequence[Aval]: ...

    @abc.abstractmethod
    def lower(self, ctx: LoweringContext, operands: Sequence[Any]) -> Sequence[Any]:
        """Builds a module, and passes it to `emit`."""

    @abc.abstractmethod
    def batch(self, operands: Sequence[Any], batched: Sequence[bool]) -> Sequence[Any]:
        """The operands marked in `batched` have a new leading axis, and so must every result."""

    def tangents(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Any]:
        """Those of the results. Either side may hold symbolic zeros."""
        avals = self.result_avals([jax.typeof(x) for x in primals])
        if any(jnp.issubdtype(aval.dtype, jnp.inexact) for aval in avals):
            raise DerivativeError(
                f"{self.name} has no JVP or VJP rule, so JAX cannot differentiate it. Give it rules:\n"
                "    f = jaxsplice.with_derivatives(f, jvp=lambda primals, tangents: ...,\n"
                "                                   vjp=lambda primals, cotangent: (...,))\n"
                "Use JAXSPLICE_DIFFERENTIABLE if it is a C++ template, jaxsplice.linear(f, transpose) if it is linear, "
                "or jax.lax.stop_gradient on its operands. "
                "If it is part of another function's rule, a higher derivative is what needs these."
            )
        return [ad.Zero(aval.to_tangent_aval()) for aval in avals]

    def transpose(self, cotangents: Sequence[Any], operands: Sequence[Any]) -> Sequence[Any]:
        """A cotangent for each operand that is undefined, and None for the others."""
        if not cotangents:
            return [None] * len(operands)
        raise DerivativeError(
            f"JAX needs the transpose of {self.name}, which a derivative rule calls. Give the other mode a rule too, "
            "with jaxsplice.with_derivatives(f, jvp=..., vjp=...), or wrap it in jaxsplice.linear(f, transpose)"
        )

    def run_eagerly(self, operands: Sequence[Any]) -> Sequence[Any] | None:
        """The results, or None to have the primitive compiled and kept in JAX's cache."""
        return None

    def __repr__(self) -> str:
        return self.name
