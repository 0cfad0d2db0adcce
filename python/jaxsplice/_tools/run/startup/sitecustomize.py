"""Python imports this at the start of each process under `python -m jaxsplice run`. See ../launch.py.

It imports nothing of JAX's or ours until the process has imported JAX itself.
"""

import atexit
import contextlib
import importlib.machinery
import importlib.util
import json
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

_STARTED = time.perf_counter()


@contextlib.contextmanager
def _standard_library_first() -> Iterator[None]:
    """Keep our imports apart from the script's files that have a standard module's name, such as statistics.py."""
    standard = os.path.dirname(os.__file__)

    def is_the_scripts(name: str) -> bool:
        top = name.partition(".")[0]
        spec = importlib.machinery.PathFinder.find_spec(top) if top in sys.stdlib_module_names else None
        return bool(spec and spec.origin and spec.origin.endswith(".py") and not spec.origin.startswith(standard))

    imported = sys.modules.keys() & sys.stdlib_module_names
    hidden = {name: sys.modules.pop(name) for name in filter(is_the_scripts, imported)}
    before = set(sys.modules)
    sys.path.insert(0, standard)
    try:
        yield
    finally:
        sys.path.remove(standard)
        for name in filter(is_the_scripts, sys.modules.keys() - before):
            del sys.modules[name]
        sys.modules.update(hidden)


class _Watcher:
    """A finder that finds nothing itself, but turns the switch on when JAX has been imported."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._is_profiled = settings["profile"] and settings["process"] == os.getpid()
        if self._is_profiled:
            atexit.register(self._explain_missing_profile)

    def _explain_missing_profile(self) -> None:
        if self in sys.meta_path and self._settings["process"] == os.getpid():
            print("jaxsplice: wrote no profile, because the script's own process never imported JAX", file=sys.stderr)

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in ("jax", "jaxsplice"):
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_turn_on(module: Any) -> None:
                execute(module)
                self._turn_on()

            spec.loader.exec_module = execute_and_turn_on
        return spec

    @_standard_library_first()
    def _turn_on(self) -> None:
        import jaxsplice

        # If jaxsplice is what imports JAX, it is not ready yet, and the end of its own import comes here again.
        if not hasattr(jaxsplice, "enable") or self not in sys.meta_path:
            return
        sys.meta_path.remove(self)
        jaxsplice.enable()
        if self._settings["is_verbose"]:
            from jaxsplice._base import log

            log.show()
        if self._is_profiled:
            from jaxsplice._tools.profile import whole_run

            whole_run.record(self._settings["profile"], _STARTED)


def _start() -> None:
    settings = json.loads(os.environ.get("JAXSPLICE_RUN", "{}"))
    if settings.get("prefix") == sys.prefix:  # A Python of another environment may not have jaxsplice.
        sys.meta_path.insert(0, _Watcher(settings))
    # This file hides any other of its name, such as Debian's, so that one is run from here.
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    if (hidden := importlib.machinery.PathFinder.find_spec(__name__)) and hidden.loader:
        sys.modules[__name__] = importlib.util.module_from_spec(hidden)
        hidden.loader.exec_module(sys.modules[__name__])


_start()
