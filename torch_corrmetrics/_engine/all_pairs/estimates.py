"""Time estimates of the operations over all pairs, for the dispatcher.

CPU times are per thread, fitted on an AMD EPYC with AVX2. The Triton times are fitted to stress at 100,000 × 128 on an
H100, 83 ms. The times of the torch backend on a GPU are not measured: they follow from its memory traffic.
"""

import torch

from torch_corrmetrics._engine.all_pairs.sources import AllPairs
from torch_corrmetrics._engine.all_pairs.task import PairTask, get_cancellation_limit
from torch_corrmetrics._engine.all_pairs.tiles import estimate_tile_seconds
from torch_corrmetrics._engine.dispatch import KernelEstimate
from torch_corrmetrics._engine.space import Space

# Per pair, besides its coordinates: for the moments, and in addition for the bins.
_TORCH_MOMENT_SECONDS = {"cpu": 1.3e-8, "cuda": 6e-11}
_TORCH_BIN_SECONDS = {"cpu": 1.5e-8, "cuda": 1.5e-10}
_KERNEL_MOMENT_SECONDS = {"cpu": 3.3e-9, "cuda": 1e-11}
_KERNEL_BIN_SECONDS = {"cpu": 4e-9, "cuda": 2e-11}
_KERNEL_COORDINATE_SECONDS = {"cpu": 5.5e-11, "cuda": 5e-14}  # per pair and coordinate
_MATRIX_WRITE_SECONDS = {"cpu": 1.2e-8, "cuda": 1e-11}  # per pair, on any backend

_CPU_PASS_COMPILE_SECONDS = 6.0
_CPU_MATRIX_COMPILE_SECONDS = 2.0
_TRITON_COMPILE_SECONDS = 2.0


def estimate_pass(pairs: AllPairs, task: PairTask, world_size: int) -> tuple[float, list[KernelEstimate]]:
    """Return one process's time for `reduce_pairs` on the torch backend, and the estimates of the kernels."""
    device_type = "cuda" if pairs.device.type == "cuda" else "cpu"
    torch_seconds = _TORCH_MOMENT_SECONDS[device_type]
    kernel_seconds = _KERNEL_MOMENT_SECONDS[device_type]
    if task.is_counting or task.is_ranking:
        torch_seconds += _TORCH_BIN_SECONDS[device_type]
        kernel_seconds += _KERNEL_BIN_SECONDS[device_type]

    # These values are the compile-time constants of the Triton kernel. One CPU kernel serves every task.
    triton_variant: list[object] = [pairs.is_triangular, task.is_counting, task.is_ranking]
    for space, side in zip(pairs.coordinate_spaces, task.sides, strict=True):
        if space is None:
            triton_variant.append("matrix")
            continue
        triton_variant.append((space.metric, get_cancellation_limit(space, side.is_exact)))
        torch_seconds += estimate_tile_seconds(space, side.is_exact)
        kernel_seconds += _KERNEL_COORDINATE_SECONDS[device_type] * space.width

    pair_count = pairs.visited_pair_count / world_size / get_parallelism(pairs.device)
    if device_type == "cuda":
        estimate = KernelEstimate("triton", kernel_seconds * pair_count, _TRITON_COMPILE_SECONDS, tuple(triton_variant))
    else:
        estimate = KernelEstimate("cpu", kernel_seconds * pair_count, _CPU_PASS_COMPILE_SECONDS, "pass")
    return torch_seconds * pair_count, [estimate]


def estimate_matrix(space: Space) -> tuple[float, list[KernelEstimate]]:
    """Return the time of `compute_reduced_distance_matrix` on the torch backend, and the estimates of the kernels."""
    device_type = "cuda" if space.device.type == "cuda" else "cpu"
    pair_count = space.n**2 / 2 / get_parallelism(space.device)
    write_seconds = _MATRIX_WRITE_SECONDS[device_type]
    torch_seconds = (write_seconds + estimate_tile_seconds(space, is_exact=True)) * pair_count
    # Exact distances use no fused multiply-add.
    kernel_seconds = (write_seconds + 2 * _KERNEL_COORDINATE_SECONDS[device_type] * space.width) * pair_count
    if device_type == "cuda":
        return torch_seconds, [
            KernelEstimate("triton", kernel_seconds, _TRITON_COMPILE_SECONDS, ("matrix", space.power))
        ]
    return torch_seconds, [KernelEstimate("cpu", kernel_seconds, _CPU_MATRIX_COMPILE_SECONDS, "matrix")]


def get_parallelism(device: torch.device) -> int:
    """Return the divisor of an estimate that is per thread on a CPU, and per device on a GPU."""
    return 1 if device.type == "cuda" else torch.get_num_threads()
