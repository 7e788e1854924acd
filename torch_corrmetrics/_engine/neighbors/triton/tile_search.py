"""The GPU search at one precision, for neighbors and ranks. `rank_counts` has its kernels.

1. A scan of a sample of the references gives each query a *radius* that contains its k nearest neighbors.
2. A scan of all references counts those that are certainly closer than each target. It lists those that are within the
   radius, or whose order relative to a target is ambiguous.
3. The listed pairs are rechecked with exact distances.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from triton import cdiv

from torch_corrmetrics._engine import triton_tiles
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.memory import get_scratch_bytes
from torch_corrmetrics._engine.neighbors import cascade
from torch_corrmetrics._engine.neighbors.cascade import StageResult
from torch_corrmetrics._engine.neighbors.triton import exact_distances, rank_counts, top_k
from torch_corrmetrics._engine.neighbors.triton.exact_distances import compute_pair_distances
from torch_corrmetrics._engine.neighbors.triton.precisions import COLUMN_COUNT, Precision
from torch_corrmetrics._engine.space import Space

MAX_TARGET_COUNT = rank_counts.MAX_TARGET_COUNT.value
SAMPLE_STRIDE = 4  # a radius from every fourth reference contains about 4k references


def supports_k(space: Space, k: int) -> bool:
    """Return whether `space` has enough references to estimate the radius of `k` neighbors."""
    return not k or space.n >= _get_group_count(k)


def search_tiles(
    space: Space, precision: Precision, k: int, context: ExecutionContext, queries: Tensor, targets: Tensor
) -> StageResult:
    """Return the neighbors and target ranks of the queries whose listed pairs fit the recheck budget."""
    capacity, _ = _get_list_limits(space, precision, k)
    bytes_per_query = 12 * capacity + 1024 + 32 * _get_group_count(k)
    max_block_size = get_scratch_bytes(space.device) // bytes_per_query
    block_size = triton_tiles.get_block_size(len(queries), max_block_size, precision.shape)
    search_block = partial(_search_block, space, precision, k)
    return cascade.run_in_blocks(search_block, block_size, context, queries, targets)


def _get_group_count(k: int) -> int:
    return cdiv(2 * (k + 1), COLUMN_COUNT) * COLUMN_COUNT


def _get_list_limits(space: Space, precision: Precision, k: int) -> tuple[int, int]:
    """Return how many tiles, and how many pairs, a query may list. Ambiguous pairs grow with n."""
    recheck_budget = precision.recheck_budget_factor * (160 + space.n // 1024) + 8 * k
    return min(recheck_budget, cdiv(space.n, COLUMN_COUNT)), recheck_budget


def _search_block(space: Space, precision: Precision, k: int, queries: Tensor, targets: Tensor) -> StageResult:
    """The first scan finds the neighbors and ranks `MAX_TARGET_COUNT` targets. Further targets need further scans."""
    target_distances = compute_pair_distances(space, queries, targets)
    scan = partial(_scan_references, space, precision, queries)
    first = slice(0, MAX_TARGET_COUNT)
    neighbors, counts, is_resolved = scan(k, targets[:, first], target_distances[:, first])
    for start in range(MAX_TARGET_COUNT, targets.shape[1], MAX_TARGET_COUNT):
        subset = slice(start, start + MAX_TARGET_COUNT)
        _, subset_counts, is_subset_resolved = scan(0, targets[:, subset], target_distances[:, subset])
        counts = torch.cat([counts, subset_counts], 1)
        is_resolved &= is_subset_resolved
    ranks = cascade.convert_counts_to_ranks(counts, queries, targets, target_distances, space.n)
    return neighbors, ranks, is_resolved


def _scan_references(
    space: Space,
    precision: Precision,
    queries: Tensor,
    k: int,
    targets: Tensor,
    target_distances: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the neighbors, the number of references that precede each target, and `is_resolved`."""
    query_count, target_count = targets.shape
    # The last of the MAX_TARGET_COUNT + 1 columns is the radius.
    exact_thresholds = pad(target_distances, (0, MAX_TARGET_COUNT + 1 - target_count))
    tie_indices = pad(targets.int(), (0, MAX_TARGET_COUNT + 1 - target_count))
    if k:
        exact_thresholds[:, -1], radius_indices = _estimate_radius(space, precision, k, queries)
        tie_indices[:, -1] = radius_indices + 1
    thresholds, margins = _widen_thresholds(precision, queries, exact_thresholds, target_count, has_radius=k > 0)

    capacity, recheck_budget = _get_list_limits(space, precision, k)
    counts = tie_indices.new_empty(query_count, MAX_TARGET_COUNT)
    list_sizes = tie_indices.new_empty(query_count)
    list_arguments = {
        "tie_indices_ptr": tie_indices,
        "counts_ptr": counts,
        "list_sizes_ptr": list_sizes,
        "lists_ptr": tie_indices.new_empty(query_count, capacity, 3),
        "capacity": capacity,
    }
    rank_counts.count_and_list[(cdiv(query_count, precision.shape.row_count),)](
        thresholds_ptr=thresholds,
        margins_ptr=margins,
        reference_count=space.n,
        target_count=target_count,
        recheck_budget=recheck_budget,
        IS_EXACT=precision.is_exact,
        **list_arguments,
        **_get_tile_arguments(space, precision, queries),
    )
    neighbors = queries.new_empty(query_count, k)
    if k or not precision.is_exact:
        rank_counts.recheck_listed[(query_count,)](
            queries_ptr=queries,
            exact_thresholds_ptr=exact_thresholds,
            neighbors_ptr=neighbors,
            k=k,
            target_count=0 if precision.is_exact else target_count,
            BUFFER_SIZE=top_k.get_buffer_size(k),
            **list_arguments,
            **exact_distances.get_launch_arguments(space),
        )
    return neighbors, counts[:, :target_count].long(), list_sizes >= 0


