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
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import _compat, _toolchain
from .._callbacks.adapter import name_of
from .._errors import Error
from .._toolchain import cache

_SECONDS_EACH, _MIN_RUNS, _MAX_RUNS = 0.1, 3, 100


def combinations(candidates: Iterable[Mapping[str, Any]] | None, ranges: Mapping[str, Any]) -> list[dict[str, Any]]:
    for key, values in ranges.items():
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise TypeError(f"autotune needs a list of values to try for {key}, but got {values!r}")
    listed = [{}] if candidates is None else list(candidates)
    if not all(isinstance(item, Mapping) for item in listed):
        raise TypeError("each candidate must be a dict of keywords. Or pass a list for each keyword, as in rows=[4, 8]")
    products = [dict(zip(ranges, values, strict=True)) for values in itertools.product(*ranges.values())]
    result = [{**item, **product} for item in listed for product in products]
    if not any(result):
        raise ValueError("autotune has nothing to try. Pass a list for each keyword, as in rows=[4, 8]")
    return result


class Tuned:
    """A function that calls the fastest candidate for its arguments' shapes."""

    __module__ = "jaxsplice.pallas"

    def __init__(self, fn: Callable[..., Any], candidates: list[dict[str, Any]], progress: bool) -> None:
        self._name, self._candidates, self._progress = name_of(fn), candidates, progress
        self._versions: list[Any] = [jax.jit(functools.partial(fn, **candidate)) for candidate in candidates]
        self._chosen: dict[Any, int] = {}
        self.__name__, self.__doc__ = self._name, inspect.getdoc(fn)

    def __call__(self, *args: Any) -> Any:
        return self._versions[self._choose(args)](*args)

    def choice(self, *args: Any) -> dict[str, Any]:
        """The keywords that it uses for these arrays or `jax.ShapeDtypeStruct`s."""
        return dict(self._candidates[self._choose(args)])

    def _choose(self, args: Sequence[Any]) -> int:
        leaves, tree = jax.tree.flatten(args)
        types = tuple((aval.shape, aval.dtype) for aval in map(jax.typeof, leaves))
        if (tree, types) not in self._chosen:
            if not all(_compat.is_static_shape(shape) for shape, _ in types):
                raise ValueError(f"{self._name} cannot be timed on symbolic shapes. Pass the keywords of its choice()")
            specs = jax.tree.unflatten(tree, (jax.ShapeDtypeStruct(*pair) for pair in types))
            measure = lambda: json.dumps(self._measure(jax.tree.map(_example, args))).encode()
            self._chosen[tree, types] = json.loads(cache.remembered(self._identity(specs), measure))
        return self._chosen[tree, types]

    def _identity(self, specs: Any) -> list[object]:
        """The traced code stands for the function, so that an edit to it is timed afresh."""

        def code(version: Any) -> str:
            try:
                return _compat.stable_text(version.trace(*specs).jaxpr)
            except Exception as error:
                return type(error).__name__

        digest = hashlib.sha256("\0".join(map(code, self._versions)).encode(errors="replace")).hexdigest()
        devices = jax.default_backend(), jax.devices()[0].device_kind, len(os.sched_getaffinity(0))
        return ["autotune", digest, devices, _toolchain.cpu_model(), _toolchain.host_target()]

    def _measure(self, args: Sequence[Any]) -> int:
        runnable, failure = {}, None
        for k, version in enumerate(self._versions):
            try:
                compiled = version.lower(*args).compile()
                runnable[k] = compiled, [_seconds(compiled, args) for _ in range(2)][1:]
                outcome = f"{runnable[k][1][0] * 1e3:.3g} ms"
            except Exception as error:
                failure, outcome = error, f"failed: {str(error).strip().partition(chr(10))[0]}"
            self._say(f"{k + 1}/{len(self._versions)} {self._label(k)}: {outcome}")
        if not runnable:
            raise Error(f"every candidate of {self._name} failed. The last said: {failure}") from failure
        # They take turns, so that noise falls on all alike, and one that is far behind drops out.
        for runs in range(_MAX_RUNS):
            best = min(min(times) for _, times in runnable.values())
            for compiled, times in runnable.values():
                if runs < _MIN_RUNS or (sum(times) < _SECONDS_EACH and min(times) < 2 * best):
                    times.append(_seconds(compiled, args))
        medians = {k: statistics.median(times) for k, (_, times) in runnable.items()}
        winner = min(medians, key=medians.__getitem__)
        self._say(f"chose {self._label(winner)}, at {medians[winner] * 1e3:.3g} ms")
        return winner

    def _label(self, k: int) -> str:
        return ", ".join(f"{key}={value!r}" for key, value in self._candidates[k].items())

    def _say(self, text: str) -> None:
        if self._progress:
            print(f"autotune {self._name}: {text}", file=sys.stderr, flush=True)


def _example(x: Any) -> Any:
    """The array itself, or for one without a value, random floats or zeros."""
    with jax.ensure_compile_time_eval():
        if not isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct):
            return jnp.asarray(x)
        is_float = jnp.issubdtype(x.dtype, jnp.floating)
        return jnp.asarray(
            np.random.default_rng(0).standard_normal(x.shape) if is_float else np.zeros(x.shape), x.dtype
        )


def _seconds(compiled: Any, args: Sequence[Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(compiled(*args))
    return time.perf_counter() - start
