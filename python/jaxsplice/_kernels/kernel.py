"""A C++ kernel as a Python callable."""

import inspect
import keyword
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import _call, _compat, _module
from .._errors import UnsupportedError
from .._module import Slice
from . import attributes, dispatch
from .overload import Kind, Overload


@dataclass(frozen=True, repr=False)
class KernelOp(_call.GufuncOp):
    image: _module.Image
    overload: int
    attributes: tuple[attributes.Encoded, ...]
    runs_on_gpu: bool

    def thunk(self, ctx: _compat.LoweringContext, operands: Sequence[Slice], results: Sequence[Slice]) -> _module.Thunk:
        if _compat.platform_of(ctx) == "cuda" and not self.runs_on_gpu:
            raise cpu_only(self.name)
        updated = dict(zip(self.in_place, results, strict=False))
        slices = (
            *(updated.get(i, operand) for i, operand in enumerate(operands)),
            *results[len(updated) :],
            *(Slice(_module.Buffer(dtype, shape, data=data)) for dtype, shape, data in self.attributes),
        )
        return _module.Launch(self.image, self.name, self.overload, slices)


def cpu_only(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} runs only on the CPU, but is being compiled for cuda. Mark its function JAXSPLICE_HOST_DEVICE and "
        "load it from a .cu file; or write a launcher there, with js::Context& and only js::In, js::Out or js::InOut "
        "for arrays; or move its operands with jax.device_put(x, jax.devices('cpu')[0])"
    )


class Kernel:
    """A C++ function as a JAX operation.

    Operands are positional. Attributes and the dimensions that no operand fixes are keywords, and so
    is `out_dtypes`, which chooses between functions that differ only in their results. One result is
    returned as it is, and several as a tuple.
    """

    __module__ = "jaxsplice.cpp"

    def __init__(
        self, image: _module.Image, name: str, signature: _call.Signature, overloads: tuple[Overload, ...], doc: str
    ) -> None:
        self._image = image
        self._signature = signature
        self._overloads = overloads
        self.__name__ = self.__qualname__ = name
        self.__signature__ = _python_signature(signature)
        self.__doc__ = _docstring(self, inspect.cleandoc(doc))

    @property
    def signature(self) -> str:
        """As in JAXSPLICE_KERNEL."""
        return str(self._signature)

    def __repr__(self) -> str:
        return f'<jaxsplice kernel {self.__name__} "{self.signature}">'

    def __call__(self, /, *operands: Any, **keywords: Any) -> Any:
        name, signature = self.__name__, self._signature
        signature.check_operand_count(name, len(operands))
        self._check_keywords(keywords)
        types = tuple(_operand_type(name, i, operand) for i, operand in enumerate(operands))
        out_dtypes = None if "out_dtypes" in signature.attributes else keywords.get("out_dtypes")
        overload = dispatch.choose(
            name,
            self._overloads,
            types,
            None if out_dtypes is None else signature.result_dtypes(name, out_dtypes),
            _compat.x64_enabled(),
            _compat.dtype_promotion(),
        )
        op = self._op(overload, keywords)
        converted = [_convert(name, i, operands[i], types[i], dtype) for i, dtype in enumerate(overload.operands)]
        results = _call.bind(op, *converted)
        return results[0] if len(results) == 1 else tuple(results)

    def _op(self, overload: Overload, keywords: dict[str, Any]) -> KernelOp:
        name, signature = self.__name__, self._signature
        encoded = tuple(
            attributes.encode(f"the attribute {key} of {name}", keywords[key], param)
            for key, param in zip(signature.attributes, overload.attributes, strict=True)
        )
        sizes = signature.keyword_sizes(name, keywords)
        return KernelOp(
            name,
            signature,
            sizes,
            overload.results,
            overload.in_place,
            self._image,
            overload.index,
            encoded,
            overload.runs_on_gpu,
        )

    def _check_keywords(self, keywords: dict[str, Any]) -> None:
        signature = self._signature
        problems = [f"needs the attribute {key}=..." for key in signature.attributes if key not in keywords]
        known = (*signature.attributes, *signature.keywords, "out_dtypes")
        problems += [f"has no keyword {key}" for key in keywords if key not in known]
        if problems:
            raise TypeError(f'{self.__name__} {" and ".join(problems)}; its signature is "{signature}"')


def _operand_type(name: str, index: int, operand: Any) -> dispatch.OperandType:
    if type(operand) is int:  # JAX would refuse one that is too large for its default dtype
        return dispatch.OperandType(jax.dtypes.canonicalize_dtype(int), True)
    aval = _call.operand_aval(name, index, operand)
    return dispatch.OperandType(aval.dtype, aval.weak_type)


def _convert(name: str, index: int, operand: Any, given: dispatch.OperandType, dtype: np.dtype) -> Any:
    if type(operand) is int:
        return attributes.convert(f"operand {index} of {name}", operand, dtype)
    return operand if given.dtype == dtype else lax.convert_element_type(jnp.asarray(operand), dtype)


def _python_signature(signature: _call.Signature) -> inspect.Signature:
    parameter = inspect.Parameter
    names = (*signature.keywords, *signature.attributes)
    stem = "x"
    while any(name.rstrip("0123456789") == stem for name in names):
        stem += "_"
    parameters = [parameter(f"{stem}{i}", parameter.POSITIONAL_ONLY) for i in range(len(signature.operands))]
    parameters += [parameter(name, parameter.KEYWORD_ONLY) for name in names if not keyword.iskeyword(name)]
    if "out_dtypes" not in names:
        parameters.append(parameter("out_dtypes", parameter.KEYWORD_ONLY, default=None))
    if any(map(keyword.iskeyword, names)):
        parameters.append(parameter(f"{stem}0_keywords", parameter.VAR_KEYWORD))
    return inspect.Signature(parameters)


def _docstring(kernel: Kernel, doc: str) -> str:
    lines = [f"{kernel.__name__}{kernel.__signature__}", "", *([doc, ""] if doc else [])]
    lines += [f'A C++ kernel with the signature "{kernel.signature}". It broadcasts over leading axes.', "", "Dtypes:"]
    for overload in kernel._overloads:
        types = ("str" if p.kind == Kind.STRING else f"{p.dtype}{'[]' * p.rank}" for p in overload.attributes)
        named = [f"{key}: {text}" for key, text in zip(kernel._signature.attributes, types, strict=True)]
        updated = [f"updates x{i} in place" for i in overload.in_place]
        lines.append("    " + "; ".join([str(overload), *named, *updated]))
    return "\n".join(lines)
