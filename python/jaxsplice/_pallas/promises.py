"""The axes of a grid that a kernel calls "parallel".

A TPU runs most such axes in order anyway, so kernels that were written for one get away with a false promise. grid.py
therefore looks for a conflict before it relies on one.
"""

from typing import Any

# A call of ours has this key in its metadata, with its dimension semantics. JAX's rules pass metadata on.
MARK = "jaxsplice"


def semantics_of(compiler_params: Any) -> list[str]:
    """From our parameters or the TPU's."""
    kinds = getattr(compiler_params, "dimension_semantics", None) or ()
    return [str(getattr(kind, "value", kind)) for kind in kinds]


def promised_axes(params: dict[str, Any]) -> list[bool]:
    mapping = params["grid_mapping"]
    semantics = dict(params["metadata"] or {}).get(MARK, "").split() or semantics_of(params["compiler_params"])
    own = [k for k in range(len(mapping.grid)) if k not in mapping.vmapped_dims]
    if semantics and len(semantics) not in (len(own), len(mapping.grid)):
        raise ValueError(f"dimension_semantics has {len(semantics)} entries, but the grid has {len(own)} axes")
    kinds = dict(zip(own if len(semantics) == len(own) else range(len(semantics)), semantics, strict=True))
    return [kinds.get(k) == "parallel" for k in range(len(mapping.grid))]
