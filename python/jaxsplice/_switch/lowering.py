"""Lowers a whole program as a fused one if that pays, and otherwise, or if that fails, just as JAX would."""

import contextvars
import threading
import warnings
from collections.abc import Collection
from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import mlir

from .. import _compat, _toolchain
from .._base import observing
from .._base.errors import CompileError, FallbackWarning
from .._base.log import logger
from .._call.registration import PLATFORMS
from .._compiler.target import host
from .._partition.dividing import Partition
from . import payoff

_is_fusing = contextvars.ContextVar("is_fusing", default=False)  # Our compiler may have JAX lower programs of its own.
_has_failed = threading.Event()

# Its parameters are the program's `call_jaxpr` and its `name`. It is made during lowering, so it needs no other rule.
_whole_p = Primitive("jaxsplice_whole")
_whole_p.multiple_results = True


def lower(request: _compat.Request, platforms: Collection[str]) -> Any:
    observer = observing.current()
    is_watched_as_plain = observer is not None and observer.leaves_all_to_xla
    is_for_us = len(request.platforms) == 1 and request.platforms[0] in platforms and request.is_to_run
    if not is_for_us or is_watched_as_plain or _is_fusing.get():
        return request.lower(request.jaxpr)
    if payoff.is_eager_operation(request.jaxpr):
        logger.debug("left %s to XLA: it is one of JAX's own operations", request.name)
        return request.lower(request.jaxpr)
    if reason := _why_left(request):
        if not _compat.has_primitive(request.jaxpr, "jaxsplice_fuse"):  # which tells the logger itself
            logger.info("left %s to XLA: %s", request.name, reason)
        return request.lower(request.jaxpr)
    token = _is_fusing.set(True)
    try:
        return request.lower(_compat.as_one_call(request.jaxpr, _whole_p, name=request.name))
    except Exception as error:
        failure = error
    finally:
        _is_fusing.reset(token)
    lowered = request.lower(request.jaxpr)  # If the fault is the program's, this raises JAX's own error.
    _report_failure(request.name, failure)
    return lowered


def _why_left(request: _compat.Request) -> str | None:
    if request.has_memory_kinds:
        return "it places arrays in other kinds of memory"
    if not all(_compat.is_static_shape(getattr(aval, "shape", ())) for aval in request.jaxpr.in_avals):
        return "it has a symbolic shape"
    if _has_failed.is_set() and not _toolchain.has_compiler():
        return "there is no C++ compiler"
    return payoff.why_not_worth_it(request.jaxpr)


def _report_failure(name: str, error: Exception) -> None:
    cause = str(error).partition("\n")[0] if isinstance(error, CompileError) else f"{type(error).__name__}: {error}"
    logger.info("left %s to XLA: building it failed: %s", name, cause)
    logger.debug("the failure in full:", exc_info=error)
    if not _has_failed.is_set():
        _has_failed.set()
        warnings.warn(
            f"jaxsplice could not build {name}, and leaves it to XLA: {cause.rstrip('.:')}. The results are right, but "
            "may come more slowly. The logger 'jaxsplice' has any further failures, and at DEBUG their details",
            FallbackWarning,
            stacklevel=1,
        )


def _lower_whole(ctx: _compat.LoweringContext, *operands: Any, call_jaxpr: Any, name: str) -> Any:
    target, devices = host(_compat.platform_of(ctx)), _compat.automatic_devices(ctx)
    # A spread piece may give its results another sharding than XLA would, which the program could see.
    partition = Partition(name, call_jaxpr, target, devices, for_speed=True, may_spread=False)
    observing.report(partition)
    results = mlir.lower_fun(lambda *values: _compat.evaluate(partition.jaxpr, values))(ctx, *operands)
    partition.log()
    return results


_compat.register_lowering(_whole_p, _lower_whole, dict.fromkeys(PLATFORMS, _lower_whole))
