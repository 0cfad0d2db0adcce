"""Profiles a whole process, for `python -m jaxsplice run --profile`."""

import atexit
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

# An import at exit would make Python forget that Ctrl-C had ended the script, and change its exit status.
import elftools.elf.elffile  # noqa: F401

from ... import _module, _native
from ..._base import observing
from ..._compat import Frame
from ..._compiler.emit.places import Place
from ..._compiler.ir.remarks import Kind, Remark
from ..._partition.dividing import Partition
from ..words import counted, duration, printable
from . import sampling, table
from .addresses import AddressMap
from .report import Costs

_PERIOD_SECONDS = 5e-3  # The samples of an hour then take about 100 MB at the end.


@dataclass(kw_only=True, eq=False, repr=False)
class _Run(Costs):
    fused_names: list[str]

    def _summarise(self) -> Iterator[str]:
        yield printable(f"{self.name} took {duration(self.fused_seconds)} under jaxsplice.")
        names = f": {', '.join(dict.fromkeys(self.fused_names))}" if self.fused_names else ""
        yield printable(f"It fused {counted(len(self.fused_names), 'function')}{names}.")
        yield f"The time went to: {table.kinds(self)}."


def record(path: str, started: float) -> None:
    """Sample from now on, and write the page when the process exits. `started` is its start, by `perf_counter`."""
    observer = observing.everywhere = observing.Observer(places={})
    sampler, process = _native.Sampler(_PERIOD_SECONDS), os.getpid()

    def finish() -> None:
        if os.getpid() != process:  # a fork has inherited this
            return
        seconds, ticks = time.perf_counter() - started, sampler.stop()
        name = os.path.basename(sys.argv[0])
        costs = sampling.seconds_by_place(ticks, AddressMap(observer.found(_module.Image), observer.places or {}))
        costs = {place._replace(stack=place.stack or (Frame("", 0, name),)): x for place, x in costs.items()}
        building = (Frame("<building>", 0, "building"),)
        costs |= {Place(building, Remark(Kind.BUILDING, stage)): x for stage, x in observer.seconds.items()}
        rest = Place((Frame("<rest>", 0, "the rest"),), Remark(Kind.REST, "Python, tracing, and what was left to XLA"))
        costs[rest] = seconds - sum(costs.values())
        fused = [partition.name for partition in observer.found(Partition) if partition.pieces.count]
        _Run(name=name, fused_seconds=seconds, costs=costs, fused_names=fused).save(path)
        print(f"jaxsplice: wrote the profile to {path}", file=sys.stderr)

    atexit.register(finish)
