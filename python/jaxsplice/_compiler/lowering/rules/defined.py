"""The rules for primitives whose algorithms are written in JAX, in the folder `definitions`.

Each rule here picks a definition, and adapts it to the equation's parameters and batch axes. The definition is traced
while the equation is planned, and its jaxpr is lowered like a user's code.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import DropVar

from .... import _compat
from ... import tuning
from ...ir import Point
from ...ir.algebra import extremes
from ...ir.terms import Term
from ..builder import Builder
from ..definitions import bits, factors, folds, fourier, ordering, spectra
from ..expansion import defined_as, expanded
from ..registry import InXla, Lower, Plan, Refusal, Setting, planner, rule
from ..values import LazyArray, derive
from . import triangles

_ALGEBRA, _REDUCTIONS, _WINDOWS, _SORTING = "Linear algebra", "Reductions", "Convolutions and windows", "Sorting"
_ROLLED: dict[str, Lower] = {
    "cholesky": triangles.cholesky,
    "lu": triangles.lu,
    "triangular_solve": triangles.triangular_solve,
}
_Definition = Callable[..., Any]  # takes the equation, and its operands as JAX values


def _defined(names: str, group: str, in_xla: InXla = InXla.OTHER) -> Callable[[_Definition], _Definition]:
    """Register the decorated JAX function as the definition of the primitives with these names."""

    def register(definition: _Definition) -> _Definition:
        plan = lambda setting, eqn: defined_as(setting, eqn, functools.partial(definition, eqn))
        planner(names, group, in_xla=in_xla)(plan)
        return definition

    return register


def _batched(function: Callable[..., Any], batch_rank: int) -> Callable[..., Any]:
    for _ in range(batch_rank):
        function = jax.vmap(function)
    return function


def _define_algebra(name: str, function: Callable[..., Any], *parameters: str, is_small: Callable[[Any], bool]) -> None:
    """Register a function of unbatched matrices, which takes these `parameters` of the equation by keyword.

    If the setting has LAPACK, the function is used only for an equation that `is_small`. JAX's own lowering is used for
    the others, and for options that the definitions lack.
    """

    @planner(name, _ALGEBRA, in_xla=InXla.SOLVER)
    def plan(setting: Setting, eqn: Any) -> Plan:
        if setting.platform == "cpu" and is_rolled(eqn, setting.has_lapack):
            return Plan(_ROLLED[name])
        has_rare_option = eqn.params.get("subset_by_index") or eqn.params.get("perturb_singular")
        if has_rare_option or (setting.has_lapack and not is_small(eqn)):
            return expanded(setting, eqn)
        if setting.replaces_xla and name in ("eigh", "svd") and _needs_eigenvectors(eqn):
            raise Refusal(f"the vectors of {name}, whose signs cuSOLVER chooses")
        unbatched = functools.partial(function, **{key: eqn.params[key] for key in parameters})
        # The first operands of tridiagonal_solve are diagonals, and only its last is a matrix.
        matrices = eqn.invars[-1 if name == "tridiagonal_solve" else 0].aval
        return defined_as(setting, eqn, _batched(unbatched, matrices.ndim - 2))


def is_rolled(eqn: Any, has_lapack: bool = True) -> bool:
    """Return whether a CPU runs a factorisation or a solve as the loops of triangles.py."""
    aval = eqn.invars[0].aval
    if (
        eqn.primitive.name not in _ROLLED
        or aval.dtype not in ("f4", "f8")
        or min(aval.shape[-2:]) <= tuning.UNROLLED_FACTORS
    ):
        return False
    return all(v.aval.size for v in eqn.invars) and (not has_lapack or max(aval.shape[-2:]) <= tuning.ROLLED_FACTORS)


def _is_unrolled(eqn: Any) -> bool:
    aval = eqn.invars[0].aval
    # A complex number takes four times the code, and LAPACK gains on it sooner.
    return factors.is_small(aval.shape) and (aval.dtype.kind != "c" or min(aval.shape[-2:]) <= tuning.UNROLLED_COMPLEX)


def _needs_eigenvectors(eqn: Any) -> bool:
    """Return whether the eigenvectors or the singular vectors are used, to which each library gives its own signs."""
    vectors = eqn.outvars[:1] if eqn.primitive.name == "eigh" else eqn.outvars[1:]
    return not all(isinstance(v, DropVar) for v in vectors)


def _is_small_spectrum(eqn: Any) -> bool:
    return max(eqn.invars[0].aval.shape[-2:]) <= tuning.UNROLLED_SPECTRUM and not _needs_eigenvectors(eqn)


_SOLVE_PARAMETERS = "left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal"
_define_algebra("cholesky", factors.cholesky, is_small=_is_unrolled)
_define_algebra("lu", factors.lu, is_small=_is_unrolled)
_define_algebra("triangular_solve", factors.triangular_solve, *_SOLVE_PARAMETERS, is_small=_is_unrolled)
_define_algebra("geqrf", factors.geqrf, is_small=_is_unrolled)
_define_algebra("householder_product", factors.householder_product, is_small=_is_unrolled)
_define_algebra("ormqr", factors.ormqr, "left", "transpose", is_small=_is_unrolled)
_define_algebra("tridiagonal_solve", factors.tridiagonal_solve, is_small=lambda _: True)
_define_algebra("eigh", spectra.eigh, "lower", is_small=_is_small_spectrum)
_define_algebra("svd", spectra.svd, "full_matrices", "compute_uv", is_small=_is_small_spectrum)


@_defined("lu_pivots_to_permutation", _ALGEBRA)
def _permutation(eqn: Any, pivots: Any) -> Any:
    unbatched = functools.partial(factors.permutation, size=eqn.params["permutation_size"])
    return _batched(unbatched, pivots.ndim - 1)(pivots)


@_defined("fft", "Products", InXla.LIBRARY)
def _fft(eqn: Any, x: Any) -> Any:
    return fourier.fft(x, eqn.params["fft_type"].name, eqn.params["fft_lengths"])


def _each_row(function: Callable[..., Sequence[Any]], *arrays: Any) -> Sequence[Any]:
    return lax.map(lambda rows: function(*rows), arrays)  # type: ignore[no-any-return]


def _along(axis: int, function: Callable[..., Sequence[Any]], arrays: Sequence[Any]) -> list[Any]:
    """Apply a function of one-dimensional arrays along an axis."""
    rows = [jnp.moveaxis(x, axis, -1) for x in arrays]
    for _ in rows[0].shape[:-1]:
        # A long row takes loops of its own length and with its own addresses, so those rows stay apart.
        function = (
            jax.vmap(function) if ordering.is_short(rows[0].shape[-1]) else functools.partial(_each_row, function)
        )
    results = function(*rows)
    return [jnp.moveaxis(x, -1, axis) for x in results]


@_defined("sort", _SORTING)
def _sort(eqn: Any, *arrays: Any) -> list[Any]:
    return _along(eqn.params["dimension"], functools.partial(ordering.sort, num_keys=eqn.params["num_keys"]), arrays)


@_defined("top_k approx_top_k", _SORTING)
def _top_k(eqn: Any, x: Any) -> list[Any]:
    axis = eqn.params.get("axis", eqn.params.get("reduction_dimension"))
    largest = eqn.params.get("is_max_k", True)
    return _along(axis, functools.partial(ordering.top_k, k=eqn.outvars[0].aval.shape[axis], largest=largest), [x])


@planner("reduce", _REDUCTIONS)
def _plan_reduce(setting: Setting, eqn: Any) -> Plan:
    """Drop the arrays whose totals nothing needs, as XLA does, since that decides its order of folding the others."""
    count = len(eqn.outvars)
    kept, combine = _compat.fold_of_used(eqn.params["jaxpr"], [not isinstance(v, DropVar) for v in eqn.outvars])

    def fold(*operands: Any) -> list[Any]:
        arrays = [operands[k] for k in kept]
        initial = [operands[count + k] for k in kept]
        totals = dict(zip(kept, folds.reduce_by_jaxpr(arrays, initial, combine, eqn.params["dimensions"]), strict=True))
        return [totals[k] if k in kept else jnp.zeros(v.aval.shape, v.aval.dtype) for k, v in enumerate(eqn.outvars)]

    return defined_as(setting, eqn, fold, variant=tuple(kept))


@_defined("reduce_window", _WINDOWS, InXla.LIBRARY)
def _reduce_window(eqn: Any, *operands: Any) -> Sequence[Any]:
    jaxpr, _ = _compat.open_jaxpr(eqn.params["jaxpr"])
    combine = functools.partial(jax.core.eval_jaxpr, jaxpr, eqn.params["consts"])
    count = len(eqn.outvars)
    return folds.Windows.of(eqn.params, eqn.outvars[0].aval.shape).reduce(operands[:count], operands[count:], combine)


def _selected_indices(eqn: Any, x: Any, shape: Sequence[int]) -> Any:
    """Return an array of `shape` with the flat index in `x` of each window's extreme. It is negative for padding."""
    least, greatest = extremes(x.dtype)
    keeps, worst = (operator.ge, least) if eqn.params["select_prim"].name == "ge" else (operator.le, greatest)
    for_scatter = eqn.primitive.name == "select_and_scatter_add"
    return folds.Windows.of(eqn.params, shape).chosen(x, keeps, np.array(worst, x.dtype), for_scatter)


