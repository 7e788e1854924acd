"""The decorators that compile the CPU kernels with numba."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import torch

from torch_corrmetrics._engine.runtime.numba_cache import KernelCache


def kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` on its first call, and cache it on disk. It releases the GIL, and keeps IEEE rounding."""
    options: dict[str, Any] = {"nogil": True, "no_cfunc_wrapper": True}
    compiled: Any = numba.njit(error_model="numpy", **options)(function)
    with suppress(OSError):  # without readable source files there is no digest, so each process compiles
        compiled._cache = KernelCache(function)
    return compiled


def subroutine(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call and that allocates no array. It skips reference counting."""
    options: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return numba.njit(error_model="numpy", **options)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a function into each kernel that calls it."""
    return numba.njit(inline="always", error_model="numpy")(function)


def check_runtime(device: torch.device) -> None:
    """Raise unless numba can compile kernels."""
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        raise RuntimeError("NUMBA_DISABLE_JIT is set")
