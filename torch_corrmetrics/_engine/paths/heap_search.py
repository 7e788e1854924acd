"""numba searches from one source with a binary heap: Dijkstra's algorithm for a whole row, and A* for one pair."""

from typing import NamedTuple

import numpy as np

from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.paths.graph import SPARSE_SOURCE_FRACTION, Edges, Graph
from torch_corrmetrics._engine.runtime.numba_runtime import inlined, kernel, subroutine

HEURISTIC_FACTOR = 1 - 1e-9  # keeps the straight-line heuristic admissible despite rounding
VISITS_PER_SQUARED_EDGE = 0.15  # on a surface, A* over k edges visits at least about 0.15·k² nodes
MAX_VISITED_FRACTION = 1 / 16  # a search that visits more of the nodes costs more than a row among close rows
DENSE_SOURCE_FRACTION = 1 / 3  # if this fraction of the nodes needs its row, the other rows cost little more
SAMPLE_SIZE = 32
MIN_PAIRS_PER_THREAD = 2**13
NO_TARGET = -1
UNLIMITED_VISITS = 2**62

u64 = np.uint64  # numba checks every signed index for wraparound


class Heap(NamedTuple):
    """A binary min-heap of nodes, whose root is at index 1. `positions` is each node's index, or 0 if it is absent."""

    keys: np.ndarray
    nodes: np.ndarray
    positions: np.ndarray


class Workspace(NamedTuple):
    """The state of a search. `reached_nodes` lists the nodes whose distance is set, so that a reset is cheap."""

    distances: np.ndarray
    reached_nodes: np.ndarray
    heap: Heap


