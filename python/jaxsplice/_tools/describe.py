"""Says what jaxsplice makes of a function, without running it."""

import collections
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from .. import _call, _compat, _module
from .._base import observing
from .._compat import Frame
from .._compiler.ir.remarks import Explanation, Kind, Remark
from .._compiler.target import host
from .._export.programs import images
from .._kernels import KernelOp
from .._partition.cuts import Cut
from .._partition.dividing import Partition
from .._programs.program import ProgramOp
from .._steps import steps
from .._steps.cutting import reasons
from .tracing import function_name, has_unfused_work, trace_call
from .words import counted, line_name

_MOST_LINES = 15  # that are listed for the generated code
_MOST_COMPANIONS = 4  # the lines that are named for the equations that go to XLA along with another
_MOST_REMARKS = 2  # of one kind, on one line


def describe(fn: Callable[..., Any], *args: Any, platform: str | None = None, **kwargs: Any) -> str:
    """Returns text that says what jaxsplice makes of `fn(*args, **kwargs)`.

    It starts with a summary. For the source lines with the most work, it then says whether the generated code has
    vectors and threads, why not, and which whole arrays it copies. It says what is left to XLA and why, and why a
    kernel is serial. It ends with the buffers, thunks and images of each module.

    `fn` is traced, but does not run; `profile` measures it. Its arrays may be `jax.ShapeDtypeStruct`s, and static
    arguments are passed as they are. The text is for people, and its layout may change.

    Args:
      platform: "cpu" or "cuda", which need not be present. By default, it is JAX's.
    """
    if not isinstance(platform, str | None):
        raise TypeError(f'platform must be one name, such as "cuda", but it is {platform!r}')
    if platform and platform.lower() not in ("cpu", "cuda", "gpu", "tpu"):
        raise ValueError(f'platform must be "cpu" or "cuda", but it is {platform!r}')
    platform = platform and platform.lower().replace("gpu", "cuda")
    traced = trace_call(fn, args, kwargs).traced
    with _call.recording() as emitted, observing.observed(observing.Observer()) as observer:
        lowered = traced.lower(lowering_platforms=None if platform is None else (platform,))
        platform = platform or _compat.default_platform()
        cuts = [(partition.name, cut) for partition in observer.found(Partition) for cut in partition.cuts]
        left = [*_grouped_cuts(cuts), *dict.fromkeys(_left_whole(traced.jaxpr, platform))]
    whole = {digest: use.image for digest, use in images(emitted).items()}
    modules = [
        f"Module {i}, {len(data)} bytes, called with ({operands}):\n"
        + textwrap.indent(_module.to_text(_module.read(data), whole), "  ")
        for i, (data, operands) in enumerate(_call.find_modules(lowered.compiler_ir()))
    ]
    if not modules and not left:
        return "The function has no jaxsplice modules. To see what fusing would make of it, describe js.fuse(f)."
    explanations = observer.found(Explanation)
    summary = _summary(function_name(fn), platform, len(modules), len(explanations), len(left))
    if explanations and has_unfused_work(traced.jaxpr):
        summary += " What is outside js.fuse stays XLA's, and is not described."
    sections = {
        "Left to XLA": left,
        "Generated code, with the most work first, by an estimate": list(_generated_lines(explanations)),
        "Kernels": list(dict.fromkeys(_serial_kernels(traced.jaxpr))),
    }
    listed = (f"{title}:\n" + textwrap.indent("\n".join(rows), "  ") for title, rows in sections.items() if rows)
    return "\n\n".join([summary, *listed, *modules])


def _summary(name: str, platform: str, modules: int, pieces: int, causes: int) -> str:
    text = f"{name}, on {platform}: {counted(modules, 'module')}"
    if pieces:
        text += f", with {counted(pieces, 'piece')} of generated code"
    if causes:
        return f"{text}. Work is left to XLA, for {counted(causes, 'cause')}."
    return f"{text}, and nothing in {'it' if modules == 1 else 'them'} is left to XLA." if pieces else f"{text}."


