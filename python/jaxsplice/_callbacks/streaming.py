"""A computation's side of a channel."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import numpy as np
from jax import lax

from .. import _call, _compat, _module, _native
from .._base.errors import UnsupportedError
from .._compat import Aval, Effect, LoweringContext
from . import eager, environment, ordering, pickles, references, tracing
from .channel import Channel, named
from .convention import decode_tree, encode_tree
from .leaves import Leaf
from .op import call_module

# XLA runs a program of under 1,000 operations on the thread that calls it, which could then never serve
# the channel. An unused operand that takes this many to compute, in a few nanoseconds, prevents that.
_BALLAST = Aval((1024,), np.dtype(np.int8))


def ballast() -> Any:
    """The last operand of every ChannelOp."""
    counts = lax.iota(_BALLAST.dtype, _BALLAST.size)
    return counts * counts


@dataclass(frozen=True, repr=False)
class ChannelOp(_call.Op):
    name: str  # "send" or "recv"
    channel: Channel
    structure: str
    results: tuple[tuple[tuple[Any, ...], np.dtype], ...] = ()

    def __post_init__(self) -> None:
        ordering.install()

    @property
    def effect(self) -> Effect:
        return _compat.IO_EFFECTS[True]

    def result_avals(self, avals: Sequence[Aval]) -> list[Aval]:
        return [_compat.varying_aval(shape, dtype) for shape, dtype in self.results]

    def reference(self, ctx: LoweringContext) -> _module.Callback:
        environment.prepare()
        if _compat.is_exporting(ctx):
            return self._by_name()
        ordering.mark(ctx, ordering.Mark.CHANNEL)
        end = _end(self.channel, self.name, self.structure)
        ctx.module_context.add_keepalive(end)
        return _module.Callback(_module.CallbackKind.LIVE, end.key, has_effect=True)

    def lower(self, ctx: LoweringContext, operands: Sequence[Any]) -> Sequence[Any]:
        callback = self.reference(ctx)
        if self.name == "send" and _compat.platform_of(ctx) == "cuda":
            callback = dataclasses.replace(callback, detached=ordering.install())
        module = call_module(callback, ctx.avals_in[:-1], ctx.avals_out)
        unused = _module.Allocation(_BALLAST.dtype, _BALLAST.shape)
        module = dataclasses.replace(module, operands=(*module.operands, unused))
        return _call.emit_once(ctx, self.name, module, operands, self.effects)

    def _by_name(self) -> _module.Callback:
        channel, (tree, leaves) = self.channel, self.channel._structures[self.structure]
        try:
            if (saving := pickles.current()) is None:
                raise TypeError("it is an object of this process. Use jaxsplice.export.save")
            if saving.channels.setdefault(channel.name, channel) is not channel:
                raise TypeError("another in the function has the same name. Give each a name of its own")
            items = encode_tree(tree, (leaf or Leaf(np.dtype(np.float32)) for leaf in leaves))
        except TypeError as error:
            raise UnsupportedError(f"cannot export the channel {channel.name!r}: {error}") from None
        fields = {"end": self.name, "items": items, "capacity": int(channel.capacity), "timeout": channel._timeout}
        return _module.Callback(_module.CallbackKind.CHANNEL, channel.name, json.dumps(fields).encode(), True)

    def batch(self, operands: Sequence[Any], batched: Sequence[bool]) -> NoReturn:
        raise ValueError(f"cannot vmap a send on the channel {self.channel.name!r}. Send the whole batch, outside vmap")

    def run_eagerly(self, operands: Sequence[Any]) -> Sequence[Any]:
        results = eager.call_compiled(self, operands)
        ordering.finish(self.effect)
        return results


def _end(channel: Channel, which: str, structure: str) -> _native.LiveFunction:
    make = channel._queue.sender if which == "send" else channel._queue.receiver
    return make(references.live_key(f"{which}:{channel.name}"), structure, channel._timeout)


def channel_for(name: str, data: bytes) -> Channel:
    """The channel that an export refers to."""
    fields = json.loads(data)
    return named(name, fields["capacity"], fields["timeout"])


def _resolve(key: bytes, data: bytes) -> _native.LiveFunction:
    environment.prepare()
    channel, fields = channel_for(key.decode(), data), json.loads(data)
    leaves, tree = jax.tree.flatten(decode_tree(fields["items"]))
    return _end(channel, fields["end"], channel._structure_text(tree, leaves))


_native.set_resolver(_module.CallbackKind.CHANNEL, _resolve)


def send(channel: Channel, x: Any) -> None:
    """In traced code, adds `x`, an array or a pytree, to the channel. It waits while the channel is full.

    Sends, receives and ordered IO callbacks happen in program order.
    """
    _check(channel)
    tree, leaves, operands = tracing.flatten_operands("send", x)
    _call.bind(ChannelOp("send", channel, channel._structure_text(tree, leaves)), *operands, ballast())


def recv(channel: Channel, result_shape_dtypes: Any) -> Any:
    """In traced code, takes the next item from the channel. It waits while the channel is empty.

    An item that does not match `result_shape_dtypes` fails the computation, and stays in the channel. A
    64-bit array is narrowed to a declared 32-bit dtype if its values fit.
    """
    _check(channel)
    declared = tracing.declare(result_shape_dtypes)
    results = tuple(zip(declared.carrier_shapes, (leaf.carrier_dtype for leaf in declared.leaves), strict=True))
    op = ChannelOp("recv", channel, channel._structure_text(declared.tree, declared.leaves), results)
    return declared.unflatten(_call.bind(op, ballast()))


def _check(channel: Any) -> None:
    if not isinstance(channel, Channel):
        raise TypeError(f"the first argument must be a jaxsplice.Channel, but got {type(channel).__name__}")
