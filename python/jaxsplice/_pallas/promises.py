"""Reads which axes of a grid a kernel calls "parallel", which is a promise that their steps are independent.

A TPU runs most such axes in order anyway, so kernels that were written for one get away with a false promise. grid.py
therefore looks for a conflict before it relies on one.
"""

from typing import Any

# A call of ours has this key in its metadata, with its dimension semantics. JAX's rules pass metadata on.
MARK = "jaxsplice"


def semantics_of(compiler_params: Any) -> list[str]:
    """Return the dimension semantics in our compiler parameters, or in the TPU's, as strings."""
    kinds = getattr(compiler_params, "dimension_semantics", None) or ()
    return [str(getattr(kind, "value", kind)) for kind in kinds]


def promised_axes(params: dict[str, Any]) -> list[bool]:
    """Return whether each axis of a call's grid is "parallel". The semantics may leave out the axes that vmap added."""
    mapping = params["grid_mapping"]
    semantics = dict(params["metadata"] or {}).get(MARK, "").split() or semantics_of(params["compiler_params"])
    user_axes = [k for k in range(len(mapping.grid)) if k not in mapping.vmapped_dims]
    if semantics and len(semantics) not in (len(user_axes), len(mapping.grid)):
        raise ValueError(f"dimension_semantics has {len(semantics)} entries, but the grid has {len(user_axes)} axes")
    described = user_axes if len(semantics) == len(user_axes) else range(len(semantics))
    kinds = dict(zip(described, semantics, strict=True))
    return [kinds.get(k) == "parallel" for k in range(len(mapping.grid))]
