"""Shortest paths with numba: Bellman-Ford from 8 or 16 close sources at once, one in each lane of a SIMD vector.

The nodes are relaxed in increasing distance from a nearby source, then in decreasing distance, and so on until nothing
changes. That order is nearly right for every lane, so a node is visited about three times in all, with no heap.
"""

import math

import numpy as np
import torch
from torch import Tensor

from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.paths.graph import Edges, Graph
from torch_corrmetrics._engine.paths.heap_search import run_dijkstra, search_pairs, u64
from torch_corrmetrics._engine.runtime import simd
from torch_corrmetrics._engine.runtime.numba_runtime import kernel, subroutine

__all__ = ["compute_shortest_paths", "search_pairs"]

LANES = simd.LANES // 2  # of float64
# With this few sources, or more than this many nodes between them, Dijkstra's algorithm from each is faster.
MAX_HEAP_SOURCE_COUNT = 4
MAX_SOURCE_SPACING = 1024
MIN_DISTANCES_PER_THREAD = 2**17
TILE_SIZE = 128  # nodes whose lanes stay in the L1 cache while they are transposed


def compute_shortest_paths(graph: Graph, sources: Tensor, context: ExecutionContext) -> Tensor:
    """See `paths.compute_shortest_paths`."""
    source_nodes = sources.cpu().numpy()
    source_count = len(source_nodes)
    rows = np.empty((source_count, graph.n))
    locality_ranks = graph.locality_rank[source_nodes] if source_count > MAX_HEAP_SOURCE_COUNT else source_nodes
    row_order = np.argsort(locality_ranks)

    def solve_with_heap(block: slice) -> None:
        for row_index in range(block.start, block.stop):
            run_dijkstra(graph.edges, int(source_nodes[row_index]), rows[row_index])

    def solve_in_lanes(block: slice) -> None:
        row_indices = row_order[block]
        nearby_row = np.empty(graph.n)
        run_dijkstra(graph.edges, int(source_nodes[row_indices[0]]), nearby_row)
        buffer = np.empty((graph.n + 1) * LANES)
        cache_line_offset = -buffer.ctypes.data % 64 // 8
        distances = buffer[cache_line_offset:][: graph.n * LANES].reshape(-1, LANES)
        _solve_source_groups(graph.edges, source_nodes[row_indices], row_indices, nearby_row, distances, rows)

    if source_count <= MAX_HEAP_SOURCE_COUNT or np.ptp(locality_ranks) > MAX_SOURCE_SPACING * source_count:
        context.run_parallel(solve_with_heap, slice(0, source_count), 2**15 // graph.n, "shortest paths")
    else:
        sources_per_thread = max(source_count / torch.get_num_threads(), MIN_DISTANCES_PER_THREAD / graph.n)
        block_size = LANES * min(math.ceil(sources_per_thread / LANES), 16)
        context.run_parallel(solve_in_lanes, slice(0, source_count), block_size, "shortest paths")
    return torch.from_numpy(rows).to(sources.device)


@kernel
def _solve_source_groups(
    edges: Edges,
    sources: np.ndarray,
    row_indices: np.ndarray,
    nearby_row: np.ndarray,
    distances: np.ndarray,
    rows: np.ndarray,
) -> None:
    """Write each source's distances to its row. `nearby_row` holds the distances from a node near the first source."""
    node_count = len(nearby_row)
    node_order = np.empty(node_count, np.uint32)
    has_changed = np.zeros(node_count, np.uint8)
    for group_start in range(0, len(sources), LANES):
        lane_count = min(LANES, len(sources) - group_start)
        _argsort_approximately(nearby_row, node_order)
        distances.fill(np.inf)
        for lane in range(lane_count):
            distances[sources[group_start + lane], lane] = 0.0
            has_changed[sources[group_start + lane]] = 1
        _relax_until_stable(edges, node_order, has_changed, distances)
        for tile_start in range(0, node_count, TILE_SIZE):
            for lane in range(lane_count):
                row_index = u64(row_indices[group_start + lane])
                for node in range(u64(tile_start), u64(min(tile_start + TILE_SIZE, node_count))):
                    rows[row_index, node] = distances[node, lane]
        nearby_row = rows[row_indices[group_start + lane_count - 1]]


@subroutine
def _relax_until_stable(edges: Edges, node_order: np.ndarray, has_changed: np.ndarray, distances: np.ndarray) -> None:
    """Relax the edges of the changed nodes, alternately in `node_order` and in its reverse."""
    start, neighbor, length = edges
    node_count = len(node_order)
    is_forward = True
    is_stable = False
    while not is_stable:
        is_stable = True
        for step in range(node_count):
            node = node_order[u64(step if is_forward else node_count - 1 - step)]
            if not has_changed[node]:
                continue
            has_changed[node] = 0
            is_stable = False
            node_distances = simd.load(distances, node * LANES)
            for edge in range(u64(start[node]), u64(start[node + u64(1)])):
                head = u64(neighbor[edge])
                candidates = node_distances + simd.splat(length[edge])
                old_distances = simd.load(distances, head * LANES)
                simd.store(distances, head * LANES, min(candidates, old_distances))
                has_changed[head] |= (candidates < old_distances) != 0
        is_forward = not is_forward


@kernel
def _argsort_approximately(values: np.ndarray, order: np.ndarray) -> None:
    """Fill `order` by a counting sort, with as many bins as there are values and one for inf."""
    count = len(values)
    max_value = 1e-300
    for value in values:
        max_value = max(max_value, value if value < np.inf else 0.0)
    bin_offsets = np.zeros(count + 2, np.uint32)
    for index in range(count):
        bin_offsets[u64(min(values[index] / max_value, 1.0) * count) + u64(1)] += 1
    for bin_index in range(count):
        bin_offsets[bin_index + 1] += bin_offsets[bin_index]
    for index in range(count):
        value_bin = u64(min(values[index] / max_value, 1.0) * count)
        order[bin_offsets[value_bin]] = index
        bin_offsets[value_bin] += 1
