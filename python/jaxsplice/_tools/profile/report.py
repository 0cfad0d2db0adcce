"""Defines the report that js.profile returns."""

import abc
import linecache
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..._base.files import replacing
from ..._compiler.emit.places import Place
from ..._compiler.ir.remarks import Kind
from ..words import duration, printable
from . import page, table
from .lines import Line, by_line


@dataclass(kw_only=True, eq=False, repr=False)
class Costs(abc.ABC):
    """Some time, divided among places in the source. The table and the page show this."""

    name: str
    fused_seconds: float
    costs: Mapping[Place, float]  # those seconds, by place
    lines: list[Line] = field(init=False)
    summary: list[str] = field(init=False)
    sources: dict[str, list[str]] = field(init=False)  # read now, as the user is about to edit them

    def __post_init__(self) -> None:
        self.costs = {place: seconds for place, seconds in self.costs.items() if seconds > 0}
        self.lines = by_line(self.costs)
        files = {frame.file for place in self.costs for frame in place.stack}
        self.sources = {file: list(linecache.getlines(file)) for file in files}
        self.summary = list(self._summarise())

    @abc.abstractmethod
    def _summarise(self) -> Iterator[str]:
        """Yield the sentences that lead the report."""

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


@dataclass(kw_only=True, eq=False, repr=False)
class Profile(Costs):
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

    jit_seconds: float
    sampled_seconds: float
    first_call: dict[str, float]
    jit_first_call: float
    difference: float
    relative_difference: float
    static_numbers: Mapping[str, Any]
    is_partly_fused: bool

    __module__ = "jaxsplice"

    @property
    def speedup(self) -> float:
        """The time under `jax.jit` over the fused time."""
        return self.jit_seconds / self.fused_seconds

    def _summarise(self) -> Iterator[str]:
        speedup = self.speedup
        ratio = max(speedup, 1 / speedup)
        verdict = (
            f"{ratio:.{int(ratio < 10)}f} times as {'fast' if speedup > 1 else 'slow'}" if ratio >= 1.05 else "as fast"
        )
        yield printable(
            f"{self.name} takes {duration(self.fused_seconds)} fused, and {duration(self.jit_seconds)} under "
            f"jax.jit: fused, it is {verdict}."
        )
        stages = ", ".join(f"{name} {duration(seconds)}" for name, seconds in self.first_call.items())
        was_cached = "optimising" in self.first_call and "compiling C++" not in self.first_call
        note = " The C++ was in the cache." if was_cached else ""
        plain, fused = duration(self.jit_first_call), duration(sum(self.first_call.values()))
        yield f"The first call takes {plain} under jax.jit, and {fused} fused: {stages}.{note}"
        if self.difference:
            relative = f"{self.relative_difference:.2g}"
            yield f"The results differ by at most {self.difference:.2g}. The largest relative difference is {relative}."
        else:
            yield "The results are equal."
        if self.static_numbers:
            named = ", ".join(f"{name}={number!r}" for name, number in self.static_numbers.items())
            yield printable(f"These arguments were taken as static: {named}.")
        yield f"The fused time goes to: {table.kinds(self)}."
        if self.is_partly_fused and Kind.XLA in table.large_kinds(self):
            yield "Only part of the function is inside js.fuse, and XLA has the rest. To fuse all, profile js.fuse(f)."