def _get_tile_arguments(space: Space, precision: Precision, queries: Tensor) -> dict[str, Any]:
    """Return the launch arguments of a kernel that computes tiles of distances."""
    return {
        "operands": precision.operands,
        "queries_ptr": queries,
        "query_count": len(queries),
        "NOISE_BITS": space.noise_bits if precision.is_exact else 0,
        **precision.shape.get_arguments(enable_fp_fusion=not precision.is_exact),
    }


def _estimate_radius(space: Space, precision: Precision, k: int, queries: Tensor) -> tuple[Tensor, Tensor]:
    """Return, for each query, the exact distance and the index of a reference that at least k others precede."""
    group_count = _get_group_count(k)
    stride = max(min(SAMPLE_STRIDE, space.n // (4 * group_count)), 1)
    sample_count = cdiv(space.n, stride)
    minima = precision.operands.row_norms.new_empty(len(queries), group_count)
    indices = queries.new_empty(len(queries), group_count)
    rank_counts.find_group_minima[(cdiv(len(queries), precision.shape.row_count), group_count // COLUMN_COUNT)](
        minima_ptr=minima,
        indices_ptr=indices,
        sample_count=sample_count,
        stride=stride,
        **_get_tile_arguments(space, precision, queries),
    )
    if precision.is_exact:
        distances, indices = cascade.sort_candidates(minima, indices)
        return distances[:, k].double() / precision.distance_scale, indices[:, k]
    nearest = indices.gather(1, minima.topk(k + 1, largest=False, sorted=False).indices)
    return compute_pair_distances(space, queries, nearest).amax(1), nearest[:, 0]


def _widen_thresholds(
    precision: Precision, queries: Tensor, exact_thresholds: Tensor, target_count: int, has_radius: bool
) -> tuple[Tensor, Tensor]:
    """Return the thresholds for approximate distances, and each query's margin.

    A reference below a target's threshold certainly precedes the target, and one that exceeds the threshold by more
    than the margin certainly does not. Every reference within the exact radius is below the last threshold.
    """
    dtype = precision.operands.row_norms.dtype
    thresholds = exact_thresholds * precision.distance_scale
    if precision.error_bound is None:
        margins = thresholds.new_zeros(len(queries))
    else:
        errors = precision.error_bound.select_rows(queries).compute_error(thresholds)
        errors.add_(thresholds, alpha=torch.finfo(dtype).eps)  # for the conversion to `dtype`
        margins = 2.01 * errors[:, :-1].amax(1)
        thresholds[:, :-1].sub_(errors[:, :-1])
        thresholds[:, -1].add_(errors[:, -1])
    unused_columns = slice(target_count, -1 if has_radius else None)
    thresholds[:, unused_columns] = -torch.inf
    return thresholds.to(dtype), margins.to(dtype)
