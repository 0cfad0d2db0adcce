"""Code that XLA did not compile, inside jitted JAX programs."""

from ._tools.run import launch  # noqa: F401 (under `python -m jaxsplice run`, it starts the script at once)

# isort: split
from ._base import extension  # noqa: F401 (it finds or builds _native, which all the rest needs)

# isort: split
from ._base import versions  # noqa: F401 (it warns before an untested JAX can break an import)

# isort: split
from . import aot, cpp, export, pallas, testing, thunks
from ._base.errors import (
    ChannelClosedError,
    ChannelTimeoutError,
    CompileError,
    DerivativeError,
    Error,
    FallbackWarning,
    LoadError,
    UnsupportedError,
)
from ._callbacks.adapter import last_error
from ._callbacks.api import buffer_callback, io_callback, pure_callback
from ._callbacks.channel import Channel
from ._callbacks.debug import debug_callback, debug_print
from ._callbacks.environment import host_device
from ._callbacks.host_op import host_op
from ._callbacks.loans import Buffer, ExecutionContext
from ._callbacks.references import register_callback
from ._callbacks.streaming import recv, send
from ._derivatives import linear, with_derivatives
from ._existing import native_op
from ._fuse import fuse
from ._switch import enable
from ._tools.describe import describe
from ._tools.profile import Profile, profile

__version__ = "0.1.0"

__all__ = [
    "Buffer",
    "Channel",
    "ChannelClosedError",
    "ChannelTimeoutError",
    "CompileError",
    "DerivativeError",
    "Error",
    "ExecutionContext",
    "FallbackWarning",
    "LoadError",
    "Profile",
    "UnsupportedError",
    "aot",
    "buffer_callback",
    "cpp",
    "debug_callback",
    "debug_print",
    "describe",
    "enable",
    "export",
    "fuse",
    "host_device",
    "host_op",
    "io_callback",
    "last_error",
    "linear",
    "native_op",
    "pallas",
    "profile",
    "pure_callback",
    "recv",
    "register_callback",
    "send",
    "testing",
    "thunks",
    "with_derivatives",
]
