"""Says of each statement of the final IR whether it has vectors and threads, why not, and whether it is a copy.

What a statement has is read from the final IR itself. The reasons come from the scheduler's decisions, and the sizes
from the IR before scheduling. A statement is followed from there to the end by its location, which `with_own_locations`
makes unique. For the two statements of `x - x.max(1, keepdims=True)`, the remark is:

    4096 x 64 elements: vectors of 16 float32; split over threads
"""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ... import _compat
from .. import ir, tuning
from ..analysis.cost import executions, instructions
from ..ir import BOOL, Location
from ..ir.expr import Expr, is_lane_by_lane
from ..ir.remarks import Kind, Remark, Work, array_type
from .scheduler import Decision

_SMALLEST_COPY = 64  # elements; a smaller array is likely to be in registers, where a copy costs nothing


def with_own_locations(body: ir.Body) -> ir.Body:
    """Return the body with a Location object for each statement that no other statement shares."""
    return ir.transform_leaves(body, lambda s: [s.replace(location=s.location and dataclasses.replace(s.location))])


class Remarks:
    """Makes remarks on the `final` body, which came from the `unscheduled` one by the scheduler's `decisions`."""

    def __init__(self, unscheduled: ir.Body, decisions: Sequence[Decision], final: ir.Body) -> None:
        self._final = final
        self._originals = {s.location: (s, loops) for s, loops in _with_loops(unscheduled) if not _is_region(s)}
        self._is_threaded = {s: any(loop.threaded for loop in loops) for s, loops in _with_loops(final)}
        # The decisions on the nests around each statement, from the outermost inwards.
        self._decisions = collections.defaultdict[Location | None, list[Decision]](list)
        for decision in decisions:
            for location in {s.location for s in ir.leaves([decision.nest])}:
                self._decisions[location].append(decision)
        # A statement may become several, such as a loop over vectors and a fold of their lanes. They share a remark.
        self._parts = collections.defaultdict[Location | None, list[ir.Statement]](list)
        for s in ir.leaves(final):
            self._parts[s.location].append(s)
        self._facts: dict[Location | None, Remark | _Facts] = {}

    def on(self, s: ir.Statement, location: Location) -> Remark:
        """Return the remark on the operations from one location, within a statement of the final body.

        The remark on a loop or a branch is for its own overhead.
        """
        if isinstance(s, ir.Loop) and s.threaded:
            return Remark(Kind.THREADS, "hands work to threads, and waits for them")
        if isinstance(s, ir.Region):
            first = next(ir.leaves(s.body), None)
            is_generated = first and not isinstance(first, ir.Call)
            return (
                self.on(first, location)
                if first and is_generated
                else Remark(Kind.GENERATED, "runs a loop or a branch")
            )
        if isinstance(s, ir.Call):
            return Remark(s.remark.kind, s.remark.text + ("; split over threads" if self._is_threaded[s] else ""))
        if s.location not in self._facts:
            self._facts[s.location] = self._find_facts(s.location)
        facts = self._facts[s.location]
        return facts if isinstance(facts, Remark) else facts.remark_at(location)

    def work(self) -> list[Work]:
        """Return the work of every statement, divided among the locations of its operations."""
        counts = collections.Counter[tuple[Location, Remark]]()
        for s, times in executions(self._final):
            if s.location and not _is_region(s):
                counts[s.location, self.on(s, s.location)] += times * _own_instructions(s)
                for x in s.nodes:
                    location = x.location or s.location
                    counts[location, self.on(s, location)] += times * _instructions(x)
        return [Work(*key, count) for key, count in counts.items() if count]

    def _find_facts(self, location: Location | None) -> "Remark | _Facts":
        """Return what is known of the statement that had this location before scheduling, or for a copy its remark."""
        parts = self._parts[location]
        original, loops = self._originals.get(location, (None, ()))
        decisions = self._decisions[location]
        if original and (copy := _describe_copy(original)):
            is_in_steps = not all(map(_is_over_batch, loops))
            when = ", in every trip of a loop" if is_in_steps else ", for each element of a batch" if loops else ""
            return Remark(Kind.COPY, copy + when)
        if any(isinstance(s, ir.Matmul) for s in parts):
            vectors = "a matrix product, in blocks that stay in registers"
        else:
            vectors = _describe_vectors(parts) or f"no vectors, because {_why_no_vectors(original, loops, decisions)}"
        extents = [loop.count.most for loop in loops if loop.independent and loop.count]
        extents += [extent.most for _, extent in original.all_axes] if original else []
        size = f"{' x '.join(map(str, extents))} elements: " if extents and max(extents) < ir.FAR else ""
        threads = "split over threads" if any(map(self._is_threaded.get, parts)) else _why_one_thread(decisions)
        return _Facts(size + vectors, _one_at_a_time(parts), threads)


def _is_over_batch(loop: ir.Loop) -> bool:
    """Return whether a loop is that of a vmap which runs each element on its own, and so none that the user wrote."""
    location = loop.location
    return bool(location and location.outer and _compat.name_of(location.source) == "jaxsplice_each")


