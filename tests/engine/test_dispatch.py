"""The dispatcher's choice of backend, on a stub operation whose modules only report their names."""

import json
import signal
import sys
import warnings
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from torch_corrmetrics._engine import dispatch, fallback, kernel_cache
from torch_corrmetrics._engine.dispatch import KernelEstimate
from torch_corrmetrics._engine.fallback import KernelVariant

CPU = torch.device("cpu")
COMPILE_SECONDS = 10
VARIANT = KernelVariant("cpu", CPU, None)


class JobTimeoutError(RuntimeError):
    pass


def simulate_new_process(monkeypatch):
    kernel_cache.get_kernel_record.cache_clear()
    monkeypatch.delitem(sys.modules, "stub_runtime", raising=False)


@pytest.fixture(autouse=True)
def _stub_operation(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(fallback.RUNTIME_MODULES, "cpu", "stub_runtime")
    monkeypatch.setattr(fallback, "get_unavailable_reason", lambda backend, device: None)
    monkeypatch.setattr(fallback, "failed_variants", set())
    monkeypatch.setattr(dispatch, "_verified_variants", set())
    monkeypatch.setattr(dispatch, "_implements", lambda operation, backend: backend == "cpu")
    for name in ("cpu", "torch_backend"):
        monkeypatch.setitem(sys.modules, f"stub.{name}", SimpleNamespace(name=name))
    simulate_new_process(monkeypatch)
    yield
    simulate_new_process(monkeypatch)


def run_job(saved_seconds, backend="auto", is_cached=True, **options):
    """Return what ran: the baseline, a cached kernel, or a kernel with permission to compile."""

    def run_backend(module):
        if module.name == "torch_backend":
            return "baseline"
        sys.modules["stub_runtime"] = SimpleNamespace()
        if kernel_cache.is_compilation_allowed.get():
            return "compile"
        if not is_cached:
            raise kernel_cache.KernelNotCachedError
        return "load"

    estimates = [KernelEstimate("triton", 0, 0), KernelEstimate("cpu", 1, COMPILE_SECONDS)]
    return dispatch.dispatch(
        "stub",
        run_backend,
        backend=backend,
        device=CPU,
        estimates=estimates,
        baseline_seconds=1 + saved_seconds,
        **options,
    )


def test_a_job_compiles_only_if_that_is_faster():
    assert run_job(COMPILE_SECONDS - 1) == "baseline"
    assert run_job(COMPILE_SECONDS + 1) == "compile"
    assert run_job(0.001) == "load"


def test_lost_time_adds_up_across_processes(monkeypatch):
    outcomes = []
    for _ in range(6):
        simulate_new_process(monkeypatch)
        outcomes.append(run_job(3))
    assert outcomes == ["baseline"] * 3 + ["compile", "load", "load"]


def test_small_jobs_load_a_cached_kernel_once_they_have_lost_the_load_time(monkeypatch):
    assert run_job(0, backend="cpu") == "compile"
    simulate_new_process(monkeypatch)
    assert [run_job(0.15) for _ in range(4)] == ["baseline", "baseline", "load", "load"]


def test_short_scripts_never_load_a_kernel_that_costs_more_than_it_saves(monkeypatch):
    run_job(0, backend="cpu")
    for _ in range(3 * COMPILE_SECONDS * 4):
        simulate_new_process(monkeypatch)
        assert run_job(0.25) == "baseline"


def test_a_kernel_that_is_missing_from_the_cache_compiles_only_once_that_pays():
    run_job(0, backend="cpu")
    assert [run_job(4, is_cached=False) for _ in range(4)] == ["baseline", "baseline", "compile", "baseline"]
    assert not fallback.failed_variants


def test_a_nested_operation_decides_for_itself():
    with kernel_cache.set_compilation_allowed(False):
        assert run_job(COMPILE_SECONDS + 1) == "compile"


def test_a_slower_kernel_is_never_used():
    with dispatch.ignore_startup_time():
        assert [run_job(-0.5), run_job(0.001)] == ["baseline", "compile"]
    assert run_job(-0.5) == "baseline"


def test_a_named_backend_is_used_whatever_the_estimates():
    assert run_job(-0.5, backend="cpu") == "compile"
    assert run_job(100, backend="torch") == "baseline"
    assert run_job(100, backend="keops") == "load"  # the operation lacks it


@pytest.mark.parametrize("content", [b"", b"\xff\x00", b"[1]", b"7", json.dumps([True, "x"]).encode()])
def test_a_damaged_record_is_an_empty_one(content, monkeypatch, tmp_path):
    run_job(3)
    (path,) = tmp_path.rglob("*.json")
    path.write_bytes(content)
    simulate_new_process(monkeypatch)
    assert run_job(3) == "baseline"
    assert json.loads(path.read_bytes()) == [False, 3]


def test_an_unwritable_cache_still_counts_lost_time_in_the_process(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "file"))
    assert [run_job(4) for _ in range(4)] == ["baseline", "baseline", "compile", "load"]


