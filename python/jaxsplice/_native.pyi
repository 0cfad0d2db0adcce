"""The C++ extension. It is private: its interface may change in any release."""

from collections.abc import Callable
from typing import Any

FFI_VERSION: tuple[int, int]
"""The version of XLA's FFI headers that the extension was built with."""
HANDLERS: dict[str, tuple[Any, Any]]
"""For "cpu", "cuda" and "cuda graph": the handlers, and the type of their state."""

def cpu_features() -> list[str]: ...
def load_image(digest: bytes, data: bytes, path: bytes, copy: bytes, /) -> list[Any]:
    """Maps a library, as images.h says.

    Returns each kernel's name, signature, doc and overloads: flags, and each (kind, dtype, rank, meaning).
    """

class StateObject:
    """A reference to a C++ object. While any lives, modules can refer to the object by its key."""

def make_state(digest: bytes, name: str, values: list[Any], key: str, serial: bool, /) -> StateObject:
    """Calls a maker, with a NumPy array or a StateObject for each attribute. A failure raises RuntimeError."""

class NativeKernel:
    """A kernel whose overloads are code of this process. Each parameter is (kind, dtype, rank)."""

    def __init__(self, name: str, signature: str, owner: object, /) -> None: ...
    def add_ufunc_loop(
        self, ufunc: object, index: int, params: list[tuple[int, int, int]], trusted: bool, /
    ) -> None: ...
    def add_function(
        self, address: int, params: list[tuple[int, int, int]], passed: list[tuple[int, int, int]], returns: bool, /
    ) -> None:
        """`passed` has a CCall::Argument for each of the function's parameters."""

    def publish(self, digest: bytes, /) -> None:
        """While this lives, modules can refer to it as the image with this digest."""

def ufunc_loop_address(ufunc: object, index: int, /) -> int: ...
def fail_running_function(message: str, /) -> bool:
    """Fails the call whose C function this thread is in. False if it is in none."""

def is_in_library(address: int, /) -> bool: ...
def compute_capabilities() -> list[int]: ...
def load_ptx(digest: bytes, code: bytes, /) -> None: ...
def to_dlpack(address: int, shape: tuple[int, ...], code: int, bits: int, device: int, /) -> object: ...
def synchronize_stream(stream: int, /) -> None: ...
def wait_for_backlogs() -> None:
    """Waits for the callbacks that GPUs did not wait for."""

def drain_backlogs() -> str:
    """The same, and returns the message of any that failed."""

class LiveFunction:
    """While this lives, modules can refer to a host function by `key`."""

    @property
    def key(self) -> str: ...

def live_callback(key: str, adapter: object, /) -> LiveFunction: ...
def set_resolver(kind: int, resolver: Callable[[bytes, bytes], object], /) -> None: ...
def set_callback_options(options: list[tuple[Any, Any, Any]], /) -> None: ...
def set_main_thread(ident: int, /) -> None: ...
def close_interpreter() -> None: ...
def close_channels() -> None:
    """All of them, even one that only a waiting computation still holds."""

class Sampler:
    """Looks at the threads that run generated code about once in each `period` of seconds. See cpp/host/sampler.h."""

    def __init__(self, period: float, /) -> None: ...
    def stop(self) -> list[tuple[float, list[tuple[int, int]]]]:
        """Return each tick's seconds and samples. A sample has a thread's address, and the place in its mark or 0."""

def image_address(digest: bytes, /) -> int:
    """Return where a loaded image starts in memory."""

CLOSED: int
TIMED_OUT: int

class Channel:
    """`put` returns 0, CLOSED or TIMED_OUT.

    `get` returns one of the last two, or a structure and arrays, or for the structure "array", the array.
    """

    def __init__(self, name: str, capacity: int, /) -> None: ...
    def put(self, structure: str, arrays: list[Any], dtypes: list[int], timeout: float | None, /) -> int: ...
    def get(self, dtypes: dict[int, Any], timeout: float | None, /) -> Any: ...
    def close(self) -> None: ...
    def closed(self) -> bool: ...
    def size(self) -> int: ...
    def sender(self, key: str, structure: str, timeout: float | None, /) -> LiveFunction: ...
    def receiver(self, key: str, structure: str, timeout: float | None, /) -> LiveFunction: ...
