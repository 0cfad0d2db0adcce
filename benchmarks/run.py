"""Measures jaxsplice against its peers, in one run on this machine.

python benchmarks/run.py [group ...]
"""

import importlib
import os
import platform
import sys
import tempfile

import jax
from harness import cpu_name

GROUPS = (
    "fuse",
    "libraries",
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


def main() -> None:
    groups = sys.argv[1:] or GROUPS
    if unknown := set(groups) - set(GROUPS) - ({"gpu"} if groups == ["gpu"] else set()):
        sys.exit(f"there is no group {', '.join(unknown)}; choose from {', '.join(GROUPS)}, or gpu alone")
    jax.config.update("jax_platforms", "cuda,cpu" if groups == ["gpu"] else "cpu")
    cores = len(os.sched_getaffinity(0))
    print(f"JAX {jax.__version__}, Python {platform.python_version()}, {cores} cores of {cpu_name()}\n")
    print(f"{'':44}{'jaxsplice':>11}{'peer':>11}  {'result':16}{'target':12}")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["JAXSPLICE_CACHE_DIR"] = cache
        for group in groups:
            for row in importlib.import_module(f"bench_{group}").rows():
                print(row, flush=True)


if __name__ == "__main__":
    main()
