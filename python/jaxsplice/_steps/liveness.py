"""Lays scratch out in one buffer. Variables share memory if they are never needed at the same time.

Steps are numbered in the order they are written, and a variable lives from its first use to its last. That life grows
to cover all of an async region that uses the variable, and all of a loop across whose trips it keeps its value:

    1  Fill  a          a lives from 1 to 4, and not just to 3, because the next trip reads it again
    2  While
    3    Copy  a -> b
    4    Copy  b -> c   so c cannot take the memory of a
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from .._compiler.analysis.liveness import Life
from .._compiler.passes.allocation import allocate
from . import steps
from .memory import Var
from .steps import Block, Step


@dataclass(eq=False)
class _Span:
    """The numbers of the first and the last step of a loop, or of an async region up to its Wait."""

    first: int
    last: int = 0


@dataclass
class _Uses:
    """The first and last steps that use a variable, the loops around each, and the async regions around any use."""

    first: int
    last: int
    first_loops: tuple[_Span, ...]  # outermost first
    last_loops: tuple[_Span, ...]
    regions: set[_Span] = field(default_factory=set)


def lay_out(block: Block, scratch: Collection[Var], loops: int = 0) -> tuple[dict[Var, int], int]:
    """Return the offset of each variable of `scratch`, and the total size, in bytes.

    The block itself stands inside so many `loops` of its program.
    """
    lives = {var: _life(var, uses, loops) for var, uses in _find_uses(block, scratch).items()}
    return allocate(lives, lambda var: var.whole.nbytes)


def _find_uses(block: Block, scratch: Collection[Var]) -> dict[Var, _Uses]:
    all_uses: dict[Var, _Uses] = {}
    started: dict[steps.Start, _Span] = {}
    now = 0

    def record(step: Step, loops: tuple[_Span, ...], regions: tuple[_Span, ...]) -> None:
        for view, _ in step.uses:
            if view.var in scratch:
                uses = all_uses.setdefault(view.var, _Uses(now, now, loops, loops))
                uses.last = now
                uses.last_loops = loops
                uses.regions.update(regions)

    def visit(body: Block, loops: tuple[_Span, ...], regions: tuple[_Span, ...]) -> None:
        nonlocal now
        for step in body:
            now += 1
            span = _Span(now)
            inner_loops, inner_regions = loops, regions
            if isinstance(step.action, steps.While):
                inner_loops = (*loops, span)
            elif isinstance(step.action, steps.Start):
                inner_regions = (*regions, span)
                started[step.action] = span
            elif isinstance(step.action, steps.Wait):
                started[step.action.start].last = now
            record(step, inner_loops, regions)
            for nested in step.blocks:
                visit(nested, inner_loops, inner_regions)
            # A loop reads its flag between its two blocks, so the flag is taken to be in use at both ends.
            if isinstance(step.action, steps.While):
                record(step, inner_loops, regions)
            span.last = now

    visit(block, (), ())
    return all_uses


def _life(var: Var, uses: _Uses, outer_loops: int) -> Life:
    spans = [_Span(uses.first, uses.last), *uses.regions]
    for loops in (uses.first_loops, uses.last_loops):
        for depth, loop in enumerate(loops, outer_loops):
            is_made_inside = depth < var.loops
            holds_all_uses = loop in uses.first_loops and loop in uses.last_loops
            if not (is_made_inside and holds_all_uses):
                spans.append(loop)
    return Life(min(span.first for span in spans), max(span.last for span in spans))
