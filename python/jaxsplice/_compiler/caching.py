"""Keeps generated C++ on disk by the program that it was generated from, so that a second process skips the passes.

The key is the lowered program, and not the jaxpr. By then, everything that JAX's flags, other libraries' primitives and
captured constants can change has been spelled out, so nothing has to list those. Callbacks and kernels are no part of
the C++: an entry has only their positions, and gets this process's own.
"""

import hashlib
import pickle
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from .. import _toolchain
from . import tuning
from .emit.source import Source
from .ir import Program
from .ir.fingerprint import callees_of, fingerprint
from .target import Cpu


def _own_code() -> bytes:
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.digest()


# The files are read now, since an upgrade may replace them while this process still runs the old code.
_VERSIONS = _own_code(), sys.version, jax.__version__, np.__version__


def remembered(program: Program, target: Cpu, generate: Callable[[], Source]) -> Source:
    """Return what `generate` makes of the program for the target, without calling it if an earlier process has."""
    callees = callees_of(program)

    def generate_entry() -> bytes:
        source = generate()
        return pickle.dumps(replace(source, callees=tuple(map(callees.index, source.callees))))

    figures = [(name, value) for name, value in vars(tuning).items() if name.isupper()]
    stored = pickle.loads(_toolchain.remembered((fingerprint(program), target, figures, _VERSIONS), generate_entry))
    assert isinstance(stored, Source)
    return replace(stored, callees=tuple(callees[k] for k in stored.callees))