def _generated_lines(explanations: Sequence[Explanation]) -> Iterator[str]:
    """Yield the remarks on the user's lines that have the most work."""
    lines = collections.defaultdict[Frame | None, dict[Remark, float]](lambda: collections.defaultdict(float))
    for location, remark, instructions in (work for explanation in explanations for work in explanation.work):
        lines[location.own_line][remark] += instructions
    ranked = sorted(lines, key=lambda line: -sum(lines[line].values()))
    for line in ranked[:_MOST_LINES]:
        yield from _remarks_on(line, lines[line], kinds=set(Kind))
    for line in ranked[_MOST_LINES:]:
        yield from _remarks_on(line, lines[line], kinds=set(Kind) - {Kind.GENERATED})
    if len(ranked) > _MOST_LINES:
        yield f"and {counted(len(ranked) - _MOST_LINES, 'line')} with less work, shown only for a copy or a call"


def _remarks_on(line: Frame | None, work: Mapping[Remark, float], kinds: set[Kind]) -> Iterator[str]:
    """Yield a line's name and its heaviest remarks of each of these kinds, unless it has none."""
    heaviest_first = sorted(work, key=lambda remark: -work[remark])
    of_kinds = ([remark for remark in heaviest_first if remark.kind is kind] for kind in kinds)
    shown = {remark for remarks in of_kinds for remark in remarks[:_MOST_REMARKS]}
    if shown:
        yield line_name(line)
        yield from (f"  {remark.text}" for remark in heaviest_first if remark in shown)


def _grouped_cuts(cuts: Sequence[tuple[str, Cut]]) -> Iterator[str]:
    """Yield a paragraph for each equation that causes cuts. Each cut comes with the name of its function."""
    groups = collections.defaultdict[tuple[str, Cut], list[Cut]](list)
    for name, cut in cuts:
        groups[name, cut.cause or cut].append(cut)
    for (name, cause), group in groups.items():
        text = f"{line_name(cause.own_line)}\n  a cut in {name}: {cause.what}, because {cause.why.value}"
        if cause.source != cause.own_line:
            text += f"\n  It is inside a library, at {cause.source}."
        if companions := [cut for cut in group if cut.cause]:
            lines = list(dict.fromkeys(line_name(cut.own_line) for cut in companions))
            more = (
                f" and {counted(len(lines) - _MOST_COMPANIONS, 'more line')}" if len(lines) > _MOST_COMPANIONS else ""
            )
            text += f"\n  With it XLA gets {counted(len(companions), 'operation')} around it, from "
            text += f"{', '.join(lines[:_MOST_COMPANIONS])}{more}."
        yield text


def _left_whole(closed: Any, platform: str) -> Iterator[str]:
    """Yield what is left to XLA without being partitioned: steps of buffer programs, and whole fused functions."""
    for eqn in _compat.open_jaxpr(closed)[0].eqns:
        if isinstance(op := eqn.params.get("op"), ProgramOp):
            yield from (f"a cut in {op.name}: {reason}" for reason in reasons(op.program.spliced(host(platform))))
        if eqn.primitive.name == "jaxsplice_fuse":
            if platform in eqn.params["platforms"]:
                continue
            yield f"all of {eqn.params['name']}, because {platform} is not among the platforms given to fuse"
        for inner in _compat.jaxprs_in(eqn):
            yield from _left_whole(inner, platform)


def _serial_kernels(closed: Any) -> Iterator[str]:
    for op in (eqn.params.get("op") for eqn in _compat.all_equations(closed.eqns)):
        actions = steps.actions(op.program.steps) if isinstance(op, ProgramOp) else ()
        for kernel in (op, *(action.op for action in actions if isinstance(action, steps.Launch))):
            if isinstance(kernel, KernelOp) and kernel.serial:
                yield f"{kernel.name} is serial, because {kernel.why_serial}"
