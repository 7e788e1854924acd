"""Choosing the backend of an operation, and running it.

An operation is a package with one module per backend, all with the same functions and the same results. The modules
`cpu`, `triton` and `keops` hold compiled kernels. The baseline module, usually `torch_backend`, needs no compiler.
"""

import importlib
import importlib.util
import platform
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from types import ModuleType
from typing import NamedTuple

import torch

from torch_corrmetrics._engine import fallback
from torch_corrmetrics._engine.fallback import BackendUnavailableError, KernelMismatchError, KernelVariant
from torch_corrmetrics._engine.kernel_cache import (
    KernelNotCachedError,
    KernelRecord,
    get_kernel_record,
    set_compilation_allowed,
)

DEVICE_TYPES = {"cpu": "cpu", "triton": "cuda", "keops": "cuda"}  # the device on which "auto" uses each backend
RUNTIME_IMPORT_SECONDS = {"cpu": 0.35, "triton": 1.0, "keops": 2.0}
KERNEL_LOAD_SECONDS = 0.03  # to load one variant from the cache, once its runtime is imported
IS_X86_64 = platform.machine().lower() in ("x86_64", "amd64")

_is_startup_ignored: ContextVar[bool] = ContextVar("is_startup_ignored", default=False)
_verified_variants: set[KernelVariant] = set()


class KernelEstimate(NamedTuple):
    """The estimated cost of one job on a compiled backend.

    Attributes:
        backend: `"cpu"`, `"triton"` or `"keops"`.
        run_seconds: the time of the job once the kernels are loaded.
        compile_seconds: the time to compile them.
        variant: what selects the compiled code, such as the feature width. Its `repr` is stored in the cache.
    """

    backend: str
    run_seconds: float
    compile_seconds: float
    variant: Hashable = None


class BackendChoice(NamedTuple):
    """The decision of `select_backends` on one compiled backend."""

    variant: KernelVariant
    record: KernelRecord
    saved_seconds: float  # compared with the baseline
    should_load: bool
    should_compile: bool


def dispatch[T](
    operation: str,
    run_backend: Callable[[ModuleType], T],
    *,
    backend: str,
    device: torch.device,
    estimates: Sequence[KernelEstimate],
    baseline_seconds: float,
    baseline_module: str = "torch_backend",
    verify_result: Callable[[ModuleType, T], None] | None = None,
) -> T:
    """Return `run_backend(module)` for the backend that finishes first, including its loading or compiling.

    Args:
        operation: the `__name__` of the package that holds the backend modules.
        run_backend: may run again after a failure, so it must return its result (never None) and modify no input. It
            must not call a collective, because other ranks may use another backend.
        backend: the user's choice. Its failures are raised. If the operation lacks it, the choice is automatic.
        device: the device of the inputs.
        estimates: one for each compiled backend that supports the inputs, fastest first.
        baseline_seconds: the estimated time of the job on `baseline_module`.
        baseline_module: the module that `"auto"` uses without a compiler. Its failures are raised.
        verify_result: takes a backend module and its result, and raises `KernelMismatchError` if the backend disagrees
            with the torch backend. It runs on the first use of each variant on a GPU, or on a CPU that is not x86-64.
    """
    if backend == "torch":
        return run_backend(importlib.import_module(f"{operation}.torch_backend"))
    fallback.check_backend_available(backend, device)

    def run_kernel(variant: KernelVariant) -> T:
        fallback.check_backend_available(variant.backend, device)
        module = _import_backend(operation, variant.backend)
        result = run_backend(module)
        if verify_result is not None and _needs_verification(variant):
            verify_result(module, result)
            _verified_variants.add(variant)
        return result

    if backend != "auto" and _implements(operation, backend):
        key = next((estimate.variant for estimate in estimates if estimate.backend == backend), None)
        result = run_kernel(KernelVariant(backend, device, (operation, key)))
        record = get_kernel_record(backend, operation, key)
        if not record.is_compiled:
            record.mark_compiled()
        record.is_loaded = True
        return result

    for choice in select_backends(operation, device, estimates, baseline_seconds):
        kernel_result = fallback.try_backend(choice.variant, partial(_run_choice, choice, run_kernel))
        if kernel_result is not None:
            return kernel_result
        if choice.variant not in fallback.failed_variants:
            # The kernel works, but this job does not pay for its startup. A slower backend would not pay either.
            choice.record.add_lost_time(choice.saved_seconds)
            break
    return run_backend(importlib.import_module(f"{operation}.{baseline_module}"))


