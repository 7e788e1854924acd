"""Time estimates of the sparse operations, for the dispatcher. Times are per thread, fitted on an AMD EPYC."""

from typing import TYPE_CHECKING, NamedTuple

import torch

from torch_corrmetrics._engine.dispatch import KernelEstimate

if TYPE_CHECKING:
    from torch_corrmetrics._engine.sparse.space import SparseSpace

_SCIPY_CALL_SECONDS = 4e-4


class Estimate(NamedTuple):
    """The time of a job on `scipy_backend`, and on the CPU kernels."""

    baseline_seconds: float
    kernel: KernelEstimate


def estimate_exact_distances(space: "SparseSpace", pair_count: int) -> Estimate:
    """Both backends merge the entries of the two rows of each pair."""
    entry_count = 2 * pair_count * space.mean_row_length
    return _create_estimate(space, "exact", 1.5e-8 * entry_count, 7e-9 * entry_count, compile_seconds=1.0)


def estimate_approximate_distances(space: "SparseSpace", pair_count: int) -> Estimate:
    """Both backends visit each pair, and each column that its rows share."""
    scipy_seconds, kernel_seconds = _estimate_approximate_pair(space)
    return _create_estimate(
        space, "approximate", scipy_seconds * pair_count, kernel_seconds * pair_count, compile_seconds=3.0
    )


def estimate_search(space: "SparseSpace", query_count: int, target_count: int) -> Estimate:
    """The baseline sorts the approximate distances. The kernel scans them once, and once more for each target."""
    scipy_seconds, kernel_seconds = _estimate_approximate_pair(space)
    scipy_seconds += 1.6e-8 if target_count else 8e-9
    kernel_seconds += 2e-9 + 5e-10 * target_count
    pair_count = query_count * space.n
    return _create_estimate(
        space, "search", scipy_seconds * pair_count, kernel_seconds * pair_count, compile_seconds=4.0
    )


def _estimate_approximate_pair(space: "SparseSpace") -> tuple[float, float]:
    shared_count = space.mean_shared_column_count
    scipy_term_seconds = 5e-9 if space.power == 2 else 1.5e-8
    return 1e-8 + scipy_term_seconds * shared_count, 2e-9 + 1.2e-9 * shared_count


def _create_estimate(
    space: "SparseSpace", kernel_name: str, scipy_seconds: float, kernel_seconds: float, compile_seconds: float
) -> Estimate:
    thread_count = torch.get_num_threads()
    variant = (kernel_name, space.values.dtype, space.entry_columns.dtype)
    kernel = KernelEstimate("cpu", kernel_seconds / thread_count, compile_seconds, variant)
    return Estimate(_SCIPY_CALL_SECONDS + scipy_seconds / thread_count, kernel)
