"""Which single operations XLA does faster than generated code, by enough to pay for leaving that code."""

import math
from typing import Any

from ..target import Target

# Of multiplications. Leaving generated code and coming back takes about a microsecond.
_LARGE_PRODUCT = 1 << 22


def is_faster_in_xla(eqn: Any, target: Target) -> bool:
    if eqn.primitive.name != "dot_general":
        return False
    left, (result,) = eqn.invars[0].aval, eqn.outvars
    depth = math.prod(left.shape[k] for k in eqn.params["dimension_numbers"][0][0])
    return bool(result.aval.size * depth >= _LARGE_PRODUCT and left.dtype.itemsize < 4)