def select_backends(
    operation: str, device: torch.device, estimates: Sequence[KernelEstimate], baseline_seconds: float
) -> Iterator[BackendChoice]:
    """Decide, for each backend that is faster than the baseline, whether to load it and whether to compile it.

    A startup cost is paid once this job's saving, plus the time already lost without the kernel, covers it. A short
    job therefore never waits for a compiler, and many short jobs lose at most the startup time.
    """
    for estimate in estimates:
        saved_seconds = baseline_seconds - estimate.run_seconds
        if DEVICE_TYPES[estimate.backend] != device.type or saved_seconds <= 0:
            continue
        record = get_kernel_record(estimate.backend, operation, estimate.variant)
        load_seconds = 0.0 if record.is_loaded else KERNEL_LOAD_SECONDS
        if fallback.RUNTIME_MODULES[estimate.backend] not in sys.modules:
            load_seconds += RUNTIME_IMPORT_SECONDS[estimate.backend]
        # Every process pays for loading, so only its own loss counts. One compile serves all processes.
        pays_for_load = saved_seconds + record.process_lost_seconds >= load_seconds
        pays_for_compile = saved_seconds + record.total_lost_seconds >= load_seconds + estimate.compile_seconds
        if _is_startup_ignored.get():
            pays_for_load = pays_for_compile = True
        yield BackendChoice(
            variant=KernelVariant(estimate.backend, device, (operation, estimate.variant)),
            record=record,
            saved_seconds=saved_seconds,
            should_load=record.is_compiled and pays_for_load,
            # A compiled variant that is not worth loading must not be compiled again.
            should_compile=pays_for_compile and (pays_for_load or not record.is_compiled),
        )


@contextmanager
def ignore_startup_time() -> Iterator[None]:
    """Make `"auto"` compile and load every kernel that is faster once it runs. This fills the cache."""
    token = _is_startup_ignored.set(True)
    try:
        yield
    finally:
        _is_startup_ignored.reset(token)


def check_close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float = 0.0) -> None:
    """For `verify_result`: raise unless a kernel's values are within `tolerance`, relative to the largest value."""
    scale = float(expected.double().nan_to_num(0, 0, 0).abs().max()) if tolerance and expected.numel() else 0.0
    try:
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale, equal_nan=True)
    except AssertionError as error:
        raise KernelMismatchError(f"the kernel's result differs from the torch backend's. {error}") from None


def _run_choice[T](choice: BackendChoice, run_kernel: Callable[[KernelVariant], T]) -> T | None:
    """Run the cached kernels if they are worth loading, else compile them if that pays. Otherwise return None."""
    result = None
    if choice.should_load:
        # The cache may lack a kernel although the variant is compiled, such as one for another dtype or CPU model.
        with suppress(KernelNotCachedError), set_compilation_allowed(False):
            result = run_kernel(choice.variant)
    if result is None and choice.should_compile:
        with set_compilation_allowed(True):  # an enclosing operation may have disallowed it for its own kernels
            result = run_kernel(choice.variant)
        choice.record.mark_compiled()
    if result is not None:
        choice.record.is_loaded = True
    return result


def _needs_verification(variant: KernelVariant) -> bool:
    """The test suite covers the CPU kernels on x86-64. It cannot cover every GPU or other CPU architecture."""
    is_tested_hardware = variant.backend == "cpu" and IS_X86_64
    return not is_tested_hardware and variant not in _verified_variants


@cache
def _implements(operation: str, backend: str) -> bool:
    return importlib.util.find_spec(f"{operation}.{backend}") is not None


def _import_backend(operation: str, backend: str) -> ModuleType:
    try:
        return importlib.import_module(f"{operation}.{backend}")
    except Exception as error:
        fallback.reraise_unless_recoverable(error)
        reason = fallback.summarize_error(error)
        raise BackendUnavailableError(f"backend={backend!r} cannot run here: {reason}.") from error
