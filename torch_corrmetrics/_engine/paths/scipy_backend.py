"""Shortest paths with SciPy's Dijkstra, which needs no compiler."""

import numpy as np
import torch
from torch import Tensor

from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.paths.graph import Graph

BLOCK_DISTANCE_COUNT = 2**20
MAX_DETOUR = 1.4  # a short path along the edges is rarely longer than its straight line times this
VISITS_PER_SQUARED_EDGE = 3  # on a surface, Dijkstra's algorithm visits about 3k² nodes within k edges
MAX_VISITED_FRACTION = 1 / 4


def compute_shortest_paths(graph: Graph, sources: Tensor, context: ExecutionContext) -> Tensor:
    """See `paths.compute_shortest_paths`."""
    from scipy.sparse.csgraph import dijkstra

    source_nodes = sources.cpu().numpy()
    rows = np.empty((len(sources), graph.n))
    for block in context.iterate_blocks(slice(0, len(sources)), BLOCK_DISTANCE_COUNT // graph.n, "shortest paths"):
        rows[block] = dijkstra(graph.matrix, indices=source_nodes[block])
    return torch.from_numpy(rows).to(sources.device)


def search_pairs(graph: Graph, sources: np.ndarray, targets: np.ndarray, context: ExecutionContext) -> np.ndarray:
    """See `paths.search_pairs`. Each search stops at a limit that follows from the straight-line distance."""
    from scipy.sparse.csgraph import dijkstra

    assert graph.points is not None
    distances = np.where(sources == targets, 0.0, np.nan)
    straight_distances = np.linalg.norm(graph.points[sources] - graph.points[targets], axis=1)
    limits = MAX_DETOUR * straight_distances + graph.typical_edge_length
    max_limit = graph.typical_edge_length * (MAX_VISITED_FRACTION * graph.n / VISITS_PER_SQUARED_EDGE) ** 0.5
    pairs = np.flatnonzero((sources != targets) & (limits <= max_limit))
    pairs = pairs[np.argsort(limits[pairs])]  # a block shares its largest limit
    for block in context.iterate_blocks(slice(0, len(pairs)), BLOCK_DISTANCE_COUNT // graph.n, "shortest paths"):
        block_pairs = pairs[block]
        rows = dijkstra(graph.matrix, indices=sources[block_pairs], limit=limits[block_pairs[-1]])
        block_distances = rows[np.arange(len(rows)), targets[block_pairs]]
        distances[block_pairs] = np.where(np.isinf(block_distances), np.nan, block_distances)
    return distances
