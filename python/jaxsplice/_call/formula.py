"""A dimension that follows from others, such as n+m-1."""

import ast
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.FloorDiv: operator.floordiv,
}
_FUNCTIONS = {"min": jax.core.min_dim, "max": jax.core.max_dim}
_MAX_LENGTH = 200


@dataclass(frozen=True)
class Formula:
    text: str

    def __str__(self) -> str:
        return self.text

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(_names(self._tree))

    @cached_property
    def _tree(self) -> ast.expr:
        return ast.parse(self.text, mode="eval").body

    def size(self, sizes: Mapping[str, Any]) -> Any:
        """Sizes may be symbolic."""
        return _evaluate(self._tree, sizes)


def parse_formula(text: str) -> Formula | None:
    if len(text) > _MAX_LENGTH or not text.isascii():
        return None
    try:
        tree = ast.parse(text, mode="eval").body
        _names(tree)
    except (SyntaxError, ValueError):
        return None
    # A bare -1 or (n) is more likely a slip than a formula.
    return Formula(ast.unparse(tree).replace(" ", "")) if isinstance(tree, ast.BinOp | ast.Call) else None


def _names(node: ast.expr) -> list[str]:
    """Raises ValueError for anything that `_evaluate` does not know."""
    match node:
        case ast.Name(name):
            return [name]
        case ast.Constant(value) if type(value) is int:
            return []
        case ast.BinOp(left, operation, right) if type(operation) in _OPERATORS:
            return [*_names(left), *_names(right)]
        case ast.Call(ast.Name(function), [left, right], []) if function in _FUNCTIONS:
            return [*_names(left), *_names(right)]
    raise ValueError(ast.unparse(node))


def _evaluate(node: ast.expr, sizes: Mapping[str, Any]) -> Any:
    match node:
        case ast.Name(name):
            return sizes[name]
        case ast.BinOp(left, operation, right):
            return _OPERATORS[type(operation)](_evaluate(left, sizes), _evaluate(right, sizes))
        case ast.Call(ast.Name(function), [left, right]):
            return _FUNCTIONS[function](_evaluate(left, sizes), _evaluate(right, sizes))
    return ast.literal_eval(node)
