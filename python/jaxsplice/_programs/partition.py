"""Divides a jaxpr between generated code and XLA, equation by equation.

Each run of equations that the compiler takes becomes one equation. A loop, a branch or a call with something else
inside stays XLA's, and its own equations are divided in the same way.
"""

import enum
import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import ClosedJaxpr, Literal, primitives

from .. import _compat, _compiler
from .._callbacks.foreign import with_our_pure_callbacks
from .._errors import FallbackWarning
from .gpu_pieces import GpuPieces
from .pieces import Pieces, Run
from .routines import FOLDED_BYTES

_HOLDERS = f"cond while scan shard_map jaxsplice_each {_compat.CALLS}".split()
# XLA does these for nothing, as part of whatever uses their results.
_VIEWS = ("transpose", "reshape", "squeeze", "broadcast_in_dim")


class Why(enum.Enum):
    UNSUPPORTED = "jaxsplice does not compile it"
    FASTER = "XLA is faster at it"
    DEVICES = "it involves other devices"
    CALL = "generated code for a GPU cannot call it"
    SPREAD = "XLA may spread it over several GPUs"


class Cut(NamedTuple):
    what: str
    source: tuple[str, int] | None
    why: Why

    def __str__(self) -> str:
        return self.what + (", at {}:{}".format(*self.source) if self.source else "")


class _Place(NamedTuple):
    """What holds for the equations of one jaxpr."""

    devices: int  # that XLA may spread them over
    for_speed: bool
    is_in_loop: bool = False


