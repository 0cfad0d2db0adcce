"""Collects the steps of the program that is being traced, and refuses those that could go wrong.

A "region" is a function whose steps form a block of their own: the program's body, a branch, a loop's test or body,
or what async_start runs. Regions nest, and steps are added to the innermost.

Reading a buffer records no step. The Value shares the buffer's memory, and is copied only if that memory is about to
change while Python still holds the Value. So `y[...] = x[...]` is a single copy.
"""

from __future__ import annotations

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import numpy as np

from .. import _compat
from .._compiler import tuning
from .._module import records
from .._steps import memory, steps
from .._steps.memory import Var, View
from .._steps.steps import Step, Use
from .buffer import ProgramBuffer, Value

# Each region is two levels of thunks, and a few are left for what call_jax and the runtime add.
MAX_NESTING = records.MAX_DEPTH // 2 - 8
MAX_STEPS = 1_000_000

_current: contextvars.ContextVar[Recorder | None] = contextvars.ContextVar("recorder", default=None)


@dataclass(frozen=True, eq=False)
class Token:
    """async_start returns a Token, for async_done. It has the uses of the steps that run in the background."""

    start: steps.Start
    uses: dict[Var, set[Use]]


@dataclass
class _Region:
    scope: object  # a buffer can be used only while a region of the scope that made it is open
    steps: list[Step] = field(default_factory=list)
    pending: list[Token] = field(default_factory=list)  # started here, and not yet waited for


def active() -> Recorder | None:
    return _current.get()


def current(what: str) -> Recorder:
    """Return the active recorder. Raise an error that names `what` if no step can be recorded here."""
    recorder = _current.get()
    if recorder is None:
        raise TypeError(f"{what} works only in the body of a jaxsplice.thunks.jit function, and not inside call_jax")
    if not recorder.is_outside_transformations:
        raise TypeError(
            f"{what} is inside a JAX transformation or loop, where it would run just once. In a program, use "
            "thunks.while_loop, thunks.cond or a Python loop"
        )
    return recorder


@contextlib.contextmanager
def using(recorder: Recorder | None) -> Iterator[None]:
    token = _current.set(recorder)
    try:
        yield
    finally:
        _current.reset(token)


