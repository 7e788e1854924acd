"""Ordering candidates for neighbors: a max-heap, a sorted list, and a sort.

A candidate is a distance and a reference index. They are stored in two matrices, with one row per query.
"""

import numpy as np

from torch_corrmetrics._engine.runtime import simd
from torch_corrmetrics._engine.runtime.numba_runtime import inlined, subroutine


@subroutine
def precedes(distance: float, index: float, other_distance: float, other_index: float) -> bool:
    """Return whether one candidate is nearer than another. Of equal distances, the lower index is first."""
    return (distance < other_distance) | ((distance == other_distance) & (index < other_index))


@subroutine
def replace_worst(distances: np.ndarray, indices: np.ndarray, row: int, size: int, distance: float, index: int) -> None:
    """Replace the root of the max-heap in the first `size` columns of `row`, which is its furthest candidate."""
    node = 0
    while 2 * node + 1 < size:
        child = 2 * node + 1
        sibling = child + 1
        if sibling < size:
            child += precedes(
                distances[row, child], indices[row, child], distances[row, sibling], indices[row, sibling]
            )
        if not precedes(distance, index, distances[row, child], indices[row, child]):
            break
        distances[row, node] = distances[row, child]
        indices[row, node] = indices[row, child]
        node = child
    distances[row, node] = distance
    indices[row, node] = index


@subroutine
def sort_heap(distances: np.ndarray, indices: np.ndarray, row: int, size: int) -> None:
    """Sort the max-heap in the first `size` columns of `row`, nearest first."""
    for last in range(size - 1, 0, -1):
        distance = distances[row, last]
        index = indices[row, last]
        distances[row, last] = distances[row, 0]
        indices[row, last] = indices[row, 0]
        replace_worst(distances, indices, row, last, distance, index)


@inlined
def insert_sorted(distances: np.ndarray, indices: np.ndarray, distance: float, index: float) -> None:
    """Insert a candidate into a sorted list, and drop the last one. Both lists are whole float64 vectors.

    This has no branch on the data, so it is faster than a heap for short lists.
    """
    new_distances = simd.splat(distance)
    new_indices = simd.splat(index)
    previous_distances = new_distances
    previous_indices = new_indices
    for offset in range(0, distances.size, simd.get_lane_count(distances)):
        old_distances = simd.load(distances, offset)
        old_indices = simd.load(indices, offset)
        is_replaced = (new_distances < old_distances) | ((new_distances <= old_distances) & (new_indices < old_indices))
        # An entry that the new one precedes is replaced by the further of its left neighbor and the new one.
        further_distances = simd.where(is_replaced, old_distances, new_distances)
        further_indices = simd.where(is_replaced, old_indices, new_indices)
        replacement_distances = simd.shift_lanes(previous_distances, further_distances)
        replacement_indices = simd.shift_lanes(previous_indices, further_indices)
        simd.store(distances, offset, simd.where(is_replaced, replacement_distances, old_distances))
        simd.store(indices, offset, simd.where(is_replaced, replacement_indices, old_indices))
        previous_distances = further_distances
        previous_indices = further_indices


@subroutine
def sort_row(distances: np.ndarray, indices: np.ndarray, row: int, size: int) -> None:
    """Shell-sort the first `size` columns of `row`, nearest first."""
    start = row * distances.shape[1]
    gap = size
    while gap > 1:
        gap = gap // 5 | 1
        for offset in range(start + gap, start + size):
            distance = simd.load_scalar(distances, offset)
            index = simd.load_scalar(indices, offset)
            hole = offset
            while hole - gap >= start:
                left_distance = simd.load_scalar(distances, hole - gap)
                left_index = simd.load_scalar(indices, hole - gap)
                if not precedes(distance, index, left_distance, left_index):
                    break
                simd.store_scalar(distances, hole, left_distance)
                simd.store_scalar(indices, hole, left_index)
                hole -= gap
            simd.store_scalar(distances, hole, distance)
            simd.store_scalar(indices, hole, index)
