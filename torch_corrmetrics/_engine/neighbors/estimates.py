"""The estimated time of a search on each backend, from which the dispatcher chooses one.

CPU times were measured on two cores with AVX2, and GPU times on an H100.
"""

from torch_corrmetrics._engine.dispatch import KernelEstimate
from torch_corrmetrics._engine.neighbors import boxes, cascade, numpy_backend
from torch_corrmetrics._engine.space import Space

_TRITON_COMPILE_SECONDS = 2.5
_KEOPS_COMPILE_SECONDS = 20.0


def estimate_search(space: Space, query_count: int, k: int, target_count: int) -> tuple[float, list[KernelEstimate]]:
    """Return the seconds that `search_neighbors` takes without a compiler, and the estimate of each kernel."""
    if space.device.type == "cpu":
        baseline_seconds = _estimate_numpy_search(space, query_count, k, target_count)
        return baseline_seconds, [_estimate_cpu_search(space, query_count, k, target_count)]

    pair_count = query_count * space.n
    baseline_seconds = 1e-3 + pair_count * (1.5e-10 + 5e-14 * space.width)
    triton_seconds = 5e-4 + pair_count * (1e-12 + 3e-14 * space.width)
    keops_seconds = 2e-3 + pair_count * (1e-11 + 5e-13 * space.width)
    variant = (space.metric, space.width, space.points.dtype, k.bit_length(), target_count > 0)
    return baseline_seconds, [
        KernelEstimate("triton", triton_seconds, _TRITON_COMPILE_SECONDS, variant),
        KernelEstimate("keops", keops_seconds, _KEOPS_COMPILE_SECONDS, (*variant, cascade.get_candidate_count(k))),
    ]


def estimate_all_ranks(space: Space, query_count: int) -> tuple[float, list[KernelEstimate]]:
    """Return the seconds that `compute_all_ranks` takes in torch on a CPU, and the estimate of its only kernel."""
    pair_count = query_count * space.n
    coordinate_seconds = 3e-11 if space.power == 2 else 3e-10
    baseline_seconds = 3e-4 + pair_count * (1.8e-8 + coordinate_seconds * space.width)
    kernel_seconds = 1e-4 + pair_count * (7e-9 + 5e-11 * space.width)
    return baseline_seconds, [KernelEstimate("cpu", kernel_seconds, 2.0, ("all_ranks", space.points.dtype))]


def estimate_pair_distances(space: Space, pair_count: int) -> tuple[float, list[KernelEstimate]]:
    """Return the seconds that `compute_pair_distances` takes in torch, and the estimate of each kernel."""
    coordinate_count = pair_count * space.width
    if space.device.type == "cpu":
        baseline_seconds = 5e-5 + 2e-8 * pair_count + 2e-9 * coordinate_count
        kernel_seconds = 2e-5 + 5e-9 * pair_count + 6e-10 * coordinate_count
        return baseline_seconds, [KernelEstimate("cpu", kernel_seconds, 1.0, ("distances", space.points.dtype))]
    baseline_seconds = 2e-4 + 1e-10 * coordinate_count
    kernel_seconds = 5e-5 + 1e-11 * coordinate_count
    variant = ("distances", space.metric, space.width, space.points.dtype)
    return baseline_seconds, [KernelEstimate("triton", kernel_seconds, 0.5, variant)]


def _estimate_numpy_search(space: Space, query_count: int, k: int, target_count: int) -> float:
    if not target_count and numpy_backend.should_use_kd_tree(space):
        return 4e-4 + 2e-7 * space.n + query_count * 1.2e-7 * (k + 2 * space.width)
    coordinate_seconds = 1.5e-11 if space.power == 2 else 3e-10  # the Manhattan distance is no matrix product
    pair_seconds = coordinate_seconds * space.width + (5e-9 if target_count else 1.2e-9)
    return 5e-4 + query_count * (space.n * pair_seconds + 1e-7 * k + 3e-7 * target_count)


def _estimate_cpu_search(space: Space, query_count: int, k: int, target_count: int) -> KernelEstimate:
    if boxes.supports_space(space):
        # Counting visits the leaves that a sphere through the target cuts.
        visited_count = min(5 * target_count * space.n ** (1 - 1 / space.width), space.n)
        run_seconds = 2e-4 + 1e-7 * space.n + query_count * (7e-8 * (k + 4) + 1e-9 * visited_count)
        return KernelEstimate("cpu", run_seconds, 2.5, ("kd_tree", k > 0, target_count > 0))
    coordinate_seconds = 5e-12 if space.power == 2 else 2e-11
    pair_seconds = coordinate_seconds * space.width + (5e-10 if target_count else 2e-10)
    run_seconds = 9e-4 + query_count * (space.n * pair_seconds + 6e-8 * (k + 2 * target_count))
    return KernelEstimate("cpu", run_seconds, 5.0, ("tiles", space.power, space.points.dtype))
