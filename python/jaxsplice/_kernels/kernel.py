"""A C++ kernel as a Python callable."""

import functools
import inspect
import keyword
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import _call, _compat
from . import attributes, dispatch
from .arguments import Arguments
from .derivative_code import DerivativeCode
from .derivative_rules import DifferentiableOp
from .op import KernelOp
from .overload import Kind, Overload, Param
from .source import Source
from .state import resource_for_call


class Member:
    """Of a library. It is pickled as that and its own name."""

    _library: object  # set by the library

    def __init__(self, source: Source, name: str) -> None:
        self._source = source
        self.__name__ = self.__qualname__ = name

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, (self._library, self.__name__)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _: object) -> Self:
        return self


class Kernel(Member):
    """Native code as a JAX operation.

    Operands are positional. Attributes and the dimensions that no operand fixes are keywords, and so
    is `out_dtypes`, which chooses between functions that differ only in their results. One result is
    returned as it is, and several as a tuple.
    """

    __module__ = "jaxsplice.cpp"

    def __init__(
        self,
        source: Source,
        name: str,
        declared: _call.Signature,
        arguments: Arguments,
        overloads: tuple[Overload, ...],
        derivatives: DerivativeCode | None = None,
    ) -> None:
        super().__init__(source, name)
        self._derivatives = derivatives
        self._image = source.image
        self._declared, self._arguments = declared, arguments
        self._signature = arguments.flat
        self._overloads = overloads
        self.__signature__ = _python_signature(declared)
        self.__doc__ = _docstring(self, inspect.cleandoc(source.entries[name].doc))

    @property
    def signature(self) -> str:
        """As in JAXSPLICE_KERNEL."""
        return str(self._declared)

    def __repr__(self) -> str:
        return f'<jaxsplice kernel {self.__name__} "{self.signature}">'

    def __call__(self, /, *operands: Any, **keywords: Any) -> Any:
        name, signature = self.__name__, self._signature
        self._declared.check_operand_count(name, len(operands))
        self._check_keywords(keywords)
        given = self._arguments.flatten_operands(name, operands)
        types = tuple(_operand_type(name, i, operand) for i, operand in enumerate(given))
        out_dtypes = None if "out_dtypes" in signature.attributes else keywords.get("out_dtypes")
        overload = self._choose(types, None if out_dtypes is None else signature.result_dtypes(name, out_dtypes))
        converted = [_convert(name, i, given[i], types[i], dtype) for i, dtype in enumerate(overload.operands)]
        missing = _call.Missing(signature, converted)
        arrays = missing.add(converted)
        results = missing.remove(_call.bind(self._op(overload, keywords, arrays), *arrays))
        return results[0] if len(results) == 1 else tuple(results)

    def _choose(self, types: tuple[dispatch.OperandType, ...], results: tuple[np.dtype, ...] | None) -> Overload:
        settings = _compat.x64_enabled(), _compat.dtype_promotion()
        try:
            return dispatch.choose(self.__name__, self._overloads, types, results, *settings)
        except TypeError as error:
            if self._arguments.is_plain:
                raise
            labels = ", ".join(self._arguments.operand_labels())
            raise TypeError(f"{error}. The operands are in this order: {labels}") from None

    def _op(self, overload: Overload, keywords: Mapping[str, Any], operands: Sequence[Any]) -> KernelOp:
        """Of the operands, a subclass may need the shapes."""
        name, signature = self.__name__, self._signature
        values = self._arguments.flatten_attributes(name, {**signature.defaults, **keywords})
        encoded, states = [], []
        for key, value, param in zip(signature.attributes, values, overload.attributes, strict=True):
            label = f"the attribute {key} of {name}"
            if param.kind == Kind.STATE:
                states.append(resource_for_call(label, value, param, self._image))
                value = states[-1].key
            encoded.append(attributes.encode(attributes.to_array(label, value, param)))
        changes_state = "it can change its state" if overload.changes_state and self._source.serial is None else None
        make = KernelOp if self._derivatives is None else functools.partial(DifferentiableOp, code=self._derivatives)
        return make(
            name,
            signature,
            signature.keyword_sizes(name, keywords),
            overload.results,
            overload.in_place,
            self._image,
            overload.index,
            tuple(encoded),
            overload.runs_on_gpu,
            why_serial=self._source.why_serial or changes_state,
            states=tuple(states),
        )

    def _check_keywords(self, keywords: Mapping[str, Any]) -> None:
        signature = self._declared
        lacking = (key for key in signature.attributes if key not in keywords and key not in signature.defaults)
        problems = [f"needs the attribute {key}=..." for key in lacking]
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
    parameters += [
        parameter(name, parameter.KEYWORD_ONLY, default=signature.defaults.get(name, parameter.empty))
        for name in names
        if not keyword.iskeyword(name)
    ]
    if "out_dtypes" not in names:
        parameters.append(parameter("out_dtypes", parameter.KEYWORD_ONLY, default=None))
    if any(map(keyword.iskeyword, names)):
        parameters.append(parameter(f"{stem}0_keywords", parameter.VAR_KEYWORD))
    return inspect.Signature(parameters)


def _type_name(param: Param) -> str:
    if param.kind in (Kind.STRING, Kind.STATE):
        return param.meaning.name or "str"
    return " | ".join(repr(name) for name, _ in param.meaning.enumerators) or f"{param.dtype}{'[]' * param.rank}"


def _docstring(kernel: Kernel, doc: str) -> str:
    lines = [f"{kernel.__name__}{kernel.__signature__}", "", *([doc, ""] if doc else [])]
    lines += [
        f'A native kernel with the signature "{kernel.signature}". It broadcasts over leading axes.',
        "",
        "Dtypes:",
    ]
    labels = kernel._arguments.operand_labels()
    for overload in kernel._overloads:
        types = map(_type_name, overload.attributes)
        named = [f"{key}: {text}" for key, text in zip(kernel._signature.attributes, types, strict=True)]
        updated = [f"updates {labels[i]} in place" for i in overload.in_place]
        lines.append("    " + "; ".join([str(overload), *named, *updated]))
    if not kernel._arguments.is_plain:
        lines += ["", f"Its operands are {', '.join(labels)}."]
    if kernel._derivatives is not None:
        operands = ", ".join(labels[i] for i in kernel._derivatives.operands) or "no operand"
        lines += ["", f"It is differentiable in {operands}."]
    return "\n".join(lines)
