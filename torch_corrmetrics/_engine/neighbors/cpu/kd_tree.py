"""The CPU search in a few dimensions: a k-d tree, exact in float64.

The tree is complete and implicit: node 1 is the root, node i has the children 2i and 2i + 1, and the second half of the
nodes are the leaves. Each point has its index as a last coordinate, so a node's bounding box also bounds the indices,
and whole nodes of duplicates can be skipped or counted.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.cpu_tiles import allocate_aligned
from torch_corrmetrics._engine.neighbors import cascade
from torch_corrmetrics._engine.neighbors.cpu.exact_distances import FLOAT64_LANES, compute_pair_distances
from torch_corrmetrics._engine.neighbors.cpu.heap import insert_sorted, precedes, replace_worst, sort_heap
from torch_corrmetrics._engine.runtime import simd
from torch_corrmetrics._engine.runtime.numba_runtime import inlined, kernel, subroutine
from torch_corrmetrics._engine.space import Space

LEAF_SIZE = 32
MAX_SCANNED_LEAVES = 4  # when counting, scanning a node with this few leaves is faster than descending
MAX_SORTED_LIST_SIZE = 64  # for more neighbors, a heap is faster
MAX_DEPTH = 64
_POINTS_PER_BUILD_TASK = 2**16
_RESULTS_PER_TASK = 2**14
_MAX_PAIRS_PER_TASK = 2**25


class KDTree(NamedTuple):
    """The references in tree order. Duplicates are ordered by index."""

    points: np.ndarray  # all points of the space in their own order, in float64
    reference_count: int
    is_squared: bool  # whether a distance is a sum of squares, or of absolute values
    leaves: np.ndarray  # [leaf, coordinate, LEAF_SIZE]; the last is padded with inf
    boxes: np.ndarray  # [node, low or high, coordinate]. An empty node is infinitely far from every point.


def search_tree(
    space: Space, queries: Tensor, k: int, targets: Tensor, context: ExecutionContext
) -> tuple[Tensor, Tensor]:
    """See `torch_corrmetrics._engine.neighbors.search_neighbors`."""
    tree, tree_positions = space.get_or_compute(_build_tree)
    query_count, target_count = targets.shape
    target_distances = compute_pair_distances(space, queries, targets, context)
    neighbors = np.empty((query_count, k), np.int64)
    counts = np.empty(targets.shape, np.int64)
    # Consecutive queries in tree order visit the same nodes, which suits the cache and the branch predictor.
    row_order = tree_positions[queries.numpy()].argsort()

    def search_block(block: slice) -> None:
        rows = row_order[block]
        block_queries = queries.numpy()[rows]
        stack = np.empty((MAX_DEPTH, 4), np.int64)
        scratch = allocate_aligned((MAX_SCANNED_LEAVES * LEAF_SIZE,), np.float64)
        if k:
            best_distances, best_indices = allocate_aligned((2, 1, -(-k // FLOAT64_LANES) * FLOAT64_LANES), np.float64)
            block_neighbors = np.empty((len(rows), k), np.int64)
            _find_neighbors(tree, block_queries, best_distances, best_indices, stack, scratch, block_neighbors)
            neighbors[rows] = block_neighbors
        if target_count:
            block_targets = targets.numpy()[rows]
            block_distances = target_distances.numpy()[rows]
            order = np.lexsort((block_targets, block_distances))
            sorted_targets = np.take_along_axis(block_targets, order, axis=1).astype(np.float64)
            sorted_distances = np.take_along_axis(block_distances, order, axis=1)
            increments = np.zeros((len(block_queries), target_count + 1), np.int64)
            _count_preceding(tree, block_queries, sorted_targets, sorted_distances, stack, scratch, increments)
            counts[rows[:, None], order] = increments[:, :-1].cumsum(1)

    block_size = _RESULTS_PER_TASK // (k + target_count + 4)
    if target_count:  # counting may visit most references, and a task must be short for Ctrl-C to be handled promptly
        block_size = min(block_size, _MAX_PAIRS_PER_TASK // space.n)
    context.run_parallel(search_block, slice(0, query_count), block_size, "neighbors")
    ranks = cascade.convert_counts_to_ranks(torch.from_numpy(counts), queries, targets, target_distances, space.n)
    return torch.from_numpy(neighbors), ranks


def _build_tree(space: Space) -> tuple[KDTree, np.ndarray]:
    """Return the tree, and the position of each point in tree order. Points that are not references are last."""
    n = space.n
    points = space.float64_points.numpy()
    leaf_count = -(-n // LEAF_SIZE)
    coordinates = np.full((space.width + 1, leaf_count * LEAF_SIZE), np.inf)
    coordinates[:-1, :n] = points[:n].T
    coordinates[-1, :n] = np.arange(n)
    depth = (leaf_count - 1).bit_length()
    boxes = np.empty((2 << depth, 2, space.width + 1))
    scratch = np.empty((2, n))
    destinations = np.empty(n, np.int64)

    def split_block(first_node: int, node_size: int, block: slice) -> None:
        level_boxes = boxes[first_node : 2 * first_node]
        _split_nodes(coordinates, node_size, block.start, block.stop, scratch, destinations, level_boxes)

    context = ExecutionContext(progress=False)
    for level in range(depth + 1):  # a call per level lets Python handle Ctrl-C
        node_size = LEAF_SIZE << (depth - level)
        block_size = _POINTS_PER_BUILD_TASK // node_size
        context.run_parallel(partial(split_block, 2**level, node_size), slice(0, 2**level), block_size, "k-d tree")
    leaves = allocate_aligned((leaf_count, space.width + 1, LEAF_SIZE), np.float64)
    leaves[:] = coordinates.reshape(-1, leaf_count, LEAF_SIZE).transpose(1, 0, 2)
    positions = np.arange(len(points))
    positions[coordinates[-1, :n].astype(np.int64)] = np.arange(n)
    return KDTree(points, n, space.power == 2, leaves, boxes), positions


@kernel
def _split_nodes(
    coordinates: np.ndarray,
    node_size: int,
    node_start: int,
    node_stop: int,
    scratch: np.ndarray,
    destinations: np.ndarray,
    boxes: np.ndarray,
) -> None:
    """For some nodes of one level, write the bounding box, and move the points of the left child to the front.

    `coordinates` is `[coordinate, point]`. The partition is stable, at the median of the node's widest coordinate.
    """
    n = len(destinations)
    stride = coordinates.shape[1]
    for node in range(node_start, node_stop):
        start = min(node * node_size, n)
        stop = min(start + node_size, n)
        widest_axis = 0
        max_extent = -1.0
        for axis in range(len(coordinates)):
            low = np.inf
            high = -np.inf
            for offset in range(axis * stride + start, axis * stride + stop):
                low = min(low, simd.load_scalar(coordinates, offset))
                high = max(high, simd.load_scalar(coordinates, offset))
            boxes[node, 0, axis] = low
            boxes[node, 1, axis] = high
            if axis < len(coordinates) - 1 and high - low > max_extent:
                widest_axis = axis
                max_extent = high - low
        middle = start + node_size // 2
        if node_size == LEAF_SIZE or stop <= middle:
            continue

        for point in range(start, stop):
            simd.store_scalar(scratch, point, simd.load_scalar(coordinates, widest_axis * stride + point))
        median, lower_count = _select_value(scratch, start, stop - start, middle - start)
        left_tie_count = middle - start - lower_count  # this many points at the median also go to the left child
        left_end = start
        right_end = middle
        for point in range(start, stop):  # without branches, which would be mispredicted
            value = simd.load_scalar(coordinates, widest_axis * stride + point)
            is_left_tie = (value == median) & (left_tie_count > 0)
            is_left = (value < median) | is_left_tie
            simd.store_scalar(destinations, point, right_end + is_left * (left_end - right_end))
            left_end += is_left
            right_end += 1 - is_left
            left_tie_count -= is_left_tie
        for axis in range(len(coordinates)):
            for point in range(start, stop):
                value = simd.load_scalar(coordinates, axis * stride + point)
                simd.store_scalar(scratch, simd.load_scalar(destinations, point), value)
            for point in range(start, stop):
                simd.store_scalar(coordinates, axis * stride + point, simd.load_scalar(scratch, point))


@inlined
def _select_value(scratch: np.ndarray, start: int, size: int, position: int) -> tuple[float, int]:
    """Return the value at `position` of the sorted `scratch[0, start : start + size]`, and how many are lower.

    This is quickselect without branches: a round writes the values below the pivot to row 0, and those above to row 1.
    """
    second_start = scratch.shape[1] + start
    source = start
    lower_count = 0
    random_state = size
    while True:
        random_state = (random_state * 1_103_515_245 + 12_345) & 0x7FFFFFFF
        pivot = simd.load_scalar(scratch, source + (random_state * size >> 31))
        below_count = 0
        above_count = 0
        for offset in range(source, source + size):
            value = simd.load_scalar(scratch, offset)
            simd.store_scalar(scratch, start + below_count, value)
            simd.store_scalar(scratch, second_start + above_count, value)
            below_count += value < pivot
            above_count += value > pivot
        if position - lower_count < below_count:
            source = start
            size = below_count
        elif position - lower_count >= size - above_count:
            source = second_start
            lower_count += size - above_count
            size = above_count
        else:
            return pivot, lower_count + below_count


@inlined
def _get_distance_range(
    boxes: np.ndarray, node: int, points: np.ndarray, query: int, is_squared: bool
) -> tuple[float, float]:
    """Return bounds on the distances from a query to a node's points. They round like those, so they hold exactly."""
    width = points.shape[1]
    low_offset = 2 * node * (width + 1)
    min_distance = 0.0
    max_distance = 0.0
    for axis in range(width):
        coordinate = simd.load_scalar(points, query * width + axis)
        below = simd.load_scalar(boxes, low_offset + axis) - coordinate
        above = coordinate - simd.load_scalar(boxes, low_offset + width + 1 + axis)
        min_difference = max(max(below, above), 0.0)
        max_difference = -min(below, above)
        min_distance += min_difference * min_difference if is_squared else min_difference
        max_distance += max_difference * max_difference if is_squared else max_difference
    return min_distance, max_distance


