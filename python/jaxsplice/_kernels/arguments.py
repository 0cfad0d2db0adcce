"""Arguments that a kernel gets as scalars: structs, keys and enums."""

import dataclasses
import enum
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from .._call import Signature
from .._call.signature import format_core
from .overload import Form, Kind, Meaning, Param

Argument = tuple[Param, ...]  # one of the signature's


class Arguments:
    """How the arguments of a declared signature become a function's parameters, which `flat` describes."""

    def __init__(self, declared: Signature, params: Sequence[Param]) -> None:
        """Raises ValueError if a struct or a key stands where it cannot."""
        starts = [i for i, param in enumerate(params) if param.meaning.place == 0]
        groups = [tuple(params[start:end]) for start, end in itertools.pairwise([*starts, len(params)])]
        self.operands = groups[: len(declared.operands)]
        self.attributes = dict(zip(declared.attributes[::-1], groups[::-1], strict=False))
        self.flat = declared
        if len(groups) < len(declared.operands) + len(declared.attributes):
            return  # matching the function says so
        for i, (group, core) in enumerate(zip(self.operands, declared.operands, strict=True)):
            if core and group[0].meaning.form in (Form.FIELD, Form.KEY):
                raise ValueError(f"operand {i} is a struct or a key, so its shape is () and not {format_core(core)}")
        for key, group in self.attributes.items():
            if group[0].meaning.form == Form.KEY:
                raise ValueError(f"the attribute {key} is a js::Key, which can only be an operand")
        self.flat = dataclasses.replace(
            declared,
            operands=tuple(core for group, core in zip(self.operands, declared.operands, strict=True) for _ in group),
            attributes=tuple(label for key in declared.attributes for label in _labels(key, self.attributes[key])),
        )
        self._declared = declared
        self.is_plain = all(param.meaning == Meaning() for group in self.operands for param in group)

    def flatten_operands(self, name: str, operands: Sequence[Any]) -> Sequence[Any]:
        if self.is_plain:
            return operands
        pairs = enumerate(zip(operands, self.operands, strict=True))
        return [part for i, (value, group) in pairs for part in _parts(f"operand {i} of {name}", value, group)]

    def flatten_attributes(self, name: str, keywords: Mapping[str, Any]) -> list[Any]:
        return [
            part
            for key in self._declared.attributes
            for part in _parts(f"the attribute {key} of {name}", keywords[key], self.attributes[key])
        ]

    def operand_labels(self) -> list[str]:
        return [label for i, group in enumerate(self.operands) for label in _labels(f"x{i}", group)]


def _labels(name: str, group: Argument) -> list[str]:
    return [f"{name}.{p.meaning.name}" if p.meaning.form in (Form.FIELD, Form.KEY) else name for p in group]


def _parts(label: str, value: Any, group: Argument) -> list[Any]:
    match group[0].meaning.form:
        case Form.KEY:
            return _words(label, value)
        case Form.FIELD:
            fields = _fields(label, value, [param.meaning.name for param in group])
            return [_enumerated(f"{p.meaning.name} in {label}", fields[p.meaning.name], p) for p in group]
    return [_enumerated(label, value, group[0])]


def _words(label: str, key: Any) -> list[Any]:
    dtype = getattr(key, "dtype", None)
    if dtype is None or not jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        raise TypeError(
            f"{label} must be a key from jax.random.key, but got {dtype or type(key).__name__}. For one from "
            "jax.random.PRNGKey, use jax.random.wrap_key_data"
        )
    if jax.random.key_impl(key) != "threefry2x32":
        raise TypeError(f"{label} must be a Threefry key, but is {dtype}. Make it with impl='threefry2x32'")
    return list(jnp.unstack(jax.random.key_data(key), axis=-1))


def _fields(label: str, value: Any, names: Sequence[str]) -> Mapping[str, Any]:
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        value = dict(zip(value._fields, value, strict=True))
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if not isinstance(value, Mapping):
        raise TypeError(
            f"{label} must be a dict or a named tuple of {', '.join(names)}, but got {type(value).__name__}"
        )
    problems = [f"lacks {name}" for name in names if name not in value]
    problems += [f"has {name!r}" for name in value if name not in names]
    if problems:
        raise TypeError(f"{label} {' and '.join(problems)}; the struct's fields are {', '.join(names)}")
    return value


def _enumerated(label: str, value: Any, param: Param) -> Any:
    """The number of an enumerator. An array stays as it is."""
    known = dict(param.meaning.enumerators)
    if not known or param.kind != Kind.IN or not isinstance(value, str | int | enum.Enum):
        return value
    if isinstance(value, enum.Enum):
        # As an argument of a jitted function, an IntEnum would be only its number.
        if isinstance(value, int) and known.get(value.name, value) != value:
            raise ValueError(f"{label} is {value!r}, but in C++ that is {known[value.name]}. Number the two alike")
        value = value.name
    if value not in known and value not in known.values():
        raise ValueError(f"{label} must be one of {', '.join(map(repr, known))}, but got {value!r}")
    return known.get(value, value)  # type: ignore[arg-type]
