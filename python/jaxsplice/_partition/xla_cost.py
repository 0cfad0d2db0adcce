"""XLA's side of the cost model, from what each rule says of how XLA runs its primitive.

On any processor, XLA is at least as fast at single operations on large arrays for which it has tuned libraries, and at
the plain array code around them, which it fuses into those. On a GPU, its time is also estimated. It runs each fusion
at the speed of memory, and pays for a launch for each operation that cannot fuse, in every trip of a loop.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from .. import _compat
from .._compiler import tuning
from .._compiler.gpu.prices import WARP
from .._compiler.lowering import RULES, InXla
from .._compiler.lowering.definitions.factors import is_small

_SOLVERS_WITHOUT_RULES = ("qr", "eig")
_LOOPS = ("scan", "while", "jaxsplice_each", "pallas_call")
_GPU_OPERATIONS_PER_SECOND = tuning.SCHEDULERS * WARP * tuning.GPU_CYCLES_PER_SECOND
_VIEWS = ("broadcast_in_dim", "reshape", "squeeze", "convert_element_type", "iota")


def faster_in_xla(eqns: Sequence[Any]) -> set[int]:
    """Return the indices of the equations that XLA runs faster than generated code would.

    A loop, a branch or a call is among them if something in it is.
    """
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
    return _compat.all_equations([eqn], skipping=("jaxsplice_each", "pallas_call"))


def _shapes(eqn: Any) -> list[tuple[int, ...]]:
    return [getattr(v.aval, "shape", ()) for v in (*eqn.invars, *eqn.outvars)]


def _is_large(eqn: Any) -> bool:
    return any(math.prod(shape) >= tuning.LARGE_ARRAY for shape in _shapes(eqn))


def _has_library(eqn: Any) -> bool:
    name = _compat.name_of(eqn)
    if name == "dot_general":
        (summed, _), (batch, _) = eqn.params["dimension_numbers"]
        left, right, result = _shapes(eqn)
        depth, count = (math.prod(left[k] for k in axes) for axes in (summed, batch))
        sides = (math.prod(shape) // max(depth * count, 1) for shape in (left, right))
        return bool(math.prod(result) * depth >= tuning.LARGE_PRODUCT and min(depth, *sides) >= tuning.XLA_LONG_AXIS)
    if _in_xla(eqn) is InXla.SOLVER and name != "tridiagonal_solve":
        return _is_large(eqn) and not is_small(_shapes(eqn)[0])
    if name == "fft":
        return _is_large(eqn) or math.prod(eqn.params["fft_lengths"]) >= tuning.LARGE_FFT
    return _in_xla(eqn) is InXla.LIBRARY and _is_large(eqn)


def _is_plain(eqns: Sequence[Any]) -> bool:
    """Whether they are what XLA fuses well: no loops, no long chains of small arrays, and no batches of those."""
    work = [eqn for eqn in eqns if _compat.name_of(eqn) not in _VIEWS and not _compat.is_call(eqn)]
    if not all(_in_xla(eqn) is InXla.FUSED or _compat.name_of(eqn).startswith("reduce_window") for eqn in work):
        return False
    large = [eqn for eqn in work if _is_large(eqn)]
    is_narrow = lambda shape: len(shape) > 1 and 1 < shape[-1] < tuning.XLA_LONG_AXIS // 2
    narrow = [eqn for eqn in large if any(is_narrow(x) and math.prod(x) >= tuning.LARGE_ARRAY for x in _shapes(eqn))]
    small = len(work) - len(large)
    return len(narrow) <= tuning.XLA_NARROW_EQUATIONS and small <= tuning.XLA_SMALL_EQUATIONS + len(large)


def _in_xla(eqn: Any) -> InXla:
    name = _compat.name_of(eqn)
    return RULES[name].in_xla if name in RULES else InXla.SOLVER if name in _SOLVERS_WITHOUT_RULES else InXla.OTHER


def _strides_far(eqn: Any) -> bool:
    """Whether it crosses the rows of a large array, at which XLA is better."""
    name, shape = _compat.name_of(eqn), _shapes(eqn)[0]
    if not _is_large(eqn):
        return False
    if name == "transpose":
        return bool(eqn.params["permutation"][-1] != len(shape) - 1)
    if name.startswith("reduce_") and "axes" in eqn.params:
        return len(shape) - 1 not in eqn.params["axes"]
    has_many_updates = name.startswith("scatter") and math.prod(_shapes(eqn)[2]) >= tuning.LARGE_ARRAY
    return name == "dot_general" or has_many_updates


def has_loop(eqn: Any) -> bool:
    return _compat.name_of(eqn) in _LOOPS or holds_loop(eqn)


def holds_loop(eqn: Any) -> bool:
    """Whether there is a loop inside it, apart from itself."""
    return any(has_loop(inner) for jaxpr in _compat.jaxprs_in(eqn) for inner in jaxpr.eqns)


def gpu_seconds(eqns: Sequence[Any], results: Sequence[Any]) -> float:
    """Whatever makes the `results` is taken to read as much as it writes."""
    return tuning.LAUNCH_SECONDS + 2 * nbytes(results) / tuning.GPU_BYTES_PER_SECOND + sum(map(_seconds, eqns))


def nbytes(variables: Sequence[Any]) -> int:
    avals = (_compat.physical(v.aval) for v in variables)
    return sum(aval.size * aval.dtype.itemsize for aval in avals if isinstance(aval, _compat.Aval))


def _seconds(eqn: Any) -> float:
    name, inside = _compat.name_of(eqn), list(_compat.jaxprs_in(eqn))
    if name == "pallas_call":  # XLA has no way to run it
        return math.inf
    if name in (*_LOOPS, "cond"):
        parts = [gpu_seconds(jaxpr.eqns, jaxpr.outvars) for jaxpr in inside]
        if name == "cond":
            return tuning.DECISION_SECONDS + max(parts)
        if name == "while":
            return tuning.UNKNOWN_TRIPS * (tuning.DECISION_SECONDS + sum(parts))
        if name == "scan":
            return float(max(eqn.params["length"], 1) * (tuning.LAUNCH_SECONDS + sum(parts)))
        return sum(parts) + int(eqn.params["size"]) * _work_of_one(inside[0])
    if _compat.is_call(eqn):
        return sum(_seconds(inner) for jaxpr in inside for inner in jaxpr.eqns)
    if name not in RULES or RULES[name].fuses:
        return nbytes(eqn.outvars) / _GPU_OPERATIONS_PER_SECOND
    launching = tuning.SOLVER_SECONDS if _in_xla(eqn) is InXla.SOLVER else tuning.LAUNCH_SECONDS
    return launching + nbytes([*eqn.invars, *eqn.outvars]) / tuning.GPU_BYTES_PER_SECOND


def _work_of_one(jaxpr: Any) -> float:
    """What one more element adds to a batch, which JAX's batching runs with the same launches."""
    total = 2 * nbytes(jaxpr.outvars) / tuning.GPU_BYTES_PER_SECOND
    for eqn in jaxpr.eqns:
        times = {"scan": eqn.params.get("length"), "while": tuning.UNKNOWN_TRIPS}.get(_compat.name_of(eqn), 1)
        inside = sum(map(_work_of_one, _compat.jaxprs_in(eqn)))
        total += nbytes(eqn.outvars) / _GPU_OPERATIONS_PER_SECOND + times * inside
    return total
