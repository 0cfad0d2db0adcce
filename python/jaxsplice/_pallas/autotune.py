"""Chooses between versions of a function by timing them.

A candidate is a dict of keywords for the function. For each new combination of argument types, every candidate is
traced, and the jaxprs are looked up in the cache on disk. Only if they are new are they compiled and timed.
"""

import functools
import hashlib
import inspect
import itertools
import json
import os
import statistics
import sys
import time
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import _compat, _toolchain
from .._base.errors import Error
from .._callbacks.adapter import name_of
from .._toolchain import cache

# A candidate that traces may still fail with one of these. Any other exception would be a bug in the compiler.
_EXPECTED_ERRORS = (Error, ValueError, NotImplementedError, jax.errors.JaxRuntimeError)
# The candidates are timed in rounds. After the least number, one drops out once it has run for its share of seconds.
_MIN_ROUNDS = 3
_MAX_ROUNDS = 100
_SECONDS_EACH = 0.1


def combinations(candidates: Iterable[Mapping[str, Any]] | None, ranges: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return every candidate, joined with every combination of one value for each keyword of `ranges`."""
    for key, values in ranges.items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise TypeError(f"autotune needs a list of values to try for {key}, but got {values!r}")
    listed = [{}] if candidates is None else list(candidates)
    if not all(isinstance(item, Mapping) for item in listed):
        raise TypeError("each candidate must be a dict of keywords. Or pass a list for each keyword, as in rows=[4, 8]")
    if twice := {key for item in listed for key in item} & set(ranges):
        raise ValueError(f"{min(twice)} is both in candidates and a keyword of autotune. List it in one place")
    products = [dict(zip(ranges, values, strict=True)) for values in itertools.product(*ranges.values())]
    result = [{**item, **product} for item in listed for product in products]
    if not any(result):
        raise ValueError("autotune has nothing to try. Pass a list for each keyword, as in rows=[4, 8]")
    return result


class Tuned:
    """A tuned function calls the fastest candidate for its arguments' shapes. `autotune` returns one."""

    __module__ = "jaxsplice.pallas"

    def __init__(self, fn: Callable[..., Any], candidates: list[dict[str, Any]], progress: bool) -> None:
        self._fn, self._candidates, self._progress = fn, candidates, progress
        self._name = name_of(fn)
        self._versions: list[Any] = [jax.jit(functools.partial(fn, **candidate)) for candidate in candidates]
        self._chosen: dict[Any, int] = {}  # by the tree and the types of the arguments
        self.__name__ = self._name
        self.__doc__ = inspect.getdoc(fn)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if keywords:
            raise TypeError(
                f"the tuned {self._name} takes only positional arrays, but got {min(keywords)}=. Fix other options "
                "with functools.partial before tuning"
            )
        return self._versions[self._choose(args)](*args)

    def choice(self, *args: Any) -> dict[str, Any]:
        """Returns the keywords that the function uses for these arrays or `jax.ShapeDtypeStruct`s."""
        return dict(self._candidates[self._choose(args)])

    def _choose(self, args: Sequence[Any]) -> int:
        """Return the index of the fastest candidate for arguments of these types."""
        leaves, tree = jax.tree.flatten(args)
        try:
            avals = tuple(map(jax.typeof, leaves))
        except TypeError as error:
            raise TypeError(f"the tuned {self._name} takes only arrays and pytrees of them: {error}") from None
        if (tree, avals) not in self._chosen:
            if not all(_compat.is_static_shape(aval.shape) for aval in avals):
                raise ValueError(f"{self._name} cannot be timed on symbolic shapes. Pass the keywords of its choice()")
            with jax.disable_jit(False):
                traces = [self._trace(candidate, tree, avals) for candidate in self._candidates]
                measure = lambda: json.dumps(self._measure(traces, leaves)).encode()
                self._chosen[tree, avals] = json.loads(cache.remembered(_cache_key(traces), measure))
        return self._chosen[tree, avals]

    def _trace(self, candidate: dict[str, Any], tree: Any, avals: Sequence[Any]) -> Any:
        """Return a candidate's closed jaxpr, or else the exception that tracing raised."""
        try:
            return jax.make_jaxpr(lambda *leaves: self._fn(*tree.unflatten(leaves), **candidate))(*map(_spec, avals))
        except Exception as error:
            return error

    def _measure(self, traces: Sequence[Any], leaves: Sequence[Any]) -> int:
        """Compile and time the traced candidates, and return the index of the one whose median time is least."""
        examples = list(map(_example, leaves))
        runnable: dict[int, tuple[Callable[[], Any], list[float]]] = {}
        failure = None
        for k, trace in enumerate(traces):
            try:
                run = _compile(trace, examples)
                _seconds(run)  # the first run only warms up
                seconds = _seconds(run)
                runnable[k] = run, [seconds]
                outcome = f"{seconds * 1e3:.3g} ms"
            except Exception as error:
                if error is not trace and not isinstance(error, _EXPECTED_ERRORS):
                    raise
                failure = error
                outcome = "failed: " + str(error).strip().partition("\n")[0]
            self._say(f"{k + 1}/{len(traces)} {self._label(k)}: {outcome}")
        if not runnable:
            raise Error(f"every candidate of {self._name} failed. The last said: {failure}") from failure
        # The candidates take turns, so that noise falls on all alike, and one that is far behind drops out.
        for rounds in range(_MAX_ROUNDS):
            best = min(min(times) for _, times in runnable.values())
            for run, times in runnable.values():
                if rounds < _MIN_ROUNDS or (sum(times) < _SECONDS_EACH and min(times) < 2 * best):
                    times.append(_seconds(run))
        medians = {k: statistics.median(times) for k, (_, times) in runnable.items()}
        winner = min(medians, key=medians.__getitem__)
        self._say(f"chose {self._label(winner)}, at {medians[winner] * 1e3:.3g} ms")
        return winner

    def _label(self, k: int) -> str:
        return ", ".join(f"{key}={value!r}" for key, value in self._candidates[k].items())

    def _say(self, text: str) -> None:
        if self._progress:
            print(f"autotune {self._name}: {text}", file=sys.stderr, flush=True)


def _cache_key(traces: Sequence[Any]) -> list[object]:
    """Return the key of a choice on disk. The traced code stands for the function, so an edit is timed afresh."""
    texts = (type(trace).__name__ if isinstance(trace, Exception) else _compat.stable_text(trace) for trace in traces)
    digest = hashlib.sha256("\0".join(texts).encode(errors="replace")).hexdigest()
    devices = jax.default_backend(), jax.devices()[0].device_kind, len(os.sched_getaffinity(0))
    return ["autotune", digest, devices, _toolchain.cpu_model(), _toolchain.host_target()]


def _spec(aval: Any) -> Any:
    """Return the type to trace an argument with, without any sharding or place in a transformation."""
    if _compat.is_ref_aval(aval):
        return _compat.buffer_aval(aval.shape, aval.dtype, as_ref=True)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def _example(x: Any) -> Any:
    """Return an array to time with: the array itself, or random floats or zeros if it has no value."""
    with jax.ensure_compile_time_eval():
        if not isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) and not _compat.is_ref(x):
            return jnp.asarray(x)
        if jnp.issubdtype(x.dtype, jnp.floating):
            return jnp.asarray(np.random.default_rng(0).standard_normal(x.shape), x.dtype)
        return jnp.zeros(x.shape, x.dtype)


def _compile(trace: Any, examples: Sequence[Any]) -> Callable[[], Any]:
    """Return a function that runs a traced candidate. It makes refs of its own, so the caller's stay as they are."""
    if isinstance(trace, Exception):
        raise trace
    jaxpr, consts = _compat.open_jaxpr(trace)
    avals = [v.aval for v in (*jaxpr.constvars, *jaxpr.invars)]
    values = [*map(_example, consts), *examples]

    def run(*values: Any) -> Any:
        args = [jax.new_ref(x) if _compat.is_ref_aval(aval) else x for aval, x in zip(avals, values, strict=True)]
        results = jax.core.eval_jaxpr(jaxpr, args[: len(consts)], *args[len(consts) :])
        return results, [jax.freeze(x) for x in args if _compat.is_ref(x)]

    return functools.partial(jax.jit(run).lower(*values).compile(), *values)


def _seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start
