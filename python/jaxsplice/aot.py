"""Standalone libraries: a JAX function as native code for x86-64, aarch64 or Hexagon, with a C header."""

import operator
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from ._standalone.artifact import Artifact
from ._standalone.building import build_files
from ._standalone.glue import Glue
from ._standalone.plan import make_plan
from ._toolchain.discovery import toolchain
from ._toolchain.runners import Bubblewrap, Container
from ._toolchain.toolchain import Toolchain, register_linker

__all__ = ["Artifact", "Bubblewrap", "Container", "Toolchain", "build", "register_linker", "toolchain"]

_DEFAULT_SCRATCH_BYTES = 1 << 16
_HEAP_OVERHEAD_BYTES = 1024  # each block of scratch has a header, and is aligned


def build(
    fn: Callable[..., Any],
    *specs: Any,
    target: str | Toolchain = "host",
    out_dir: str | os.PathLike[str],
    name: str = "model",
    scratch_bytes: int | None = None,
    callbacks: Literal["refuse", "fail"] = "refuse",
) -> Artifact:
    """Builds `fn` into libNAME.so, libNAME.a and NAME.h, which need no Python or XLA.

    Args:
      fn: may use what the Pallas compiler supports, Pallas calls, C++ kernels and buffer programs. The arrays that
        it captures are embedded.
      specs: its arguments: pytrees of arrays or `jax.ShapeDtypeStruct`s, or refs, which it updates in place.
      target: a name as for `toolchain`, or what that returned.
      name: a C identifier. Every symbol of the library starts with it.
      scratch_bytes: room in the workspace for C++ kernels that call `Context::scratch`. By default it is 64 KiB if
        their source has that word, plus an estimate for the derivatives of `JAXSPLICE_DIFFERENTIABLE`.
      callbacks: what becomes of a Python callback, which a library cannot run. With "fail", `fn` is built, and a call
        that reaches the callback fails. That suits error checks, such as diffrax's and Equinox's.

    Raises:
      UnsupportedError: `fn` has a collective, an operation that cannot be compiled, or a refused callback.
      CompileError: a tool is missing, or refused a kernel.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", name):
        raise ValueError(f"the name must be a C identifier of letters, digits and underscores, but got {name!r}")
    if not callable(fn):
        raise TypeError(f"build takes a function first, but got {type(fn).__name__}")
    if scratch_bytes is not None and operator.index(scratch_bytes) < 0:
        raise ValueError(f"scratch_bytes cannot be negative, but got {scratch_bytes}")
    if callbacks not in ("refuse", "fail"):
        raise ValueError(f'callbacks must be "refuse" or "fail", but got {callbacks!r}')
    tools = target if isinstance(target, Toolchain) else toolchain(target)
    plan = make_plan(fn, specs, tools._target, callbacks_fail=callbacks == "fail")
    if scratch_bytes is None:
        scratch_bytes = plan.scratch_bytes
        if any(unit.digest and unit.recipe.mentions("scratch") for unit in plan.units):
            scratch_bytes += _DEFAULT_SCRATCH_BYTES
    heap_bytes = scratch_bytes + _HEAP_OVERHEAD_BYTES if scratch_bytes else 0
    glue = Glue(name, plan, tools._target, heap_bytes)
    if tools.name.startswith("hexagon") and glue.total_bytes >= 2**31:
        raise ValueError(f"the arrays and the workspace take {glue.total_bytes} bytes, but Hexagon has room for 2 GiB")
    return Artifact(glue, tools.name, build_files(glue, tools, Path(out_dir).expanduser().absolute()))
