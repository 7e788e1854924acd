"""The CPU search that needs no compiler, so that a short job does not wait for one.

In a few dimensions, SciPy's k-d tree proposes candidates for the neighbors. Otherwise `approximate_distances` gives the
distances from a block of queries to all references: first in float32, then in float64 for the queries that are still
unresolved. NumPy selects the lowest, and counts those below each target. Pairs that the error bound leaves ambiguous
are recomputed exactly. Queries with many exact ties are left to `torch_backend`.

The matrix products are torch's, because NumPy's BLAS threads and torch's would spin on the same cores.
"""

import math
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from torch_corrmetrics._engine.context import ExecutionContext, split_range
from torch_corrmetrics._engine.neighbors import approximate_distances, cascade, error_bounds, torch_backend
from torch_corrmetrics._engine.neighbors.cascade import SearchStage, StageResult
from torch_corrmetrics._engine.neighbors.error_bounds import ErrorBound
from torch_corrmetrics._engine.space import Space

if TYPE_CHECKING:
    from scipy.spatial import KDTree

_MAX_KD_TREE_WIDTH = 4
_MIN_FLOAT32_COORDINATES = 2**25  # in a smaller search, converting the points takes longer than it saves
_KD_TREE_BLOCK_SIZE = 2**10  # queries per task
_CANDIDATES_PER_BATCH = 2**20  # candidates that are refined at once
_PAIRS_PER_BLOCK = 2**21
_MAX_AMBIGUOUS_TARGETS = 24  # per query; each costs a pass over the query's distances
_COLUMNS_PER_AMBIGUOUS_PAIR = 128  # with more ambiguous pairs, the next stage is faster than recomputing them


