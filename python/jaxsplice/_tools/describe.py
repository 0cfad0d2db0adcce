"""Shows the modules in a function."""

import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import jax

from .. import _call, _compat, _fuse, _module
from .._compiler.target import host
from .._export.programs import images
from .._kernels import KernelOp
from .._programs.program import ProgramOp
from .._steps import steps
from .._steps.cutting import reasons


def describe(fn: Callable[..., Any], *args: Any, platform: str | None = None) -> str:
    """Returns text that lists the buffers, thunks and images of each module that `fn` calls.

    It also says what a fused function or a buffer program leaves to XLA, and why, how each loop is scheduled, and
    why a kernel is serial.

    `fn` is traced for `args`, which may be arrays or `jax.ShapeDtypeStruct`s, but does not run. The
    text is for people, and its layout may change.

    Args:
      platform: "cpu" or "cuda", which need not be present. By default, it is JAX's.
    """
    if not isinstance(platform, str | None):
        raise TypeError(f'platform must be one name, such as "cuda", but it is {platform!r}')
    platform = platform and platform.lower().replace("gpu", "cuda")
    jitted: Any = fn if isinstance(fn, jax.stages.Wrapped) else jax.jit(fn)
    traced = jitted.trace(*args)
    with _call.recording() as emitted:
        lowered = traced.lower(lowering_platforms=None if platform is None else (platform,))
    whole = {digest: use.image for digest, use in images(emitted).items()}
    parts = [
        f"module {i}, {len(data)} bytes, called with ({operands})\n"
        + textwrap.indent(_module.to_text(_module.read(data), whole), "  ")
        for i, (data, operands) in enumerate(_call.find_modules(lowered.compiler_ir()))
    ]
    if cuts := list(_cuts(traced.jaxpr.jaxpr, platform or _compat.default_platform())):
        parts.append("\n".join(cuts))
    if serial := dict.fromkeys(_serial_kernels(traced.jaxpr.jaxpr)):
        parts.append("\n".join(serial))
    return "\n\n".join(parts) or "no jaxsplice modules"


def _serial_kernels(jaxpr: Any) -> Iterator[str]:
    for op in (eqn.params.get("op") for eqn in _compat.all_equations(jaxpr.eqns)):
        actions = steps.actions(op.program.steps) if isinstance(op, ProgramOp) else ()
        for kernel in (op, *(action.op for action in actions if isinstance(action, steps.Launch))):
            if isinstance(kernel, KernelOp) and kernel.serial:
                yield f"{kernel.name} is serial, because {kernel.why_serial}"


def _cuts(jaxpr: Any, platform: str) -> Iterator[str]:
    for eqn in jaxpr.eqns:
        if isinstance(op := eqn.params.get("op"), ProgramOp):
            yield from (f"cut in {op.name}: {reason}" for reason in reasons(op.program.spliced(host(platform))))
        if eqn.primitive.name == "jaxsplice_fuse" and platform in eqn.params["platforms"]:
            partition = _fuse.partition_of(eqn.params, platform, devices=1)
            yield from (f"cut in {partition.name}: {cut}: {cut.why.value}" for cut in partition.cuts)
            for action in dict.fromkeys(steps.actions(partition.pieces.steps)):
                if isinstance(action, steps.Generated):
                    yield f"schedule of {action.source.name}:\n{textwrap.indent(action.source.schedule, '  ')}"
            continue
        if eqn.primitive.name == "jaxsplice_fuse":
            yield f"{eqn.params['name']} is left to XLA on {platform}, which is not among the platforms given to fuse"
        for inner in _compat.jaxprs_in(eqn):
            yield from _cuts(inner, platform)
