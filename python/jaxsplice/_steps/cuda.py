"""Builds generated CUDA with NVRTC, and makes the thunks that launch it."""

from collections.abc import Sequence

import numpy as np

from .. import _module, _native, _toolchain
from .._compiler.emit.cuda import MESSAGE_BYTES, MESSAGE_OFFSET, CudaSource
from .._toolchain import nvrtc


def launch_thunks(source: CudaSource, slices: Sequence[_module.Slice], is_portable: bool) -> _module.Thunk:
    """Return a thunk that launches the source's kernels in order, on the `slices` that are its arrays.

    The code is built for this machine's GPUs, and if it `is_portable`, also for any other.
    """
    thunks: list[_module.Thunk] = []
    if source.gave_up is not None:  # The flag is an int32, and starts at zero.
        thunks.append(_module.Fill(slices[source.gave_up], bytes(4)))
    if not source.entries:
        return _module.Sequence(tuple(thunks))
    image = _build_and_load(source, is_portable=is_portable)
    for entry in source.entries:
        launch = (entry.blocks, 1, 1, entry.threads, 1, 1, entry.shared_bytes)
        kernel = _module.Ptx(image, entry.name, launch, tuple(slices[k] for k in entry.arrays))
        if entry.can_fail:
            # A kernel that fails leaves a message in the scratch. The host waits to read it, so that nothing runs on
            # what the kernel left undone.
            scratch = slices[-1]
            clear = _module.Fill(_bytes_of(scratch, 0, MESSAGE_OFFSET + MESSAGE_BYTES, written=True), b"\0")
            message = _bytes_of(scratch, MESSAGE_OFFSET, MESSAGE_BYTES, written=False)
            thunks += [clear, kernel, _module.Raise(message, has_effect=False)]
        else:
            thunks.append(kernel)
    return thunks[0] if len(thunks) == 1 else _module.Sequence(tuple(thunks))


def _build_and_load(source: CudaSource, is_portable: bool) -> _module.Image:
    """Return the image for a module to name, and load the code for this machine's GPUs under its digest.

    A portable image is PTX, which any GPU can compile. It keeps this machine's code beside it, as a stand-in.
    """
    architecture = nvrtc.architecture_for(_toolchain.host_gpus())
    local_code = nvrtc.build(source.text, architecture)
    if is_portable and architecture.startswith("sm_"):
        stand_in = _module.Image(local_code, _module.PTX_TRIPLE, features=(architecture,))
        ptx = nvrtc.build(source.text, nvrtc.architecture_for(()))
        image = _module.Image(ptx, _module.PTX_TRIPLE, stand_ins=(stand_in,))
    else:
        image = _module.Image(local_code, _module.PTX_TRIPLE)
    _native.load_ptx(image.digest, local_code)
    return image


def _bytes_of(scratch: _module.Slice, offset: int, count: int, written: bool) -> _module.Slice:
    start = scratch.part[2] if scratch.part else 0
    return _module.Slice(scratch.buffer, written, (np.dtype(np.uint8), (count,), start + offset))