def test_kernels_are_verified_once_on_untested_hardware(monkeypatch):
    verified = []
    options = {"verify_result": lambda module, result: verified.append(result)}
    monkeypatch.setattr(dispatch, "IS_X86_64", True)
    run_job(100, **options)
    assert verified == []
    monkeypatch.setattr(dispatch, "IS_X86_64", False)
    run_job(100, **options)
    run_job(100, **options)
    assert verified == ["load"]


def test_a_kernel_that_fails_verification_falls_back_or_raises(monkeypatch):
    def verify_result(module, result):
        dispatch.check_close(torch.tensor([1.0, 2.0]), torch.tensor([1.0, 2.1]), tolerance=1e-6)

    monkeypatch.setattr(dispatch, "IS_X86_64", False)
    with pytest.warns(UserWarning, match="Using a slower way.*differs"):
        assert run_job(100, verify_result=verify_result) == "baseline"
    assert run_job(100, verify_result=verify_result) == "baseline"
    with pytest.raises(fallback.KernelMismatchError):
        run_job(100, backend="cpu", verify_result=verify_result)


def raise_error(error, *arguments):
    raise error


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt, SystemExit, UserWarning])
def test_non_recoverable_errors_are_raised(error):
    with pytest.raises(error):
        fallback.try_backend(VARIANT, partial(raise_error, error))
    assert not fallback.failed_variants


def discard_arguments_and_raise(number, frame):
    del number, frame
    raise JobTimeoutError


def uninstall_and_raise(number, frame):
    signal.signal(number, signal.SIG_IGN)
    raise JobTimeoutError


@pytest.mark.parametrize(
    "handler", [partial(raise_error, JobTimeoutError), discard_arguments_and_raise, uninstall_and_raise]
)
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_an_exception_from_a_signal_handler_is_raised(handler, is_wrapped):
    def run_backend():
        try:
            signal.raise_signal(signal.SIGUSR1)
        except JobTimeoutError as error:
            if is_wrapped:
                raise RuntimeError("compilation failed") from error
            raise

    previous_handler = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(JobTimeoutError):
            fallback.try_backend(VARIANT, run_backend)
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    assert not fallback.failed_variants


def test_a_failure_while_the_caller_handles_a_signal_falls_back():
    previous_handler = signal.signal(signal.SIGUSR1, partial(raise_error, JobTimeoutError))
    try:
        signal.raise_signal(signal.SIGUSR1)
    except JobTimeoutError:
        with pytest.warns(UserWarning, match="Using a slower way"), suppress(JobTimeoutError):
            fallback.try_backend(VARIANT, partial(raise_error, RuntimeError))
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    assert fallback.failed_variants == {VARIANT}


def test_a_backend_that_ran_out_of_memory_is_tried_again():
    run_out_of_memory = partial(raise_error, torch.OutOfMemoryError)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = [fallback.try_backend(VARIANT, call) for call in (run_out_of_memory, run_out_of_memory, lambda: 1)]
    assert results == [None, None, 1]
    assert len(caught) == 1
