"""Searching in stages: the fastest precision first, then slower ones for the queries that it left unresolved."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.fallback import KernelVariant, try_backend
from torch_corrmetrics._engine.neighbors.error_bounds import ErrorBound

# Neighbors `[m, k]`, target ranks `[m, t]` and `is_resolved` `[m]`. The values of an unresolved query are arbitrary.
type StageResult = tuple[Tensor, Tensor, Tensor]
# Takes queries `[m]` and targets `[m, t]`.
type SearchStage = Callable[[Tensor, Tensor], StageResult]


def run_cascade(stages: Iterable[SearchStage], queries: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Run each stage on the queries that are still unresolved. The last stage must resolve all of its queries."""
    first_stage, *later_stages = stages
    neighbors, ranks, is_resolved = first_stage(queries, targets)
    pending_rows = (~is_resolved).nonzero()[:, 0]
    for stage in later_stages:
        if not len(pending_rows):
            break
        neighbors[pending_rows], ranks[pending_rows], is_resolved = stage(queries[pending_rows], targets[pending_rows])
        pending_rows = pending_rows[~is_resolved]
    if len(pending_rows):
        raise RuntimeError(
            f"Neighbor search failed for {len(pending_rows)} queries at float64 precision. "
            "Check the input for NaN or inf, or set `validate_args=True`."
        )
    return neighbors, ranks


def make_stage_optional(stage: SearchStage, variant: KernelVariant, k: int) -> SearchStage:
    """Wrap `stage` so that a failure to compile or launch it leaves all queries to the next stage."""

    def run_stage(queries: Tensor, targets: Tensor) -> StageResult:
        result = try_backend(variant, lambda: stage(queries, targets))
        if result is not None:
            return result
        is_resolved = torch.zeros_like(queries, dtype=torch.bool)
        return queries.new_empty(len(queries), k), torch.empty_like(targets), is_resolved

    return run_stage


def run_in_blocks(
    stage: SearchStage, block_size: int, context: ExecutionContext, queries: Tensor, targets: Tensor
) -> StageResult:
    """Run `stage` on `block_size` queries at a time."""
    blocks = context.iterate_blocks(slice(0, len(queries)), block_size, "neighbors")
    results = [stage(queries[block], targets[block]) for block in blocks]
    if len(results) == 1:
        return results[0]
    neighbors, ranks, is_resolved = map(torch.cat, zip(*results, strict=True))
    return neighbors, ranks, is_resolved


def mark_all_resolved(neighbors: Tensor, ranks: Tensor) -> StageResult:
    """Return the result of a stage that is exact."""
    return neighbors, ranks, torch.ones(len(ranks), dtype=torch.bool, device=ranks.device)


def sort_candidates(distances: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Sort each row's candidates by distance, then by reference index."""
    indices, index_order = indices.sort(dim=1)
    distances, distance_order = distances.gather(1, index_order).sort(dim=1, stable=True)
    return distances, indices.gather(1, distance_order)


def convert_counts_to_ranks(
    counts: Tensor, queries: Tensor, targets: Tensor, target_distances: Tensor, reference_count: int
) -> Tensor:
    """Return the ranks, given how many references precede each target, including the query itself.

    The query supplies the 1 of a rank, unless it is no reference, or the target is its duplicate with a lower index.
    """
    queries = queries[:, None]
    return counts + ((queries >= reference_count) | ((target_distances == 0) & (queries > targets)))


def get_candidate_count(k: int) -> int:
    """Return how many approximately nearest references nearly always include the exact `k` nearest."""
    return k + 4 + k // 16 if k else 0


def refine_candidates(
    distances: Tensor,
    indices: Tensor,
    k: int,
    queries: Tensor,
    compute_exact_distances: Callable[[Tensor, Tensor], Tensor],
    error_bound: ErrorBound,
) -> tuple[Tensor, Tensor]:
    """Select the exact `k` nearest of each query's candidates.

    Args:
        distances: `[m, c]` float64, c > k: the lowest approximate distances in ascending order, padded with inf.
        indices: `[m, c]`, their references. It is overwritten.
        k: the number of neighbors.
        queries: `[m]` row indices.
        compute_exact_distances: takes `[p]` queries and `[p, 1]` references. Its scale is that of `distances`.
        error_bound: the error of `distances`, for every row of the space.

    Returns:
        The neighbors `[m, k]`, and `is_resolved` `[m]`, which is false if a reference that is no candidate may be one.
    """
    # Two distances may both be wrong, and the bound is evaluated at an approximate one: hence 3 and not 2.
    kth_distances = distances[:, k - 1 : k]
    margins = 3 * error_bound.select_rows(queries).compute_error(kth_distances)
    max_neighbor_distances = kth_distances + margins
    is_resolved = distances[:, -1] > max_neighbor_distances[:, 0]

    is_close_to_next = (distances.diff(dim=1) <= margins) & (distances[:, 1:] <= max_neighbor_distances)
    rows = (is_close_to_next.any(1) & is_resolved).nonzero()[:, 0]
    if len(rows):
        is_ambiguous = torch.nn.functional.pad(is_close_to_next[rows], (0, 1))
        is_ambiguous |= is_ambiguous.roll(1, dims=1)
        pair_rows, pair_columns = is_ambiguous.nonzero().T
        row_indices = indices[rows]
        row_distances = distances[rows]
        references = row_indices[pair_rows, pair_columns, None]
        row_distances[pair_rows, pair_columns] = compute_exact_distances(queries[rows][pair_rows], references)[:, 0]
        # A candidate beyond the margin is no neighbor, however its approximate distance compares with exact ones.
        row_distances.masked_fill_(distances[rows] > max_neighbor_distances[rows], torch.inf)
        indices[rows] = sort_candidates(row_distances, row_indices)[1]
    return indices[:, :k], is_resolved
