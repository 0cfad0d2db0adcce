"""The passes of the compiler, from top to bottom, with the reason for each one's place.

They start from a Program, which lowering has made once and which knows nothing of any processor.
"""

import math
import os
from dataclasses import replace

from .. import _toolchain
from .._base import observing, progress
from . import caching, ir
from .cpu.edges import peel_edges
from .cpu.panels import pack_panels
from .cpu.remarks import Remarks, with_own_locations
from .cpu.rows import fit_rows
from .cpu.scatters import prepare_scatters
from .cpu.scheduler import Decision, schedule
from .cpu.segments import sum_by_segments
from .cpu.vectorise import vectorise
from .emit.cuda import CudaSource, to_cuda
from .emit.places import Labels, PlaceLabels, SourceLabels
from .emit.source import Source, to_source
from .gpu.kernels import choose_team, launch_work, to_kernel
from .gpu.launches import into_launches
from .ir import Buffer, Program
from .ir.printer import to_text
from .ir.remarks import Explanation
from .ir.schedule import FASTEST, chooser, describe_schedule
from .ir.verifier import verify
from .passes.contraction import contract_products
from .passes.copies import remove_copies
from .passes.dead_code import remove_dead_code
from .passes.invariants import hoist_invariants
from .passes.last_rows import keep_last_rows
from .passes.layouts import orient_products, put_long_axes_last
from .passes.plain_types import to_plain_types
from .passes.scalars import to_scalars
from .passes.transposing import transpose_invariants
from .target import Cpu, Gpu, Target


class TooSlowError(Exception):
    """The code would take longer than its caller can use."""


class _Stages:
    """Holds the program while passes rewrite its body. It prints each stage for `debug`, and verifies it in tests."""

    def __init__(self, program: Program, debug: bool) -> None:
        self.program, self.body, self._debug = program, program.body, debug
        self._listing = ""  # the last that was printed

    @property
    def local(self) -> set[Buffer]:
        return self.program.temporaries(self.body)

    def show(self, heading: str, what: object) -> None:
        if self._debug:
            print(f"{heading}:\n{what}\n")

    def after(self, stage: str, body: ir.Body, is_final: bool = False) -> None:
        self.body = body
        if self._debug:
            previous, self._listing = self._listing, to_text(body)
            self.show(f"After {stage}", "(unchanged)" if self._listing == previous else self._listing)
        if os.environ.get("JAXSPLICE_VERIFY"):
            verify(body, self.program.read, self.program.written, is_final)


@observing.stage("optimising")
def compile_program(
    program: Program, target: Target, debug: bool = False, most_seconds: float = math.inf
) -> Source | CudaSource:
    """Return the source text of a program. `debug` prints each stage.

    For a GPU, it raises TooSlowError, before most of the work, if the code is expected to take over `most_seconds`.
    """
    with progress.shown(lambda: f"generating the code of {program.name}"):
        if isinstance(target, Gpu):
            return _for_gpu(_simplify(program, debug), most_seconds)
        generate = lambda: _for_cpu(_simplify(program, debug), target, given_bytes=None)
        source = generate() if debug or _are_passes_watched() else caching.remembered(program, target, generate)
    return replace(source, retarget=lambda other: _for_cpu(_simplify(program, False), other, source.given_bytes))


def _are_passes_watched() -> bool:
    """Return whether a tool, a debugger or a test wants more of the passes than the usual text."""
    is_tested = os.environ.get("JAXSPLICE_VERIFY") or chooser.get() is not FASTEST
    return bool(is_tested or observing.current() or _is_for_debugger())


def _simplify(program: Program, debug: bool) -> _Stages:
    """Run the passes that every target shares."""
    # This comes first so that no later pass has to know of complex numbers, or of numbers of under 16 bits.
    s = _Stages(to_plain_types(program), debug)
    results = s.program.written

    # Lowering stores values in case they are needed. Dead ones would count as uses in every pass below.
    s.after("lowering", remove_dead_code(s.body, results))
    # A copy is easiest to see while it is one statement, and while its source still has the result's layout.
    s.after("removing copies", remove_copies(s.body, s.local, results))
    # Rounding is settled before any pass moves or repeats a product, so that it does not depend on the schedule.
    s.after("contracting products", contract_products(s.body))
    # What leaves a loop now has no say in the loop's layouts or its schedule.
    s.after("hoisting invariants", hoist_invariants(s.body, s.local))
    # This looks for rows along a buffer's first axis, so it comes before the axes are reordered.
    s.after("dropping rows", keep_last_rows(s.body, s.local))
    # The schedule chooses its lanes by what is contiguous, so layouts must be final by then.
    s.after("choosing layouts", put_long_axes_last(s.body, s.local))
    s.after("orienting products", orient_products(s.body, s.local))
    return s


