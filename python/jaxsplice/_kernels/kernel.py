"""A C++ kernel as a Python callable."""

import inspect
import keyword
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import _call, _compat, _module
from . import attributes, dispatch
from .derivative_code import DerivativeCode
from .derivative_rules import DifferentiableOp
from .op import KernelOp
from .overload import Kind, Overload


class Kernel:
    """A C++ function as a JAX operation.

    Operands are positional. Attributes and the dimensions that no operand fixes are keywords, and so
    is `out_dtypes`, which chooses between functions that differ only in their results. One result is
    returned as it is, and several as a tuple.
    """

    __module__ = "jaxsplice.cpp"

    def __init__(
        self,
        image: _module.Image,
        name: str,
        signature: _call.Signature,
        overloads: tuple[Overload, ...],
        doc: str,
        derivatives: DerivativeCode | None = None,
    ) -> None:
        self._derivatives = derivatives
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
        fields = (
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
        return KernelOp(*fields) if self._derivatives is None else DifferentiableOp(*fields, self._derivatives)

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
    if kernel._derivatives is not None:
        operands = ", ".join(f"x{i}" for i in kernel._derivatives.operands) or "no operand"
        lines += ["", f"It is differentiable in {operands}."]
    return "\n".join(lines)
