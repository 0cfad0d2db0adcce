"""Lays scratch out in one buffer. Variables share memory if they are never needed at the same time."""

from collections.abc import Collection
from dataclasses import dataclass, field

from .._compiler.analysis.liveness import Life
from .._compiler.passes.allocation import allocate
from . import steps
from .memory import Var
from .steps import Block


@dataclass(eq=False)
class _Span:
    first: int
    last: int = 0


@dataclass
class _Uses:
    first: int
    last: int
    first_loops: tuple[_Span, ...]
    last_loops: tuple[_Span, ...]
    backgrounds: set[_Span] = field(default_factory=set)


def lay_out(block: Block, scratch: Collection[Var], loops: int = 0) -> tuple[dict[Var, int], int]:
    """Each variable's offset, and the size in bytes. The block itself stands inside so many `loops`."""
    return allocate(_lifetimes(block, scratch, loops), lambda var: var.whole.nbytes)


def _lifetimes(block: Block, scratch: Collection[Var], outer_loops: int) -> dict[Var, Life]:
    lives: dict[Var, _Uses] = {}
    started: dict[steps.Start, _Span] = {}
    now = 0

    def visit(body: Block, loops: tuple[_Span, ...], backgrounds: tuple[_Span, ...]) -> None:
        nonlocal now
        for action, uses, blocks in body:
            span = _Span(now := now + 1)
            inner = (*loops, span) if isinstance(action, steps.While) else loops
            if isinstance(action, steps.Start):
                started[action] = span
            elif isinstance(action, steps.Wait):
                started[action.start].last = now
            # A loop reads its flag between its two blocks, so the flag is taken to be in use at both ends.
            for end in range(1 + isinstance(action, steps.While)):
                for var in (view.var for view, _ in uses if view.var in scratch):
                    life = lives.setdefault(var, _Uses(now, now, inner, inner))
                    life.last, life.last_loops = now, inner
                    life.backgrounds.update(backgrounds)
                for nested in () if end else blocks:
                    visit(nested, inner, (*backgrounds, span) if isinstance(action, steps.Start) else backgrounds)
            span.last = now

    visit(block, (), ())
    result = {}
    for var, life in lives.items():
        spans = [life, *life.backgrounds]
        for loops, others in [(life.first_loops, life.last_loops), (life.last_loops, life.first_loops)]:
            spans += [loop for level, loop in enumerate(loops, outer_loops) if level >= var.loops or loop not in others]
        result[var] = Life(min(span.first for span in spans), max(span.last for span in spans))  # type: ignore[attr-defined]
    return result
