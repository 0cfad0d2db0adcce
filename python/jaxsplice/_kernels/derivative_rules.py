"""JAX's rules for a differentiable kernel, and for its derivatives of every order.

The derivative of order k is linear in each of k *slots* of tangents, and in the results' cotangents. One of these is
left open and is computed from the others: the results' for a jvp, and a slot for a vjp. Differentiating adds a slot,
and transposing opens another group, so one op serves everything.
"""

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad, mlir

from .. import _call, _compat
from .._base.errors import DerivativeError
from .._call.signature import Shape
from . import state
from .derivative_calls import Derivative, Group
from .derivative_code import DerivativeCode
from .op import KernelOp


@dataclass(frozen=True, repr=False)
class DifferentiableOp(KernelOp):
    code: DerivativeCode

    def tangents(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Any]:
        avals = self.result_avals([jax.typeof(x) for x in primals])
        found: Group = {}
        if any(jnp.issubdtype(aval.dtype, jnp.inexact) for aval in avals):
            slot = self.slot_of(tangents)
            if slot and self.code.results:
                found = _forward(self, primals, [slot], _batch_of(avals[0], self.signature.results[0]))
        return [found[i] if i in found else ad.Zero(aval.to_tangent_aval()) for i, aval in enumerate(avals)]

    def slot_of(self, tangents: Sequence[Any]) -> Group:
        slot = _nonzero(enumerate(tangents))
        for i in slot.keys() - self.code.operands:
            raise DerivativeError(
                f"JAX needs the derivative of {self.name} in operand {i}, which is not of type T in its template. "
                "Make it a T, or pass it through jax.lax.stop_gradient"
            )
        return slot


