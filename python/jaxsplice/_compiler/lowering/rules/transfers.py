"""The rules for a TPU's DMAs and semaphores, within one device.

A DMA is finished as soon as it is started, so waiting for it does nothing. A semaphore is a plain counter. Nothing runs
beside the kernel that could signal it, so a wait that would block fails the call.
"""

import functools
from collections.abc import Sequence
from typing import Any

from .... import _compat
from ... import ir
from ...ir import BOOL, INT32, Point, all_of, apply, compare, expr
from ..builder import Builder
from ..registry import Refusal, Setting, rule
from ..values import LazyArray, elementwise, uniform
from .refs import Selection, check_view, select, without_bitcasts

_GROUP = "DMAs and semaphores"


def _check_dma(setting: Setting, eqn: Any) -> None:
    source, target, _, _, device = eqn.params["tree"].unflatten(eqn.invars)
    if device is not None:
        raise Refusal("a DMA to another device or core")
    for end in (source, target):
        check_view(_compat.split_ref(end)[1], may_bitcast=True)


def _check_semaphore(setting: Setting, eqn: Any) -> None:
    _, transforms, *arguments = eqn.params["args_tree"].unflatten(eqn.invars)
    if _compat.is_dma_semaphore(eqn.invars[0].aval):
        raise Refusal(f"{eqn.primitive.name} of a DMA's semaphore")
    # A signal's arguments are the amount, and then the device and the core that it goes to.
    if eqn.primitive.name == "semaphore_signal" and any(x is not None for x in arguments[1:]):
        raise Refusal("a signal to another device or core")
    check_view(transforms)


@rule("dma_start", _GROUP, plan=_check_dma)
def _dma_start(b: Builder, eqn: Any, *operands: Any) -> list[LazyArray]:
    source, target, *_ = eqn.params["tree"].unflatten(operands)
    with (
        without_bitcasts(b, *_compat.split_ref(source), writes=False) as source_view,
        without_bitcasts(b, *_compat.split_ref(target), writes=True) as target_view,
    ):
        _copy(b, select(b, *source_view), select(b, *target_view), adds=eqn.params["add"])
    return []


def _copy(b: Builder, source: Selection, target: Selection, *, adds: bool) -> None:
    """Store the elements of the source in the target, or add them to it."""
    lengths = zip(source.lengths, target.lengths, strict=True)
    b.check(all_of(compare("eq", *pair) for pair in lengths), "the two ends of a DMA differ in size")
    values = source.read()
    if source.base.buffer is target.base.buffer:  # the two ends may overlap
        staged = b.temporary(source.shape, values.dtype, fixed=True)
        b.each(source.lengths, lambda point: [ir.Store(staged.buffer, point, source.read().at(point))])
        values = staged.read()
    b.settle(lambda buffer: buffer is target.base.buffer)

    def stores(point: Point) -> list[ir.Store]:
        value = apply("add", target.read().at(point), values.at(point)) if adds else values.at(point)
        return [ir.Store(target.base.buffer, target.ref.locate(point), value)]

    b.each(target.lengths, stores, ordered=target.may_repeat)


@rule("dma_wait", _GROUP)
def _dma_wait(b: Builder, eqn: Any, *operands: Any) -> list[LazyArray]:
    return []


def _select_semaphore(b: Builder, eqn: Any, operands: Sequence[Any]) -> tuple[Selection, list[Any]]:
    """Return the semaphore that an equation works on, and the equation's other arguments."""
    ref, transforms, *arguments = eqn.params["args_tree"].unflatten(operands)
    return select(b, ref, transforms), arguments


def _update(b: Builder, semaphore: Selection, op: str, amount: LazyArray) -> None:
    b.settle(lambda buffer: buffer is semaphore.base.buffer)
    b.store([(semaphore.ref, elementwise(functools.partial(apply, op), [semaphore.read(), amount], INT32))])


@rule("semaphore_read", _GROUP, plan=_check_semaphore)
def _semaphore_read(b: Builder, eqn: Any, *operands: Any) -> LazyArray:
    semaphore, _ = _select_semaphore(b, eqn, operands)
    return semaphore.read()


@rule("semaphore_signal", _GROUP, plan=_check_semaphore)
def _semaphore_signal(b: Builder, eqn: Any, *operands: Any) -> list[LazyArray]:
    semaphore, (amount, *_) = _select_semaphore(b, eqn, operands)
    _update(b, semaphore, "add", amount)
    return []


@rule("semaphore_wait", _GROUP, plan=_check_semaphore)
def _semaphore_wait(b: Builder, eqn: Any, *operands: Any) -> list[LazyArray]:
    semaphore, (amount, *flags) = _select_semaphore(b, eqn, operands)
    problem = "a semaphore is waited for before it has been signalled enough, and nothing else can signal it"
    b.check(apply("le", amount.scalar(), semaphore.read().scalar()), problem)
    # `decrement` is an operand in some versions of JAX, and a parameter in others.
    decrements = flags[0].scalar() if flags else expr.const(eqn.params["decrement"], BOOL)
    taken = b.let(apply("select", decrements, amount.scalar(), expr.const(0, INT32)))
    _update(b, semaphore, "sub", uniform(taken))
    return []
