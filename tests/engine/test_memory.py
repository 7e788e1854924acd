"""The free memory is the minimum over all limits. A limit that cannot be read is ignored."""

import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from torch_corrmetrics._engine import memory

GIB = 2**30
HOST_FREE_GIB = 500
CPU = torch.device("cpu")
GPU = torch.device("cuda", 0)
V1_UNLIMITED_GIB = (2**63 - 4096) / GIB
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these limits")


def format_stat(entries):
    return "".join(f"{key} {int(size * GIB)}\n" for key, size in entries.items())


def create_v1_files(limit, usage, **entries):
    files = {"memory.limit_in_bytes": int(limit * GIB), "memory.usage_in_bytes": usage * GIB}
    return {**files, "memory.stat": format_stat(entries)}


def create_v2_files(limit, usage, **entries):
    return {
        "memory.max": limit * GIB if limit else "max",
        "memory.current": usage * GIB,
        "memory.stat": format_stat(entries),
    }


# The content of /proc/self/cgroup, the files of each group, and the expected free memory. Sizes are in GiB.
CGROUP_CASES = {
    "v2 container": ("0::/", {"": create_v2_files(8, 3)}, 5),
    "v2 with no limit": ("0::/user.slice", {"user.slice": create_v2_files(None, 3)}, HOST_FREE_GIB),
    "v2 SLURM, with other tasks in the job": (
        "0::/slurm/job_7/step_0/task_1",
        {
            "slurm/job_7": create_v2_files(16, 12),
            "slurm/job_7/step_0": create_v2_files(16, 10),
            "slurm/job_7/step_0/task_1": create_v2_files(None, 1),
        },
        4,
    ),
    "v2 with the inner limit lower": ("0::/a/b", {"a": create_v2_files(64, 3), "a/b": create_v2_files(4, 1)}, 3),
    "v2 full of mapped files": (
        "0::/",
        {"": create_v2_files(8, 8, active_file=4, inactive_file=2, file=7, shmem=1)},
        6,
    ),
    "v2 over its limit": ("0::/", {"": create_v2_files(8, 9)}, 0),
    "v2 without memory.stat": ("0::/", {"": {"memory.max": 8 * GIB, "memory.current": 8 * GIB}}, 8),
    "v2 unreadable below a limit": ("0::/a/b", {"a": create_v2_files(8, 3), "a/b": {"memory.max": ""}}, 5),
    "v1 SLURM": (
        "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7/task_0\n0::/",
        {
            "memory": create_v1_files(V1_UNLIMITED_GIB, 90),
            "memory/other": create_v1_files(1, 0),
            "memory/slurm/job_7": create_v1_files(16, 14, total_inactive_file=3, total_active_file=1, inactive_file=0),
            "memory/slurm/job_7/task_0": create_v1_files(V1_UNLIMITED_GIB, 1),
        },
        6,
    ),
    "v1 container": ("4:memory:/docker/abc", {"memory": create_v1_files(8, 3)}, 5),
    "v1 under a hidden limit": (
        "4:memory:/pod/abc",
        {"memory": create_v1_files(V1_UNLIMITED_GIB, 3, hierarchical_memory_limit=8)},
        5,
    ),
    "no groups": ("0::/a", {}, HOST_FREE_GIB),
    "malformed membership": ("?", {}, HOST_FREE_GIB),
}


@pytest.fixture
def cgroup_root(tmp_path, monkeypatch):
    """An empty cgroup file system, on a host with `HOST_FREE_GIB` of free memory."""
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=HOST_FREE_GIB * GIB))
    return tmp_path


@pytest.mark.parametrize(("membership", "groups", "expected_gib"), CGROUP_CASES.values(), ids=CGROUP_CASES)
def test_cgroup_limits(membership, groups, expected_gib, cgroup_root, monkeypatch):
    monkeypatch.setattr(memory, "_get_free_rlimit_bytes", lambda: memory.UNLIMITED)
    (cgroup_root / "membership").write_text(membership + "\n")
    for group, files in groups.items():
        (cgroup_root / group).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (cgroup_root / group / name).write_text(str(content))
    assert memory.get_free_bytes(CPU) == expected_gib * GIB


@linux_only
@pytest.mark.usefixtures("cgroup_root")
@pytest.mark.parametrize(("limit_name", "usage_field"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_resource_limits(limit_name, usage_field):
    process = psutil.Process()
    resource = getattr(psutil, limit_name)
    original_limits = process.rlimit(resource)
    process.rlimit(resource, (getattr(process.memory_info(), usage_field) + GIB, original_limits[1]))
    try:
        with pytest.raises(MemoryError, match=r"A job would need 1\.25 GiB"):
            memory.check_fits(5 * GIB // 4, CPU, "A job")
        with pytest.raises(RuntimeError, match="allocate"):
            torch.empty(5 * GIB // 4, dtype=torch.uint8)
        memory.check_fits(3 * GIB // 4, CPU, "A job")
        torch.empty(3 * GIB // 4, dtype=torch.uint8)
    finally:
        process.rlimit(resource, original_limits)


def raise_unsupported(*_):
    raise RuntimeError("not supported")


@pytest.mark.usefixtures("cgroup_root")
def test_unreadable_host_limits_are_ignored(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", raise_unsupported)
    monkeypatch.setattr(psutil, "Process", raise_unsupported)
    assert memory.get_free_bytes(CPU) == memory.UNLIMITED


def test_free_gpu_memory_includes_torchs_cache_and_is_unlimited_without_statistics(monkeypatch):
    stats = {"reserved_bytes": {"all": {"current": 3 * GIB}}, "allocated_bytes": {"all": {"current": GIB}}}
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda device: stats)
    assert memory.get_free_bytes(GPU) == 3 * GIB
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", raise_unsupported)
    memory.check_fits(10 * GIB, GPU, "A job")
    assert memory.get_scratch_bytes(GPU) == memory.SCRATCH_BYTES["cuda"]
