"""Chooses between versions of a function by timing them."""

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

# Of a candidate that traces. Any other exception would be a bug in the compiler.
_REFUSALS = (Error, ValueError, NotImplementedError, jax.errors.JaxRuntimeError)
_SECONDS_EACH, _MIN_RUNS, _MAX_RUNS = 0.1, 3, 100


def combinations(candidates: Iterable[Mapping[str, Any]] | None, ranges: Mapping[str, Any]) -> list[dict[str, Any]]:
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
    """A function that calls the fastest candidate for its arguments' shapes."""

    __module__ = "jaxsplice.pallas"

    def __init__(self, fn: Callable[..., Any], candidates: list[dict[str, Any]], progress: bool) -> None:
        self._fn, self._name, self._candidates, self._progress = fn, name_of(fn), candidates, progress
        self._versions: list[Any] = [jax.jit(functools.partial(fn, **candidate)) for candidate in candidates]
        self._chosen: dict[Any, int] = {}
        self.__name__, self.__doc__ = self._name, inspect.getdoc(fn)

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
        """The keywords that it uses for these arrays or `jax.ShapeDtypeStruct`s."""
        return dict(self._candidates[self._choose(args)])

    def _choose(self, args: Sequence[Any]) -> int:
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
                self._chosen[tree, avals] = json.loads(cache.remembered(_identity(traces), measure))
        return self._chosen[tree, avals]

    def _trace(self, candidate: dict[str, Any], tree: Any, avals: Sequence[Any]) -> Any:
        """A closed jaxpr, or the exception that came instead."""
        try:
            return jax.make_jaxpr(lambda *leaves: self._fn(*tree.unflatten(leaves), **candidate))(*map(_spec, avals))
        except Exception as error:
            return error

    def _measure(self, traces: Sequence[Any], leaves: Sequence[Any]) -> int:
        runnable, failure, examples = {}, None, list(map(_example, leaves))
        for k, trace in enumerate(traces):
            try:
                run = _compiled(trace, examples)
                runnable[k] = run, [_seconds(run) for _ in range(2)][1:]
                outcome = f"{runnable[k][1][0] * 1e3:.3g} ms"
            except Exception as error:
                if error is not trace and not isinstance(error, _REFUSALS):
                    raise
                failure, outcome = error, f"failed: {str(error).strip().partition(chr(10))[0]}"
            self._say(f"{k + 1}/{len(traces)} {self._label(k)}: {outcome}")
        if not runnable:
            raise Error(f"every candidate of {self._name} failed. The last said: {failure}") from failure
        # They take turns, so that noise falls on all alike, and one that is far behind drops out.
        for runs in range(_MAX_RUNS):
            best = min(min(times) for _, times in runnable.values())
            for run, times in runnable.values():
                if runs < _MIN_RUNS or (sum(times) < _SECONDS_EACH and min(times) < 2 * best):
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


def _identity(traces: Sequence[Any]) -> list[object]:
    """The traced code stands for the function, so that an edit to it is timed afresh."""
    texts = (type(trace).__name__ if isinstance(trace, Exception) else _compat.stable_text(trace) for trace in traces)
    digest = hashlib.sha256("\0".join(texts).encode(errors="replace")).hexdigest()
    devices = jax.default_backend(), jax.devices()[0].device_kind, len(os.sched_getaffinity(0))
    return ["autotune", digest, devices, _toolchain.cpu_model(), _toolchain.host_target()]


def _spec(aval: Any) -> Any:
    """Without any sharding or place in a transformation."""
    if _compat.is_ref_aval(aval):
        return _compat.buffer_aval(aval.shape, aval.dtype, True)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)


def _example(x: Any) -> Any:
    """The array itself, or for one without a value, random floats or zeros."""
    with jax.ensure_compile_time_eval():
        if not isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) and not _compat.is_ref(x):
            return jnp.asarray(x)
        if jnp.issubdtype(x.dtype, jnp.floating):
            return jnp.asarray(np.random.default_rng(0).standard_normal(x.shape), x.dtype)
        return jnp.zeros(x.shape, x.dtype)


def _compiled(trace: Any, examples: Sequence[Any]) -> Callable[[], Any]:
    """It has refs of its own, so that the caller's stay as they are."""
    if isinstance(trace, Exception):
        raise trace
    jaxpr, consts = _compat.open_jaxpr(trace)
    avals, values = [v.aval for v in (*jaxpr.constvars, *jaxpr.invars)], [*map(_example, consts), *examples]

    def run(*values: Any) -> Any:
        args = [jax.new_ref(x) if _compat.is_ref_aval(aval) else x for aval, x in zip(avals, values, strict=True)]
        results = jax.core.eval_jaxpr(jaxpr, args[: len(consts)], *args[len(consts) :])
        return results, [jax.freeze(x) for x in args if _compat.is_ref(x)]

    return functools.partial(jax.jit(run).lower(*values).compile(), *values)


def _seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start
