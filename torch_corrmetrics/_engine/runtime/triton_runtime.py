"""Device properties and the first-use check, for all Triton kernels. Importing this module imports Triton."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl

MIN_CAPABILITY = (8, 0)

verified_variants: set[tuple[torch.device, Hashable]] = set()


def use_device(device: torch.device) -> AbstractContextManager[Any]:
    """Make `device` current. Triton launches on the current device, regardless of the device of the arguments."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


@cache
def get_capability(device: torch.device) -> tuple[int, int]:
    """Return the compute capability of `device`, or `MIN_CAPABILITY` for Triton's interpreter."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else MIN_CAPABILITY


def is_hopper(device: torch.device) -> bool:
    """Return whether `device` is an H100 or H200. The larger tiles need its 227 KiB of shared memory per block."""
    return get_capability(device)[0] == 9


@cache
def get_target_program_count(device: torch.device) -> int:
    """Return the grid size that keeps all multiprocessors busy for most of a launch."""
    return 16 * torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 2


def verify_on_first_use(device: torch.device, variant: Hashable, verify: Callable[[], bool | None]) -> None:
    """Call `verify` unless it has passed for this kernel variant on `device`.

    The dispatcher checks the first job of each operation and input type. This covers the kernels that depend on the
    values of the input, and so may first run in a later job.

    Args:
        device: the device that ran the kernel.
        variant: everything that selects the compiled code.
        verify: raises `KernelMismatchError` on a mismatch. It returns False if the job has no result to compare.
    """
    if (device, variant) not in verified_variants and verify() is not False:
        verified_variants.add((device, variant))


def check_runtime(device: torch.device) -> None:
    """Raise unless a kernel can be compiled and launched, which needs a C compiler and a writable cache."""
    if device.type == "cuda" and (torch.version.hip or get_capability(device) < MIN_CAPABILITY):
        name = torch.cuda.get_device_name(device)
        raise RuntimeError(f"it needs an NVIDIA GPU of compute capability 8.0 or later, but {device} is {name}")
    with use_device(device):
        _set_flag[(1,)](torch.zeros(1, dtype=torch.int32, device=device), enable_fp_fusion=False)


@triton.jit
def _set_flag(flag_ptr: tl.tensor) -> None:
    tl.store(flag_ptr, 1)
