"""Adapts a program's steps to a GPU, and checks the PTX that a user supplies."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import jax

from .. import _module, _native
from . import handlers, memory, steps
from .steps import Block, Step, Use, copy_step


def adapt(block: Block) -> list[Step]:
    """Return the block with its FFI handlers left to XLA, and with no copy whose two views overlap."""
    result = []
    for action, uses, blocks in block:
        if isinstance(action, steps.Handler):  # Only the CUDA plugin knows where its handlers are.
            call = functools.partial(_call_handler, action, uses)
            result.append(Step(steps.Xla(f"XLA runs the FFI handler {action.name} on a GPU", call), uses))
        elif isinstance(action, steps.Copy) and uses[0].view.overlaps(uses[1].view):
            # The driver cannot copy between ranges that overlap.
            source, target = (use.view for use in uses)
            between = memory.temporary(source)
            result += [copy_step(source, between), copy_step(between, target)]
        else:
            result.append(Step(action, uses, list(map(adapt, blocks))))
    return result


def _call_handler(action: steps.Handler, uses: Sequence[Use], *values: Any) -> Sequence[Any]:
    """Call a handler through JAX, as the function of an Xla step. The views that are only read must come first."""
    read = [use.view for use in uses if not use.written]
    written = [use.view for use in uses if use.written]
    aliases = {read.index(view): k for k, view in enumerate(written) if view in read}
    specs = [jax.ShapeDtypeStruct(view.shape, view.dtype) for view in written]
    call = jax.ffi.ffi_call(action.name, specs, input_output_aliases=aliases)
    return call(*values[: len(read)], **handlers.as_keywords(action.attributes))


def ptx_thunk(action: steps.Ptx, slices: tuple[_module.Slice, ...]) -> _module.Ptx:
    """Load a user's PTX, and return the thunk that launches it.

    The entry must have one 64-bit parameter for each slice. That is checked here because the driver would read one
    address for each parameter, however few it is given.
    """
    uncommented = re.sub(rb"//.*|(?s:/\*.*?\*/)", b"", action.code)
    entry = re.search(rb"\.entry\s+%s(?![\w$])\s*(\([^)]*\))?" % re.escape(action.name.encode()), uncommented)
    if entry is None:
        raise ValueError(f"the PTX has no .entry named {action.name!r}. Check kernel_name, which may be mangled")
    parameters = re.findall(rb"\.param([^,]*)", entry[1] or b"")
    if len(parameters) != len(slices) or not all(re.search(rb"\.[usb]64\b[^\[]*$", item) for item in parameters):
        raise ValueError(
            f"{action.name} is given {len(slices)} buffers, so it must have that many parameters, each a 64-bit "
            f"address, but it has {len(parameters)}: {(entry[1] or b'()').decode(errors='replace')}"
        )
    image = _module.Image(action.code, _module.PTX_TRIPLE)
    _native.load_ptx(image.digest, image.data)
    return _module.Ptx(image, action.name, action.launch, slices)