class _Facts(NamedTuple):
    """The parts of the remarks on one statement. Only the location that is to blame hears of `one_at_a_time`."""

    vectors: str
    one_at_a_time: Mapping[Location | None, set[str]]
    threads: str

    def remark_at(self, location: Location) -> Remark:
        slow = " and ".join(sorted(self.one_at_a_time.get(location, ())))
        exception = f", but {slow} one element at a time" if slow else ""
        return Remark(Kind.GENERATED, f"{self.vectors}{exception}; {self.threads}")


def _is_region(s: ir.Statement) -> bool:
    return isinstance(s, ir.Region)


def _with_loops(body: ir.Body, loops: tuple[ir.Loop, ...] = ()) -> Iterator[tuple[ir.Statement, tuple[ir.Loop, ...]]]:
    """Yield each statement at any depth, with the loops around it from the outermost inwards."""
    for s in body:
        yield s, loops
        if isinstance(s, ir.Region):
            yield from _with_loops(s.body, (*loops, s) if isinstance(s, ir.Loop) else loops)


def _own_instructions(s: ir.Statement) -> int:
    """Return the instructions that a statement takes apart from its expressions."""
    if isinstance(s, ir.Matmul):
        rows, columns, depth = (size.most for size in s.sizes)
        return rows * columns * depth // tuning.PRODUCTS_PER_INSTRUCTION
    if isinstance(s, ir.Call):  # Nothing is known of it but the sizes of its arrays.
        return tuning.CALL * (1 + sum(x.buffer.size for x in s.arguments))
    return len(s.own_stores)


def _instructions(x: Expr) -> int:
    if is_lane_by_lane(x):
        return tuning.SCALAR_MATH_CYCLES * (x.lane.data.width if x.lane else 1)
    return instructions(x, tuning.CPU_INSTRUCTIONS)


def _describe_copy(s: ir.Statement) -> str | None:
    """Return what a statement does, if that is only to copy or to fill a whole array that is not tiny."""
    if not isinstance(s, ir.Map) or s.ordered or s.points < _SMALLEST_COPY:
        return None
    copied = [store.value.data.buffer for store in s.stores if store.value.op == "load"]
    if len(copied) == len(s.stores) and all(buffer.size == s.points for buffer in copied):
        verb, first = "copies", copied[0]
    elif all(store.value.op == "const" and store.buffer.size == s.points for store in s.stores):
        verb, first = "fills", s.stores[0].buffer
    else:
        return None
    more = f", and {len(s.stores) - 1} more of that size" if len(s.stores) > 1 else ""
    return f"{verb} a whole array, {array_type(first.dtype, first.shape)}{more}"


def _describe_vectors(parts: Sequence[ir.Statement]) -> str | None:
    """Return the kind of vectors that these statements use, or None if they use none."""
    vectors = [x for s in parts for x in s.nodes if x.lane]
    if not vectors:
        return None
    # The numbers that the user thinks of are the floats, if there are any, and not the indices or the masks.
    values = [x for x in vectors if x.op not in ("var", "index")] + [x.value for s in parts for x in s.own_stores]
    dtype = max((x.dtype for x in values), key=lambda d: (d.kind == "f", d != BOOL), default=BOOL)
    lane = vectors[0].lane
    assert lane is not None
    return f"vectors of {lane.data.width} {dtype}"


def _one_at_a_time(parts: Sequence[ir.Statement]) -> dict[Location | None, set[str]]:
    """Return what these statements do for one lane after another, by the location that it comes from."""
    found = collections.defaultdict[Location | None, set[str]](set)
    for s in parts:
        for x in s.nodes:
            if x.lane and is_lane_by_lane(x):
                found[x.location or s.location].add(f"computes {x.op}")
            elif x.op == "load" and x.data.is_spread:
                found[x.location or s.location].add("gathers")
        if any(store.targets[0].is_spread for store in s.own_stores):
            found[s.location].add("scatters")
    return found


def _why_no_vectors(original: ir.Statement | None, loops: Sequence[ir.Loop], decisions: Sequence[Decision]) -> str:
    if any(decision.choice.lanes for decision in decisions):
        return "it is the same for the whole batch"
    if isinstance(original, ir.Map) and original.ordered:
        return "its updates may hit the same element, and so run in order"
    if decisions:
        return decisions[-1].why_no_lanes
    subject = _defined_primitive(original.location if original else None) or "it"
    size = f"{subject} works on {'arrays that are too small' if original and original.points > 1 else 'single numbers'}"
    return size + (", in a loop whose trips run in order" if loops else "")


def _defined_primitive(location: Location | None) -> str | None:
    """Return the name of the primitive, such as `sort`, whose definition holds the equation at a location."""
    outer = location.outer if location else None
    while outer and outer.outer:
        if not _compat.jaxprs_in(outer.source):  # It is no loop, branch or call, and yet has equations inside.
            return _compat.name_of(outer.source)
        outer = outer.outer
    return None


def _why_one_thread(decisions: Sequence[Decision]) -> str:
    if any(decision.is_too_short_for_threads for decision in decisions):
        return "one thread, because there is too little work at a time to wake others"
    return "one thread, because it has no independent parts to share"