def search_neighbors(
    space: Space, queries: Tensor, k: int, targets: Tensor, context: ExecutionContext
) -> tuple[Tensor, Tensor]:
    """See `torch_corrmetrics._engine.neighbors.search_neighbors`."""
    few_candidates = cascade.get_candidate_count(k)
    many_candidates = 2 * k + 64 if k else 0  # enough for most ties with the k-th neighbor
    stages: list[SearchStage] = []
    if not targets.shape[1] and should_use_kd_tree(space):
        stages.append(partial(_search_kd_tree, space, k, k + 1))
        stages.append(partial(_search_kd_tree, space, k, many_candidates))
    else:
        is_large = len(queries) * space.n * (space.width + 32) >= _MIN_FLOAT32_COORDINATES
        first_dtype = torch.float32 if is_large and approximate_distances.supports_float32(space) else torch.float64
        stages.append(partial(_search_brute_force, space, first_dtype, k, few_candidates))
        if k or first_dtype == torch.float32:
            stages.append(partial(_search_brute_force, space, torch.float64, k, many_candidates))

    # The size of a batch bounds its memory, and its time, which is the interval of the progress bar.
    batch_size = min(_CANDIDATES_PER_BATCH // (many_candidates + targets.shape[1]), max(2**28 // space.n, 2**10))
    stages = [partial(cascade.run_in_blocks, stage, batch_size, context) for stage in stages]
    stages.append(partial(_search_by_sorting, space, k, context))
    return cascade.run_cascade(stages, queries, targets)


def should_use_kd_tree(space: Space) -> bool:
    """Return whether a k-d tree finds neighbors faster than a brute-force search."""
    return (
        space.has_coordinates and space.width <= _MAX_KD_TREE_WIDTH and not space.get_or_compute(_has_many_duplicates)
    )


def _has_many_duplicates(space: Space) -> bool:
    """Estimate whether a typical point has dozens of duplicates, which SciPy's tree would scan for every query."""
    if space.n < 2**12:
        return False
    # If each point has c duplicates, a sample of 2√n points has about 2c pairs of duplicates.
    sample_rows = np.random.default_rng(0).choice(space.n, 2 * math.isqrt(space.n), replace=False)
    _, counts = np.unique(space.points.numpy()[sample_rows], axis=0, return_counts=True)
    return int((counts * (counts - 1) // 2).sum()) > 64


def _search_by_sorting(
    space: Space, k: int, context: ExecutionContext, queries: Tensor, targets: Tensor
) -> StageResult:
    return cascade.mark_all_resolved(*torch_backend.search_neighbors(space, queries, k, targets, context))


def _search_kd_tree(space: Space, k: int, candidate_count: int, queries: Tensor, targets: Tensor) -> StageResult:
    """Select the neighbors from the `candidate_count` nearest references in SciPy's k-d tree."""
    tree, error_bound = space.get_or_compute(_build_kd_tree)
    query_points = space.points.numpy()[queries.numpy()]
    distances = np.empty((len(queries), candidate_count + 1))  # one of the results may be the query itself
    indices = np.empty(distances.shape, np.int64)

    def query_block(block: slice) -> None:
        distances[block], indices[block] = tree.query(query_points[block], candidate_count + 1, p=space.power)

    ExecutionContext(progress=False).run_parallel(query_block, slice(0, len(queries)), _KD_TREE_BLOCK_SIZE, "neighbors")
    is_candidate = (indices != queries.numpy()[:, None]) | (indices == space.n)  # SciPy pads with index n
    is_candidate[:, -1] &= ~is_candidate.all(1)  # drop the query itself, or else the last result
    distances = distances[is_candidate].reshape(-1, candidate_count) ** space.power
    indices = indices[is_candidate].reshape(-1, candidate_count)
    neighbors, is_resolved = _refine_candidates(space, distances, indices, k, queries, 1.0, error_bound)
    return neighbors, torch.empty_like(targets), is_resolved


def _build_kd_tree(space: Space) -> tuple["KDTree", ErrorBound]:
    from scipy.spatial import KDTree

    tree = KDTree(space.points.numpy()[: space.n], leafsize=16, balanced_tree=False)
    # The tree takes square roots, and updates its bounds on the distance to a node incrementally.
    return tree, error_bounds.bound_float64_difference_error(space).add_relative_error(2.0**-40)


def _search_brute_force(
    space: Space, dtype: torch.dtype, k: int, candidate_count: int, queries: Tensor, targets: Tensor
) -> StageResult:
    """Compare each query with every reference, in `dtype`."""
    if dtype == torch.float32:
        compute_rows = approximate_distances.compute_float32_rows
        error_bound = space.get_or_compute(approximate_distances.bound_float32_error)
        distance_scale = space.scale**2
    else:
        compute_rows = approximate_distances.compute_float64_rows
        error_bound = space.get_or_compute(approximate_distances.bound_float64_error)
        distance_scale = 1.0
    query_count = len(queries)
    candidate_distances = np.empty((query_count, candidate_count))
    candidates = np.empty((query_count, candidate_count), np.int64)
    ranks = np.empty(targets.shape, np.int64)
    has_ranks = np.ones(query_count, bool)
    ambiguous_pairs = []

    for block in split_range(slice(0, query_count), _PAIRS_PER_BLOCK // space.n):
        distances = compute_rows(space, queries[block]).numpy()
        block_queries = queries.numpy()[block]
        reference_rows = np.flatnonzero(block_queries < space.n)
        distances[reference_rows, block_queries[reference_rows]] = np.inf  # a query is not its own neighbor
        if k:
            candidate_distances[block], candidates[block] = _select_lowest(distances, candidate_count)
        if targets.shape[1]:
            block_bound = error_bound.select_rows(queries[block])
            ranks[block], has_ranks[block], pairs = _rank_approximately(distances, targets.numpy()[block], block_bound)
            pairs[0] += block.start
            ambiguous_pairs.append(pairs)

    if ambiguous_pairs:
        _recheck_exactly(space, queries, targets, np.concatenate(ambiguous_pairs, axis=1), ranks)
    if not k:
        return queries.new_empty(query_count, 0), torch.from_numpy(ranks), torch.from_numpy(has_ranks)
    neighbors, has_neighbors = _refine_candidates(
        space, candidate_distances.clip(min=0), candidates, k, queries, distance_scale, error_bound
    )
    return neighbors, torch.from_numpy(ranks), has_neighbors & torch.from_numpy(has_ranks)


def _select_lowest(distances: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the `count` lowest distances of each row in ascending order, padded with inf, and their columns.

    A row with too many ties gets distances of 0, which `refine_candidates` leaves unresolved.
    """
    row_count, column_count = distances.shape
    # At least `count` distances are within the `count`-th lowest minimum of any disjoint groups, and rarely many more.
    # Taking minima and comparing is many times faster than partitioning whole rows.
    group_count = min(4 * count + 67, column_count)
    group_size = column_count // group_count
    minima = distances[:, : group_size * group_count].reshape(row_count, group_size, group_count).min(axis=1)
    position = min(count, group_count) - 1
    minima.partition(position, axis=1)
    offsets = np.flatnonzero(distances <= minima[:, position, None])
    row_offsets = np.arange(row_count + 1) * column_count
    row_starts = offsets.searchsorted(row_offsets)
    sizes = np.diff(row_starts)

    capacity = max(min(sizes.max(), 2 * count + 16), count)
    offsets = offsets.take(row_starts[:-1, None] + np.arange(capacity), mode="clip")
    lowest_distances = distances.take(offsets)
    lowest_distances[np.arange(capacity) >= sizes[:, None]] = np.inf
    lowest_distances[sizes > capacity] = 0
    order = lowest_distances.argsort(axis=1)[:, :count] + np.arange(0, offsets.size, capacity)[:, None]
    return lowest_distances.take(order), offsets.take(order) - row_offsets[:-1, None]


def _refine_candidates(
    space: Space,
    distances: np.ndarray,
    indices: np.ndarray,
    k: int,
    queries: Tensor,
    distance_scale: float,
    error_bound: ErrorBound,
) -> tuple[Tensor, Tensor]:
    def compute_exact_distances(pair_queries: Tensor, references: Tensor) -> Tensor:
        return space.compute_sort_keys(pair_queries[:, None], references).mul_(distance_scale)

    neighbors, is_resolved = cascade.refine_candidates(
        torch.from_numpy(distances), torch.from_numpy(indices), k, queries, compute_exact_distances, error_bound
    )
    return neighbors.contiguous(), is_resolved


def _rank_approximately(
    distances: np.ndarray, targets: np.ndarray, error_bound: ErrorBound
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rank each target among the references that are certainly closer or certainly further.

    Returns:
        Those ranks; `is_resolved` for each query; and the ambiguous pairs of the resolved queries, as `[3, pairs]`:
        the query's row, the target's column in `targets`, and the reference.
    """
    row_count, column_count = distances.shape
    target_distances = np.take_along_axis(distances, targets, axis=1)
    # Both distances may be wrong, and the bound is evaluated at an approximate one: hence 2.5 and not 2.
    margins = 2.5 * error_bound.compute_error(torch.from_numpy(target_distances.clip(min=0)).double()).numpy()
    bounds = np.stack([target_distances - margins, target_distances + margins], axis=1).astype(target_distances.dtype)

    counts = np.empty(bounds.shape, np.int64)
    is_near = distances < bounds.max(axis=(1, 2))[:, None]  # most references are beyond every target
    for row in range(row_count):
        near_distances = distances[row].compress(is_near[row])
        near_distances.sort()
        counts[row] = near_distances.searchsorted(bounds[row])
    closer_counts = counts[:, 0]
    ambiguous_counts = counts[:, 1] - closer_counts - 1  # the target itself is between its bounds
    is_resolved = ambiguous_counts.sum(1) <= column_count // _COLUMNS_PER_AMBIGUOUS_PAIR + 2 * targets.shape[1]
    is_resolved &= np.count_nonzero(ambiguous_counts, axis=1) <= _MAX_AMBIGUOUS_TARGETS

    rows, target_columns = np.nonzero(ambiguous_counts * is_resolved[:, None])
    pairs = [np.empty((3, 0), np.int64)]
    for chunk in split_range(slice(0, len(rows)), row_count):
        row_distances = distances[rows[chunk]]
        lower_bounds, upper_bounds = bounds[rows[chunk], :, target_columns[chunk]].T[:, :, None]
        is_ambiguous = (row_distances >= lower_bounds) & (row_distances < upper_bounds)
        positions, references = np.divmod(np.flatnonzero(is_ambiguous), column_count)
        pairs.append(np.stack([rows[chunk][positions], target_columns[chunk][positions], references]))
    return closer_counts + 1, is_resolved, np.concatenate(pairs, axis=1)


def _recheck_exactly(space: Space, queries: Tensor, targets: Tensor, pairs: np.ndarray, ranks: np.ndarray) -> None:
    """Increment the `ranks` of the targets that a reference in `pairs` precedes by exact distance."""
    if not pairs.size:
        return
    rows, target_columns, references = pairs
    pair_targets = targets.numpy()[rows, target_columns]
    is_other = references != pair_targets
    rows, target_columns, references = pairs[:, is_other]
    pair_targets = pair_targets[is_other]
    both_references = torch.from_numpy(np.stack([references, pair_targets]))
    distances, target_distances = space.compute_sort_keys(queries[rows], both_references).numpy()
    is_closer = (distances < target_distances) | ((distances == target_distances) & (references < pair_targets))
    np.add.at(ranks, (rows[is_closer], target_columns[is_closer]), 1)
