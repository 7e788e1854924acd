"""Measuring the time and peak memory of a call."""

import ctypes
import gc
import platform
import statistics
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import psutil
import torch

MIB = 2**20
HAS_GLIBC = platform.libc_ver()[0] == "glibc"
MAX_CALLS_PER_ROUND = 20


@dataclass
class SelfTimed:
    """The return value of a call that measures its own time, such as one in another process."""

    value: Any
    seconds: float


def time_call(call: Callable[[], Any], device: torch.device) -> tuple[Any, float]:
    """Return the call's value and its time in seconds, including the work that it queued on `device`."""
    synchronize = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    synchronize()
    start_time = time.perf_counter()
    value = call()
    synchronize()
    seconds = time.perf_counter() - start_time
    if isinstance(value, SelfTimed):
        return value.value, value.seconds
    return value, seconds


def time_round(call: Callable[[], Any], device: torch.device, budget_seconds: float) -> float:
    """Return the median time of as many calls as fit in `budget_seconds`, and at least one."""
    wait_until_idle()
    deadline = time.perf_counter() + budget_seconds
    times = [time_call(call, device)[1]]
    while time.perf_counter() < deadline and len(times) < MAX_CALLS_PER_ROUND:
        times.append(time_call(call, device)[1])
    return statistics.median(times)


def measure_peak_mib(call: Callable[[], Any], device: torch.device) -> float:
    """Return the call's peak memory above what was allocated before it."""
    with PeakMemory(device) as memory:
        call()
    return memory.mib


def wait_until_idle() -> None:
    """Wait for BLAS and OpenMP threads, which spin for up to 0.1 s after a call and would slow the next library."""
    for _ in range(50):
        cpu_seconds = time.process_time()
        time.sleep(0.005)
        if time.process_time() - cpu_seconds < 0.001:
            return


class PeakMemory:
    """Measures torch's peak allocation on a GPU. On the CPU it samples the resident set every 2 ms."""

    def __init__(self, device: torch.device) -> None:
        self.mib = 0.0
        self._is_cuda = device.type == "cuda"
        self._stop_event = threading.Event()
        self._process = psutil.Process()

    def __enter__(self) -> Self:
        gc.collect(1)
        if HAS_GLIBC:  # memory that malloc kept from earlier calls would hide this call's allocations
            ctypes.CDLL(None).malloc_trim(0)
        if self._is_cuda:
            torch.cuda.reset_peak_memory_stats()
        self._initial_bytes = torch.cuda.memory_allocated() if self._is_cuda else self._process.memory_info().rss
        self._peak_bytes = self._initial_bytes
        self._sampler = threading.Thread(target=self._sample_resident_set)
        self._sampler.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop_event.set()
        self._sampler.join()
        peak_bytes = torch.cuda.max_memory_allocated() if self._is_cuda else self._peak_bytes
        self.mib = (peak_bytes - self._initial_bytes) / MIB

    def _sample_resident_set(self) -> None:
        while not self._is_cuda and not self._stop_event.wait(0.002):
            self._peak_bytes = max(self._peak_bytes, self._process.memory_info().rss)
