"""Which equations XLA runs at least as fast as generated code.

Those are single operations on large arrays for which it has tuned libraries, and the plain array code around them,
which it fuses into those. The sizes are from benchmarks/large_programs.py.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from ... import _compat
from ..lowering.definitions.factors import is_small
from ..lowering.jaxprs import RULES

_LARGE = 1 << 15  # elements. Leaving generated code and coming back takes about as long as a pass over so many
_LARGE_PRODUCT = 1 << 21  # multiplications
_LONG = 32  # elements of an axis
_FEW = 2  # equations on batches of small arrays, for whose sake no run is compiled
_LIBRARIES = """conv_general_dilated fft top_k approx_top_k reduce_window reduce_window_sum reduce_window_max
    reduce_window_min select_and_scatter_add select_and_gather_add"""
_LAPACK = "cholesky lu triangular_solve qr geqrf householder_product ormqr eigh svd eig"
_PLAIN = ("Arithmetic, logic and casts", "Vectorised math", "Shapes", "Without effect on a CPU", "Indexing values")
_VIEWS = ("broadcast_in_dim", "reshape", "squeeze", "convert_element_type", "iota")


def faster_in_xla(eqns: Sequence[Any]) -> set[int]:
    """Their places. A loop, a branch or a call is among them if something in it is."""
    left = {i for i, eqn in enumerate(eqns) if holds_library(eqn)}
    for is_left, group in itertools.groupby(range(len(eqns)), set(left).__contains__):
        run = list(group)
        inside = [x for i in run for x in _within(eqns[i])]
        if not is_left and _is_plain(inside) and (len(run) < len(eqns) or any(map(_strides_far, inside))):
            left.update(run)
    return left


def holds_library(eqn: Any) -> bool:
    return any(map(_has_library, _within(eqn)))


def _within(eqn: Any) -> Iterator[Any]:
    """With those inside it, except where XLA would take one element at a time, or could not run them at all."""
    yield eqn
    if _compat.name_of(eqn) not in ("jaxsplice_each", "pallas_call"):
        for jaxpr in _compat.jaxprs_in(eqn):
            yield from itertools.chain.from_iterable(map(_within, jaxpr.eqns))


def _shapes(eqn: Any) -> list[tuple[int, ...]]:
    return [getattr(v.aval, "shape", ()) for v in (*eqn.invars, *eqn.outvars)]


def _is_large(eqn: Any) -> bool:
    return any(math.prod(shape) >= _LARGE for shape in _shapes(eqn))


def _has_library(eqn: Any) -> bool:
    name = _compat.name_of(eqn)
    if name == "dot_general":
        (summed, _), (batch, _) = eqn.params["dimension_numbers"]
        left, right, result = _shapes(eqn)
        depth, count = (math.prod(left[k] for k in axes) for axes in (summed, batch))
        sides = (math.prod(shape) // max(depth * count, 1) for shape in (left, right))
        return bool(math.prod(result) * depth >= _LARGE_PRODUCT and min(depth, *sides) >= _LONG)
    if name in _LAPACK.split():
        return _is_large(eqn) and not is_small(_shapes(eqn)[0])
    if name == "fft":
        return _is_large(eqn) or math.prod(eqn.params["fft_lengths"]) >= _LARGE // 16
    return name in _LIBRARIES.split() and _is_large(eqn)


def _is_plain(eqns: Sequence[Any]) -> bool:
    """Whether they are what XLA fuses well: no loops, no long chains of small arrays, and no batches of those."""
    work = [eqn for eqn in eqns if _compat.name_of(eqn) not in _VIEWS and not _compat.is_call(eqn)]
    is_simple = lambda name: name.startswith("reduce_") or name == "dot_general" or _group(name) in _PLAIN
    if not all(is_simple(_compat.name_of(eqn)) for eqn in work):
        return False
    large = [eqn for eqn in work if _is_large(eqn)]
    narrow = [
        eqn
        for eqn in large
        if any(len(x) > 1 and 1 < x[-1] < _LONG // 2 and math.prod(x) >= _LARGE for x in _shapes(eqn))
    ]
    return len(narrow) <= _FEW and len(work) - len(large) <= _LONG + len(large)


def _group(name: str) -> str | None:
    return RULES[name].group if name in RULES else None


def _strides_far(eqn: Any) -> bool:
    """Whether it crosses the rows of a large array, at which XLA is better."""
    name, shape = _compat.name_of(eqn), _shapes(eqn)[0]
    if not _is_large(eqn):
        return False
    if name == "transpose":
        return bool(eqn.params["permutation"][-1] != len(shape) - 1)
    if name.startswith("reduce_") and "axes" in eqn.params:
        return len(shape) - 1 not in eqn.params["axes"]
    return name == "dot_general" or bool(name.startswith("scatter") and math.prod(_shapes(eqn)[2]) >= _LARGE)
