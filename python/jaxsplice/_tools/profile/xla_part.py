"""Shares the time that is spent outside generated code among XLA's operations, by one call under XLA's own tracer.

The tracer slows short operations, so it only gives the proportions. What its operations do not account for is the time
that JAX takes to start a call and to return its results.
"""

import collections
import concurrent.futures
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from ... import _compat
from ..._compat import HloOperation
from ..._compiler.emit.places import Place
from ..._compiler.ir.remarks import Kind, Remark
from .timing import repeat

_SMALLEST_SHARE = 0.02  # of the time, below which a further call is not worth the wait
_LEAST_SECONDS = 0.05  # to trace for
# A loop's trace grows with each trip, so it is cut off after this long. The trips until then stand for the rest.
_MOST_SECONDS_OF_LOOP = 2.0
_CONTROL_FLOW = ("while", "conditional", "call")

_DISPATCH = Place((), Remark(Kind.DISPATCH, "JAX's dispatch, which every call of a jitted function has"))
_UNTRACED = Place((), Remark(Kind.XLA, "left to XLA, or JAX's dispatch"))
_TRACER_IN_USE = Place((), Remark(Kind.XLA, "left to XLA, whose lines are not known while JAX's profiler is running"))


def share_out(compiled: Any, run: Callable[[], Any], share: float, call_seconds: float) -> dict[Place, float]:
    """Divide this `share` of the time of `run`, which calls the `compiled` function and takes `call_seconds`."""
    operations = _compat.hlo_operations(compiled)
    if share < _SMALLEST_SHARE:
        has_work = any(x.primitive and x.stack and x.opcode != "get-tuple-element" for x in operations.values())
        return {_UNTRACED if has_work else _DISPATCH: share}
    try:
        spans, calls = _trace(run, has_loop=any(x.opcode == "while" for x in operations.values()))
    except jax.errors.JaxRuntimeError as error:
        if not str(error).startswith("ALREADY_EXISTS"):
            raise
        return {_TRACER_IN_USE: share}
    seconds: dict[Place, float] = collections.defaultdict(float)
    for place, length in _exclusive_times(spans, operations):
        seconds[place] += length
    if not (traced := sum(seconds.values())):
        return {_DISPATCH if calls else _UNTRACED: share}
    in_xla = min(traced / calls / call_seconds, share) if calls else share
    return {_DISPATCH: share - in_xla} | {place: in_xla * length / traced for place, length in seconds.items()}


def _trace(run: Callable[[], Any], *, has_loop: bool) -> tuple[list[tuple[float, float, str]], int]:
    """Return the spans of XLA's operations, and how many calls they cover. That is 0 if the trace was cut off."""
    session, finished = _compat.start_xla_trace(), threading.Event()

    def stop() -> tuple[list[tuple[float, float, str]], bool]:
        is_whole = finished.wait(_MOST_SECONDS_OF_LOOP if has_loop else None)
        return _compat.stop_xla_trace(session), is_whole

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        stopping = pool.submit(stop)
        try:
            calls, _ = repeat(run, _LEAST_SECONDS)
        finally:
            finished.set()
        spans, is_whole = stopping.result()
    return spans, calls if is_whole else 0


def _exclusive_times(
    spans: list[tuple[float, float, str]], operations: Mapping[str, HloOperation]
) -> Iterator[tuple[Place, float]]:
    """Yield each stretch of time with the place of the operation that had started last, of those that were running.

    That gives a loop only the time between the operations inside it. The time in jaxsplice's own modules is left out.
    """
    starts = [(start, True, k) for k, (start, _, _) in enumerate(spans)]
    ends = [(end, False, k) for k, (_, end, _) in enumerate(spans)]
    running: dict[int, Place | None] = {}
    previous = 0.0
    for now, is_start, k in sorted([*starts, *ends], key=lambda event: (event[0], not event[1])):
        innermost = next(reversed(running.values()), None)
        if innermost and now > previous:
            yield innermost, now - previous
        previous = now
        if is_start:
            operation = operations.get(spans[k][2])
            running[k] = operation and _place_of(operation, innermost)
        else:
            del running[k]


def _place_of(operation: HloOperation, around: Place | None) -> Place:
    """Return an operation's place. One that XLA has added takes the stack of the loop or the branch `around` it."""
    if operation.opcode.startswith(("all-", "collective-", "reduce-scatter")):
        # XLA puts these in wherever sharded arrays need them, and their lines are those of any operation nearby.
        return Place((), Remark(Kind.XLA, f"left to XLA, whose {operation.opcode} exchanges arrays between devices"))
    if operation.opcode == "copy":
        text = "left to XLA, which copies a whole array"
    elif operation.opcode in _CONTROL_FLOW:
        text = "left to XLA, which runs the loop or the branch itself"
    else:
        text = f"left to XLA, as {operation.primitive or operation.opcode}"
    return Place(operation.stack or (around.stack if around else ()), Remark(Kind.XLA, text))
