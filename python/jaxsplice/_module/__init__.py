"""Modules: what every front end builds and the C++ runtime runs. Nothing here imports JAX."""

from .dtypes import DTYPES
from .model import (
    Buffer,
    Call,
    Callback,
    CallbackKind,
    Copy,
    Dim,
    Fill,
    Image,
    Launch,
    Module,
    Overlap,
    Raise,
    Sequence,
    Slice,
    Switch,
    Thunk,
    Try,
    Variable,
    While,
    constant,
    walk,
)
from .reader import read
from .text import to_text
from .writer import write

__all__ = [
    "DTYPES",
    "Buffer",
    "Call",
    "Callback",
    "CallbackKind",
    "Copy",
    "Dim",
    "Fill",
    "Image",
    "Launch",
    "Module",
    "Overlap",
    "Raise",
    "Sequence",
    "Slice",
    "Switch",
    "Thunk",
    "Try",
    "Variable",
    "While",
    "constant",
    "read",
    "to_text",
    "walk",
    "write",
]
