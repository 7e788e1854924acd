"""Sparse distances and the sparse search with compiled kernels, in threads on the CPU."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from torch_corrmetrics._engine.sparse import cpu_kernels
from torch_corrmetrics._engine.sparse.cpu_kernels import ColumnIndex, SparseRows, SparseSearchState
from torch_corrmetrics._engine.sparse.space import SparseSpace

_MAX_INDEX_ENTRY_COUNT = 2**22  # an index copies its entries, so it must stay small relative to the data
_MAX_INDEX_ROW_COUNT = 2**15  # its row indices are uint16, and one query's distances to them stay in the cache
_TASK_COST = 2**21  # entries visited per task of a thread: a few ms, so that Ctrl-C is handled promptly


def compute_exact_distances(space: SparseSpace, first: Tensor, second: Tensor) -> Tensor:
    """Return the reduced distances of pairs of rows, by merging the entries of each pair."""
    rows = space.get_or_compute(_convert_rows)
    first_rows = first.cpu().numpy()
    second_rows = second.cpu().numpy()
    distances = np.empty(len(first))

    def process_pairs(pairs: slice) -> None:
        cpu_kernels.fill_exact_distances(rows, first_rows[pairs], second_rows[pairs], distances[pairs])

    task_size = _get_task_size(len(first), space.mean_row_length)
    space.context.run_parallel(process_pairs, slice(0, len(first)), task_size, "distances")
    return torch.from_numpy(distances).to(space.device)


def compute_approximate_distances(space: SparseSpace, rows: Tensor, start: int) -> Tensor:
    """Return the approximate reduced distances of `rows` to the rows from `start` on."""
    sparse_rows = space.get_or_compute(_convert_rows)
    # Callers request one block of rows after another, so the indices are cached.
    column_indices = [index for index in space.get_or_compute(_build_column_indices) if index.stop > start]
    queries = rows.cpu().numpy()
    distances = np.empty((len(rows), space.n - start))

    def process_queries(part: slice) -> None:
        for index in column_indices:
            cpu_kernels.fill_approximate_rows(sparse_rows, index, queries[part], start, distances[part])

    task_size = _get_queries_per_task(space, len(rows), space.n - start)
    space.context.run_parallel(process_queries, slice(0, len(rows)), task_size, "distances")
    return torch.from_numpy(distances).to(space.device)


def search(space: SparseSpace, queries: Tensor, k: int, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the neighbors and ranks. Only one `ColumnIndex` exists at a time, and all queries scan it."""
    rows = space.get_or_compute(_convert_rows)
    error_bound = space.relative_error_bound
    heap_shape = (len(queries), k)
    state = SparseSearchState(
        queries=queries.cpu().numpy(),
        targets=targets.cpu().numpy(),
        target_distances=space.compute_sort_keys(queries[:, None], targets).cpu().numpy(),
        ranks=np.ones(targets.shape, np.int64),
        distances=np.full(heap_shape, np.inf),
        neighbors=np.zeros(heap_shape, np.int64),
        upper_bounds=np.full(heap_shape, np.inf),
        upper_bound_rows=np.zeros(heap_shape, np.int64),
    )

    def process_queries(index: ColumnIndex, part: slice) -> None:
        cpu_kernels.scan_index(rows, index, error_bound, SparseSearchState(*(field[part] for field in state)))

    for index in _iterate_column_indices(space):
        task_size = _get_queries_per_task(space, len(queries), index.stop - index.start)
        space.context.run_parallel(partial(process_queries, index), slice(0, len(queries)), task_size, "neighbors")
    return torch.from_numpy(state.neighbors).to(space.device), torch.from_numpy(state.ranks).to(space.device)


def _convert_rows(space: SparseSpace) -> SparseRows:
    tensors = (space.starts, space.stops, space.entry_columns, space.values, space.shifts, space.reduced_norms)
    starts, stops, columns, values, shifts, norms = (tensor.cpu().contiguous().numpy() for tensor in tensors)
    return SparseRows(starts, stops, columns, values, shifts, norms, space.power == 2, 1 << space.noise_bits)


def _iterate_column_indices(space: SparseSpace) -> Iterator[ColumnIndex]:
    row_count = min(_MAX_INDEX_ENTRY_COUNT // space.mean_row_length, _MAX_INDEX_ROW_COUNT)
    for rows in space.context.iterate_blocks(slice(0, space.n), row_count, "neighbors"):
        yield cpu_kernels.build_column_index(space.get_or_compute(_convert_rows), rows.start, rows.stop, space.width)


def _build_column_indices(space: SparseSpace) -> list[ColumnIndex]:
    return list(_iterate_column_indices(space))


def _get_queries_per_task(space: SparseSpace, query_count: int, reference_count: int) -> int:
    return _get_task_size(query_count, reference_count * (1 + int(space.mean_shared_column_count)))


def _get_task_size(item_count: int, item_cost: int) -> int:
    """Return the items per task. A small job gets smaller tasks, so that each thread has several."""
    balanced_cost = max(item_count * item_cost // (4 * torch.get_num_threads()), _TASK_COST // 32)
    return min(balanced_cost, _TASK_COST) // item_cost + 1
