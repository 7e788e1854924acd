"""Selecting each query's `k` nearest references from tiles of approximate distances.

Each query has an unordered buffer of candidates, and a threshold. A column is appended if its distance is within the
threshold. When the buffer is full, the threshold is lowered to the k-th distance plus the error margin, and the
candidates above it are dropped. At the end the buffer is sorted, with exact distances where the order is ambiguous.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.cpu_tiles import TileBounds
from torch_corrmetrics._engine.neighbors.cpu.exact_distances import compute_exact_distances
from torch_corrmetrics._engine.neighbors.cpu.heap import sort_row
from torch_corrmetrics._engine.neighbors.error_bounds import ErrorBound
from torch_corrmetrics._engine.runtime import simd
from torch_corrmetrics._engine.runtime.numba_runtime import inlined, kernel, subroutine
from torch_corrmetrics._engine.space import Space

MASK_BITS = 64  # columns that are compared before one branch
MAX_INDEX = 2**31 - 1
_COORDINATES_PER_TASK = 2**22


class TopKBuffers(NamedTuple):
    """The candidates so far. Each array has one row per query."""

    k: int
    distances: np.ndarray  # approximate; inf in the unused columns
    indices: np.ndarray
    sizes: np.ndarray
    thresholds: np.ndarray
    max_tie_indices: np.ndarray  # a reference exactly at the threshold is a candidate only up to this index
    error_terms: np.ndarray  # the three fields of `ErrorBound`; all 0 if the distances are exact


def create_buffers(query_count: int, k: int, dtype: type[np.floating], error_bound: ErrorBound | None) -> TopKBuffers:
    """Return empty buffers. They have spare capacity for candidates within the error margin of the k-th."""
    capacity = -(-(2 * k + 12) // simd.LANES) * simd.LANES if k else 0
    error_terms = np.zeros((query_count, 3))
    if error_bound is not None:
        error_terms[:, :1] = error_bound.constant.numpy()
        error_terms[:, 1:2] = error_bound.root.numpy()
        error_terms[:, 2] = error_bound.relative
    return TopKBuffers(
        k=k,
        distances=np.full((query_count, capacity), np.inf, dtype),
        indices=np.zeros((query_count, capacity), np.int32),
        sizes=np.zeros(query_count, np.int64),
        thresholds=np.full(query_count, np.finfo(dtype).max, dtype),
        max_tie_indices=np.full(query_count, MAX_INDEX),
        error_terms=error_terms,
    )


@subroutine
def push_candidates(buffers: TopKBuffers, recheck_budgets: np.ndarray, tile: np.ndarray, bounds: TileBounds) -> None:
    """Append each column of `tile` that is within a query's threshold to its buffer.

    If pruning frees under 1/8 of a buffer, set `recheck_budgets[row] = -1`, which defers it to the next precision.
    """
    row_start, row_stop, column_start, column_stop = bounds
    _, distances, indices, sizes, thresholds, max_tie_indices, _ = buffers
    lane_count = simd.get_lane_count(tile)
    capacity = distances.shape[1]
    for row in range(row_start, row_stop):
        if simd.load_scalar(recheck_budgets, row) < 0:
            continue
        row_offset = (row - row_start) * tile.shape[1] - column_start
        size = simd.load_scalar(sizes, row)
        threshold = simd.load_scalar(thresholds, row)
        are_ties_candidates = column_start <= simd.load_scalar(max_tie_indices, row)
        for first_column in range(column_start, column_stop, MASK_BITS):
            limits = simd.splat(threshold)
            mask = 0
            for lane in range(0, MASK_BITS, lane_count):
                values = simd.load(tile, row_offset + first_column + lane)
                mask |= (values <= limits if are_ties_candidates else values < limits) << lane
            if column_stop - first_column < MASK_BITS:
                mask &= (1 << (column_stop - first_column)) - 1
            while mask:
                column = first_column + simd.find_first_bit(mask)
                mask &= mask - 1
                distance = simd.load_scalar(tile, row_offset + column)
                if distance > threshold:  # it has been lowered since the mask was computed
                    continue
                simd.store_scalar(distances, row * capacity + size, distance)
                simd.store_scalar(indices, row * capacity + size, column)
                size += 1
                if size == capacity:
                    size = _prune_candidates(buffers, row, size)
                    threshold = thresholds[row]
                    are_ties_candidates = column_start <= max_tie_indices[row]
                    if size > capacity - capacity // 8:
                        recheck_budgets[row] = -1
                        threshold = tile.dtype.type(-1)
                        size = 0
        simd.store_scalar(sizes, row, size)


def select_neighbors(
    buffers: TopKBuffers,
    space: Space,
    queries: np.ndarray,
    distance_scale: float,
    is_resolved: np.ndarray,
    context: ExecutionContext,
) -> Tensor:
    """Return the `[queries, k]` neighbors, once all tiles are pushed.

    The buffers hold approximations of the exact distances times `distance_scale`.
    """
    neighbors = np.zeros((len(queries), buffers.k), np.int64)

    def select_block(block: slice) -> None:
        indices = buffers.indices[block]
        is_ambiguous = np.zeros(indices.shape, bool)
        _sort_approximately(buffers, is_resolved, block.start, is_ambiguous)
        rows, columns = is_ambiguous.nonzero()
        if len(rows):
            distances = buffers.distances[block].astype(np.float64) / distance_scale
            references = indices[rows, columns].astype(np.int64)
            distances[rows, columns] = compute_exact_distances(space, queries[block][rows], references)
            _sort_rows(distances, indices, buffers.sizes[block])
        neighbors[block] = indices[:, : buffers.k]

    if buffers.k:
        block_size = _COORDINATES_PER_TASK // (buffers.k * (space.width + 256))
        context.run_parallel(select_block, slice(0, len(queries)), block_size, "neighbors")
    return torch.from_numpy(neighbors)


@subroutine
def _add_error_margin(error_terms: np.ndarray, row: int, distance: float) -> float:
    """Return the greatest approximate distance of a reference that may be as near as one at `distance`."""
    constant = error_terms[row, 0]
    root = error_terms[row, 1]
    relative = error_terms[row, 2]
    if not relative:
        return distance
    # The greatest exact distance x² with this approximation solves x² − (constant + root·x + relative·x²) = distance.
    x = (root + np.sqrt(root * root + 4 * (1 - relative) * (distance + constant))) / (2 * (1 - relative))
    return (constant + root * x + (1 + relative) * x * x) * (1 + 2**-22)


@inlined
def _find_kth_distance(distances: np.ndarray, row: int, size: int, k: int) -> float:
    """Return the k-th lowest distance in a buffer, or inf. Each round counts those up to a pivot, and moves nothing."""
    lane_count = simd.get_lane_count(distances)
    start = row * distances.shape[1]
    stop = start + size
    too_low = distances.dtype.type(-1)
    high_enough = distances.dtype.type(np.inf)
    pivot_offset = start
    while True:
        mask = 0
        for _ in range(start, stop, lane_count):
            # Taking each pivot from the next vector avoids quadratic time on sorted input.
            pivot_offset = pivot_offset + lane_count if pivot_offset + lane_count < stop else start
            values = simd.load(distances, pivot_offset)
            mask = (simd.splat(too_low) < values) & (values < simd.splat(high_enough))
            if mask:
                break
        if not mask:
            return high_enough
        pivot = simd.load_scalar(distances, pivot_offset + simd.find_first_bit(mask))
        count = 0
        for offset in range(start, stop, lane_count):
            count += simd.count_bits(simd.load(distances, offset) <= simd.splat(pivot))
        if count == k:
            return pivot
        if count > k:
            high_enough = pivot
        else:
            too_low = pivot


@subroutine
def _prune_candidates(buffers: TopKBuffers, row: int, size: int) -> int:
    """Lower the threshold of a buffer with `size` ≥ k candidates, drop those above it, and return the new size."""
    k, distances, indices, _, thresholds, max_tie_indices, error_terms = buffers
    thresholds[row] = _add_error_margin(error_terms, row, np.float64(_find_kth_distance(distances, row, size, k)))
    threshold = thresholds[row]
    max_tie_indices[row] = MAX_INDEX
    start = row * distances.shape[1]
    end = start
    for offset in range(start, start + size):
        distance = simd.load_scalar(distances, offset)
        simd.store_scalar(distances, end, distance)
        simd.store_scalar(indices, end, simd.load_scalar(indices, offset))
        end += distance <= threshold
    if end - start > k and not error_terms[row, 2]:  # exact ties, which the indices decide
        sort_row(distances, indices, row, end - start)
        end = start + k
        max_tie_indices[row] = indices[row, k - 1]
    for offset in range(end, start + size):
        simd.store_scalar(distances, offset, np.inf)
    return end - start


@kernel
def _sort_approximately(
    buffers: TopKBuffers, is_resolved: np.ndarray, row_start: int, is_ambiguous: np.ndarray
) -> None:
    """Prune and sort the buffers from `row_start` on. Mark candidates within the error margin of an adjacent one."""
    _, distances, indices, sizes, _, _, error_terms = buffers
    for row in range(row_start, row_start + len(is_ambiguous)):
        size = _prune_candidates(buffers, row, sizes[row]) if is_resolved[row] else 0
        sizes[row] = size
        sort_row(distances, indices, row, size)
        if not error_terms[row, 2]:
            continue
        for column in range(1, size):
            if distances[row, column] <= _add_error_margin(error_terms, row, np.float64(distances[row, column - 1])):
                is_ambiguous[row - row_start, column - 1] = True
                is_ambiguous[row - row_start, column] = True


@kernel
def _sort_rows(distances: np.ndarray, indices: np.ndarray, sizes: np.ndarray) -> None:
    for row in range(len(distances)):
        sort_row(distances, indices, row, sizes[row])
