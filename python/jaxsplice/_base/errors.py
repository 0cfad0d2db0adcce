"""The exceptions and the warning that jaxsplice defines."""


class Error(Exception):
    """The base of every error that is jaxsplice's own."""

    __module__ = "jaxsplice"


class CompileError(Error):
    """Source code could not be built. The message holds the compiler's output and its command."""

    __module__ = "jaxsplice"


class LoadError(Error):
    """A library of kernels or a module is missing, damaged or not meant for this machine."""

    __module__ = "jaxsplice"


class UnsupportedError(Error, NotImplementedError):
    """An operation was asked for something that it cannot do, such as running on another platform."""

    __module__ = "jaxsplice"


class DerivativeError(Error, ValueError):
    """An operation was differentiated in a way for which it has no rule."""

    __module__ = "jaxsplice"


class FallbackWarning(UserWarning):
    """Part of a function is left to XLA, because jaxsplice cannot compile it. The result is the same."""

    __module__ = "jaxsplice"


class ChannelClosedError(Error):
    """A channel was closed, and for `get`, is also empty."""

    __module__ = "jaxsplice"


class ChannelTimeoutError(Error, TimeoutError):
    """A channel stayed full or empty for the whole timeout."""

    __module__ = "jaxsplice"
