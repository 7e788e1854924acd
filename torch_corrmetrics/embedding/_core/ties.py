"""A neighbour search that breaks ties between equal distances pseudo-randomly, as slight noise would.

The engine breaks a tie in favour of the lower row number. So `x_high` and `x_low` are each searched with their rows in
a different pseudo-random order. With one order for both, samples that merely tie would be neighbours in both spaces.

If many distances tie, the first rows of a single order are the neighbours of every query, and the score has a high
variance. The queries are then split into tie groups, and each group uses a different cyclic shift of the order.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from torch_corrmetrics._distributed.communicator import LOCAL_COMMUNICATOR
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.hashing import sample_row_indices
from torch_corrmetrics._engine.memory import get_scratch_bytes
from torch_corrmetrics._engine.neighbors import compute_all_ranks, compute_pair_distances, search_neighbors
from torch_corrmetrics._engine.sorting import argsort, invert_permutation
from torch_corrmetrics._engine.space import Space

# The frequency of ties is estimated from the distances of up to 16 of 32 random "probe" samples to the other 31.
_PROBE_COUNT = 32
_MAX_PROBE_QUERY_COUNT = 16
_PERMUTATION_SEED = -1  # negative, so that it differs from every user's `seed`
_PROPORTION_TOLERANCE = 1e-5  # the relative rounding error in the distances of a multiple of float32 data
_MAX_UNSORTED_VALUE_COUNT = 2**16  # for queries with fewer coordinates in all, sorting them costs more than it saves
_MAX_CACHED_SAMPLE_COUNT = 2**13  # for few samples, creating a `_RowOrder` takes a tenth of the whole search


class _RowOrder(NamedTuple):
    """The tie-breaking order of a space, and its probes. It may be shared between calls, so never modify it."""

    index_of_row: Tensor
    row_of_index: Tensor
    probes: Tensor  # canonical indices
    probe_rows: Tensor  # [q]: the rows of the first q probes
    other_probe_rows: Tensor  # [q, probes − 1]: for each of those, the rows of the other probes


def _create_row_order(
    sample_count: int, reference_count: int, uses_second_permutation: bool, device: torch.device
) -> _RowOrder:
    random_count = reference_count if uses_second_permutation else _PROBE_COUNT
    random_indices = sample_row_indices(reference_count, random_count, _PERMUTATION_SEED, device)
    index_of_row = torch.arange(sample_count, device=device)
    if uses_second_permutation:
        index_of_row[:reference_count] = random_indices
    row_of_index = invert_permutation(index_of_row)
    probes = random_indices[:_PROBE_COUNT]
    probe_rows = row_of_index[probes]
    other_rows = probe_rows.repeat(2)[1:].unfold(0, len(probes) - 1, 1)  # row i omits probe i
    query_count = min(max(reference_count // 64, 2), _MAX_PROBE_QUERY_COUNT)
    return _RowOrder(
        index_of_row, row_of_index, probes, probe_rows[:query_count], other_rows[:query_count].contiguous()
    )


_get_cached_row_order = lru_cache(maxsize=16)(_create_row_order)


class ShuffledSpace:
    """`x_high` or `x_low` with its rows in tie-breaking order. The methods take and return canonical indices.

    Args:
        create_space: takes sample indices, and returns the `Space` of those samples in that order.
        canonical_order: the sample indices in canonical order (see `Dataset`).
        reference_count: only this many leading samples can be neighbours.
        uses_second_permutation: whether the canonical order is shuffled again, as for `x_low`.
        context: how to run.

    Attributes:
        space: the points, in tie-breaking order.
    """

    def __init__(
        self,
        create_space: Callable[[Tensor], Space],
        canonical_order: Tensor,
        reference_count: int,
        uses_second_permutation: bool,
        context: ExecutionContext,
    ) -> None:
        is_small = canonical_order.is_cpu and len(canonical_order) <= _MAX_CACHED_SAMPLE_COUNT
        get_row_order = _get_cached_row_order if is_small else _create_row_order
        self._row_order = get_row_order(
            len(canonical_order), reference_count, uses_second_permutation, canonical_order.device
        )
        self._index_of_row = self._row_order.index_of_row
        self._row_of_index = self._row_order.row_of_index
        self._sample_of_row = canonical_order.take(self._index_of_row)
        self._create_space = create_space
        self._context = context
        self.space = create_space(self._sample_of_row)
        self._shifted_spaces: dict[int, Space] = {}  # holds only the most recently used shift

    def search(self, queries: Tensor, k: int, targets: Tensor, context: ExecutionContext) -> tuple[Tensor, Tensor]:
        """Return the `[m, k]` nearest neighbours of `[m]` queries, and the `[m, t]` ranks of their `[m, t]` targets.

        Each rank of `context.communicator` searches one shard of the queries, and receives all the results.
        """
        query_rows = self._row_of_index.take(queries)
        target_rows = self._row_of_index.take(targets)
        if context.communicator.world_size == 1 and len(queries) * self.space.width <= _MAX_UNSORTED_VALUE_COUNT:
            neighbor_rows, ranks = self._search_rows(query_rows, k, target_rows, context)
        else:
            # With ascending rows the engine can use the symmetry of the distances, and a shard spans few tie groups.
            by_row = argsort(query_rows)
            results = context.communicator.map_rows(
                len(queries),
                lambda shard: self._search_rows(query_rows[by_row[shard]], k, target_rows[by_row[shard]], context),
            )
            by_query = invert_permutation(by_row)
            neighbor_rows, ranks = (result.index_select(0, by_query) for result in results)
        return self._index_of_row.take(neighbor_rows), ranks

    def search_in_blocks(self, queries: Tensor, neighbor_counts: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Search for at least `neighbor_counts[i]` neighbours of `queries[i]`, in this process and in bounded memory.

        Yields the positions in `queries` of each block, and the neighbours of that block.
        """
        context = replace(self._context, communicator=LOCAL_COMMUNICATOR)
        by_row = argsort(self._row_of_index.take(queries))
        remaining = by_row[neighbor_counts[by_row].argsort(descending=True, stable=True)]
        while len(remaining):
            k = int(neighbor_counts[remaining[0]])
            block_size = max(get_scratch_bytes(queries.device) // (16 * k), 1)
            positions = remaining[:block_size]
            remaining = remaining[block_size:]
            yield positions, self.search(queries[positions], k, queries.new_empty(len(positions), 0), context)[0]

    def compute_all_ranks(self, queries: Tensor, context: ExecutionContext) -> Tensor:
        """Return the `[m, n]` rank of every sample for each query, in this process. They agree with `search`."""
        query_rows = self._row_of_index[queries]
        return compute_all_ranks(self.space, query_rows, self._get_shifts(query_rows), self._index_of_row, context)

    def compute_distances(self, queries: Tensor, others: Tensor) -> Tensor:
        """Return the float64 distances from `[m]` queries to their `[m, k]` others, in this process."""
        query_rows = self._row_of_index.take(queries)
        other_rows = self._row_of_index.take(others)
        return self.space.convert_to_distances_(
            compute_pair_distances(self.space, query_rows, other_rows, self._context)
        )

    @cached_property
    def tie_group_count(self) -> int:
        """The mean number of probes that tie for nearest. This many groups give about 32·k distinct neighbours."""
        is_nearest = self._probe_distances == self._probe_distances.amin(1, keepdim=True)
        return int(is_nearest.sum()) // len(is_nearest)

    def is_multiple_of(self, other: "ShuffledSpace") -> bool:
        """Whether the distances of the two spaces differ only by a constant factor."""
        if not _are_proportional(self._probe_distances, other._probe_distances):
            return False
        # The probes may also be equidistant in two unrelated spaces, so compare their distances to all samples.
        for probe in self._row_order.probes[:_MAX_PROBE_QUERY_COUNT].split(1):
            others = self._index_of_row[self._index_of_row != probe][None]
            if not _are_proportional(self.compute_distances(probe, others), other.compute_distances(probe, others)):
                return False
        return True

    @cached_property
    def _probe_distances(self) -> Tensor:
        order = self._row_order
        return self.space.convert_to_distances_(
            compute_pair_distances(self.space, order.probe_rows, order.other_probe_rows, self._context)
        )

    def _get_shifts(self, query_rows: Tensor) -> Tensor:
        """Return the cyclic shift of each query's tie group, which is the row that wins the query's ties."""
        outside_count = len(self._index_of_row) - self.space.n  # the queries that are not references, if any
        first_row = self.space.n if outside_count else 0
        tie_groups = (query_rows - first_row) * self.tie_group_count // (outside_count or self.space.n)
        return tie_groups * self.space.n // self.tie_group_count

    def _search_rows(
        self, query_rows: Tensor, k: int, target_rows: Tensor, context: ExecutionContext
    ) -> tuple[Tensor, Tensor]:
        if self.tie_group_count == 1:
            return search_neighbors(self.space, query_rows, k, target_rows, context)
        reference_count = self.space.n
        neighbor_rows = query_rows.new_empty(len(query_rows), k)
        ranks = torch.empty_like(target_rows)
        shifts = self._get_shifts(query_rows)
        for shift in shifts.unique().tolist():
            is_in_group = shifts == shift
            rows = query_rows[is_in_group]
            shifted_rows = torch.where(rows < reference_count, rows - shift, rows)
            shifted_targets = (target_rows[is_in_group] - shift) % reference_count
            shifted_neighbors, ranks[is_in_group] = search_neighbors(
                self._get_shifted_space(shift), shifted_rows, k, shifted_targets, context
            )
            neighbor_rows[is_in_group] = (shifted_neighbors + shift) % reference_count
        return neighbor_rows, ranks

    def _get_shifted_space(self, shift: int) -> Space:
        if shift == 0:
            return self.space
        if shift not in self._shifted_spaces:
            self._shifted_spaces.clear()  # frees the previous copy before the next is allocated
            references = self._sample_of_row[: self.space.n]
            order = torch.cat([references.roll(-shift), self._sample_of_row[self.space.n :]])
            self._shifted_spaces[shift] = self._create_space(order)
        return self._shifted_spaces[shift]


def _are_proportional(first_distances: Tensor, second_distances: Tensor) -> bool:
    first_scaled = first_distances / first_distances.amax(1, keepdim=True)
    second_scaled = second_distances / second_distances.amax(1, keepdim=True)
    # A row of zeros is proportional to any row. It gives NaN, which exceeds no tolerance.
    return not ((first_scaled - second_scaled).abs_() > _PROPORTION_TOLERANCE * first_scaled).any()
