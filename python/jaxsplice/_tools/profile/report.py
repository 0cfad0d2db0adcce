"""Defines the report that js.profile returns."""

import linecache
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..._base.files import replacing
from ..._compiler.emit.places import Place
from . import page, table
from .lines import Line, by_line


@dataclass(kw_only=True, eq=False, repr=False)
class Profile:
    """What `profile` has measured. `print` shows a short table, and a notebook shows the page that `save` writes.

    Attributes:
      jit_seconds: the time of one call under `jax.jit`, once it has been compiled.
      fused_seconds: the same, fused.
      sampled_seconds: the same, while the fused function was being sampled.
      first_call: the seconds of the first fused call, by the name of each stage.
      jit_first_call: the seconds of the first call under `jax.jit`.
      difference: the largest absolute difference between an element of the fused results and that of `jax.jit`'s.
      relative_difference: the largest such difference as a share of the largest magnitude in its array.
      lines: the source lines that take the fused time, costliest first. Each has a `file`, a `line`, a `function`, its
        `seconds` in one call, and `remarks` on what was done with it. Time inside an installed library counts for your
        line that called the library.
    """

    name: str
    jit_seconds: float
    fused_seconds: float
    sampled_seconds: float
    first_call: dict[str, float]
    jit_first_call: float
    difference: float
    relative_difference: float
    static_numbers: Mapping[str, Any]
    is_partly_fused: bool
    costs: Mapping[Place, float]  # the seconds of one fused call, by place
    lines: list[Line] = field(init=False)
    sources: dict[str, list[str]] = field(init=False)  # read now, as the user is about to edit them

    __module__ = "jaxsplice"

    def __post_init__(self) -> None:
        self.costs = {place: seconds for place, seconds in self.costs.items() if seconds > 0}
        self.lines = by_line(self.costs)
        files = {frame.file for place in self.costs for frame in place.stack}
        self.sources = {file: list(linecache.getlines(file)) for file in files}

    @property
    def speedup(self) -> float:
        """The time under `jax.jit` over the fused time."""
        return self.jit_seconds / self.fused_seconds

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one HTML page, with a flame graph and the costly parts of your source. It needs no network."""
        if Path(path).expanduser().is_dir():
            raise IsADirectoryError(f"{os.fspath(path)!r} is a folder. Give the name of a file, such as profile.html")
        with replacing(Path(path).expanduser()) as file:
            file.write(page.document(self).encode())

    def __repr__(self) -> str:
        return table.to_text(self)

    def _repr_html_(self) -> str:
        return page.fragment(self)
