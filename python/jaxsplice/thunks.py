"""Buffer programs: sequences of steps over mutable buffers, written by hand and run as one call.

The functions are those of `jax.executor`, with `kernel` and `callback` added.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ._kernels import Kernel
from ._programs import calls, tracing
from ._programs.collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    collective_group,
    collective_permute,
    reduce_scatter,
)
from ._programs.recorder import current
from ._steps import handlers, steps
from ._steps.steps import Use

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "async_done",
    "async_start",
    "call_jax",
    "callback",
    "collective_group",
    "collective_permute",
    "cond",
    "copy",
    "custom_call",
    "jit",
    "kernel",
    "memset",
    "memzero",
    "ptx_kernel",
    "reduce_scatter",
    "switch",
    "while_loop",
]


def jit(fn: Callable[..., Any] | None = None, *, scratch_shapes: Any = ()) -> Any:
    """Makes a program of `fn`, which takes buffers and returns nothing.

    The program takes refs, which it may update in place, views of refs, and arrays, which are read-only.
    Like a `jax.jit` function, it is traced once for each combination of shapes and dtypes.

    Args:
      scratch_shapes: things with a `shape` and a `dtype`. `fn` gets an uninitialised buffer for each: after its
        arguments for a tuple or a single one, and by keyword for a dict.
    """
    return functools.partial(jit, scratch_shapes=scratch_shapes) if fn is None else tracing.jit(fn, scratch_shapes)


def memzero(buf: Any) -> None:
    """Sets every byte of a buffer to zero."""
    recorder = current("memzero")
    view = recorder.buffer("the argument of memzero", buf)
    recorder.add(steps.Fill(bytes(view.dtype.itemsize)), [Use(view, written=True)])


def memset(buf: Any, value: np.generic) -> None:
    """Sets each element of a buffer to the bits of a NumPy scalar of the same width. Nothing is converted."""
    recorder = current("memset")
    view = recorder.buffer("the first argument of memset", buf)
    if not isinstance(value, np.generic) or value.dtype.itemsize != view.dtype.itemsize or value.dtype.kind in "SU":
        raise TypeError(
            f"memset expects a numpy scalar as wide as the buffer's {view.dtype}, but got {value!r}. Pass "
            "buf.dtype.type(value)"
        )
    recorder.add(steps.Fill((np.bool_(value) if view.dtype == bool else value).tobytes()), [Use(view, written=True)])


def copy(src: Any, dst: Any) -> None:
    """Copies the bytes of `src` to `dst`, which must have as many. The two may overlap."""
    recorder = current("copy")
    source, target = recorder.view("the source of copy", src), recorder.buffer("the destination of copy", dst)
    if source.nbytes != target.nbytes:
        raise ValueError(
            f"copy has a buffer size mismatch: {source} has {source.nbytes} bytes, and {target} has {target.nbytes}. "
            "Slice the larger with .at[...]"
        )
    recorder.copy(source, target)


def kernel(f: Kernel, /, *refs: Any, **attributes: Any) -> None:
    """Runs a C++ kernel on buffers: its operands, and then its results.

    Dtypes must match exactly. An operand may also be a number, or the same buffer as a result. The buffers for
    results that the kernel updates in place may be left out.
    """
    calls.kernel(current("kernel"), f, refs, attributes)


def callback(fn: Callable[..., Any], /, *refs: Any) -> None:
    """Calls `fn` with a NumPy copy of each buffer, which it may keep. What it writes into them is copied back.

    Pass `buffer[...]` for one that it only reads. The program then has an effect, and is never dropped.
    """
    calls.callback(current("callback"), fn, refs)


def call_jax(fn: Callable[..., Any], *args: Any) -> Any:
    """Runs a JAX function as part of the program. It gets a ref for each buffer, and the rest as they are.

    Returns a new buffer for each array that `fn` returns, in the same structure.
    """
    return calls.call_jax(current("call_jax"), fn, args)


def custom_call(
    target_name: str, operands: Sequence[Any], results: Sequence[Any], backend_config: Mapping[str, Any] | None = None
) -> None:
    """Runs a stateless XLA FFI handler that is registered under a name, with `backend_config` for attributes.

    A Python int is passed as an int64, and a float as a float64. NumPy values keep their dtypes.
    """
    recorder = current("custom_call")
    if not isinstance(target_name, str) or not all(isinstance(side, list | tuple) for side in (operands, results)):
        raise TypeError("custom_call takes a handler's name, a list of operands and a list of results")
    if len(operands) + len(results) > handlers.MAX_BUFFERS:
        raise ValueError(f"custom_call takes up to {handlers.MAX_BUFFERS} buffers. Use jax.ffi.ffi_call in call_jax")
    read = [recorder.view(f"operand {i} of {target_name}", x) for i, x in enumerate(operands)]
    written = [recorder.buffer(f"result {i} of {target_name}", x) for i, x in enumerate(results)]
    calls.check_apart(target_name, written, [view for view in read if view not in written])
    action = steps.Handler(target_name, handlers.encode({} if backend_config is None else backend_config))
    recorder.add(action, [*map(Use, read), *(Use(view, written=True) for view in written)])


def ptx_kernel(
    *buffers: Any,
    written: Sequence[bool],
    kernel_name: str,
    ptx: str,
    grid_dim: tuple[int, int, int] = (1, 1, 1),
    block_dim: tuple[int, int, int] = (1, 1, 1),
    shmem_bytes: int = 0,
) -> None:
    """Launches a PTX kernel on a GPU. Its parameters are the buffers' addresses; `written` has a flag for each."""
    recorder = current("ptx_kernel")
    if not isinstance(kernel_name, str) or not isinstance(ptx, str):
        raise TypeError("ptx_kernel takes kernel_name and ptx as str")
    if len(written) != len(buffers) or len(buffers) > 64:
        raise ValueError(
            f"ptx_kernel takes up to 64 buffers and a flag for each, not {len(buffers)} and {len(written)}"
        )
    grid, block = (tuple(map(operator.index, dims)) for dims in (grid_dim, block_dim))
    if len(grid) != 3 or len(block) != 3 or not all(0 < size < 2**31 for size in (*grid, *block, shmem_bytes + 1)):
        raise ValueError("grid_dim and block_dim must each be three positive sizes, and shmem_bytes not negative")
    uses = [
        Use((recorder.buffer if flag else recorder.view)(f"buffer {i} of {kernel_name}", x), bool(flag))
        for i, (x, flag) in enumerate(zip(buffers, written, strict=True))
    ]
    recorder.add(steps.Ptx(kernel_name, ptx.encode(), (*grid, *block, operator.index(shmem_bytes))), uses)