def search_pairs(graph: Graph, sources: np.ndarray, targets: np.ndarray, context: ExecutionContext) -> np.ndarray:
    """See `paths.search_pairs`."""
    distances = np.where(sources == targets, 0.0, np.nan)
    max_visits = max(int(MAX_VISITED_FRACTION * graph.n), 8)
    if len(sources) > DENSE_SOURCE_FRACTION * graph.n:
        sample = slice(None, None, len(sources) // SAMPLE_SIZE + 1)
        sample_distances = distances[sample].copy()
        _fill_distances(graph, sources[sample], targets[sample], sample_distances, max_visits, context)
        if np.isnan(sample_distances).mean() > DENSE_SOURCE_FRACTION:  # a poor map needs most rows anyway
            return distances
    _fill_distances(graph, sources, targets, distances, max_visits, context)
    far_pairs = np.flatnonzero(np.isnan(distances))
    if len(far_pairs):
        is_disconnected = graph.component[sources[far_pairs]] != graph.component[targets[far_pairs]]
        distances[far_pairs[is_disconnected]] = np.inf
        if np.isnan(distances).sum() <= SPARSE_SOURCE_FRACTION * graph.n:
            _fill_distances(graph, sources, targets, distances, UNLIMITED_VISITS, context)
    return distances


def _fill_distances(
    graph: Graph,
    sources: np.ndarray,
    targets: np.ndarray,
    distances: np.ndarray,
    max_visits: int,
    context: ExecutionContext,
) -> None:
    """Replace each NaN in `distances` with the pair's distance, if A* finds it within `max_visits`."""
    pending_pairs = np.flatnonzero(np.isnan(distances))
    if max_visits == UNLIMITED_VISITS:
        max_straight_distance = np.inf
        block_size = 2**19 // graph.n
    else:
        max_straight_distance = graph.typical_edge_length * (max_visits / VISITS_PER_SQUARED_EDGE) ** 0.5
        # Each block allocates a workspace of n nodes. The upper bound keeps Ctrl-C responsive.
        block_size = min(max(MIN_PAIRS_PER_THREAD, graph.n // 16), 2**25 // max_visits)

    def search_block(block: slice) -> None:
        pairs = pending_pairs[block]
        distances[pairs] = _run_a_star(
            graph.edges, graph.points, sources[pairs], targets[pairs], max_straight_distance, max_visits
        )

    context.run_parallel(search_block, slice(0, len(pending_pairs)), block_size, "shortest paths")


@kernel
def run_dijkstra(edges: Edges, source: int, row: np.ndarray) -> None:
    """Fill `row` with the distances from `source`."""
    _search(edges, np.empty((0, 3)), source, NO_TARGET, UNLIMITED_VISITS, _create_workspace(row))


@kernel
def _run_a_star(
    edges: Edges,
    points: np.ndarray,
    sources: np.ndarray,
    targets: np.ndarray,
    max_straight_distance: float,
    max_visits: int,
) -> np.ndarray:
    """Return each pair's distance, or NaN if it exceeds one of the two limits."""
    distances = np.full(len(sources), np.nan)
    workspace = _create_workspace(np.empty(len(points)))
    for pair in range(len(sources)):
        if _compute_straight_distance(points, sources[pair], targets[pair]) > max_straight_distance:
            continue
        distances[pair], reached_count = _search(edges, points, sources[pair], targets[pair], max_visits, workspace)
        for index in range(reached_count):
            node = workspace.reached_nodes[index]
            workspace.distances[node] = np.inf
            workspace.heap.positions[node] = 0
    return distances


@inlined
def _create_workspace(distances: np.ndarray) -> Workspace:
    node_count = len(distances)
    distances.fill(np.inf)
    heap = Heap(np.empty(node_count + 2), np.empty(node_count + 2, np.uint32), np.zeros(node_count, np.uint32))
    return Workspace(distances, np.empty(node_count, np.uint32), heap)


@subroutine
def _search(
    edges: Edges, points: np.ndarray, source: int, target: int, max_visits: int, workspace: Workspace
) -> tuple[float, int]:
    """Return the distance to `target`, or NaN after `max_visits`, and the number of reached nodes."""
    start, neighbor, length = edges
    distances, reached_nodes, heap = workspace
    distances[source] = 0.0
    reached_nodes[0] = source
    reached_count = 1
    heap.keys[1] = 0.0
    heap.nodes[1] = source
    heap_size = u64(1)
    for _ in range(max_visits):
        if heap_size == 0:
            return np.inf, reached_count
        node = heap.nodes[1]
        if node == target:
            return distances[node], reached_count
        heap_size -= u64(1)
        _remove_root(heap, heap_size)
        heap.positions[node] = 0
        for edge in range(u64(start[node]), u64(start[node + u64(1)])):
            head = u64(neighbor[edge])
            candidate = distances[node] + length[edge]
            if candidate >= distances[head]:
                continue
            if distances[head] == np.inf:
                reached_nodes[reached_count] = head
                reached_count += 1
            distances[head] = candidate
            key = candidate
            if target != NO_TARGET:
                key += HEURISTIC_FACTOR * _compute_straight_distance(points, head, target)
            if heap.positions[head] == 0:
                heap_size += u64(1)
                heap.positions[head] = heap_size
            _sift_up(heap, u64(heap.positions[head]), key, head)
    return np.nan, reached_count


@inlined
def _compute_straight_distance(points: np.ndarray, source: int, target: int) -> float:
    x = points[source, 0] - points[target, 0]
    y = points[source, 1] - points[target, 1]
    z = points[source, 2] - points[target, 2]
    return np.sqrt(x * x + y * y + z * z)


@inlined
def _sift_up(heap: Heap, position: np.uint64, key: float, node: int) -> None:
    """Store `node` at `position` or above it."""
    keys, nodes, positions = heap
    while position > 1 and keys[position >> u64(1)] > key:
        parent = position >> u64(1)
        keys[position] = keys[parent]
        nodes[position] = nodes[parent]
        positions[nodes[parent]] = position
        position = parent
    keys[position] = key
    nodes[position] = node
    positions[node] = position


@inlined
def _remove_root(heap: Heap, new_size: np.uint64) -> None:
    """Move the root's vacancy down to a leaf, which needs no unpredictable branch, and insert the last entry there."""
    keys, nodes, positions = heap
    last_key = keys[new_size + u64(1)]
    last_node = nodes[new_size + u64(1)]
    keys[new_size + u64(1)] = np.inf
    position = u64(1)
    while position + position <= new_size:
        left_child = position + position
        child = left_child + u64(keys[left_child + u64(1)] < keys[left_child])
        keys[position] = keys[child]
        nodes[position] = nodes[child]
        positions[nodes[child]] = position
        position = child
    _sift_up(heap, position, last_key, last_node)
