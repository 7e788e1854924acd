"""Sparse distances with SciPy, in threads on the CPU. Unlike `torch_backend`, it visits only the shared columns."""

import math

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from torch_corrmetrics._engine.sparse import csr
from torch_corrmetrics._engine.sparse.space import SparseSpace
from torch_corrmetrics._engine.sparse.torch_backend import search

__all__ = ["compute_approximate_distances", "compute_exact_distances", "search"]

_TASK_ENTRY_COUNT = 2**18
_MIN_TASK_PAIR_COUNT = 2**15  # for fewer pairs, the calls of SciPy take longer than the product
_MAX_TASK_TERM_COUNT = 2**19  # a task holds its terms in memory


def compute_exact_distances(space: SparseSpace, first: Tensor, second: Tensor) -> Tensor:
    """Return the reduced distances of pairs of rows, from the sparse difference of the rows."""
    matrix = space.get_or_compute(_build_matrix)
    lengths = space.stops - space.starts
    blocks = list(csr.split_rows(csr.compute_offsets(lengths[first] + lengths[second]), _TASK_ENTRY_COUNT))
    distances = np.empty(len(first))

    def process_blocks(part: slice) -> None:
        for pairs in blocks[part]:
            differences = _select_rows(matrix, first[pairs]) - _select_rows(matrix, second[pairs])
            terms = np.square(differences.data) if space.power == 2 else np.abs(differences.data)
            pair_indices = np.arange(differences.shape[0]).repeat(np.diff(differences.indptr))
            # `bincount` adds in the order of the columns, as the definition requires.
            distances[pairs] = np.bincount(pair_indices, terms, differences.shape[0])

    space.context.run_parallel(process_blocks, slice(0, len(blocks)), 1, "distances")
    return torch.from_numpy(distances).sub_((space.shifts[first] - space.shifts[second]).square_()).clamp_(min=0)


def compute_approximate_distances(space: SparseSpace, rows: Tensor, start: int) -> Tensor:
    """Return the approximate reduced distances of `rows` to the rows from `start` on."""
    matrix = space.get_or_compute(_build_matrix)
    transposed = space.get_or_compute(_build_transposed_matrix)
    norms = space.reduced_norms.numpy()
    shifts = space.shifts.numpy()
    has_shifts = shifts.any()
    distances = np.empty((len(rows), space.n - start))

    def process_rows(part: slice) -> None:
        row_indices = rows[part].numpy()
        block = np.add(norms[row_indices, None], norms[start:], out=distances[part])
        block -= _sum_shared_terms(_select_rows(matrix, rows[part]), transposed, space.power)[:, start:]
        if has_shifts:
            block -= np.square(shifts[row_indices, None] - shifts[start:])
        np.maximum(block, 0, out=block)

    balanced_size = max(math.ceil(len(rows) / (2 * torch.get_num_threads())), _MIN_TASK_PAIR_COUNT // space.n)
    max_size = _MAX_TASK_TERM_COUNT / (space.n * (1 + space.mean_shared_column_count))
    task_size = min(balanced_size, math.ceil(max_size))
    space.context.run_parallel(process_rows, slice(0, len(rows)), task_size, "distances")
    return torch.from_numpy(distances)


def _sum_shared_terms(queries: csr_array, transposed: csr_array, power: int) -> np.ndarray:
    """Return `[len(queries), n]`: what the shared columns of each pair subtract from the sum of its reduced norms."""
    # Unlike a sparse matrix product, this needs no pass to count the entries of the result.
    shared = transposed[queries.indices]  # for each entry of a query, the entries of its column
    column_lengths = np.diff(shared.indptr)
    if power == 2:
        terms = np.multiply(shared.data, (2 * queries.data).repeat(column_lengths), out=shared.data)
    else:
        query_values = queries.data.repeat(column_lengths)
        terms = np.abs(query_values) + np.abs(shared.data) - np.abs(query_values - shared.data)
    # A row of this matrix has all terms of one query, and `toarray` sums its duplicate entries.
    shape = (queries.shape[0], transposed.shape[1])
    return csr_array((terms, shared.indices, shared.indptr[queries.indptr]), shape=shape).toarray()


def _select_rows(matrix: csr_array, rows: Tensor) -> csr_array:
    selected = matrix[rows.numpy()]
    selected.data = selected.data.astype(np.float64, copy=False)
    return selected


def _build_matrix(space: SparseSpace) -> csr_array:
    matrix = csr.from_ranges(space.starts, space.stops, space.entry_columns, space.values, space.width)
    parts = (matrix.values().numpy(), matrix.col_indices().numpy(), matrix.crow_indices().numpy())
    return csr_array(parts, shape=(space.n, space.width))


def _build_transposed_matrix(space: SparseSpace) -> csr_array:
    transposed = space.get_or_compute(_build_matrix).T.tocsr()
    transposed.data = transposed.data.astype(np.float64, copy=False)
    return transposed
