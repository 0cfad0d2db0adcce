"""XLA's side of the cost model, from what each rule says of how XLA runs its primitive.

On any processor, XLA is at least as fast at single operations on large arrays for which it has tuned libraries, and at
the plain array code around them, which it fuses into those. On a GPU, its time is also estimated. It runs each fusion
at the speed of memory, and pays for a launch for each operation that cannot fuse, in every trip of a loop.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from .. import _compat
from .._compiler import tuning
from .._compiler.gpu.prices import WARP
from .._compiler.lowering import RULES, InXla
from .._compiler.lowering.definitions.factors import is_small
from .._compiler.lowering.rules.defined import is_rolled
from .work import FREE, count_work, is_large_product, product_sizes

_SOLVERS_WITHOUT_RULES = ("qr", "eig")
_LOOPS = ("scan", "while", "jaxsplice_each", "pallas_call")
_OPAQUE = ("jaxsplice_each", "pallas_call")  # XLA would take one element at a time in there, or could not run it
_GPU_OPERATIONS_PER_SECOND = tuning.SCHEDULERS * WARP * tuning.GPU_CYCLES_PER_SECOND


def faster_in_xla(eqns: Sequence[Any], on_gpu: bool) -> dict[int, list[Any]]:
    """Return the indices of the equations that XLA runs faster than generated code would, each with its cause.

    They are the library calls, and each run of plain array code next to those. A loop, a branch or a call is among them
    if it holds a library call. With no library call, plain code goes to XLA only if it crosses a large array's rows.
    On a CPU, XLA's lead at those is small, so it gets products only if work.py estimates that it is faster in all.

    A cause is the library call, or the equation that crosses rows, after any loops, branches and calls that it is in.
    """
    has_library = on_gpu or _gains_from_libraries(eqns)
    libraries = {i: cause for i, eqn in enumerate(eqns) if has_library and (cause := _find(_library_wins, [eqn]))}
    faster = dict(libraries)
    for is_library, group in itertools.groupby(range(len(eqns)), lambda i: i in libraries):
        run = list(group)
        work = [] if is_library else _work(inner for i in run for inner in _flattened(eqns[i]))
        if not is_library and _is_plain(work):
            neighbour = libraries.get(run[0] - 1) or libraries.get(run[-1] + 1)
            is_short = on_gpu or sum(map(_is_large, work)) <= tuning.XLA_CROSSING_EQUATIONS
            if cause := neighbour or (_find(_crosses_rows, [eqns[i] for i in run]) if is_short else []):
                faster |= dict.fromkeys(run, cause)
    return faster


def _work(eqns: Iterable[Any]) -> list[Any]:
    """Return the equations that take time themselves."""
    return [eqn for eqn in eqns if _compat.name_of(eqn) not in FREE and not _compat.is_call(eqn)]


def _gains_from_libraries(eqns: Sequence[Any]) -> bool:
    """Return whether XLA's libraries save more time on these equations than is lost by cutting the code around them."""
    libraries = [inner for eqn in eqns for inner in _flattened(eqn) if _library_wins(inner)]
    if not libraries or any(_compat.name_of(eqn) != "dot_general" for eqn in libraries):
        return bool(libraries)
    if max(math.prod(product_sizes(eqn)) for eqn in libraries) >= tuning.HUGE_PRODUCT:
        return True
    # Small equations become pieces either way, so their overhead does not count.
    work = count_work(eqns)._replace(executed=0)
    return work.xla_seconds <= work.fused_seconds


def _find(is_wanted: Callable[[Any], bool], eqns: Sequence[Any]) -> list[Any]:
    """Return the first wanted equation that `_flattened` would yield, after those that it is inside. Or else []."""
    for eqn in eqns:
        if is_wanted(eqn):
            return [eqn]
        for jaxpr in [] if _compat.name_of(eqn) in _OPAQUE else _compat.jaxprs_in(eqn):
            if inner := _find(is_wanted, jaxpr.eqns):
                return [eqn, *inner]
    return []


def holds_library(eqn: Any) -> bool:
    """Return whether the equation is or contains an operation for which XLA's tuned library wins."""
    return any(map(_library_wins, _flattened(eqn)))


def _flattened(eqn: Any) -> Iterator[Any]:
    """Yield the equation and those inside it, except inside the opaque ones."""
    return _compat.all_equations([eqn], skipping=_OPAQUE)


def _shapes(eqn: Any) -> list[tuple[int, ...]]:
    """Return the shapes of the operands, and then those of the results."""
    return [getattr(v.aval, "shape", ()) for v in (*eqn.invars, *eqn.outvars)]


def _is_large(eqn: Any) -> bool:
    return any(math.prod(shape) >= tuning.LARGE_ARRAY for shape in _shapes(eqn))


def _library_wins(eqn: Any) -> bool:
    name = _compat.name_of(eqn)
    if name == "dot_general":
        return is_large_product(eqn)
    if _in_xla(eqn) is InXla.SOLVER and name != "tridiagonal_solve":
        return _is_large(eqn) and not is_small(_shapes(eqn)[0]) and not is_rolled(eqn)
    if name == "conv_general_dilated":
        # XLA's library has no groups, and multiplies matrices even for one filter, so it then does needless work.
        filters = _shapes(eqn)[1][eqn.params["dimension_numbers"].rhs_spec[0]]
        groups = eqn.params["feature_group_count"] * eqn.params["batch_group_count"]
        return _is_large(eqn) and filters >= tuning.MIN_FILTERS * groups and groups <= tuning.XLA_GROUPS
    if name == "fft":
        return _is_large(eqn) or math.prod(eqn.params["fft_lengths"]) >= tuning.LARGE_FFT
    return _in_xla(eqn) is InXla.LIBRARY and _is_large(eqn)


