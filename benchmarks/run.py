"""Measures jaxsplice against its peers, in one run on this machine. Exits with status 1 if any row misses its target.

python benchmarks/run.py [--json FILE] [group ...]
"""

import argparse
import dataclasses
import importlib
import json
import os
import platform
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
from harness import HEADING, Row, cpu_name

GROUPS = (
    "fuse",
    "libraries",
    "jobs",
    "large_jobs",
    "starts",
    "scripts",
    "native",
    "patterns",
    "classics",
    "profile",
    "numba",
    "calls",
    "callbacks",
    "kernels",
    "derivatives",
    "existing",
    "scaling",
    "programs",
    "standalone",
    "models",
    "pallas",
    "floors",
    "compiler",
    "building",
    "interpreter",
    "variations",
    "memory",
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    choices = f"{', '.join(GROUPS)}, or gpu alone"
    parser.add_argument("groups", nargs="*", default=GROUPS, metavar="group", help=f"{choices}; by default all but gpu")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save each row's name and raw seconds")
    arguments = parser.parse_args()
    if arguments.groups != ["gpu"] and (unknown := set(arguments.groups) - set(GROUPS)):
        parser.error(f"there is no group {', '.join(sorted(unknown))}; choose from {choices}")
    return arguments


def measure(group: str) -> Iterator[Row]:
    """Print each of the group's rows as it is measured, and yield it under a name that can stand alone.

    An indented name, such as "  its first call", recurs in a group, so it is joined to the name that it continues.
    """
    subject = ""
    for row in importlib.import_module(f"bench_{group}").rows():
        print(row, flush=True)
        if row.name.startswith(" "):
            yield dataclasses.replace(row, name=f"{subject}: {row.name.strip()}")
        else:
            subject = row.name
            yield row


def save(path: Path, measured: list[tuple[str, Row]]) -> None:
    records = [{"group": group, "name": row.name, "seconds": row.times} for group, row in measured]
    path.write_text(json.dumps(records, indent=2) + "\n")


def main() -> int:
    arguments = parse_arguments()
    jax.config.update("jax_platforms", "cuda,cpu" if arguments.groups == ["gpu"] else "cpu")
    cores = len(os.sched_getaffinity(0))
    print(f"JAX {jax.__version__}, Python {platform.python_version()}, {cores} cores of {cpu_name()}\n")
    print(HEADING)
    measured: list[tuple[str, Row]] = []
    with tempfile.TemporaryDirectory() as cache:
        os.environ["JAXSPLICE_CACHE_DIR"] = cache
        for group in arguments.groups:
            for row in measure(group):
                measured.append((group, row))
                if arguments.json:  # Saving after every row keeps the times of a run that is cut short.
                    save(arguments.json, measured)
    missed = [(group, row) for group, row in measured if not row.met]
    if missed:
        print(f"\n{len(missed)} of {len(measured)} rows missed their target:")
        for group, row in missed:
            print(f"  {group}: {row.name} (target: {row.target})")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