def _for_cpu(s: _Stages, target: Cpu, given_bytes: int | None) -> Source:
    # This suits vectors and not a GPU's threads. Like the layouts above, it must come before the schedule.
    s.after("transposing invariants", transpose_invariants(s.body))
    # This makes independent loops for the schedule. It needs the invariant indices to have left their loop.
    s.after("summing by segments", remove_dead_code(sum_by_segments(s.body), s.program.written))
    # What is left of the scatters has its arithmetic moved to statements that the schedule can give vectors.
    s.after("preparing scatters", prepare_scatters(s.body))
    # Nothing above depends on which CPU it is, so code for any of them takes the constants that this program reads.
    if observer := observing.current():
        s.body = with_own_locations(s.body)
    simplified = replace(s.program, body=s.body)

    # Each independent axis becomes a loop, and each nest of those gets its lanes, tiles and threads.
    s.body, decisions = schedule(s.body, s.local, target)
    s.show(f"The schedule for {target.name}", describe_schedule(decision.choice for decision in decisions))
    # The new loops repeat work that all of their trips have in common.
    s.after("scheduling", hoist_invariants(s.body, s.local))
    # The width of a panel is that of the lanes.
    s.after("packing panels", pack_panels(s.body, target))
    # Whether a vector touches an edge depends on its lanes. The copy for the interior then needs fewer loads.
    s.after("peeling edges", peel_edges(s.body, s.local))
    # Temporaries are small only now, within one lane or one trip. Their stores die once the values are forwarded.
    s.after("making scalars", remove_dead_code(to_scalars(s.body, s.local), s.program.written))
    # The passes above see one lane as scalar code. From here on there are vectors and masks, and no axes.
    s.after("making vectors", vectorise(s.body, s.local, target), is_final=True)
    # This needs to know which accesses have become masked or scattered.
    s.after("fitting rows", fit_rows(s.body, s.local, target), is_final=True)

    # Lifetimes are final, so buffers get their memory. Then values are numbered, and the code is cut into functions.
    labels = _explain(observer, simplified, decisions, s.body) if observer else None
    usual_labels = SourceLabels() if _is_for_debugger() else Labels()
    source = to_source(simplified, s.body, target, given_bytes, labels or usual_labels)
    s.show("The C++", source)
    return source


def _explain(
    observer: observing.Observer, unscheduled: Program, decisions: list[Decision], final: ir.Body
) -> Labels | None:
    """Give the observer the remarks on a routine, and return any labels that it wants in the routine's code."""
    remarks = Remarks(unscheduled.body, decisions, final)
    if observer.places is not None:
        return PlaceLabels(remarks.on, observer.places)
    observing.report(Explanation(unscheduled.name, remarks.work()))
    return None


def _is_for_debugger() -> bool:
    return any(flag.startswith("-g") and flag != "-g0" for flag in _toolchain.flags_for_generated_code())


def _for_gpu(s: _Stages, most_seconds: float) -> CudaSource:
    # Only the end of a launch makes all blocks wait for each other, so launches are settled first.
    launches = into_launches(s.body, s.local)
    # Each trip of a launch gets a team of threads. That gives an estimate, before the costly work below.
    timed = list(map(choose_team, launches))
    if sum(seconds for _, seconds in timed) > most_seconds:
        raise TooSlowError
    s.show("The schedule for a GPU", describe_schedule(choice for choice, _ in timed))

    # What is small leaves memory, the axes are shared out among the threads, and the threads get their barriers.
    kernels = [to_kernel(launch, choice.team) for launch, (choice, _) in zip(launches, timed, strict=True)]
    s.after("making kernels", [loop for kernel in kernels for loop in kernel.as_loops], is_final=True)
    source = to_cuda(s.program, kernels)
    if observing.current():
        work = [x for launch, (choice, _) in zip(launches, timed, strict=True) for x in launch_work(launch, choice)]
        observing.report(Explanation(s.program.name, work))
    s.show("The CUDA", source)
    return source
