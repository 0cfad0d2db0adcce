"""Divides a jaxpr between generated code and XLA, equation by equation.

Each run of equations that the compiler takes becomes one equation. A loop, a branch or a call with something else
inside stays XLA's, and its own equations are divided in the same way.
"""

import enum
import itertools
import math
import warnings
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from jax.extend.core import primitives

from .. import _compat
from .._base.errors import FallbackWarning
from .._callbacks.foreign import with_our_pure_callbacks
from .._compiler import tuning
from .._compiler.emit.cuda import TooManyArraysError
from .._compiler.ir import Location
from .._compiler.ir.location import at
from .._compiler.lowering import Piece, last_uses
from .._compiler.pipeline import TooSlowError
from .._compiler.target import Gpu, Target
from . import xla_cost
from .giving_up import with_second_attempt
from .pieces import Pieces
from .route import Route
from .xla_cost import nbytes

_HOLDERS = f"cond while scan shard_map jaxsplice_each {_compat.CALLS}".split()
# XLA does these for nothing, as part of whatever uses their results.
_VIEWS = ("transpose", "reshape", "squeeze", "broadcast_in_dim")
_UPDATES = ("dynamic_update_slice", "scatter")


class Why(enum.Enum):
    UNSUPPORTED = "jaxsplice does not compile it"
    FASTER = "XLA is faster at it"
    DEVICES = "it involves other devices"
    CALL = "generated code for a GPU cannot call it"
    SPREAD = "XLA may spread it over several GPUs"


class Cut(NamedTuple):
    what: str
    source: _compat.Frame | None
    why: Why

    def __str__(self) -> str:
        return self.what + at(self.source)


class _Place(NamedTuple):
    """What holds for the equations of one jaxpr."""

    location: Location
    devices: int  # that XLA may spread them over
    for_speed: bool
    is_in_loop: bool = False

    def cut(self, eqn: Any, why: Why, what: str = "") -> Cut:
        return Cut(what or f"the primitive {eqn.primitive.name}", Location(eqn, self.location).line, why)


