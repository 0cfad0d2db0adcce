"""Divides a jaxpr between generated code and XLA, equation by equation.

Each run of adjacent equations that the compiler takes is a piece, and is replaced by one equation that runs the
piece's generated code. An equation that is left to XLA is a cut. Here the cut is `psum`, which involves other devices:

    before            after
    b = sin a
    c = mul b b       b, c = piece 0 of a
    d = psum c        d = psum c
    e = add d b
    f = exp e         f = piece 1 of d, b

A piece returns only what is used after it, so `e` is gone. A loop, a branch or a call with a cut inside is left to XLA,
and the equations inside it are divided in the same way.
"""

import itertools
import logging
import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend.core import primitives

from .. import _compat
from .._base import collector
from .._base.errors import FallbackWarning
from .._base.log import logger
from .._callbacks.foreign import with_our_pure_callbacks
from .._compiler import tuning
from .._compiler.emit.cuda import TooManyArraysError
from .._compiler.ir import Location
from .._compiler.ir.location import is_in_library
from .._compiler.lowering import Piece, last_uses
from .._compiler.lowering.registry import fuses
from .._compiler.pipeline import TooSlowError
from .._compiler.target import Gpu, Target
from . import xla_cost
from .cuts import Cut, CutReason, cut_at, cut_for_speed
from .giving_up import with_second_attempt
from .pieces import Pieces
from .reachability import Nesting
from .route import Route
from .work import partly_updated
from .xla_cost import nbytes

# The jaxprs inside these primitives can be divided.
_CONTAINERS = f"cond while scan shard_map jaxsplice_each {_compat.CALLS}".split()
_LOGGED_CUTS = 3  # for each reason
# XLA does these for nothing, as part of whatever uses their results.
_VIEWS = ("transpose", "reshape", "squeeze", "broadcast_in_dim")


