"""Reads the text of a signature."""

import ast
import re
from collections.abc import Iterator
from typing import Any

from .formula import parse_formula
from .signature import Core, Dimension, Signature, names_in

_EXAMPLE = 'Write it like "(m,n),(n)->(m); scale", with "()" for a scalar'
_WORDS = {"true": True, "false": False, "inf": float("inf"), "nan": float("nan")}


def parse_signature(text: str) -> Signature:
    try:
        return _parse(text)
    except ValueError as error:
        raise ValueError(f"cannot read the signature {text!r}: {error}. {_EXAMPLE}") from None


def _parse(text: str) -> Signature:
    shapes, _, listed = text.partition(";")
    if shapes.count("->") != 1:
        raise ValueError('it needs exactly one "->"')
    operands, results = map(_cores, shapes.split("->"))
    if not results:
        raise ValueError("it has no result")
    optional = frozenset(re.findall(r"(\w+)\?", shapes))
    if unmarked := optional.intersection(re.findall(r"(\w+)\b(?!\?)", shapes)):
        raise ValueError(f"{min(unmarked)} is optional, so it needs its ? everywhere, and cannot be in a formula")
    if unfixed := optional.difference(names_in(operands)):
        raise ValueError(f"{min(unfixed)} is optional, but no operand has it")

    attributes: list[str] = []
    defaults: dict[str, Any] = {}
    for item in _items(listed):
        name, has_default, default = (part.strip() for part in item.partition("="))
        if not name.isidentifier():
            raise ValueError(f"the attribute {name!r} is not a name")
        if name in (*attributes, *names_in(operands), *names_in(results)):
            raise ValueError(f"the name {name!r} is used twice; an attribute needs a name that nothing else has")
        attributes.append(name)
        if has_default:
            defaults[name] = _default(name, default)
    return Signature(operands, results, tuple(attributes), optional, defaults)


def _items(text: str) -> Iterator[str]:
    """Splits at the commas outside brackets and quotes, as count_attributes does in kernel.h."""
    depth = start = 0
    for token in re.finditer(r"""'[^']*'|"[^"]*"|[][(){},]""", text):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if token[0] == "," and depth == 0:
            yield text[start : token.start()].strip()
            start = token.end()
    if text.strip():
        yield text[start:].strip()


def _cores(side: str) -> tuple[Core, ...]:
    groups = list(_items(side))
    if not all(group.startswith("(") and group.endswith(")") for group in groups):
        raise ValueError(f"{side.strip()!r} is not a list of shapes in parentheses")
    insides = (re.sub(r"(?<=\S)\s*,\s*$", "", group[1:-1]) for group in groups)
    return tuple(tuple(map(_dimension, _items(inside))) for inside in insides)


def _dimension(word: str) -> Dimension:
    if re.fullmatch(r"[0-9]{1,18}", word):
        return int(word)
    if word.removesuffix("?").isidentifier():
        return word.removesuffix("?")
    if formula := parse_formula(word):
        return formula
    raise ValueError(f"{word!r} is neither a name nor a size, nor a formula of those with + - * / min and max")


class _BareWords(ast.NodeTransformer):
    """A word without quotes is a string, as for an enum, so that C++ need not escape any."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(_WORDS.get(node.id, node.id))


def _default(name: str, text: str) -> Any:
    if text.isidentifier() and text not in ("True", "False"):
        return _WORDS.get(text, text)
    try:
        return ast.literal_eval(_BareWords().visit(ast.parse(text, mode="eval")))
    except (SyntaxError, ValueError, TypeError, RecursionError):
        raise ValueError(
            f"the default of {name}, {text!r}, is not a number, a word, a string, a list or a dict"
        ) from None
