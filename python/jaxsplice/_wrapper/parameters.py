"""Passing on the keywords that a user's function asks for."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any


def accepted(fn: Callable[..., Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `keywords` that `fn` has a parameter for. All of them, if that cannot be told."""
    if not keywords:
        return {}
    try:
        parameters = inspect.signature(fn).parameters
    except (TypeError, ValueError):
        return dict(keywords)
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    return {key: value for key, value in keywords.items() if takes_any or key in parameters}


def requires(fn: Callable[..., Any], name: str, after: int) -> bool:
    """Whether `fn` still needs this keyword after so many positional arguments."""
    try:
        signature = inspect.signature(fn)
        given = signature.bind_partial(*[None] * after).arguments
    except (TypeError, ValueError):
        return False
    parameter = signature.parameters.get(name)
    is_keyword = parameter is not None and parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    return is_keyword and name not in given and signature.parameters[name].default is inspect.Parameter.empty
