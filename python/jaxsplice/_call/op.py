"""What a front end tells the primitive."""

import abc
from collections.abc import Sequence
from typing import Any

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

    def run_eagerly(self, operands: Sequence[Any]) -> Sequence[Any] | None:
        """The results, or None to have the primitive compiled and kept in JAX's cache."""
        return None

    def __repr__(self) -> str:
        return self.name
