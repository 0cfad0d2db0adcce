"""NumPy's gufunc signatures, such as "(m,n),(n)->(m)", and the shapes that follow from them."""

import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import _module

Core = tuple[str | int, ...]
Shape = tuple[Any, ...]  # of ints or symbolic dimensions

_GROUPS = re.compile(r"(\([^()]*\)(,\([^()]*\))*)?")
_EXAMPLE = 'Write it like "(m,n),(n)->(m); scale", with "()" for a scalar'


@dataclass(frozen=True)
class Signature:
    operands: tuple[Core, ...]
    results: tuple[Core, ...]
    attributes: tuple[str, ...] = ()

    def __str__(self) -> str:
        sides = (",".join(map(format_core, side)) for side in (self.operands, self.results))
        return "->".join(sides) + "; " * bool(self.attributes) + ", ".join(self.attributes)

    @cached_property
    def variables(self) -> tuple[str, ...]:
        """The dimensions that operands fix."""
        return _names(self.operands)

    @cached_property
    def keywords(self) -> tuple[str, ...]:
        """The dimensions that the caller must give."""
        return tuple(name for name in _names(self.results) if name not in self.variables)

    def keyword_sizes(self, name: str, given: Mapping[str, Any]) -> tuple[Any, ...]:
        return tuple(_size(name, keyword, given) for keyword in self.keywords)

    def result_dtypes(self, name: str, out_dtypes: Any) -> tuple[np.dtype, ...]:
        """From one dtype for all results, or one for each."""
        if not isinstance(out_dtypes, list | tuple):
            out_dtypes = [out_dtypes] * len(self.results)
        if len(out_dtypes) != len(self.results):
            raise ValueError(f"{name} has {len(self.results)} results, but out_dtypes has {len(out_dtypes)}")
        return tuple(map(np.dtype, out_dtypes))

    def check_operand_count(self, name: str, count: int) -> None:
        if count != len(self.operands):
            raise TypeError(
                f'{name} has the signature "{self}", so it takes {len(self.operands)} positional '
                f"operand{'s' * (len(self.operands) != 1)}, but got {count}"
                + "".join(f"; pass {key}= by keyword" for key in (*self.keywords, *self.attributes))
            )

    def infer(self, name: str, shapes: Sequence[Shape], keyword_sizes: Sequence[Any]) -> tuple[Shape, list[Shape]]:
        """The batch shape, and each result's core shape."""

        def refuse(reason: str) -> ValueError:
            given = ", ".join(str(tuple(shape)) for shape in shapes)
            return ValueError(f'{name} has the signature "{self}", but got operands of shape {given}: {reason}')

        sizes = dict(zip(self.keywords, keyword_sizes, strict=True))
        batches = []
        for i, (core, shape) in enumerate(zip(self.operands, shapes, strict=True)):
            leading = len(shape) - len(core)
            if leading < 0:
                raise refuse(f"operand {i} needs at least {len(core)} dimension{'s' * (len(core) != 1)}")
            batches.append(shape[:leading])
            for dim, size in zip(core, shape[leading:], strict=True):
                if isinstance(dim, int) and dim != size:
                    raise refuse(f"operand {i} has {size} where the signature has {dim}")
                if isinstance(dim, str) and sizes.setdefault(dim, size) != size:
                    raise refuse(f"{dim} is both {sizes[dim]} and {size}")
        try:
            batch = jnp.broadcast_shapes(*batches)
        except ValueError:
            raise refuse(f"their leading dimensions, {', '.join(map(str, batches))}, do not broadcast") from None
        return batch, [tuple(sizes[dim] if isinstance(dim, str) else dim for dim in core) for core in self.results]

    def module_dims(self, core: Core) -> tuple[_module.Dim, ...]:
        """Named dimensions stay open, so that one module serves every size."""
        names = (*self.variables, *self.keywords)
        return tuple(_module.Variable(names.index(dim)) if isinstance(dim, str) else dim for dim in core)


def format_core(core: Core) -> str:
    return f"({','.join(map(str, core))})"


def parse_signature(text: str) -> Signature:
    def refuse(reason: str) -> ValueError:
        return ValueError(f"cannot read the signature {text!r}: {reason}. {_EXAMPLE}")

    def dimension(word: str) -> str | int:
        if re.fullmatch(r"[0-9]{1,18}", word):
            return int(word)
        if word.isidentifier():
            return word
        raise refuse(f"{word!r} is neither a name nor a size")

    def cores(side: str) -> tuple[Core, ...]:
        if not _GROUPS.fullmatch(side):
            raise refuse(f"{side!r} is not a list of shapes in parentheses")
        groups = re.findall(r"\(([^()]*)\)", side)
        return tuple(tuple(map(dimension, group.removesuffix(",").split(","))) if group else () for group in groups)

    shapes, _, names = re.sub(r"\s*(->|[(),;])\s*", r"\1", text.strip()).partition(";")
    if shapes.count("->") != 1:
        raise refuse('it needs exactly one "->"')
    operands, results = map(cores, shapes.split("->"))
    if not results:
        raise refuse("it has no result")
    attributes = tuple(names.split(",")) if names else ()
    for i, name in enumerate(attributes):
        if not name.isidentifier():
            raise refuse(f"the attribute {name!r} is not a name")
        if name in (*attributes[:i], *_names(operands), *_names(results)):
            raise refuse(f"the name {name!r} is used twice; an attribute needs a name that nothing else has")
    return Signature(operands, results, attributes)


def _names(cores: Sequence[Core]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(dim for core in cores for dim in core if isinstance(dim, str)))


def _size(name: str, keyword: str, given: Mapping[str, Any]) -> Any:
    if keyword not in given:
        raise TypeError(f"no operand of {name} fixes the dimension {keyword}, so pass it as {keyword}=...")
    value = given[keyword]
    if jax.export.is_symbolic_dim(value):
        return value
    try:
        size = operator.index(value)
    except TypeError:
        raise TypeError(
            f"the dimension {keyword} of {name} must be an int that is known while tracing, but got {value!r}"
        ) from None
    if not 0 <= size < 2**63:
        raise ValueError(f"the dimension {keyword} of {name} cannot be negative or over 63 bits, but got {size}")
    return size
