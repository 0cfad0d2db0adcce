"""What is known of a native function, whatever kind of object holds it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .. import _module, _native
from .._base.errors import UnsupportedError
from .._call import Signature
from .._kernels.dispatch import OperandType
from .._kernels.overload import Param

# From the core shapes of the operands, and the sizes given by keyword: all of the signature's keyword sizes.
Sizes = Callable[[Sequence[tuple[Any, ...]], dict[str, Any]], dict[str, Any]]


@dataclass(frozen=True, eq=False)
class Code:
    name: str
    signature: Signature
    overloads: list[list[Param]]
    kernel: _native.NativeKernel  # it keeps the function's owner alive
    has_own_threads: bool = False
    sizes: Sizes = lambda shapes, given: given
    # From the operands' types: the dtypes of the loop that the code's own library would run, if it says.
    own_choice: Callable[[Sequence[OperandType]], tuple[np.dtype, ...] | None] = lambda types: None
    library: Path | None = None  # that holds a C function


def triples(params: Sequence[Param]) -> list[tuple[int, int, int]]:
    return [(param.kind, _module.dtypes.NUMBERS[param.dtype], param.rank) for param in params]


def needs_python(name: str, reason: str) -> UnsupportedError:
    return UnsupportedError(f"native_op cannot call {name}, which needs Python: {reason}. Use jaxsplice.host_op")