@subroutine
def _get_leaf_offset(position: int, width: int) -> int:
    """Return the offset in `leaves` of the first coordinate of the point at `position` in tree order."""
    return position // LEAF_SIZE * (width + 1) * LEAF_SIZE + position % LEAF_SIZE


@inlined
def _compute_distances(leaves: np.ndarray, offset: int, points: np.ndarray, query: int, is_squared: bool) -> Any:
    """Return the distances from a query to the vector of points at `offset`."""
    width = points.shape[1]
    distances = simd.splat(0.0)
    for axis in range(width):
        coordinate = simd.splat(simd.load_scalar(points, query * width + axis))
        differences = simd.load(leaves, offset + axis * LEAF_SIZE) - coordinate
        distances = simd.add_term(distances, differences, is_squared, False)
    return distances


@kernel
def _find_neighbors(
    tree: KDTree,
    queries: np.ndarray,
    best_distances: np.ndarray,
    best_indices: np.ndarray,
    stack: np.ndarray,
    scratch: np.ndarray,
    neighbors: np.ndarray,
) -> None:
    """Write each query's neighbors. The search is depth-first, and visits the nearer child first."""
    points, _, is_squared, leaves, boxes = tree
    width = points.shape[1]
    first_leaf = len(boxes) // 2
    k = neighbors.shape[1]
    is_heap = k > MAX_SORTED_LIST_SIZE
    worst = 0 if is_heap else k - 1
    lane_offset = MAX_DEPTH  # `scratch` holds the distance of each node on the stack, and then one vector
    for row in range(len(queries)):
        query = queries[row]
        query_index = simd.splat(np.float64(query))
        for offset in range(0, best_distances.size, FLOAT64_LANES):
            simd.store(best_distances, offset, simd.splat(np.inf))
            simd.store(best_indices, offset, simd.splat(0.0))
        stack[0, 0] = 1
        scratch[0] = 0.0
        depth = 1
        while depth:
            depth -= 1
            node = stack[depth, 0]
            if not precedes(scratch[depth], boxes[node, 0, width], best_distances[0, worst], best_indices[0, worst]):
                continue
            if node < first_leaf:
                left_distance, _ = _get_distance_range(boxes, 2 * node, points, query, is_squared)
                right_distance, _ = _get_distance_range(boxes, 2 * node + 1, points, query, is_squared)
                stack[depth, 0] = 2 * node + (left_distance <= right_distance)
                scratch[depth] = max(left_distance, right_distance)
                stack[depth + 1, 0] = 2 * node + (left_distance > right_distance)
                scratch[depth + 1] = min(left_distance, right_distance)
                depth += 2
                continue

            leaf_offset = (node - first_leaf) * (width + 1) * LEAF_SIZE
            for offset in range(leaf_offset, leaf_offset + LEAF_SIZE, FLOAT64_LANES):
                distances = _compute_distances(leaves, offset, points, query, is_squared)
                indices = simd.load(leaves, offset + width * LEAF_SIZE)
                is_other_point = (indices < query_index) | (query_index < indices)
                mask = (distances <= simd.splat(best_distances[0, worst])) & is_other_point
                simd.store(scratch, lane_offset, distances)
                while mask:
                    lane = simd.find_first_bit(mask)
                    mask &= mask - 1
                    distance = simd.load_scalar(scratch, lane_offset + lane)
                    index = simd.load_scalar(leaves, offset + width * LEAF_SIZE + lane)
                    if not is_heap:
                        insert_sorted(best_distances, best_indices, distance, index)
                    elif precedes(distance, index, best_distances[0, 0], best_indices[0, 0]):
                        replace_worst(best_distances, best_indices, np.intp(0), k, distance, index)
        if is_heap:
            sort_heap(best_distances, best_indices, np.intp(0), k)
        for column in range(k):
            neighbors[row, column] = best_indices[0, column]


