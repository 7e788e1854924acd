"""Sparse distances in torch, on any device."""

import torch
from torch import Tensor

from torch_corrmetrics._engine.context import split_range
from torch_corrmetrics._engine.memory import get_scratch_bytes
from torch_corrmetrics._engine.neighbors import torch_backend as neighbors_torch_backend
from torch_corrmetrics._engine.space import sum_in_order_
from torch_corrmetrics._engine.sparse import csr
from torch_corrmetrics._engine.sparse.space import SparseSpace, group_by_length


def compute_exact_distances(space: SparseSpace, first: Tensor, second: Tensor) -> Tensor:
    """Return the reduced distances of pairs of rows, by sorting the entries of each pair by column."""
    distances = space.shifts.new_zeros(len(first))
    lengths = space.stops - space.starts
    for pairs, length in group_by_length(torch.maximum(lengths[first], lengths[second])):
        first_columns, first_values = _get_padded_entries(space, first[pairs], length)
        second_columns, second_values = _get_padded_entries(space, second[pairs], length)
        columns, order = torch.cat([first_columns, second_columns], 1).sort(dim=1, stable=True)
        differences = torch.cat([first_values, -second_values], 1).gather(1, order)
        # Two entries of one column are adjacent. Add the second to the first, and set it to 0.
        is_shared = columns.diff(dim=1) == 0
        differences[:, :-1] += differences[:, 1:] * is_shared
        differences[:, 1:] *= ~is_shared
        distances[pairs] = sum_in_order_(differences.square_() if space.power == 2 else differences.abs_())
    return distances.sub_((space.shifts[first] - space.shifts[second]).square_()).clamp_(min=0)


def compute_approximate_distances(space: SparseSpace, rows: Tensor, start: int) -> Tensor:
    """Return the approximate reduced distances of `rows` to the rows from `start` on."""
    distances = space.reduced_norms[rows, None] + space.reduced_norms[start:]
    for part in split_range(slice(0, len(rows)), get_scratch_bytes(space.device) // (16 * space.width)):
        distances[part] -= _sum_shared_terms(space, rows[part]).T[:, start:]
    return distances.sub_((space.shifts[rows, None] - space.shifts[start:]).square_()).clamp_(min=0)


def search(space: SparseSpace, queries: Tensor, k: int, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the neighbors and ranks, by sorting whole rows of approximate distances."""
    return neighbors_torch_backend.search_neighbors(space, queries, k, targets, space.context)


def _sum_shared_terms(space: SparseSpace, rows: Tensor) -> Tensor:
    """Return `[n, len(rows)]`: what the shared columns of each pair subtract from the sum of its reduced norms."""
    matrix = space.get_or_compute(_build_matrix)
    queries = csr.get_dense_rows(matrix, rows).T.contiguous()
    if space.power == 2:
        return (matrix @ queries).mul_(2)
    totals = queries.new_zeros(space.n, len(rows))
    entry_rows = space.get_or_compute(_compute_entry_rows)
    for entries in split_range(slice(0, len(entry_rows)), get_scratch_bytes(space.device) // (48 * len(rows))):
        values = matrix.values()[entries, None]
        query_values = queries.index_select(0, matrix.col_indices()[entries])
        terms = (values.abs() + query_values.abs()).sub_((values - query_values).abs_())
        totals.index_add_(0, entry_rows[entries], terms)
    return totals


def _get_padded_entries(space: SparseSpace, rows: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Return the columns and the float64 values of `rows`, padded with the column −1 and the value 0."""
    indices, is_entry = space.get_entry_indices(rows, length)
    return space.entry_columns[indices].masked_fill_(~is_entry, -1), space.values[indices].double().mul_(is_entry)


def _build_matrix(space: SparseSpace) -> Tensor:
    return csr.from_ranges(space.starts, space.stops, space.entry_columns, space.values.double(), space.width)


def _compute_entry_rows(space: SparseSpace) -> Tensor:
    return csr.compute_entry_rows(space.get_or_compute(_build_matrix))