class _Scope(NamedTuple):
    """The facts that hold for all the equations of one jaxpr."""

    location: Location
    devices: int  # how many XLA may spread the equations over
    for_speed: bool  # whether XLA also gets what it is faster at
    is_in_loop: bool = False

    def cut(self, eqn: Any, why: CutReason, what: str = "") -> Cut:
        return cut_at(Location(eqn, self.location), why, what)

    def inside(self, eqn: Any) -> "_Scope":
        """Return the scope of the jaxprs inside one of this scope's equations."""
        name = _compat.name_of(eqn)
        inner = self._replace(location=Location(eqn, self.location))
        if name == "shard_map":
            manual_axes = eqn.params.get("newly_manual_axes", eqn.params.get("manual_axes"))
            shards = math.prod(eqn.params["mesh"].shape[axis] for axis in manual_axes)
            return inner._replace(devices=self.devices // math.gcd(self.devices, shards))
        if name == "jaxsplice_each":  # XLA would take one element at a time, so it is faster at nothing in there.
            return inner._replace(for_speed=False)
        if name in ("while", "scan"):
            return inner._replace(is_in_loop=True)
        return inner


class Partition:
    """Divides the jaxpr `closed`, and generates the code of its pieces.

    Afterwards `jaxpr` computes what `closed` does, with one equation for each of the `pieces`, and `cuts` reports what
    is left to XLA. With `for_speed`, that includes what XLA is faster at. XLA may spread the jaxpr over `devices`.
    Unless it `may_spread` pieces too, only what is inside a shard_map is then compiled.
    """

    def __init__(
        self,
        name: str,
        closed: Any,
        target: Target,
        devices: int = 1,
        for_speed: bool = False,
        debug: bool = False,
        may_spread: bool = True,
    ) -> None:
        self.name = name
        self._on_gpu = isinstance(target, Gpu)
        self._may_spread = may_spread and not self._on_gpu
        self._route = Route(target, debug, replaces_xla=self._on_gpu)
        self.pieces = Pieces(self._route)
        self.cuts: list[Cut] = []
        self.jaxpr = _compat.without_dead_code(closed)
        scope = _Scope(Location(closed), devices, for_speed=for_speed)
        if symbolic := next(filter(_has_symbolic_size, _compat.all_equations(self.jaxpr.eqns)), None):
            self.cuts.append(scope.cut(symbolic, CutReason.UNSUPPORTED, "all of it, for a symbolic shape"))
        else:
            with collector.paused():
                self.jaxpr = self._divide(self.jaxpr, scope)
        if self._on_gpu:
            self.jaxpr = with_our_pure_callbacks(self.jaxpr)
        for cut in self.cuts if debug else ():
            print(f"Left to XLA in {name}: {cut}: {cut.why.value}")

    def log(self) -> None:
        """Tell the logger what was fused, and what was left and why."""
        if not logger.isEnabledFor(logging.INFO):
            return
        count = self.pieces.count
        outcome = (
            f"fused {self.name} into {count} piece{'' if count == 1 else 's'}" if count else f"left {self.name} to XLA"
        )
        rows = [outcome]
        cuts = [cut for cut in self.cuts if not cut.is_body_fused]
        for why in dict.fromkeys(cut.why for cut in cuts):
            causes = list(dict.fromkeys(str(cut.cause or cut) for cut in cuts if cut.why is why))
            more = f"; and {len(causes) - _LOGGED_CUTS} more" if len(causes) > _LOGGED_CUTS else ""
            rows.append(f"  XLA keeps {'; '.join(causes[:_LOGGED_CUTS])}{more}: {why.value}")
        logger.info("%s", "\n".join(rows))

    def warn(self, cuts: Sequence[Cut]) -> None:
        """Give one FallbackWarning that lists the unsupported cuts among `cuts`, if there are any."""
        unsupported = list({str(cut): cut for cut in cuts if cut.why is CutReason.UNSUPPORTED}.values())
        if unsupported:
            message = (
                f"jaxsplice cannot compile part of {self.name}, and leaves it to XLA: "
                f"{'; '.join(map(str, unsupported))}. The result is the same, but may come more slowly. Write that "
                "part with other operations, or filter jaxsplice.FallbackWarning"
            )
            file, line = (unsupported[0].source or ("jaxsplice", 0))[:2]
            warnings.warn_explicit(message, FallbackWarning, file, line)

    def _divide(self, closed: Any, scope: _Scope) -> Any:
        """Return the jaxpr with each piece replaced by one equation, and record its cuts."""
        jaxpr, constants = _compat.open_jaxpr(closed)
        folded = {
            v: _compat.constant_data(value, v.aval)
            for v, value in zip(jaxpr.constvars, constants, strict=False)
            if nbytes([v]) <= tuning.FOLDED_BYTES
        }
        last_use = last_uses(jaxpr.eqns, jaxpr.outvars)

        def compile_run(run: Sequence[int]) -> list[Any]:
            """Return the equations that replace those at these indices: one piece, unless a GPU's code is rejected."""
            eqns = [jaxpr.eqns[i] for i in run]
            outputs = [v for eqn in eqns for v in eqn.outvars if last_use.get(v, -1) > run[-1]]
            try:
                return [self._compile_piece(jaxpr, eqns, outputs, folded, scope)]
            except (TooSlowError, TooManyArraysError) as error:
                # A loop may be worth compiling by itself, even though the whole run is not.
                if len(parts := _split_at_loops(run, eqns)) > 1:
                    return [eqn for part in parts for eqn in compile_run(part)]
                what = error.what if isinstance(error, TooManyArraysError) else ""
                why = CutReason.UNSUPPORTED if what else CutReason.FASTER
                # The whole run has one cause, which is reported at the equation with the most to compute.
                largest = max(eqns, key=lambda eqn: (xla_cost.has_loop(eqn), not fuses(eqn), nbytes(eqn.invars)))
                cause = scope.cut(largest, why, what)
                reports = (cause if eqn is largest else scope.cut(eqn, why, what)._replace(cause=cause) for eqn in eqns)
                return [self._leave_to_xla(eqn, cut, scope) for eqn, cut in zip(eqns, reports, strict=True)]

        cuts = self._find_cuts(Nesting(closed), scope)
        divided = []
        for is_cut, run in itertools.groupby(range(len(jaxpr.eqns)), lambda i: i in cuts):
            if is_cut:
                divided += [self._leave_to_xla(jaxpr.eqns[i], cuts[i], scope) for i in run]
            else:
                divided += compile_run(list(run))
        return _compat.closed_as(closed, jaxpr.replace(eqns=divided))

    def _compile_piece(
        self, jaxpr: Any, eqns: list[Any], outputs: list[Any], folded: dict[Any, Any], scope: _Scope
    ) -> Any:
        """Return one equation that runs `eqns`. `folded` has the values of the constants that the compiler is shown."""
        defined = {v for eqn in eqns for v in eqn.outvars}
        free = dict.fromkeys(v for eqn in eqns for v in _compat.variables(eqn.invars) if v not in defined)
        inputs = [v for v in free if v not in folded]
        constants = {v: folded[v] for v in free if v in folded}
        # An effect must happen once, and not once on each device.
        devices = 1 if any(eqn.effects for eqn in eqns) else scope.devices
        donated = {v for v in partly_updated(eqns) if nbytes([v]) >= tuning.DONATED_BYTES and devices == 1}
        written = _compat.written_refs(eqns)
        piece = Piece(
            self.name, scope.location, eqns, inputs, outputs, constants, written, donated, _large_constants(eqns)
        )
        if self._route.debug:
            shown = jaxpr.replace(eqns=eqns, outvars=outputs, effects=set())
            print(f"Piece {self.pieces.count} of {self.name}:\n{_compat.closed_like(shown, [], list(free))}\n")
        if not self._on_gpu:
            return self.pieces.add(piece, devices)
        most_seconds = xla_cost.gpu_seconds(eqns, outputs) if scope.for_speed else math.inf
        return with_second_attempt(self.pieces.add(piece, most_seconds=most_seconds), piece, jaxpr)

    def _find_cuts(self, nesting: Nesting, scope: _Scope) -> dict[int, Cut | None]:
        """Return the cut for each equation that is left to XLA, by the equation's index, and plan all the others.

        A view that only feeds what XLA keeps by choice is left to XLA too. It has None, as there is nothing to report.
        """
        jaxpr = nesting.jaxpr
        faster = xla_cost.faster_in_xla(jaxpr.eqns, self._on_gpu) if scope.for_speed else {}
        cuts: dict[int, Cut | None] = {}
        # These are the results, and the operands of the equations that have been offered to the compiler. The walk goes
        # backwards so that it meets all the users of a view before the view.
        needed = set(_compat.variables(jaxpr.outvars))
        for i, eqn in reversed(list(enumerate(jaxpr.eqns))):
            if collective := _find_collective(eqn):
                is_split = _compat.name_of(collective) == "shard_map"
                cuts[i] = scope.cut(collective, CutReason.DEVICES)._replace(is_body_fused=is_split)
            elif scope.devices > 1 and not self._may_spread:
                cuts[i] = scope.cut(eqn, CutReason.SPREAD)
            elif i in faster:
                cuts[i] = cut_for_speed(eqn, faster[i], scope.location)
            elif _compat.name_of(eqn) in _VIEWS and needed.isdisjoint(eqn.outvars):
                cuts[i] = None
            else:
                needed.update(_compat.variables(eqn.invars))
                if refusal := self._route.plan([eqn], nesting, scope.location):
                    # A call outside any loop is as fast under XLA, so there is nothing to warn of.
                    is_harmless = self._on_gpu and refusal.is_call and not scope.is_in_loop
                    why = CutReason.CALL if is_harmless else CutReason.UNSUPPORTED
                    is_own = refusal.line and not is_in_library(refusal.line)
                    own_line = refusal.line if is_own else Location(eqn, scope.location).own_line
                    cuts[i] = Cut(refusal.what, refusal.line, why, own_line)
        return cuts

    def _leave_to_xla(self, eqn: Any, cut: Cut | None, scope: _Scope) -> Any:
        """Return an equation that XLA keeps, with the jaxprs inside it divided in their turn, and record its cut."""
        first_inner_cut = len(self.cuts)
        if self._should_divide_inside(eqn, cut):
            inner_scope = scope.inside(eqn)
            eqn = _compat.map_jaxprs(eqn, lambda inner: self._divide(inner, inner_scope))
        if _compat.name_of(eqn) == "jaxsplice_fuse":  # As a plain call, it is not divided again when JAX lowers it.
            eqn = eqn.replace(primitive=primitives.closed_call_p, params={"call_jaxpr": eqn.params["call_jaxpr"]})
        # The cuts inside the equation are more exact than its own. But cuts for speed do not explain a lack of support.
        inner_reasons = {inner.why for inner in self.cuts[first_inner_cut:]}
        if cut and (not inner_reasons or (cut.why is CutReason.UNSUPPORTED and inner_reasons == {CutReason.FASTER})):
            self.cuts.append(cut)
        return eqn

    def _should_divide_inside(self, eqn: Any, cut: Cut | None) -> bool:
        name = _compat.name_of(eqn)
        if name not in _CONTAINERS:
            return False
        if self._on_gpu and name == "jaxsplice_each":  # JAX will batch its body, and cannot batch a piece.
            return False
        if cut and cut.why is CutReason.FASTER:
            # Only the code around a library call, or an inner loop, may still gain.
            return xla_cost.holds_library(eqn) or (self._on_gpu and xla_cost.holds_loop(eqn))
        return True


def _large_constants(eqns: Sequence[Any]) -> list[tuple[Any, Any]]:
    """Return the value and the type of each large array that a function inside the equations has captured."""
    is_plain = lambda aval: isinstance(aval, _compat.Aval) and not _compat.is_key(aval)
    is_large = lambda aval: aval.size * aval.dtype.itemsize >= tuning.UNCOPIED_CONSTANT_BYTES
    return list(
        {id(x): (x, aval) for x, aval in _compat.constants_in(eqns) if is_plain(aval) and is_large(aval)}.values()
    )


def _split_at_loops(run: Sequence[int], eqns: Sequence[Any]) -> list[list[int]]:
    """Split `run`, which has the indices of `eqns`, so that each equation with a loop stands alone."""
    loops = {i for i, eqn in zip(run, eqns, strict=True) if xla_cost.has_loop(eqn)}
    return [list(part) for _, part in itertools.groupby(run, lambda i: i if i in loops else None)]


def _find_collective(eqn: Any) -> Any:
    """Return the first collective or shard_map that this equation is or contains, or None."""
    name = _compat.name_of(eqn)
    if name == "shard_map":
        return eqn
    if name in _CONTAINERS:
        inner_eqns = (inner for jaxpr in _compat.jaxprs_in(eqn) for inner in jaxpr.eqns)
        return next(filter(None, map(_find_collective, inner_eqns)), None)
    return eqn if _compat.named_axes(eqn) and name not in ("pallas_call", "mpmd_map") else None


def _has_symbolic_size(eqn: Any) -> bool:
    sizes = [size for v in (*eqn.invars, *eqn.outvars) for size in getattr(v.aval, "shape", ())]
    sizes += [eqn.params.get(key, 0) for key in ("length", "dim", "size")]
    return not _compat.is_static_shape(sizes)