def _is_plain(work: Sequence[Any]) -> bool:
    """Return whether XLA fuses the equations well: no loops, no long chains of small arrays, no batches of those."""
    if not all(_in_xla(eqn) is InXla.FUSED or _compat.name_of(eqn).startswith("reduce_window") for eqn in work):
        return False
    large = [eqn for eqn in work if _is_large(eqn)]
    narrow = [eqn for eqn in large if any(map(_is_large_and_narrow, _shapes(eqn)))]
    small_count = len(work) - len(large)
    return len(narrow) <= tuning.XLA_NARROW_EQUATIONS and small_count <= tuning.XLA_SMALL_EQUATIONS + len(large)


def _is_large_and_narrow(shape: tuple[int, ...]) -> bool:
    """Return whether the shape is a large batch of rows so short that XLA would waste most of its lanes."""
    return len(shape) > 1 and 1 < shape[-1] < tuning.XLA_NARROW_AXIS and math.prod(shape) >= tuning.LARGE_ARRAY


def _in_xla(eqn: Any) -> InXla:
    name = _compat.name_of(eqn)
    if name in RULES:
        return RULES[name].in_xla
    return InXla.SOLVER if name in _SOLVERS_WITHOUT_RULES else InXla.OTHER


def _crosses_rows(eqn: Any) -> bool:
    """Return whether the equation strides across the rows of a large array, at which XLA is better."""
    name = _compat.name_of(eqn)
    last_axis = len(_shapes(eqn)[0]) - 1
    if not _is_large(eqn):
        return False
    if name == "transpose":
        return bool(eqn.params["permutation"][-1] != last_axis)
    if name.startswith("reduce_") and "axes" in eqn.params:
        return last_axis not in eqn.params["axes"]
    return name == "dot_general"


def has_loop(eqn: Any) -> bool:
    """Return whether the equation is a loop, or contains one."""
    return _compat.name_of(eqn) in _LOOPS or holds_loop(eqn)


def holds_loop(eqn: Any) -> bool:
    """Return whether the equation contains a loop, whether or not it is one itself."""
    return any(has_loop(inner) for jaxpr in _compat.jaxprs_in(eqn) for inner in jaxpr.eqns)


def gpu_seconds(eqns: Sequence[Any], results: Sequence[Any]) -> float:
    """Estimate the time that XLA takes on a GPU to compute the variables `results` with these equations."""
    return tuning.LAUNCH_SECONDS + _memory_seconds(results) + sum(map(_equation_seconds, eqns))


def _memory_seconds(results: Sequence[Any]) -> float:
    """Estimate the time of a fusion's loads and stores. It is taken to read as much as it writes."""
    return tuning.XLA_TRAFFIC * nbytes(results) / tuning.GPU_BYTES_PER_SECOND


def nbytes(variables: Sequence[Any]) -> int:
    """Return the total size of a jaxpr's variables. Any that is not an array counts for nothing."""
    avals = (_compat.physical(v.aval) for v in variables)
    return sum(aval.size * aval.dtype.itemsize for aval in avals if isinstance(aval, _compat.Aval))


def _equation_seconds(eqn: Any) -> float:
    """Estimate the time that one equation adds to the fusion around it."""
    name = _compat.name_of(eqn)
    bodies = list(_compat.jaxprs_in(eqn))
    if name == "pallas_call":  # XLA has no way to run it.
        return math.inf
    if name in (*_LOOPS, "cond"):
        body_seconds = [gpu_seconds(body.eqns, body.outvars) for body in bodies]
        if name == "cond":
            return tuning.DECISION_SECONDS + max(body_seconds)
        if name == "while":
            return tuning.UNKNOWN_TRIPS * (tuning.DECISION_SECONDS + sum(body_seconds))
        if name == "scan":
            return float(max(eqn.params["length"], 1) * (tuning.LAUNCH_SECONDS + sum(body_seconds)))
        return sum(body_seconds) + int(eqn.params["size"]) * _seconds_per_element(bodies[0])  # jaxsplice_each
    if _compat.is_call(eqn):
        return sum(_equation_seconds(inner) for body in bodies for inner in body.eqns)
    if name not in RULES or RULES[name].fuses:
        return nbytes(eqn.outvars) / _GPU_OPERATIONS_PER_SECOND
    launch_seconds = tuning.SOLVER_SECONDS if _in_xla(eqn) is InXla.SOLVER else tuning.LAUNCH_SECONDS
    return launch_seconds + nbytes([*eqn.invars, *eqn.outvars]) / tuning.GPU_BYTES_PER_SECOND


def _seconds_per_element(jaxpr: Any) -> float:
    """Estimate the time that one more element adds to a batch, which JAX's batching runs with the same launches."""
    total = _memory_seconds(jaxpr.outvars)
    for eqn in jaxpr.eqns:
        trips = {"scan": eqn.params.get("length"), "while": tuning.UNKNOWN_TRIPS}.get(_compat.name_of(eqn), 1)
        trip_seconds = sum(map(_seconds_per_element, _compat.jaxprs_in(eqn)))
        total += nbytes(eqn.outvars) / _GPU_OPERATIONS_PER_SECOND + trips * trip_seconds
    return total