class Recorder:
    """Records one trace of one program. Where a method takes `what`, that names its argument in error messages."""

    def __init__(self) -> None:
        self.captured: dict[int, tuple[Var, Any]] = {}  # arrays from outside, by identity
        self._trace = _compat.current_trace()
        self._regions: list[_Region] = []
        self._loop_depth = 0
        self._num_steps = 0
        # These values still share their buffer's memory. They are keyed by serial, since a Value refuses `==`.
        self._shared_values: dict[Var, weakref.WeakValueDictionary[int, Value]] = {}

    @property
    def is_outside_transformations(self) -> bool:
        return _compat.current_trace() is self._trace

    @property
    def scope(self) -> object:
        return self._regions[-1].scope if self._regions else self

    def scratch(self, label: str, spec: Any) -> ProgramBuffer:
        return ProgramBuffer(self, Var(*memory.array_type(label, spec), label, loops=self._loop_depth).whole)

    def buffer(self, what: str, x: Any) -> View:
        """Return the view of something that must be a buffer of this program, because it may be written."""
        if isinstance(x, ProgramBuffer):
            return self.view(what, x)
        remedy = "Pass it to the program as an argument" if _compat.is_ref(x) else "Use a ref argument, or scratch"
        if isinstance(x, Value):
            raise TypeError(f"{what} must be a buffer, but got its contents. For a view, write x.at[...], not x[...]")
        raise TypeError(f"{what} must be a buffer of this program, but got {type(x).__name__}. {remedy}")

    def view(self, what: str, x: Any) -> View:
        """Return the view of anything that can be read: a buffer, a buffer's value, or an array from outside."""
        if isinstance(x, ProgramBuffer | Value):
            if x._recorder is not self:
                raise ValueError(f"{what} belongs to another program, or another trace of it. Pass it as an argument")
            if not any(x._scope is region.scope for region in self._regions):
                raise ValueError(
                    f"{what} was made inside a branch or a loop, and does not exist outside it. Copy it there to an "
                    "argument or to scratch"
                )
            return x._view
        if _compat.is_ref(x) or not isinstance(x, jax.Array | np.ndarray | np.generic):
            return self.buffer(what, x)
        shape, dtype = memory.array_type(what, jax.typeof(x))
        if not isinstance(x, jax.core.Tracer) and x.nbytes <= tuning.CAPTURED_CONSTANT_BYTES:
            return memory.constant(np.asarray(x, dtype))
        var, _ = self.captured.setdefault(id(x), (Var(shape, dtype, "an array", writable=False), x))
        return var.whole

    def get(self, buffer: ProgramBuffer, key: Any) -> Value:
        """Return `buffer[key]`. This asks the active recorder, which refuses another program's buffer."""
        recorder = current("reading a buffer that is not an argument")
        return recorder.read(recorder.view("the buffer", buffer).select(key))

    def assign(self, buffer: ProgramBuffer, key: Any, value: Any) -> None:
        """Record `buffer[key] = value`. This asks the active recorder, which refuses another program's buffer."""
        recorder = current("writing a buffer that is not an argument")
        target = recorder.view("the buffer", buffer).select(key)
        if isinstance(value, bool | int | float | complex):
            raise ValueError("a buffer cannot be assigned a number. Use thunks.memset, or assign inside call_jax")
        source = recorder.view("the value", value)
        if (source.shape, source.dtype) != (target.shape, target.dtype):
            raise ValueError(f"cannot assign {source} to a buffer of {target}. Convert it inside call_jax")
        recorder.copy(source, target)

    def read(self, view: View) -> Value:
        """Return the value of a view. It is copied only if its buffer changes while it is still in use."""
        self._check_races([Use(view)])
        value = Value(self, view)
        if view.var.writable:
            self._shared_values.setdefault(view.var, weakref.WeakValueDictionary())[value._serial] = value
        return value

    def settle(self, written: View | None = None) -> None:
        """Give memory of their own to the values that a write to this view would change.

        Without a view, do so for all values. That is needed before steps that may be skipped or repeated.
        """
        for var in list(self._shared_values) if written is None else [written.var]:
            for value in list(self._shared_values[var].values()):
                if written is None or written.overlaps(value._view):
                    del self._shared_values[var][value._serial]
                    source = value._view
                    value._view = memory.temporary(source)
                    self._regions[-1].steps.append(steps.copy_step(source, value._view))
        if written is None:
            self._shared_values.clear()

    def add(self, action: steps.Action, uses: Sequence[Use] = (), blocks: Sequence[steps.Block] = ()) -> None:
        """Check a step, and append it to the innermost region."""
        self._num_steps += 1
        if self._num_steps > MAX_STEPS:
            raise ValueError(f"the program has over {MAX_STEPS:,} steps. Repeat them with thunks.while_loop")
        self._check_races(uses)
        for view, written in uses:
            if written and not view.var.writable:
                raise TypeError(
                    f"{view.var.label} is mutated in-place, but is a read-only array. It must be passed as a Ref, "
                    "from jax.new_ref"
                )
            if written and view.var in self._shared_values:
                self.settle(view)
        self._regions[-1].steps.append(Step(action, uses, blocks))

    def copy(self, source: View, target: View) -> View:
        """Record a copy, and return its target."""
        self.add(*steps.copy_step(source, target))
        return target

    def region(
        self, what: str, fn: Callable[[], Any], runs: Literal["once", "maybe", "repeatedly"] = "once"
    ) -> list[Step]:
        """Call `fn`, and return the steps that it records, for the caller to add.

        `runs` says how often those steps will run. Unless that is once, what `fn` makes cannot be used after it.
        """
        if not callable(fn):
            raise TypeError(f"{what} must be a function without arguments, but got {type(fn).__name__}")
        if len(self._regions) > MAX_NESTING:
            raise ValueError(f"loops, branches and async regions are nested over {MAX_NESTING} deep. Flatten them")
        self.settle()
        region = _Region(self.scope if runs == "once" else object())
        self._regions.append(region)
        outer_depth = self._loop_depth
        if runs == "repeatedly":
            self._loop_depth += 1
        try:
            fn()
        finally:
            self._loop_depth = outer_depth
            self._shared_values.clear()
            self._regions.pop()
        if region.pending:
            raise ValueError(f"{what} ends without async_done for one of its async_start calls. Pass it the token")
        return region.steps

    def start(self, fn: Callable[[], Any]) -> Token:
        """Record the steps of `fn` to run in the background, until `wait` is given the token."""
        if len(self._regions[-1].pending) == records.MAX_IN_FLIGHT:
            raise ValueError(f"over {records.MAX_IN_FLIGHT} async regions are in flight. Call async_done on some first")
        body = self.region("the function of async_start", fn)
        token = Token(steps.Start(), {})
        for step in steps.walk(body):
            for use in step.uses:
                token.uses.setdefault(use.view.var, set()).add(use)
        self.add(token.start, blocks=[body])
        self._regions[-1].pending.append(token)
        return token

    def wait(self, token: Token) -> None:
        if not isinstance(token, Token):
            raise TypeError(f"async_done takes the token that async_start returned, but got {type(token).__name__}")
        if token not in self._regions[-1].pending:
            raise ValueError("async_done takes each token once, in the same loop body or branch as its async_start")
        self._regions[-1].pending.remove(token)
        self.add(steps.Wait(token.start))

    def _check_races(self, uses: Sequence[Use]) -> None:
        """Raise an error if a use overlaps one of a pending async region, and either of the two writes."""
        for token in (token for region in self._regions for token in region.pending):
            for view, written in uses:
                for other, also_written in token.uses.get(view.var, ()):
                    if (written or also_written) and view.overlaps(other):
                        raise ValueError(
                            f"a race on {view.var.label}: this step {'writes' if written else 'reads'} memory that "
                            f"an async region {'writes' if also_written else 'reads'} meanwhile. Call async_done "
                            "first, or use slices that do not overlap"
                        )
