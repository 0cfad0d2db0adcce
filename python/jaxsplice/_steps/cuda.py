"""From generated CUDA to the thunks that launch it."""

from collections.abc import Sequence

import numpy as np

from .. import _module, _native, _toolchain
from .._compiler.emit.cuda import MESSAGE_BYTES, MESSAGE_OFFSET, CudaSource
from .._toolchain import nvrtc


def launch_thunks(source: CudaSource, slices: Sequence[_module.Slice], is_portable: bool) -> _module.Thunk:
    """`slices` are the source's arrays. The code is for this machine's GPUs, and if it `is_portable`, for any."""
    thunks: list[_module.Thunk] = [] if source.gave_up is None else [_module.Fill(slices[source.gave_up], bytes(4))]
    if not source.entries:
        return _module.Sequence(tuple(thunks))
    image = _loaded_image(source, is_portable)
    for entry in source.entries:
        launch = (entry.blocks, 1, 1, entry.threads, 1, 1, entry.shared_bytes)
        kernel = _module.Ptx(image, entry.name, launch, tuple(slices[k] for k in entry.arrays))
        if entry.can_fail:  # the host then waits for it, so that nothing runs on what it left undone
            clear = _module.Fill(_bytes_of(slices[-1], 0, MESSAGE_OFFSET + MESSAGE_BYTES, written=True), b"\0")
            message = _bytes_of(slices[-1], MESSAGE_OFFSET, MESSAGE_BYTES, written=False)
            thunks += [clear, kernel, _module.Raise(message, has_effect=False)]
        else:
            thunks.append(kernel)
    return thunks[0] if len(thunks) == 1 else _module.Sequence(tuple(thunks))


def _loaded_image(source: CudaSource, is_portable: bool) -> _module.Image:
    here = nvrtc.architecture_for(_toolchain.host_gpus())
    image = own = _module.Image(nvrtc.build(source.text, here), _module.PTX_TRIPLE)
    if is_portable and here.startswith("sm_"):
        stand_in = _module.Image(own.data, own.triple, features=(here,))
        ptx = nvrtc.build(source.text, nvrtc.architecture_for(()))
        image = _module.Image(ptx, own.triple, stand_ins=(stand_in,))
    _native.load_ptx(image.digest, own.data)
    return image


def _bytes_of(scratch: _module.Slice, offset: int, count: int, written: bool) -> _module.Slice:
    start = scratch.part[2] if scratch.part else 0
    return _module.Slice(scratch.buffer, written, (np.dtype(np.uint8), (count,), start + offset))
