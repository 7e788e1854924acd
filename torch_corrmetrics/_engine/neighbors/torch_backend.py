"""The search by sorting whole rows of distances, for any device and any kind of space.

1. Compute a block of approximate float64 distances, with a matrix product where the metric allows one.
2. Replace the lowest bits of each distance by the reference's index. Non-negative floats sort like their bits, so one
   integer sort of these *sort keys* orders the distances, breaks their ties, and tells which reference is where.
3. Find the runs of sort keys that are closer together than their error bound, and sort those by exact distance.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from torch_corrmetrics._engine import memory
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.neighbors import approximate_distances
from torch_corrmetrics._engine.neighbors.cascade import get_candidate_count
from torch_corrmetrics._engine.neighbors.error_bounds import ErrorBound
from torch_corrmetrics._engine.space import Space

_EPSILON = torch.finfo(torch.float64).eps
_INFINITY_BITS = 0x7FF0000000000000
_MAX_BYTES_PER_PAIR = 128  # reached if every pair is ambiguous
_PAIRS_PER_SORT_TASK = 2**16


def search_neighbors(
    space: Space, queries: Tensor, k: int, targets: Tensor, context: ExecutionContext
) -> tuple[Tensor, Tensor]:
    """See `torch_corrmetrics._engine.neighbors.search_neighbors`."""
    sorter = space.get_or_compute(_RowSorter)
    neighbors = queries.new_empty(len(queries), k)
    ranks = torch.empty_like(targets)
    for block in context.iterate_blocks(slice(0, len(queries)), _get_block_size(space), "neighbors"):
        order = sorter.sort_references(space, queries[block], k, targets[block])
        neighbors[block] = order[:, :k]
        if targets.shape[1]:
            ranks[block] = _invert_rows(order, sorter.ranks).gather(1, targets[block])
    return neighbors, ranks


def compute_all_ranks(
    space: Space, queries: Tensor, tie_starts: Tensor, columns: Tensor, context: ExecutionContext
) -> Tensor:
    """See `torch_corrmetrics._engine.neighbors.compute_all_ranks`."""
    sorter = space.get_or_compute(_RowSorter)
    ranks = memory.empty((len(queries), space.n), torch.int32, space.device)
    sorted_ranks = sorter.ranks % space.n  # the query sorts last, and has rank 0
    is_in_order = torch.equal(columns, sorter.indices)
    for tie_start in tie_starts.unique().tolist():
        rows = (tie_starts == tie_start).nonzero()[:, 0]
        for block in context.iterate_blocks(slice(0, len(rows)), _get_block_size(space), "ranks"):
            block_queries = queries[rows[block]]
            no_targets = block_queries.new_empty(len(block_queries), 0)
            order = sorter.sort_references(space, block_queries, space.n, no_targets, tie_start)
            ranks[rows[block]] = _invert_rows(order if is_in_order else columns.take(order), sorted_ranks)
    return ranks


def compute_pair_distances(space: Space, queries: Tensor, references: Tensor, context: ExecutionContext) -> Tensor:
    """See `torch_corrmetrics._engine.neighbors.compute_pair_distances`."""
    return space.compute_sort_keys(queries[:, None], references)


class _RowSorter:
    """Sorts the references of one space by their distance from a query. The space caches it, and is passed to it.

    Attributes:
        indices: 0 to n − 1.
        ranks: 1 to n, as int32.
        index_mask: the bits of a sort key that hold an index.
        error_bound: the error of a sort key that is read as a float64, or None if the sort keys order exactly.
    """

    def __init__(self, space: Space) -> None:
        self.indices = torch.arange(space.n, device=space.device)
        self.ranks = self.indices.int() + 1
        self.index_mask = 2 ** space.n.bit_length() - 1
        self.error_bound: ErrorBound | None = None
        # On a coarse grid the distances are integers that leave the index bits free.
        if space.grid is None or 4 * space.grid.span * (self.index_mask + 1) >= 2**52:
            error_bound = approximate_distances.bound_float64_error(space)
            self.error_bound = error_bound.add_relative_error(2 * _EPSILON * self.index_mask)

    def sort_references(self, space: Space, queries: Tensor, k: int, targets: Tensor, tie_start: int = 0) -> Tensor:
        """Return each query's references, nearest first. The first `k` and the `targets` are at their exact positions.

        A query itself sorts last. Without targets, the rows may be truncated after `k` columns. Of equal distances,
        that of reference `tie_start` is first.
        """
        sort_keys = self._compute_sort_keys(space, queries, tie_start)
        error_bound = None if self.error_bound is None else self.error_bound.select_rows(queries)
        sort_keys = _sort_rows(sort_keys) if targets.shape[1] else _sort_lowest(sort_keys, k, error_bound)
        if error_bound is not None:
            self._fix_order(space, sort_keys, queries, k, targets, error_bound, tie_start)
        order = sort_keys.bitwise_and_(self.index_mask)
        return order.add_(tie_start).remainder_(space.n) if tie_start else order

    def _compute_sort_keys(self, space: Space, queries: Tensor, tie_start: int) -> Tensor:
        distances = approximate_distances.compute_float64_rows(space, queries)
        # Clearing the sign bit brings a distance that was rounded below 0 no further from the exact one.
        sort_keys = distances.view(torch.int64).bitwise_and_(2**63 - 1 - self.index_mask)
        own_columns = queries.clamp(max=space.n - 1)[:, None]
        is_reference = own_columns == queries[:, None]
        max_sort_key = _INFINITY_BITS - 1 - self.index_mask  # still a finite float64
        sort_keys.scatter_(1, own_columns, torch.where(is_reference, max_sort_key, sort_keys.gather(1, own_columns)))
        return sort_keys.bitwise_or_(self.indices.roll(tie_start))

    def _fix_order(
        self,
        space: Space,
        sort_keys: Tensor,
        queries: Tensor,
        k: int,
        targets: Tensor,
        error_bound: ErrorBound,
        tie_start: int,
    ) -> None:
        """Sort exactly, in place, each run of ambiguous sort keys that holds a target or one of the first `k`."""
        distances = sort_keys.view(torch.float64)
        gaps = distances.diff(dim=1)
        # One margin per row excludes most gaps cheaply. It ignores the last sort key, which may be the query's own.
        is_close = gaps <= 3 * error_bound.compute_error(distances[:, :-1][:, -1:])
        rows, positions = is_close.nonzero().T
        if not len(rows):
            return
        margins = 3 * error_bound.select_rows(rows).compute_error(distances[rows, positions, None])
        is_close[rows, positions] = gaps[rows, positions] <= margins[:, 0]

        is_close_to_previous = pad(is_close, (1, 0))
        rows, positions = (is_close_to_previous | pad(is_close, (0, 1))).nonzero().T
        runs = (~is_close_to_previous[rows, positions]).cumsum(0) - 1
        ambiguous_keys = sort_keys[rows, positions]
        references = ((ambiguous_keys & self.index_mask) + tie_start) % space.n
        is_target = is_close.new_zeros(len(queries), space.n).scatter_(1, targets, True)
        is_run_requested = torch.zeros_like(runs, dtype=torch.bool)
        is_run_requested[runs[(positions < k) | is_target[rows, references]]] = True
        selection = is_run_requested[runs].nonzero()[:, 0]
        rows, positions, runs, ambiguous_keys, references = (
            values[selection] for values in (rows, positions, runs, ambiguous_keys, references)
        )

        exact_distances = space.compute_sort_keys(queries[rows], references)
        tie_ranks = ambiguous_keys & self.index_mask
        distance_steps = exact_distances.diff()
        is_in_order = (distance_steps > 0) | ((distance_steps == 0) & (tie_ranks.diff() > 0)) | (runs.diff() != 0)
        if not is_in_order.all():  # duplicates are usually in order already
            order = tie_ranks.argsort(stable=True)
            distance_bits = exact_distances.view(torch.int64) & 2**63 - 1  # integers sort faster than floats
            for criterion in (distance_bits, runs):
                order = order[criterion[order].argsort(stable=True)]
            sort_keys[rows, positions] = ambiguous_keys[order]


def _get_block_size(space: Space) -> int:
    return memory.get_scratch_bytes(space.device) // (_MAX_BYTES_PER_PAIR * space.n)


def _sort_rows(sort_keys: Tensor) -> Tensor:
    """Sort each row. On a CPU this is in place, with NumPy's vectorized sort, which is many times faster."""
    if not sort_keys.is_cpu:
        return sort_keys.sort(dim=1).values
    array = sort_keys.numpy()
    block_size = _PAIRS_PER_SORT_TASK // array.shape[1]
    context = ExecutionContext(progress=False)
    context.run_parallel(lambda block: array[block].sort(axis=1), slice(0, len(array)), block_size, "sorting")
    return sort_keys


def _sort_lowest(sort_keys: Tensor, k: int, error_bound: ErrorBound | None) -> Tensor:
    """Return the start of each sorted row if that certainly holds the `k` nearest references, else the whole rows."""
    candidate_count = get_candidate_count(k)
    if 4 * candidate_count > sort_keys.shape[1]:
        return _sort_rows(sort_keys)
    if sort_keys.is_cpu:
        sort_keys.numpy().partition(candidate_count, axis=1)
        lowest_keys = _sort_rows(sort_keys[:, :candidate_count].clone())
    else:
        lowest_keys = sort_keys.topk(candidate_count, largest=False).values
    if error_bound is None:
        return lowest_keys
    distances = lowest_keys.view(torch.float64)
    kth_distances = distances[:, k - 1 : k]
    has_all_neighbors = distances[:, -1:] - kth_distances > 3 * error_bound.compute_error(kth_distances)
    return lowest_keys if has_all_neighbors.all() else _sort_rows(sort_keys)


def _invert_rows(permutations: Tensor, values: Tensor) -> Tensor:
    """Return the matrix that has `values[j]` in row i at column `permutations[i, j]`."""
    return values.new_empty(permutations.shape).scatter_(1, permutations, values.expand(permutations.shape))