@dataclass(frozen=True, repr=False)
class DerivativeOp(_call.ShapedOp):
    """Its operands are the function's, then those of each slot, then any cotangents."""

    function: DifferentiableOp
    slots: tuple[tuple[int, ...], ...]
    cotangents: tuple[int, ...]  # none for a jvp
    # For a vjp: each operand of the open slot, with the batch axes that its cotangent is summed over. They stay, with
    # size 1, and count from the batch's end, which vmap leaves alone.
    wanted: tuple[tuple[int, tuple[int, ...]], ...]

    def result_avals(self, avals: Sequence[_compat.Aval]) -> list[_compat.Aval]:
        results = super().result_avals(avals)
        for k, (_, axes) in enumerate(self.wanted):
            rank = len(_batch_of(results[k], self.signature.results[k]))
            results[k] = _compat.summed_aval(results[k], [rank + axis for axis in axes])
        return results

    def lower(self, ctx: _compat.LoweringContext, operands: Sequence[Any]) -> Sequence[Any]:
        compute = functools.partial(self.compute, _compat.platform_of(ctx))
        return list(mlir.lower_fun(compute)(ctx, *operands))

    def run_eagerly(self, operands: Sequence[Any]) -> Sequence[Any] | None:
        return state.run_eagerly(self, self.function.states, operands)

    def compute(self, platform: str, *operands: Any) -> list[Any]:
        """By calls of kernels."""
        primals, slots, cotangents = self._split(operands)
        derivative = Derivative(self.function, self.function.code, primals, slots, platform)
        if not self.wanted:
            return derivative.jvp()
        return derivative.vjp(cotangents, dict(self.wanted), self._batch(operands))

    def tangents(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Sequence[Any]:
        (point, slots, cotangents), (d_point, d_slots, d_cotangents) = self._split(primals), self._split(tangents)
        varied = []
        if slot := self.function.slot_of(d_point):
            varied.append(([*slots, slot], cotangents))
        for k, d_slot in enumerate(d_slots):
            if slot := _nonzero(d_slot.items()):
                varied.append(([*slots[:k], slot, *slots[k + 1 :]], cotangents))
        if weights := _nonzero(d_cotangents.items()):
            varied.append((slots, weights))
        batch = self._batch(primals)
        terms = [_bind(self.function, point, *groups, self.wanted, batch) for groups in varied]
        avals = [aval.to_tangent_aval() for aval in self.result_avals([jax.typeof(x) for x in primals])]
        if not terms:
            return list(map(ad.Zero, avals))
        sums = (functools.reduce(operator.add, parts) for parts in zip(*terms, strict=True))
        return [_compat.place_like(total, aval, sums=False) for total, aval in zip(sums, avals, strict=True)]

    def transpose(self, cotangents: Sequence[Any], operands: Sequence[Any]) -> Sequence[Any]:
        function, batch = self.function, self._batch(operands)
        point, slots, weights = self._split(operands)
        groups = [*slots, weights]
        unknown = [{i: x.aval for i, x in group.items() if ad.is_undefined_primal(x)} for group in groups]
        if any(map(ad.is_undefined_primal, point)) or sum(map(bool, unknown)) != 1:
            raise DerivativeError(f"JAX needs to transpose {self.name} in operands that it is not linear in")
        ((place, avals),) = [(k, avals) for k, avals in enumerate(unknown) if avals]
        given = _nonzero(zip(dict(self.wanted) or function.code.results, cotangents, strict=True))
        others = [slot for k, slot in enumerate(slots) if k != place]
        if not given:
            found = {}
        elif not self.wanted:
            found = _reverse(function, point, others, given, avals, batch)
        elif place < len(slots):
            found = _reverse(function, point, [*others, given], weights, avals, batch)
        else:
            tangents = _forward(function, point, [*slots, given], batch)
            found = {i: _sum_like(tangents[i], aval) for i, aval in avals.items()}
        placed = (found.get(i) if k == place else None for k, group in enumerate(groups) for i in group)
        return [*[None] * len(point), *placed]

    def _split(self, operands: Sequence[Any]) -> tuple[Sequence[Any], list[Group], Group]:
        count = len(self.function.signature.operands)
        rest = iter(operands[count:])
        *slots, cotangents = ({i: next(rest) for i in group} for group in (*self.slots, self.cotangents))
        return operands[:count], slots, cotangents

    def _batch(self, operands: Sequence[Any]) -> Shape:
        shapes = [x.aval.shape if ad.is_undefined_primal(x) else jnp.shape(x) for x in operands]
        return self.signature.infer(self.name, shapes, self.keyword_sizes)[0]


def _bind(
    function: DifferentiableOp,
    point: Sequence[Any],
    slots: Sequence[Group],
    cotangents: Group,
    wanted: tuple[tuple[int, tuple[int, ...]], ...],
    batch: Shape,
) -> Sequence[Any]:
    slots = sorted(slots, key=tuple)  # their order does not matter, so fewer derivatives are compiled
    signature, code = function.signature, function.code
    cores = (
        *signature.operands,
        *(signature.operands[i] for slot in slots for i in slot),
        *(signature.results[i] for i in cotangents),
    )
    results = [signature.operands[i] for i, _ in wanted] or [signature.results[i] for i in code.results]
    shapes = _call.Signature(cores, tuple(results))
    sizes = dict(zip(signature.keywords, function.keyword_sizes, strict=True))
    op = DerivativeOp(
        f"{function.name}_{'vjp' if wanted else 'jvp'}",
        shapes,
        tuple(sizes[name] for name in shapes.keywords),
        (function.result_dtypes[code.results[0]],) * len(results),
        function,
        tuple(map(tuple, slots)),
        tuple(cotangents),
        wanted,
    )
    operands = [*point, *(x for group in (*slots, cotangents) for x in group.values())]
    if op._batch(operands) != batch:  # the arrays that had an axis may have been zeros, or may be the open ones
        last = operands[-1]
        operands[-1] = jnp.broadcast_to(last, (*batch, *jnp.shape(last)[jnp.ndim(last) - len(cores[-1]) :]))
    return _call.bind(op, *operands)


def _forward(function: DifferentiableOp, point: Sequence[Any], slots: Sequence[Group], batch: Shape) -> Group:
    return dict(zip(function.code.results, _bind(function, point, slots, {}, (), batch), strict=True))


def _reverse(
    function: DifferentiableOp,
    point: Sequence[Any],
    slots: Sequence[Group],
    cotangents: Group,
    avals: Mapping[int, _compat.Aval],
    batch: Shape,
) -> Group:
    """The cotangents of some operands, with these avals."""
    cores = function.signature.operands
    wanted = tuple((i, _spread_axes(_batch_of(aval, cores[i]), batch)) for i, aval in avals.items())
    found = _bind(function, point, slots, cotangents, wanted, batch)
    return {i: _sum_like(x, aval) for x, (i, aval) in zip(found, avals.items(), strict=True)}


def _spread_axes(shape: Shape, whole: Shape) -> tuple[int, ...]:
    """Along which `shape` is broadcast to make `whole`, counted from the end."""
    padded = (1,) * (len(whole) - len(shape)) + shape
    return tuple(axis for axis in range(-len(whole), 0) if padded[axis] != whole[axis])


def _sum_like(x: Any, aval: _compat.Aval) -> Any:
    """Undoes broadcasting."""
    if axes := _spread_axes(aval.shape, x.shape):
        x = x.sum(axes, keepdims=True)
    return _compat.place_like(lax.squeeze(x, range(x.ndim - aval.ndim)), aval, sums=True)


def _batch_of(aval: _compat.Aval, core: Sequence[Any]) -> Shape:
    return tuple(aval.shape[: aval.ndim - len(core)])


def _nonzero(tangents: Iterable[tuple[int, Any]]) -> Group:
    return {i: x for i, x in tangents if not isinstance(x, ad.Zero) and jax.typeof(x).dtype != jax.float0}