@kernel
def _count_preceding(
    tree: KDTree,
    queries: np.ndarray,
    targets: np.ndarray,
    target_distances: np.ndarray,
    stack: np.ndarray,
    scratch: np.ndarray,
    increments: np.ndarray,
) -> None:
    """Count the references that precede each of a query's sorted targets, including the query itself.

    The counts are the cumulative sums of `increments`, so that adding a node to a range of targets takes two writes.
    A stack entry holds a node, its number of leaves, and the range of targets that may lie among its points.
    """
    points, reference_count, is_squared, leaves, boxes = tree
    width = points.shape[1]
    first_leaf = len(boxes) // 2
    for row in range(len(queries)):
        query = queries[row]
        stack[0, 0] = 1
        stack[0, 1] = first_leaf
        stack[0, 2] = 0
        stack[0, 3] = targets.shape[1]
        depth = 1
        while depth:
            depth -= 1
            node = stack[depth, 0]
            leaf_count = stack[depth, 1]
            start = stack[depth, 2]
            parent_stop = stack[depth, 3]

            # No point of the node precedes the targets before `start`, and all of them precede those from `stop` on.
            min_distance, max_distance = _get_distance_range(boxes, node, points, query, is_squared)
            min_index = boxes[node, 0, width]
            max_index = boxes[node, 1, width]
            stop = parent_stop
            while start < stop and not precedes(
                min_distance, min_index, target_distances[row, start], targets[row, start]
            ):
                start += 1
            while start < stop and precedes(
                max_distance, max_index, target_distances[row, stop - 1], targets[row, stop - 1]
            ):
                stop -= 1
            first_position = (node * leaf_count - first_leaf) * LEAF_SIZE
            point_count = min(leaf_count * LEAF_SIZE, reference_count - first_position)
            increments[row, stop] += point_count
            increments[row, parent_stop] -= point_count
            if start == stop:
                continue
            if leaf_count > MAX_SCANNED_LEAVES:
                for child in range(2 * node, 2 * node + 2):
                    stack[depth, 0] = child
                    stack[depth, 1] = leaf_count // 2
                    stack[depth, 2] = start
                    stack[depth, 3] = stop
                    depth += 1
                continue

            for offset in range(0, point_count, FLOAT64_LANES):
                leaf_offset = _get_leaf_offset(first_position + offset, width)
                simd.store(scratch, offset, _compute_distances(leaves, leaf_offset, points, query, is_squared))
            for column in range(start, stop):
                target_distance = simd.splat(target_distances[row, column])
                count = 0
                count_with_ties = 0
                for offset in range(0, point_count, FLOAT64_LANES):
                    count += simd.count_bits(simd.load(scratch, offset) < target_distance)
                    count_with_ties += simd.count_bits(simd.load(scratch, offset) <= target_distance)
                if count_with_ties > count:
                    for offset in range(0, point_count, FLOAT64_LANES):
                        distances = simd.load(scratch, offset)
                        is_tie = (distances <= target_distance) & (target_distance <= distances)
                        indices = simd.load(
                            leaves, _get_leaf_offset(first_position + offset, width) + width * LEAF_SIZE
                        )
                        count += simd.count_bits(is_tie & (indices < simd.splat(targets[row, column])))
                increments[row, column] += count
                increments[row, column + 1] -= count
