"""Detecting that a backend cannot run, so that the dispatcher can use the next one."""

import importlib
import inspect
import logging
import os
import signal
import textwrap
import traceback
import warnings
from collections.abc import Callable, Hashable
from functools import cache
from types import FrameType
from typing import NamedTuple

import torch

from torch_corrmetrics._engine.kernel_cache import KernelNotCachedError

RUNTIME_MODULES = {
    "cpu": "torch_corrmetrics._engine.runtime.numba_runtime",
    "keops": "torch_corrmetrics._engine.runtime.keops_runtime",
    "triton": "torch_corrmetrics._engine.runtime.triton_runtime",
}


class KernelVariant(NamedTuple):
    """A backend's kernels for one kind of input. After a failure, this process does not try them again."""

    backend: str
    device: torch.device
    key: Hashable  # the operation, and whatever selects its compiled code, such as the feature width


class BackendUnavailableError(RuntimeError):
    """The backend that was named cannot run here."""


class KernelMismatchError(RuntimeError):
    """A kernel's result differs from that of the torch backend."""


class UncheckedIndexError(IndexError):
    """A kernel read an out-of-range index, which `validate_args=False` did not check."""


# Re-raised without fallback: `MemoryError` from `check_fits`, an invalid index, a warning promoted to an error, and
# the cache miss that the dispatcher handles.
NON_RECOVERABLE_ERRORS = (MemoryError, UncheckedIndexError, Warning, KernelNotCachedError)

failed_variants: set[KernelVariant] = set()


def try_backend[T](variant: KernelVariant, run_backend: Callable[[], T]) -> T | None:
    """Return `run_backend()`, or None if it fails or has failed before. The first failure on a device warns."""
    if variant in failed_variants:
        return None
    try:
        return run_backend()
    except Exception as error:  # compilers and drivers raise many types
        reraise_unless_recoverable(error)
        logging.getLogger("torch_corrmetrics").info("%s failed.", variant, exc_info=True)
        if not any(failed.device == variant.device for failed in failed_variants):
            reason = str(error) if isinstance(error, BackendUnavailableError) else summarize_error(error)
            message = f"Using a slower way to the same result, since the {variant.backend!r} backend failed: {reason}"
            warnings.warn(message, stacklevel=2)
        if isinstance(error, torch.OutOfMemoryError):
            # Memory may be free on the next call, so the variant stays enabled. This entry prevents a second warning.
            failed_variants.add(variant._replace(key="out of memory"))
        else:
            failed_variants.add(variant)
        return None


def check_backend_available(backend: str, device: torch.device) -> None:
    """Raise `BackendUnavailableError` if `backend` is not `"auto"` and cannot run on `device`."""
    if backend in RUNTIME_MODULES and (reason := get_unavailable_reason(backend, device)):
        raise BackendUnavailableError(f"backend={backend!r} cannot run here: {reason}.")


@cache
def get_unavailable_reason(backend: str, device: torch.device) -> str | None:
    """Return why a compiled backend cannot run on `device`, or None if it can."""
    if backend == "triton" and device.type != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        return f"it needs CUDA tensors, but the inputs are on {device}"
    try:
        importlib.import_module(RUNTIME_MODULES[backend]).check_runtime(device)
    except Exception as error:
        reraise_unless_recoverable(error)
        return summarize_error(error)
    return None


def reraise_unless_recoverable(error: Exception) -> None:
    """Raise `error` if another backend would not avoid it, or if a signal handler raised it."""
    if isinstance(error, NON_RECOVERABLE_ERRORS):
        raise error
    # A compiler wraps whatever is raised while it runs, so the handler's exception may be an earlier one in the chain.
    catching_frame = error.__traceback__.tb_frame if error.__traceback__ else None
    caller_frames = {frame for frame, _ in traceback.walk_stack(catching_frame.f_back)} if catching_frame else set()
    cause: BaseException | None = error
    # An exception that one of our callers caught was raised before this backend started.
    while cause is not None and cause.__traceback__ is not None and cause.__traceback__.tb_frame not in caller_frames:
        if _is_from_signal_handler(cause):
            raise cause from None
        cause = cause.__cause__ or cause.__context__


def summarize_error(error: BaseException) -> str:
    """Return one line on the root cause. A compiler's own message starts with a listing of the source."""
    while error.__cause__ is not None:
        error = error.__cause__
    message = getattr(error, "error_message", None) or error
    return textwrap.shorten(f"{type(error).__name__}: {message}", width=200)


def _is_from_signal_handler(error: BaseException) -> bool:
    """Return whether the traceback of `error` passes through a signal handler."""
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    handler_code = {getattr(handler, "__code__", None) for handler in handlers}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(frame.f_code in handler_code or _was_passed_its_caller(frame) for frame in frames)


def _was_passed_its_caller(frame: FrameType) -> bool:
    """Python passes a handler the interrupted frame. That identifies one that is wrapped, or no longer installed."""
    parameters = inspect.getargvalues(frame)
    arguments = [parameters.locals.get(name) for name in parameters.args]
    variadic_arguments = parameters.locals.get(parameters.varargs or "")
    if isinstance(variadic_arguments, tuple):
        arguments.extend(variadic_arguments)
    return frame.f_back is not None and any(argument is frame.f_back for argument in arguments)
