"""Ranking every reference on the CPU, by sorting each query's exact distances.

NumPy's vectorized sort takes plain integers only. So the lowest bits of each distance are replaced by the reference's
*tie rank*, which is its index counted from the query's `tie_start`. The few distances that differ only in those bits
are reordered afterwards.
"""

import numpy as np
import torch
from torch import Tensor

from torch_corrmetrics._engine import cpu_tiles, memory
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.neighbors.cpu.exact_distances import round_noise_bits
from torch_corrmetrics._engine.neighbors.cpu.heap import sort_row
from torch_corrmetrics._engine.runtime import simd
from torch_corrmetrics._engine.runtime.numba_runtime import kernel, subroutine
from torch_corrmetrics._engine.runtime.simd import ROW_GROUP_SIZE
from torch_corrmetrics._engine.space import Space

_PAIRS_PER_TASK = 2**16  # these stay in the cache from one step to the next
_MAX_ROWS_PER_TASK = 64


def compute_all_ranks(
    space: Space, queries: Tensor, tie_starts: Tensor, columns: Tensor, context: ExecutionContext
) -> Tensor:
    """See `torch_corrmetrics._engine.neighbors.compute_all_ranks`."""
    if space.device.type != "cpu":
        cpu_space = space.get_or_compute(Space.copy_to_cpu)
        return compute_all_ranks(cpu_space, queries.cpu(), tie_starts.cpu(), columns.cpu(), context).to(space.device)
    n = space.n
    panels = space.get_or_compute(cpu_tiles.pack_panels, torch.float64)
    ranks = memory.empty((len(queries), n), torch.int32).numpy()
    tie_mask = 2 ** n.bit_length() - 1

    def rank_block(block: slice) -> None:
        block_queries = queries.numpy()[block]
        block_tie_starts = tie_starts.numpy()[block]
        row_groups = cpu_tiles.pack_row_groups(panels, block_queries)
        distances = cpu_tiles.allocate_aligned((ROW_GROUP_SIZE * len(row_groups), n + simd.LANES), np.float64)
        cpu_tiles.fill_tile(distances, row_groups, panels, 0, n, space.power == 2, True)
        distance_bits = distances.view(np.int64)  # non-negative floats sort like their bits
        sort_keys = np.empty((len(block_queries), n), np.int64)
        _write_sort_keys(distance_bits, block_queries, block_tie_starts, 1 << space.noise_bits, tie_mask, sort_keys)
        sort_keys.sort(axis=1)
        scratch = np.empty((2, 1, n), np.int64)
        _write_ranks(sort_keys, distance_bits, block_tie_starts, columns.numpy(), tie_mask, scratch, ranks[block])

    # Wide points are read from main memory, so each pass over them should serve more queries.
    block_size = max(_PAIRS_PER_TASK // n, min(space.width // 8, _MAX_ROWS_PER_TASK), 1)
    block_size = -(-block_size // ROW_GROUP_SIZE) * ROW_GROUP_SIZE
    context.run_parallel(rank_block, slice(0, len(queries)), block_size, "ranks")
    return torch.from_numpy(ranks)


@kernel
def _write_sort_keys(
    distance_bits: np.ndarray,
    queries: np.ndarray,
    tie_starts: np.ndarray,
    rounding_step: int,
    tie_mask: int,
    sort_keys: np.ndarray,
) -> None:
    """Round `distance_bits` in place, make each query's own the lowest, and combine them with the tie ranks."""
    n = sort_keys.shape[1]
    for row in range(len(queries)):
        tie_start = tie_starts[row]
        if rounding_step > 1:
            for column in range(n):
                distance_bits[row, column] = round_noise_bits(distance_bits[row, column], rounding_step)
        distance_bits[row, queries[row]] = -1
        for column in range(n):
            tie_rank = column - tie_start if column >= tie_start else column - tie_start + n
            sort_keys[row, column] = (distance_bits[row, column] & ~tie_mask) | tie_rank


@kernel
def _write_ranks(
    sort_keys: np.ndarray,
    distance_bits: np.ndarray,
    tie_starts: np.ndarray,
    columns: np.ndarray,
    tie_mask: int,
    scratch: np.ndarray,
    ranks: np.ndarray,
) -> None:
    """Write each reference's position among the sorted `sort_keys`, after reordering those that collide."""
    n = sort_keys.shape[1]
    for row in range(len(sort_keys)):
        row_keys = sort_keys[row]
        tie_start = tie_starts[row]
        collision_count = 0
        for position in range(n - 1):
            collision_count += (row_keys[position] | tie_mask) == (row_keys[position + 1] | tie_mask)
        if collision_count:
            _resort_exactly(row_keys, distance_bits[row], tie_start, tie_mask, scratch[0], scratch[1])
        for position in range(n):
            reference = _get_reference(row_keys[position] & tie_mask, tie_start, n)
            simd.store_scalar(ranks, row * n + simd.load_scalar(columns, reference), position)


@subroutine
def _resort_exactly(
    sort_keys: np.ndarray,
    distance_bits: np.ndarray,
    tie_start: int,
    tie_mask: int,
    run_distances: np.ndarray,
    run_tie_ranks: np.ndarray,
) -> None:
    """Sort by exact distance each run of sort keys that differ only in their tie ranks. Write back only those."""
    n = len(sort_keys)
    start = 0
    while start < n:
        size = 0
        is_sorted = True  # exact ties are sorted already
        while start + size < n and (sort_keys[start + size] | tie_mask) == (sort_keys[start] | tie_mask):
            run_tie_ranks[0, size] = sort_keys[start + size] & tie_mask
            run_distances[0, size] = distance_bits[_get_reference(run_tie_ranks[0, size], tie_start, n)]
            is_sorted &= size == 0 or run_distances[0, size - 1] <= run_distances[0, size]
            size += 1
        if not is_sorted:
            sort_row(run_distances, run_tie_ranks, np.intp(0), size)
            for position in range(size):
                sort_keys[start + position] = run_tie_ranks[0, position]
        start += size


@subroutine
def _get_reference(tie_rank: int, tie_start: int, n: int) -> int:
    index = tie_rank + tie_start
    return index - n if index >= n else index