class Partition:
    """`jaxpr` computes what `closed` does. With `for_speed`, XLA also gets what it is faster at."""

    def __init__(
        self, name: str, closed: Any, target: Target, devices: int = 1, for_speed: bool = False, debug: bool = False
    ) -> None:
        self.name, self._on_gpu = name, isinstance(target, Gpu)
        self._route = Route(target, debug, replaces_xla=self._on_gpu)
        self.pieces, self.cuts = Pieces(self._route), list[Cut]()
        self.jaxpr, place = _compat.without_dead_code(closed), _Place(Location(closed), devices, for_speed)
        if symbolic := next(filter(_has_symbols, _compat.all_equations(self.jaxpr.eqns)), None):
            self.cuts.append(place.cut(symbolic, Why.UNSUPPORTED, "all of it, for a symbolic shape"))
        else:
            self.jaxpr = self._divided(self.jaxpr, place)
        if self._on_gpu:
            self.jaxpr = with_our_pure_callbacks(self.jaxpr)

    def warn(self, cuts: Sequence[Cut]) -> None:
        """Give one warning for those of the cuts that are for want of support."""
        unsupported = list(dict.fromkeys(cut for cut in cuts if cut.why is Why.UNSUPPORTED))
        if unsupported:
            message = (
                f"jaxsplice cannot compile part of {self.name}, and leaves it to XLA: "
                f"{'; '.join(map(str, unsupported))}. The result is the same, but may come more slowly. Write that "
                "part with other operations, or filter jaxsplice.FallbackWarning"
            )
            warnings.warn_explicit(message, FallbackWarning, *(unsupported[0].source or ("jaxsplice", 0))[:2])

    def _divided(self, closed: Any, place: _Place) -> Any:
        jaxpr, constants = _compat.open_jaxpr(closed)
        small = ((v, x) for v, x in zip(jaxpr.constvars, constants, strict=False) if nbytes([v]) <= tuning.FOLDED_BYTES)
        known = {v: _compat.constant_data(x, v.aval) for v, x in small}
        last_use = last_uses(jaxpr.eqns, jaxpr.outvars)

        def compiled(run: Sequence[int]) -> list[Any]:
            """Return the equations that stand for a run, which is one piece unless a GPU's code turns out no good."""
            eqns = [jaxpr.eqns[i] for i in run]
            outputs = [v for eqn in eqns for v in eqn.outvars if last_use.get(v, -1) > run[-1]]
            try:
                return [self._piece(jaxpr, eqns, outputs, known, place)]
            except (TooSlowError, TooManyArraysError) as error:
                if len(parts := _apart_at_loops(run, eqns)) > 1:  # a loop alone may still do
                    return [eqn for part in parts for eqn in compiled(part)]
                why, what = (Why.FASTER, "") if isinstance(error, TooSlowError) else (Why.UNSUPPORTED, error.what)
                return [self._left(eqn, place.cut(eqn, why, what), place) for eqn in eqns]

        eqns, left = [], self._left_to_xla(jaxpr, last_use, place)
        for is_left, group in itertools.groupby(range(len(jaxpr.eqns)), left.__contains__):
            run = list(group)
            eqns += [self._left(jaxpr.eqns[i], left[i], place) for i in run] if is_left else compiled(run)
        return _compat.closed_as(closed, jaxpr.replace(eqns=eqns))

    def _piece(self, jaxpr: Any, eqns: list[Any], outputs: list[Any], known: dict[Any, Any], place: _Place) -> Any:
        made = {v for eqn in eqns for v in eqn.outvars}
        used = dict.fromkeys(v for eqn in eqns for v in _compat.variables(eqn.invars) if v not in made)
        inputs, constants = [v for v in used if v not in known], {v: known[v] for v in used if v in known}
        devices = 1 if any(eqn.effects for eqn in eqns) else place.devices
        donated = {v for v in _updated(eqns) if nbytes([v]) >= tuning.DONATED_BYTES and devices == 1}
        piece = Piece(self.name, place.location, eqns, inputs, outputs, constants, _compat.written_refs(eqns), donated)
        if self._route.debug:
            shown = jaxpr.replace(eqns=eqns, outvars=outputs, effects=set())
            print(f"Piece {self.pieces.count} of {self.name}:\n{_compat.closed_like(shown, [], list(used))}\n")
        if not self._on_gpu:
            return self.pieces.add(piece, devices)
        most_seconds = xla_cost.gpu_seconds(eqns, outputs) if place.for_speed else math.inf
        return with_second_attempt(self.pieces.add(piece, most_seconds=most_seconds), piece, jaxpr)

    def _left_to_xla(self, jaxpr: Any, used: Container[Any], place: _Place) -> dict[int, Cut | None]:
        """Return the equations that XLA keeps, by their places, each with its reason unless it is only a view."""
        faster = xla_cost.faster_in_xla(jaxpr.eqns) if place.for_speed else set()
        left: dict[int, Cut | None] = {}
        needed = set(_compat.variables(jaxpr.outvars))  # by anything but the equations that XLA keeps by choice
        for i, eqn in reversed(list(enumerate(jaxpr.eqns))):
            if other := _involving_devices(eqn):
                left[i] = place.cut(other, Why.DEVICES)
            elif self._on_gpu and place.devices > 1:
                left[i] = place.cut(eqn, Why.SPREAD)
            elif i in faster:
                left[i] = place.cut(eqn, Why.FASTER)
            elif _compat.name_of(eqn) in _VIEWS and needed.isdisjoint(eqn.outvars):
                left[i] = None
            else:
                needed.update(_compat.variables(eqn.invars))
                if refusal := self._route.refusal([eqn], used, place.location):
                    # A call outside any loop is as fast under XLA, so there is nothing to warn of.
                    why = Why.CALL if self._on_gpu and refusal.is_call and not place.is_in_loop else Why.UNSUPPORTED
                    left[i] = Cut(refusal.what, refusal.line, why)
        return left

    def _left(self, eqn: Any, cut: Cut | None, place: _Place) -> Any:
        """Return an equation that XLA keeps, with the jaxprs inside it divided in their turn."""
        name, count = _compat.name_of(eqn), len(self.cuts)
        place = place._replace(location=Location(eqn, place.location))
        if name == "shard_map":
            manual = eqn.params.get("newly_manual_axes", eqn.params.get("manual_axes"))
            mapped = math.prod(eqn.params["mesh"].shape[axis] for axis in manual)
            place = place._replace(devices=place.devices // math.gcd(place.devices, mapped))
        if name == "jaxsplice_each":  # there, XLA would take one element at a time
            place = place._replace(for_speed=False)
        if name in ("while", "scan"):
            place = place._replace(is_in_loop=True)
        may_gain_inside = xla_cost.holds_library(eqn) or (self._on_gpu and xla_cost.holds_loop(eqn))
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
        return eqn


def _apart_at_loops(run: Sequence[int], eqns: Sequence[Any]) -> list[list[int]]:
    """Return each equation that has a loop on its own, and the stretches between those."""
    loops = {i for i, eqn in zip(run, eqns, strict=True) if xla_cost.has_loop(eqn)}
    return [list(part) for _, part in itertools.groupby(run, lambda i: i if i in loops else None)]


def _involving_devices(eqn: Any) -> Any:
    """The equation itself, or one inside it, if any does."""
    if _compat.name_of(eqn) in _HOLDERS and _compat.name_of(eqn) != "shard_map":
        return next(filter(None, (_involving_devices(x) for jaxpr in _compat.jaxprs_in(eqn) for x in jaxpr.eqns)), None)
    is_collective = _compat.named_axes(eqn) and _compat.name_of(eqn) not in ("pallas_call", "mpmd_map")
    return eqn if _compat.name_of(eqn) == "shard_map" or is_collective else None


def _has_symbols(eqn: Any) -> bool:
    sizes = [size for v in (*eqn.invars, *eqn.outvars) for size in getattr(v.aval, "shape", ())]
    return not _compat.is_static_shape([*sizes, *(eqn.params.get(key, 0) for key in ("length", "dim", "size"))])


def _updated(eqns: Sequence[Any]) -> set[Any]:
    """The variables of which these equations, or the functions that they call, change a part."""
    found = []
    for eqn in eqns:
        if _compat.name_of(eqn).startswith(_UPDATES):
            found.append(eqn.invars[0])
        elif _compat.is_call(eqn):
            for jaxpr in _compat.jaxprs_in(eqn):
                inner = _updated(jaxpr.eqns)
                found += [x for x, v in zip(eqn.invars[::-1], jaxpr.invars[::-1], strict=False) if v in inner]
    return set(_compat.variables(found))
