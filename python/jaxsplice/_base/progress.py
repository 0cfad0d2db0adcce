"""Tells someone at a terminal that a long build is still going."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

QUIET_SECONDS = 3.0
_CLEAR_LINE = "\r\x1b[K"


@contextlib.contextmanager
def shown(describe: Callable[[], str]) -> Iterator[None]:
    """Once the block has taken a few seconds, keeps one line up to date. It erases the line at the end."""
    terminal, started, done = sys.stderr, time.monotonic(), threading.Event()
    if terminal is None or not terminal.isatty():
        yield
        return

    def report() -> None:
        if done.wait(QUIET_SECONDS):
            return
        while not done.is_set():
            seconds = time.monotonic() - started
            print(f"{_CLEAR_LINE}jaxsplice: {describe()}, {seconds:.0f} s", end="", file=terminal, flush=True)
            done.wait(1)
        print(_CLEAR_LINE, end="", file=terminal, flush=True)

    reporter = threading.Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield
    finally:
        done.set()
        reporter.join()