class Partition:
    """`jaxpr` computes what `closed` does, on a GPU if there is no `target`.

    With `for_speed`, XLA also gets what it is faster at.
    """

    def __init__(
        self, name: str, closed: Any, target: _compiler.Target | None, devices: int = 1, for_speed: bool = False
    ) -> None:
        self.name, self._on_gpu = name, target is None
        self.pieces = Pieces(name, target) if target else GpuPieces(name)
        self.cuts: list[Cut] = []
        self.jaxpr = _compat.without_dead_code(closed)
        if symbolic := next(_with_symbols(_compat.open_jaxpr(self.jaxpr)[0]), None):
            self.cuts.append(Cut("all of it, for a symbolic shape", _compat.source_of(symbolic), Why.UNSUPPORTED))
        else:
            self.jaxpr = self._divided(self.jaxpr, _Place(devices, for_speed))
        if self._on_gpu:
            self.jaxpr = with_our_pure_callbacks(self.jaxpr)

    def warn(self, cuts: Sequence[Cut]) -> None:
        """Once, of those that are for want of support."""
        unsupported = list(dict.fromkeys(cut for cut in cuts if cut.why is Why.UNSUPPORTED))
        if unsupported:
            message = (
                f"jaxsplice cannot compile part of {self.name}, and leaves it to XLA: "
                f"{'; '.join(map(str, unsupported))}. The result is the same, but may come more slowly. Write that "
                "part with other operations, or filter jaxsplice.FallbackWarning"
            )
            warnings.warn_explicit(message, FallbackWarning, *(unsupported[0].source or ("jaxsplice", 0)))

    def _divided(self, closed: Any, place: _Place) -> Any:
        jaxpr, constants = _compat.open_jaxpr(closed)
        small = ((v, x) for v, x in zip(jaxpr.constvars, constants, strict=False) if _is_small(v))
        known = {v: _compat.constant_data(x, v.aval) for v, x in small}
        last_use = {v: i for i, eqn in enumerate(jaxpr.eqns) for v in _variables(eqn.invars)}
        last_use |= dict.fromkeys(_variables(jaxpr.outvars), len(jaxpr.eqns))

        def compiled(run: Sequence[int]) -> list[Any]:
            """Return the equations that stand for a run, which is one piece unless something is in the way."""
            result: list[Any] = []
            while run:
                eqns = [jaxpr.eqns[i] for i in run]
                outputs = [v for eqn in eqns for v in eqn.outvars if last_use.get(v, -1) > run[-1]]
                try:
                    return [*result, self.pieces.add(Run(jaxpr, eqns, outputs, known, place.devices, place.for_speed))]
                except _compiler.UncompilableError as error:
                    k = next(k for k, eqn in enumerate(eqns) if eqn is error.equation)
                    result += compiled(run[:k])
                    # A call outside any loop is as fast under XLA, so there is nothing to warn of.
                    why = Why.CALL if self._on_gpu and error.is_call and not place.is_in_loop else Why.UNSUPPORTED
                    result.append(self._left(error.equation, Cut(error.what, error.source, why), place))
                    run = run[k + 1 :]
                except (_compiler.TooSlowError, _compiler.TooManyArraysError) as error:  # a loop alone may still do
                    parts = _apart_at_loops(run, eqns)
                    if len(parts) > 1:
                        return [*result, *(eqn for part in parts for eqn in compiled(part))]
                    return [*result, *(self._left(eqn, _cut_for(error, eqn), place) for eqn in eqns)]
            return result

        eqns, left = [], self._left_at_sight(jaxpr, place)
        for is_left, group in itertools.groupby(range(len(jaxpr.eqns)), left.__contains__):
            run = list(group)
            eqns += [self._left(jaxpr.eqns[i], left[i], place) for i in run] if is_left else compiled(run)
        divided = jaxpr.replace(eqns=eqns)
        return divided if jaxpr is closed else ClosedJaxpr(divided, constants)

    def _left_at_sight(self, jaxpr: Any, place: _Place) -> dict[int, Cut | None]:
        """By their places, the equations that are XLA's whether or not the compiler would take them."""
        faster = _compiler.faster_in_xla(jaxpr.eqns) if place.for_speed else set()
        left: dict[int, Cut | None] = {}
        needed = set(_variables(jaxpr.outvars))  # by anything but those equations
        for i, eqn in reversed(list(enumerate(jaxpr.eqns))):
            if other := _involving_devices(eqn):
                left[i] = _cut_at(other, Why.DEVICES)
            elif self._on_gpu and place.devices > 1:
                left[i] = _cut_at(eqn, Why.SPREAD)
            elif i in faster:
                left[i] = _cut_at(eqn, Why.FASTER)
            elif _compat.name_of(eqn) in _VIEWS and needed.isdisjoint(eqn.outvars):
                left[i] = None
            else:
                needed.update(_variables(eqn.invars))
        return left

    def _left(self, eqn: Any, cut: Cut | None, place: _Place) -> Any:
        name, count = _compat.name_of(eqn), len(self.cuts)
        if name == "shard_map":
            manual = eqn.params.get("newly_manual_axes", eqn.params.get("manual_axes"))
            mapped = math.prod(eqn.params["mesh"].shape[axis] for axis in manual)
            place = place._replace(devices=place.devices // math.gcd(place.devices, mapped))
        if name == "jaxsplice_each":  # there, XLA would take one element at a time
            place = place._replace(for_speed=False)
        if name in ("while", "scan"):
            place = place._replace(is_in_loop=True)
        may_gain_inside = _compiler.holds_library(eqn) or (self._on_gpu and _compiler.holds_loop(eqn))
        is_all_xlas = cut is not None and cut.why is Why.FASTER and not may_gain_inside
        is_batched_by_jax = self._on_gpu and name == "jaxsplice_each"  # which a piece cannot be
        if name in _HOLDERS and not is_all_xlas and not is_batched_by_jax:
            eqn = _compat.map_jaxprs(eqn, lambda inner: self._divided(inner, place))
        if name == "jaxsplice_fuse":  # it must not be divided again
            eqn = eqn.replace(primitive=primitives.closed_call_p, params={"call_jaxpr": eqn.params["call_jaxpr"]})
        # The cuts inside it are more exact, but those for speed alone do not explain one for want of support.
        reasons = {inner.why for inner in self.cuts[count:]}
        if cut and (not reasons or (cut.why is Why.UNSUPPORTED and reasons == {Why.FASTER})):
            self.cuts.append(cut)
        # What is inside one of JAX's own functions has no line of the user's.
        self.cuts[count:] = [cut._replace(source=cut.source or _compat.source_of(eqn)) for cut in self.cuts[count:]]
        return eqn


def _cut_at(eqn: Any, why: Why) -> Cut:
    return Cut(f"the primitive {eqn.primitive.name}", _compat.source_of(eqn), why)


def _cut_for(error: Exception, eqn: Any) -> Cut:
    if isinstance(error, _compiler.TooManyArraysError):
        return Cut(error.what, _compat.source_of(eqn), Why.UNSUPPORTED)
    return _cut_at(eqn, Why.FASTER)


def _apart_at_loops(run: Sequence[int], eqns: Sequence[Any]) -> list[list[int]]:
    """Return each equation that has a loop on its own, and the stretches between those."""
    loops = {i for i, eqn in zip(run, eqns, strict=True) if _compiler.has_loop(eqn)}
    return [list(part) for _, part in itertools.groupby(run, lambda i: i if i in loops else None)]


def _involving_devices(eqn: Any) -> Any:
    """The equation itself, or one inside it, if any does."""
    if _compat.name_of(eqn) in _HOLDERS and _compat.name_of(eqn) != "shard_map":
        return next(filter(None, (_involving_devices(x) for jaxpr in _compat.jaxprs_in(eqn) for x in jaxpr.eqns)), None)
    is_collective = _compat.named_axes(eqn) and _compat.name_of(eqn) not in ("pallas_call", "mpmd_map")
    return eqn if _compat.name_of(eqn) == "shard_map" or is_collective else None


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [v for v in atoms if not isinstance(v, Literal)]


def _is_small(v: Any) -> bool:
    return bool(v.aval.size * v.aval.dtype.itemsize <= FOLDED_BYTES)


def _with_symbols(jaxpr: Any) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        sizes = [size for v in (*eqn.invars, *eqn.outvars) for size in getattr(v.aval, "shape", ())]
        if not _compat.is_static_shape([*sizes, *(eqn.params.get(key, 0) for key in ("length", "dim", "size"))]):
            yield eqn
        for inner in _compat.jaxprs_in(eqn):
            yield from _with_symbols(inner)