@_defined("select_and_gather_add", _WINDOWS, InXla.LIBRARY)
def _select_and_gather(eqn: Any, tangents: Any, x: Any) -> Any:
    indices = _selected_indices(eqn, x, eqn.outvars[0].aval.shape)
    return tangents.ravel().at[indices].get(mode="fill", fill_value=0, wrap_negative_indices=False)


@_defined("select_and_scatter_add", _WINDOWS, InXla.LIBRARY)
def _select_and_scatter(eqn: Any, source: Any, x: Any) -> Any:
    targets = jnp.zeros(x.size, source.dtype).at[_selected_indices(eqn, x, source.shape)]
    add = targets.max if source.dtype == bool else targets.add
    return add(source, mode="drop", wrap_negative_indices=False).reshape(x.shape)


@planner("rng_bit_generator", "Random numbers")
def _plan_rng_bit_generator(setting: Setting, eqn: Any) -> Plan:
    dtype = np.dtype(eqn.params["dtype"])
    is_threefry = eqn.params["algorithm"].name == "RNG_THREE_FRY"
    generate = lambda state: bits.rng_bit_generator(state, eqn.params["shape"], dtype, is_threefry)
    with jax.enable_x64(True):
        return defined_as(setting, eqn, generate)


@rule("threefry2x32", "Random numbers", fuses=True)
def _threefry(b: Builder, eqn: Any, *operands: LazyArray) -> list[LazyArray]:
    """Return the two words of the hash as lazy arrays. At any one point they share the expressions of its rounds."""
    result = eqn.outvars[0].aval
    inputs = [(x if x.size == result.size else b.store_if_costly(x)).broadcast(result.shape) for x in operands]

    @functools.cache
    def words(point: Point) -> tuple[Term, Term]:
        return bits.threefry(*(Term(x.at(point)) for x in inputs))

    def word(k: int) -> LazyArray:
        return derive(result.shape, operands[0].dtype, lambda point: words(point)[k].x, inputs, tuning.THREEFRY_COST)

    return [word(0), word(1)]
