"""Runs tools so that an interrupt stops them at once, even if only Python got it, as from a notebook."""

import contextlib
import contextvars
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_GRACE_SECONDS = 1  # for a tool to remove its temporary files


class _Job:
    """The processes of one build."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: set[subprocess.Popen[bytes]] = set()
        self._is_stopped = False

    def run(self, command: Sequence[str | Path], **options: Any) -> subprocess.CompletedProcess[bytes]:
        pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with self._lock:
            if self._is_stopped:
                raise InterruptedError("the build was stopped")
            # A group of its own holds the processes that a compiler's driver starts.
            process = subprocess.Popen(command, process_group=0, **pipes, **options)
            self._running.add(process)
        with process:
            try:
                stdout, stderr = process.communicate()
            except BaseException:
                _stop(process)
                raise
            finally:
                with self._lock:
                    self._running.discard(process)
        return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            running = list(self._running)
        for process in running:
            _stop(process)


def _stop(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
        os.killpg(process.pid, signal.SIGKILL)


_job: contextvars.ContextVar[_Job] = contextvars.ContextVar("job")


def run(command: Sequence[str | Path], **options: Any) -> subprocess.CompletedProcess[bytes]:
    """Captures its output. The options are those of subprocess.Popen."""
    return _job.get(_Job()).run(command, **options)


def run_regardless(command: Sequence[str | Path]) -> None:
    """For cleaning up, even after the build has been stopped."""
    _Job().run(command)


class Pool:
    """Threads for the parts of a build."""

    def __init__(self, executor: ThreadPoolExecutor, job: _Job) -> None:
        self._executor, self._job = executor, job

    def submit(self, function: Callable[..., _Result], *args: Any) -> Future[_Result]:
        context = contextvars.copy_context()
        context.run(_job.set, self._job)
        return self._executor.submit(context.run, function, *args)


@contextlib.contextmanager
def pool() -> Iterator[Pool]:
    """Leaving it by an exception stops the tools that its threads are running."""
    job = _job.get(own := _Job())  # within another pool, it is that one's to stop them
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as executor:
        try:
            yield Pool(executor, job)
        except BaseException:
            own.stop()
            raise
