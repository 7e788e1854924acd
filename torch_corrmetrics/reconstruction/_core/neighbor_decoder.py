"""Decoding by nearest neighbours."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.hashing import hash_rows
from torch_corrmetrics._engine.memory import check_fits
from torch_corrmetrics._engine.neighbors import search_neighbors
from torch_corrmetrics._engine.sorting import invert_permutation
from torch_corrmetrics._engine.space import Distance, Space
from torch_corrmetrics._metric.results import TooFewSamplesError


@dataclass(frozen=True)
class NeighborDecoder:
    """The decoder that predicts the mean output of the `k` nearest train rows."""

    k: int
    metric: Distance

    def predict_outputs(self, features: Tensor, train_outputs: Tensor, context: ExecutionContext) -> Tensor:
        """Return `[t, n]` outputs for `[n, d]` features, whose first rows have the `[m, t]` train outputs."""
        row_count = len(features)
        train_count = len(train_outputs)
        if train_count <= self.k:
            raise TooFewSamplesError(f"k={self.k} needs at least {self.k + 1} train rows, but there are {train_count}")
        description = f"Finding {self.k:,} neighbours of {row_count:,} rows"
        check_fits(64 * row_count * self.k, features.device, description, "Lower `k`.")
        space = Space(features, self.metric, reference_count=train_count)

        def average_neighbors(rows: slice) -> list[Tensor]:
            neighbors = search_neighbors(space, rows, self.k, None, context)[0]
            neighbors = _rotate_duplicates(neighbors, rows, space.points[:train_count])
            return [torch.nn.functional.embedding_bag(neighbors, train_outputs, mode="mean")]

        return context.communicator.map_rows(row_count, average_neighbors)[0].T


def _rotate_duplicates(neighbors: Tensor, rows: slice, train_points: Tensor) -> Tensor:
    """Shift each query's neighbours cyclically within their groups of identical train rows.

    The search returns the first rows of a group to every query. The score of a collapsed layer would then depend on
    those few rows alone, and have a high variance.
    """
    train_count = len(train_points)
    sorted_hashes, rows_by_group = hash_rows(train_points).sort(stable=True)
    group_sizes = sorted_hashes.unique_consecutive(return_counts=True)[1]
    if len(group_sizes) == train_count:
        return neighbors
    # For each train row: the start and size of its group in `rows_by_group`, and its offset in that group.
    positions = invert_permutation(rows_by_group)
    starts = (group_sizes.cumsum(0) - group_sizes).repeat_interleave(group_sizes)[positions]
    sizes = group_sizes.repeat_interleave(group_sizes)[positions]
    offsets = positions - starts

    queries = torch.arange(rows.start, rows.stop, device=neighbors.device)[:, None]
    train_queries = queries.clamp_max(train_count - 1)
    is_own_group = (queries < train_count) & (starts[neighbors] == starts[train_queries])
    # In its own group a query takes the rows that follow it, and so never itself.
    own_shifts = offsets[train_queries] + (neighbors < queries)
    shifts = torch.where(is_own_group, own_shifts, queries * neighbors.shape[1])
    return rows_by_group[starts[neighbors] + (offsets[neighbors] + shifts) % sizes[neighbors]]
