"""A primitive for a linear map that is given by two functions: itself, and its transpose.

JAX gets reverse mode by transposing forward mode, which it cannot do to an opaque rule. With both rules
in one primitive, transposing it swaps them.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .. import _compat
from .._base.errors import DerivativeError

# From the values that a map depends on, and those that it is linear in, to its results.
Flat = Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]


@dataclass(frozen=True, eq=False, repr=False)
class LinearMap:
    name: str
    forward: Flat | None  # None: try to transpose `backward`
    backward: Flat
    inputs: tuple[Any, ...]  # avals
    outputs: tuple[Any, ...]
    effects: frozenset[Any]

    def __call__(self, fixed: Sequence[Any], linear: Sequence[Any]) -> list[Any]:
        return list(_linear_p.bind(*fixed, *linear, rule=self))

    def __repr__(self) -> str:
        return self.name

    def split(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        count = len(operands) - len(self.inputs)
        return list(operands[:count]), list(operands[count:])

    def evaluate(self, fixed: Sequence[Any], linear: Sequence[Any]) -> list[Any]:
        if self.forward is not None:
            return list(self.forward(fixed, linear))
        zeros = [ad.zeros_like_aval(aval) for aval in self.outputs]
        try:
            return list(jax.linear_transpose(lambda *xs: list(self.backward(fixed, xs)), *zeros)(list(linear)))
        except (DerivativeError, NotImplementedError, AssertionError, TypeError, ValueError) as error:
            raise DerivativeError(
                f"forward mode needs a jvp rule for {self.name}, since JAX cannot transpose its vjp rule. Add one: "
                "jaxsplice.with_derivatives(f, jvp=lambda primals, tangents: ..., vjp=...)"
            ) from error


def close_over(
    functions: Sequence[tuple[Callable[..., Any], Sequence[Any]]], fixed: Sequence[Any] = ()
) -> tuple[list[Flat], list[Any], frozenset[Any]]:
    """Traces each function on a list of arrays of the given avals, so that what it captured becomes an operand.

    Returns functions that capture nothing, the fixed values that they all take, and their effects.
    """
    operands, closed, effects = list(fixed), [], set()
    for function, avals in functions:
        evaluate, captured, its_effects = _compat.trace_closure(function, avals)
        closed.append(_evaluator(evaluate, slice(len(operands), len(operands) + len(captured))))
        operands += captured
        effects |= its_effects
    return closed, operands, frozenset(effects)


def _evaluator(evaluate: Flat, captured: slice) -> Flat:
    return lambda fixed, linear: evaluate(fixed[captured], linear)


def _impl(*operands: Any, rule: LinearMap) -> list[Any]:
    return rule.evaluate(*rule.split(operands))


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, rule: LinearMap) -> tuple[list[Any], list[Any]]:
    (fixed, linear), (d_fixed, d_linear) = rule.split(primals), rule.split(tangents)
    terms = []
    if not all(isinstance(t, ad.Zero) for t in d_linear):
        terms.append(rule(fixed, list(map(ad.instantiate_zeros, d_linear))))
    if moving := [i for i, t in enumerate(d_fixed) if not isinstance(t, ad.Zero)]:

        def of_fixed(*values: Any) -> list[Any]:
            changed = dict(zip(moving, values, strict=True))
            return rule.evaluate([changed.get(i, x) for i, x in enumerate(fixed)], linear)

        terms.append(jax.jvp(of_fixed, [fixed[i] for i in moving], [d_fixed[i] for i in moving])[1])
    sums = [sum(parts[1:], parts[0]) for parts in zip(*terms, strict=True)]
    return rule(fixed, linear), sums or list(map(ad.Zero, rule.outputs))


def _transpose(cotangents: Sequence[Any], *operands: Any, rule: LinearMap) -> list[Any]:
    fixed, linear = rule.split(operands)
    if any(map(ad.is_undefined_primal, fixed)):
        raise DerivativeError(f"JAX needs to transpose {rule.name} in a value that it captured. Make that an operand")
    cotangents = list(map(ad.instantiate_zeros, cotangents))
    if rule.forward is None:
        results = rule.backward(fixed, cotangents)
    else:
        swapped = LinearMap(
            f"the transpose of {rule.name}", rule.backward, rule.forward, rule.outputs, rule.inputs, rule.effects
        )
        results = swapped(fixed, cotangents)
    return [None] * len(fixed) + [
        ct if ad.is_undefined_primal(x) else None for x, ct in zip(linear, results, strict=True)
    ]


def _batch(operands: Sequence[Any], axes: Sequence[Any], *, rule: LinearMap) -> tuple[list[Any], list[int]]:
    fixed, fixed_axes = rule.split(operands)[0], rule.split(axes)[0]
    linear = jax.vmap(lambda *xs: rule.split(xs)[1], tuple(axes))(*operands)

    def mapped(function: Flat) -> Flat:
        return lambda fixed, linear: jax.vmap(function, (fixed_axes, 0))(list(fixed), list(linear))

    def widened(avals: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(_compat.batched_aval(aval, jax.typeof(linear[0])) for aval in avals)

    batched = dataclasses.replace(
        rule,
        forward=rule.forward and mapped(rule.forward),
        backward=mapped(rule.backward),
        inputs=widened(rule.inputs),
        outputs=widened(rule.outputs),
    )
    return batched(fixed, linear), [0] * len(rule.outputs)


_linear_p = Primitive("jaxsplice_linear")
_linear_p.multiple_results = True
_linear_p.def_impl(_impl)
_linear_p.def_effectful_abstract_eval(lambda *avals, rule: (rule.outputs, set(rule.effects)))
_compat.register_lowering(_linear_p, mlir.lower_fun(_impl))
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.primitive_batchers[_linear_p] = _batch
