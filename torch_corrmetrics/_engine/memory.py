"""The limit on scratch memory, the check that a job fits in the free memory, and the allocation of large tensors."""

import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from torch_corrmetrics._engine.fallback import reraise_unless_recoverable

MIB = 2**20
SCRATCH_BYTES = {"cpu": 64 * MIB, "cuda": 512 * MIB}
UNLIMITED = sys.maxsize
_MAX_UNCHECKED_BYTES = 64 * MIB
_MIN_HUGE_PAGE_BYTES = 4 * MIB  # from this size on, NumPy requests huge pages
_CACHE_LINE_BYTES = 64
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")


class _CgroupFormat(NamedTuple):
    limit_file: str
    usage_file: str
    reclaimable_keys: tuple[str, ...]  # in memory.stat


_CGROUP_V1 = _CgroupFormat(
    "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
_CGROUP_V2 = _CgroupFormat("memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable"))


def get_scratch_bytes(device: torch.device) -> int:
    """Return how much memory an operation may use for temporary blocks, besides its inputs and results."""
    if device.type != "cuda":
        return SCRATCH_BYTES["cpu"]
    return max(min(SCRATCH_BYTES["cuda"], get_free_bytes(device) // 4), 8 * MIB)


def get_free_bytes(device: torch.device) -> int:
    """Return how much memory this process can still allocate on `device`. A limit that cannot be read is ignored."""
    if device.type == "cuda":
        return _call_or_unlimited(_get_free_gpu_bytes, device)
    readers = (_get_free_host_bytes, _get_free_rlimit_bytes, _get_free_cgroup_bytes)
    return max(min(_call_or_unlimited(reader) for reader in readers), 0)


def check_fits(byte_count: int, device: torch.device, description: str, advice: str = "") -> None:
    """Raise `MemoryError` if `byte_count` exceeds the free memory. `description` is the subject of its message."""
    if byte_count > _MAX_UNCHECKED_BYTES and byte_count > (free_bytes := get_free_bytes(device)):
        raise MemoryError(
            f"{description} would need {byte_count / 2**30:,.2f} GiB on {device}, "
            f"but {free_bytes / 2**30:,.2f} GiB are free. {advice}".strip()
        )


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str = "cpu") -> torch.Tensor:
    """Like `torch.empty`. NumPy allocates a large CPU tensor, because its huge pages are four times faster to fill."""
    byte_count = math.prod(shape) * dtype.itemsize
    if byte_count < _MIN_HUGE_PAGE_BYTES or str(device) != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    buffer = np.empty(byte_count + _CACHE_LINE_BYTES, np.uint8)
    aligned_start = -buffer.ctypes.data % _CACHE_LINE_BYTES
    return torch.from_numpy(buffer[aligned_start : aligned_start + byte_count]).view(dtype).view(shape)


def copy_to_float64(values: torch.Tensor) -> torch.Tensor:
    """Return a contiguous float64 copy. Arithmetic on it is several times faster than with mixed dtypes."""
    return empty(values.shape, torch.float64, values.device).copy_(values)


def select_rows(tensor: torch.Tensor, rows: torch.Tensor | slice) -> torch.Tensor:
    """Return `tensor[rows]`, for a slice or for row indices on the same device."""
    if isinstance(rows, slice):
        return tensor[rows]
    return torch.index_select(tensor, 0, rows, out=empty((len(rows), *tensor.shape[1:]), tensor.dtype, tensor.device))


def _call_or_unlimited(get_bytes: Callable[..., int], *arguments: object) -> int:
    try:
        return get_bytes(*arguments)
    except Exception as error:  # a sandbox may hide /proc, and RMM's allocator has no statistics
        reraise_unless_recoverable(error)
        return UNLIMITED


def _get_free_gpu_bytes(device: torch.device) -> int:
    """Return the free memory, including what torch has reserved but not allocated."""
    free_bytes, _ = torch.cuda.mem_get_info(device)
    if stats := torch.cuda.memory_stats_as_nested_dict(device):
        free_bytes += stats["reserved_bytes"]["all"]["current"] - stats["allocated_bytes"]["all"]["current"]
    return free_bytes


def _get_free_host_bytes() -> int:
    import psutil

    return psutil.virtual_memory().available


def _get_free_rlimit_bytes() -> int:
    """Return the memory that remains under `ulimit -v` and `ulimit -d`."""
    import psutil

    process = psutil.Process()
    usage = process.memory_info()
    free_bytes = UNLIMITED
    for resource, used_bytes in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
        soft_limit, _ = process.rlimit(resource)
        if soft_limit != psutil.RLIM_INFINITY:
            free_bytes = min(free_bytes, soft_limit - used_bytes)
    return free_bytes


def _get_free_cgroup_bytes() -> int:
    """Return the minimum over this process's control group and its ancestors. SLURM sets its limit on an ancestor.

    A container has its own group mounted at the root, so the directories of the path may not exist.
    """
    free_bytes = UNLIMITED
    for line in _CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        is_v1 = "memory" in controllers.split(",")
        if controllers and not is_v1:
            continue
        root = _CGROUP_ROOT / "memory" if is_v1 else _CGROUP_ROOT
        cgroup_format = _CGROUP_V1 if is_v1 else _CGROUP_V2
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            free_bytes = min(free_bytes, _call_or_unlimited(_read_free_bytes, root / ancestor, cgroup_format))
    return free_bytes


def _read_free_bytes(directory: Path, cgroup_format: _CgroupFormat) -> int:
    """Return one group's limit minus the usage of all its processes. The page cache is reclaimable, so it is free."""
    limit = (directory / cgroup_format.limit_file).read_text().strip()
    if limit == "max":
        return UNLIMITED
    try:
        stats = dict(line.split() for line in (directory / "memory.stat").read_text().splitlines())
        reclaimable_bytes = sum(int(stats.get(key, 0)) for key in cgroup_format.reclaimable_keys)
        used_bytes = int((directory / cgroup_format.usage_file).read_text()) - reclaimable_bytes
    except (OSError, ValueError):
        return int(limit)
    # In version 1, this is the lowest limit of all ancestors, including those that a container cannot see.
    ancestor_limit = int(stats.get("hierarchical_memory_limit", UNLIMITED))
    return min(int(limit), ancestor_limit) - max(used_bytes, 0)
