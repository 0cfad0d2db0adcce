"""A TPU's DMAs and semaphores, within one device. A copy is done as soon as it is started."""

from typing import Any

from .... import _compat
from ... import ir
from ...ir import all_of, apply, compare, expr
from ..builder import Builder
from ..registry import Refusal, Setting, rule
from ..values import LazyArray, elementwise, uniform
from .refs import Selection, check_view, select, through_bitcasts

_GROUP = "DMAs and semaphores"


def _check_copy(setting: Setting, eqn: Any) -> None:
    source, target, _, _, device = eqn.params["tree"].unflatten(eqn.invars)
    if device is not None:
        raise Refusal("a DMA to another device or core")
    for end in (source, target):
        check_view(_compat.split_ref(end)[1], may_bitcast=True)


def _check_semaphore(setting: Setting, eqn: Any) -> None:
    _, transforms, *others = eqn.params["args_tree"].unflatten(eqn.invars)
    if _compat.is_dma_semaphore(eqn.invars[0].aval):
        raise Refusal(f"{eqn.primitive.name} of a DMA's semaphore")
    if eqn.primitive.name == "semaphore_signal" and any(x is not None for x in others[1:]):
        raise Refusal("a signal to another device or core")
    check_view(transforms)


@rule("dma_start", _GROUP, plan=_check_copy)
def _copy(b: Builder, eqn: Any, *operands: Any) -> list[LazyArray]:
    source, target, *_ = eqn.params["tree"].unflatten(operands)
    with (
        through_bitcasts(b, *_compat.split_ref(source), writes=False) as read,
        through_bitcasts(b, *_compat.split_ref(target), writes=True) as written,
    ):
        origin, home = select(b, *read)[0], select(b, *written)[0]
        sizes = zip(origin.lengths, home.lengths, strict=True)
        b.check(all_of(compare("eq", *pair) for pair in sizes), "the two ends of a DMA differ in size")
        values = origin.read()
        if origin.base.buffer is home.base.buffer:
            values = b.temporary(origin.shape, values.dtype, fixed=True).read()
            b.each(origin.lengths, lambda point: [ir.Store(values.whole, point, origin.read().at(point))])  # type: ignore[arg-type]
        b.settle(lambda buffer: buffer is home.base.buffer)

        def stores(point: expr.Point) -> list[ir.Store]:
            value = apply("add", home.read().at(point), values.at(point)) if eqn.params["add"] else values.at(point)
            return [ir.Store(home.base.buffer, home.ref.locate(point), value)]

        b.each(home.lengths, stores, ordered=home.may_repeat)
    return []


@rule("dma_wait", _GROUP)
def _wait_for_copy(b: Builder, eqn: Any, *operands: Any) -> list[LazyArray]:
    return []


def _counter(b: Builder, eqn: Any, operands: Any) -> tuple[Selection, list[Any]]:
    """A semaphore, and the operation's other arguments."""
    ref, transforms, *others = eqn.params["args_tree"].unflatten(operands)
    return select(b, ref, transforms)[0], others


def _change(b: Builder, counter: Selection, op: str, amount: LazyArray) -> None:
    b.settle(lambda buffer: buffer is counter.base.buffer)
    b.store([(counter.ref, elementwise(lambda *xs: apply(op, *xs), [counter.read(), amount], expr.INT32))])


@rule("semaphore_read", _GROUP, plan=_check_semaphore)
def _read(b: Builder, eqn: Any, *operands: Any) -> LazyArray:
    return _counter(b, eqn, operands)[0].read()


@rule("semaphore_signal", _GROUP, plan=_check_semaphore)
def _signal(b: Builder, eqn: Any, *operands: Any) -> list[LazyArray]:
    counter, (amount, *_) = _counter(b, eqn, operands)
    _change(b, counter, "add", amount)
    return []


@rule("semaphore_wait", _GROUP, plan=_check_semaphore)
def _wait(b: Builder, eqn: Any, *operands: Any) -> list[LazyArray]:
    counter, (amount, *given) = _counter(b, eqn, operands)
    problem = "a semaphore is waited for before it has been signalled enough, and nothing else can signal it"
    b.check(apply("le", amount.scalar(), counter.read().scalar()), problem)
    takes = given[0].scalar() if given else expr.const(eqn.params["decrement"], expr.BOOL)
    _change(b, counter, "sub", uniform(b.let(apply("select", takes, amount.scalar(), expr.const(0, expr.INT32)))))
    return []
