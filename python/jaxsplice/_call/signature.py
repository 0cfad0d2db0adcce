"""NumPy's gufunc signatures, such as "(m,n),(n)->(m)", and the shapes that follow from them."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import _module
from .formula import Formula

Dimension = str | int | Formula
Core = tuple[Dimension, ...]
Shape = tuple[Any, ...]  # of ints or symbolic dimensions


@dataclass(frozen=True)
class Signature:
    operands: tuple[Core, ...]
    results: tuple[Core, ...]
    attributes: tuple[str, ...] = ()
    optional: frozenset[str] = frozenset()  # dimensions that an operand may lack
    defaults: Mapping[str, Any] = field(default_factory=dict, compare=False)

    def __str__(self) -> str:
        sides = (",".join(format_core(core, self.optional) for core in side) for side in (self.operands, self.results))
        attributes = (f"{key}={self.defaults[key]!r}" if key in self.defaults else key for key in self.attributes)
        return "->".join(sides) + "; " * bool(self.attributes) + ", ".join(attributes)

    @cached_property
    def variables(self) -> tuple[str, ...]:
        """The dimensions that operands fix."""
        return tuple(dict.fromkeys(dim for core in self.operands for dim in core if isinstance(dim, str)))

    @cached_property
    def keywords(self) -> tuple[str, ...]:
        """The dimensions that the caller must give."""
        return tuple(name for name in names_in((*self.results, *self.operands)) if name not in self.variables)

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
            for i, (core, shape) in enumerate(zip(self.operands, shapes, strict=True)):
                wanted = core_shape(core, sizes)
                if wanted != tuple(shape[len(batches[i]) :]):
                    raise ValueError(f"operand {i} must end in {wanted}")
            results = [core_shape(core, sizes) for core in self.results]
        except ValueError as error:
            raise refuse(str(error)) from None
        try:
            batch = jnp.broadcast_shapes(*batches)
        except ValueError:
            raise refuse(f"their leading dimensions, {', '.join(map(str, batches))}, do not broadcast") from None
        return batch, results

    def core_shapes(self, name: str, shapes: Sequence[Shape]) -> list[Shape]:
        """What each operand's shape ends in."""
        if any(len(shape) < len(core) for shape, core in zip(shapes, self.operands, strict=True)):
            self.infer(name, shapes, [0] * len(self.keywords))  # raises
        return [shape[len(shape) - len(core) :] for shape, core in zip(shapes, self.operands, strict=True)]

    def module_dims(self, core: Core) -> tuple[_module.Dim, ...]:
        """Named dimensions stay open, so that one module serves every size."""
        formulas = (dim for each in (*self.operands, *self.results) for dim in each if isinstance(dim, Formula))
        names = (*self.variables, *self.keywords, *dict.fromkeys(formulas))
        return tuple(dim if isinstance(dim, int) else _module.Variable(names.index(dim)) for dim in core)


def format_core(core: Core, optional: frozenset[str] = frozenset()) -> str:
    return f"({','.join(f'{dim}?' if dim in optional else str(dim) for dim in core)})"


def names_in(cores: Sequence[Core]) -> tuple[str, ...]:
    each = (dim.names if isinstance(dim, Formula) else [dim] for core in cores for dim in core)
    return tuple(dict.fromkeys(name for names in each for name in names if isinstance(name, str)))


def core_shape(core: Core, sizes: Mapping[str, Any]) -> Shape:
    """Raises ValueError if a formula gives no size."""
    return tuple(_evaluate(dim, sizes) if isinstance(dim, Formula) else sizes.get(dim, dim) for dim in core)  # type: ignore[arg-type]


def _evaluate(formula: Formula, sizes: Mapping[str, Any]) -> Any:
    try:
        size = formula.size(sizes)
        if not size >= 0:
            raise ValueError(f"{formula} is {size}, which is negative")
    except ZeroDivisionError:
        raise ValueError(f"{formula} divides by zero") from None
    except jax.errors.InconclusiveDimensionOperation:
        raise ValueError(f"{formula} may be negative. Give jax.export.symbolic_shape a constraint") from None
    return size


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
