"""Decides at which calls the CPU devices of a program meet, so that all of them fail if one does.

A device that fails alone leaves the others waiting in their next collective, until XLA ends the process. The
handlers prevent that by waiting for each other after the module has run (cpp/ffi/meeting.h), which adds nothing to
the HLO. They can do so only at a call that every device makes equally often.
"""

from typing import Any

import jax
import numpy as np

from .. import _compat, _module
from .._compat import LoweringContext, ir, sdy


def is_possible(ctx: LoweringContext) -> bool:
    """Whether the program's devices are CPUs of this process."""
    return _compat.platform_of(ctx) == "cpu" and not jax.distributed.is_initialized()


def attributes(ctx: LoweringContext, module: _module.Module, on_every_device: bool) -> dict[str, Any]:
    """Return the attributes that tell a call's handler what to do about a failure on one of several devices."""
    if not _compat.on_several_devices(ctx):
        return {}
    # Where the devices do not meet, XLA may end the process without ever showing why.
    found: dict[str, Any] = {"prints_failure": "yes"}
    is_made_by_all = on_every_device or not _compat.in_shard_map(ctx)
    if is_possible(ctx) and (is_made_by_all or _may_meet_in_shard_map(ctx, module)):
        found["meeting_devices"] = np.int64(_count_devices(ctx))
    return found


def _count_devices(ctx: LoweringContext) -> int:
    if _compat.in_shard_map(ctx):
        return int(ctx.module_context.axis_context.mesh.size)
    return _compat.automatic_devices(ctx)


def _may_meet_in_shard_map(ctx: LoweringContext, module: _module.Module) -> bool:
    """The devices of a shard_map go their own ways, so they meet only at a call that each makes exactly once in it.

    Such a call stands directly in the body of the outermost shard_map. An inner function might be called from a loop
    or a branch. A callback with an effect is left out, since it may wait for what another device does next.
    """
    if any(isinstance(thunk, _module.Call) and thunk.callback.has_effect for thunk in _module.walk(module.root)):
        return False
    holder = ir.InsertionPoint.current.block.owner.operation
    if holder.name != "sdy.manual_computation":
        return False
    # The context also has the manual axes of any shard_map around this one.
    return len(sdy.ManualAxesAttr(holder.attributes["manual_axes"])) == len(ctx.module_context.axis_context.manual_axes)