def switch(index_buf: Any, branches: Sequence[Callable[[], None]]) -> None:
    """Runs the branch that a scalar int32 buffer chooses, or the last if that is out of range.

    A bool buffer chooses between two, and true is the first.
    """
    recorder = current("switch")
    recorder.settle()
    index = recorder.view("the index of switch", index_buf)
    if index.shape or index.dtype not in (bool, np.int32):
        raise ValueError(f"the index of switch must have scalar shape () and dtype bool or int32, but is {index}")
    if not branches or (index.dtype == bool and len(branches) != 2):
        raise ValueError(f"switch requires at least 1 branch, and a bool requires 2 branches, but got {len(branches)}")
    recorder.add(steps.Switch(), [Use(index)], [recorder.region("a branch", branch, "maybe") for branch in branches])


def cond(pred_buf: Any, true_fn: Callable[[], None], false_fn: Callable[[], None]) -> None:
    """Runs `true_fn` if a scalar bool buffer is true, and otherwise `false_fn`."""
    flag = current("cond").view("the predicate of cond", pred_buf)
    if flag.shape or flag.dtype != bool:
        raise ValueError(f"the predicate of cond must have scalar shape () and dtype bool, but is {flag}")
    switch(pred_buf, (true_fn, false_fn))


def while_loop(cond_buf: Any, cond_fn: Callable[[], Any], body_fn: Callable[[], None]) -> None:
    """Runs `cond_fn`, which sets the scalar bool `cond_buf`. While that is true, runs `body_fn` and `cond_fn`."""
    recorder = current("while_loop")
    flag = recorder.buffer("the condition of while_loop", cond_buf)
    if flag.shape or flag.dtype != bool:
        raise ValueError(f"the condition buffer of while_loop must have shape () and dtype bool, but is {flag}")
    returned: list[Any] = []
    test = recorder.region("cond_fn", lambda: returned.append(cond_fn()), "repeatedly")
    if jax.tree.leaves(returned) and not steps.variables(test).get(flag.var):
        raise TypeError(
            "cond_fn returned a value, but must write the condition buffer. Use thunks.copy(value, cond_buf)"
        )
    blocks = [test, recorder.region("body_fn", body_fn, "repeatedly")]
    recorder.add(steps.While(), [Use(flag)], blocks)


def async_start(
    fn: Callable[[], None],
    *,
    stream_id: int = 0,
    stream_kind: str = "computation",
    is_communication: bool | None = None,
) -> Any:
    """Starts the steps of `fn` in the background, and returns a token for `async_done`.

    Until then, no other step may write what they use, or read what they write. The keywords have no effect.
    """
    if is_communication is None and stream_kind not in ("computation", "communication"):
        raise ValueError(f"stream_kind must be 'computation' or 'communication', but got {stream_kind!r}")
    return current("async_start").start(fn)


def async_done(token: Any) -> None:
    """Waits for the steps that `async_start` started."""
    current("async_done").wait(token)
