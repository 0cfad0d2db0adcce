"""Makes a step of a program that the compiler has lowered."""

from collections.abc import Mapping

import numpy as np

from .. import _compiler
from .._compiler.ir.expr import Buffer
from . import memory, steps
from .memory import View
from .steps import Step, Use

FOLDED_BYTES = 4096  # a constant of up to this size is shown to the compiler, which may fold its elements


def routine_step(program: _compiler.Program, homes: Mapping[Buffer, View], target: _compiler.Target) -> Step:
    source = _compiler.compile_program(program, target, give_scratch=True)
    return Step(steps.Generated(source), uses_of(program, homes, source))


def uses_of(
    program: _compiler.Program, homes: Mapping[Buffer, View], source: _compiler.Source | _compiler.CudaSource
) -> list[Use]:
    """Return what the program reads, any constants, what it writes, and any scratch."""
    uses = [Use(homes[buffer]) for buffer in program.read]
    if source.constants:
        uses.append(Use(memory.constant(np.frombuffer(source.constants, np.uint8))))
    uses += [Use(homes[buffer], True) for buffer in program.written]
    if source.given_bytes:
        uses.append(Use(memory.Var((source.given_bytes,), np.dtype(np.uint8)).whole, True))
    return uses
