"""The largest finite distance, exactly, from a few rows of the distance matrix.

A row from s bounds every pair: `d(u, v) ≤ d(u, s) + d(s, v)`. Rows are added until no pair's bound exceeds the largest
distance seen. Bounding each node's eccentricity would not suffice on a sphere or a torus, where all eccentricities are
similar. Bounding pairs does, because some s is close to the shortest path between any two opposite nodes.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from torch_corrmetrics._engine.paths.clusters import bound_pair_distances
from torch_corrmetrics._engine.paths.graph import Graph

type DistanceRowsFunction = Callable[[np.ndarray], np.ndarray]

TIE_FACTOR = 1 + 1e-12  # a bound within this factor of the diameter so far is a tie
MAX_DENSE_NODE_COUNT = 256  # components up to this size get their whole matrix, several at a time
MAX_STORED_DISTANCES = 2**24
MAX_STARTS_PER_ROUND = 8
MAX_CLUSTER_PAIRS = 2**21
CLUSTERING_SOURCE_COUNT = 9  # the dimensions of the k-d tree that forms the clusters
STALL_FRACTION = 0.8  # a round that keeps more of the candidates than this needs finer bounds


def compute_diameter(graph: Graph, create_row_function: Callable[[np.ndarray], DistanceRowsFunction]) -> float:
    """Return the largest distance within a component.

    Args:
        graph: provides the components and the locality order.
        create_row_function: takes the nodes of whole components, and returns a function from sources to their rows of
            distances. The sources and the columns are indices into those nodes.
    """
    sizes = np.bincount(graph.component)
    stops = sizes.cumsum()
    diameter = 0.0
    for component in np.argsort(-sizes)[: np.count_nonzero(sizes > MAX_DENSE_NODE_COUNT)]:
        nodes = graph.locality_order[stops[component] - sizes[component] : stops[component]]
        diameter = _search_component(create_row_function(nodes), len(nodes), diameter)

    nodes = graph.locality_order[np.repeat((sizes > 1) & (sizes <= MAX_DENSE_NODE_COUNT), sizes)]
    if len(nodes) == 0:
        return float(diameter)
    batch_indices = np.searchsorted(graph.component[nodes], graph.component[nodes]) // MAX_DENSE_NODE_COUNT
    for batch in np.split(nodes, np.flatnonzero(np.diff(batch_indices)) + 1):
        rows = create_row_function(batch)(np.arange(len(batch)))
        diameter = max(diameter, rows.max(where=rows < np.inf, initial=0))
    return float(diameter)


class _Candidates:
    """The nodes that may still be an end of a path longer than `diameter`.

    Attributes:
        diameter: the largest distance so far.
        nodes: the candidates.
        bounds: for each, an upper bound on its distance to any other candidate.
        source_distances: for each, its distances from the solved sources, newest first.
    """

    def __init__(self, node_count: int, diameter: float) -> None:
        self.diameter = diameter
        self.nodes = np.arange(node_count)
        self.bounds = np.full(node_count, np.inf)
        self.source_distances = np.empty((node_count, 0))

    def add_rows(self, rows: np.ndarray, sources: ArrayLike) -> None:
        """Tighten the bounds with the rows of `sources`, which cease to be candidates."""
        self.diameter = max(self.diameter, rows.max())
        new_distances = rows[:, self.nodes].T
        kept_distances = self.source_distances[:, : MAX_STORED_DISTANCES // len(self.nodes)]
        self.source_distances = np.concatenate([new_distances, kept_distances], axis=1)
        eccentricity_bounds = (new_distances + new_distances.max(axis=0)).min(axis=1)
        self._prune(np.where(np.isin(self.nodes, sources), 0, eccentricity_bounds))

    def prune_by_pairs(self, max_pair_count: int, clustering_source_count: int) -> None:
        """Bound pairs of candidates, in clusters formed by their distances from the newest sources."""
        if len(self.nodes) < 2:
            return
        bounds = bound_pair_distances(
            features=self.source_distances,
            coordinates=self.source_distances[:, :clustering_source_count],
            compute_bounds=lambda left, right: (left + right).min(axis=1),
            threshold=self.diameter * TIE_FACTOR,
            max_pair_count=max_pair_count,
        )
        self._prune(bounds)

    def _prune(self, bounds: np.ndarray) -> None:
        self.bounds = np.minimum(self.bounds, bounds)
        is_candidate = self.bounds > self.diameter * TIE_FACTOR
        if not is_candidate.all():
            self.nodes = self.nodes[is_candidate]
            self.bounds = self.bounds[is_candidate]
            self.source_distances = self.source_distances[is_candidate]


def _search_component(compute_rows: DistanceRowsFunction, node_count: int, min_diameter: float) -> float:
    """Return the diameter of one component, or `min_diameter` if that is larger."""
    rng = np.random.default_rng(0)
    candidates = _Candidates(node_count, min_diameter)
    starts = np.array([0])
    row_count = 0
    max_pair_count = node_count // 4
    while True:
        # Solve from each start, from its farthest candidate, and from the hubs that the paths between them cross.
        start_rows = compute_rows(starts)
        ends = candidates.nodes[start_rows[:, candidates.nodes].argmax(axis=1)]
        end_rows = compute_rows(ends)
        hubs = _select_hubs(start_rows, end_rows, max(candidates.diameter, start_rows.max(), end_rows.max()))
        hub_rows = compute_rows(hubs)
        row_count += 2 * len(starts) + len(hubs)

        previous_count = len(candidates.nodes)
        candidates.add_rows(np.concatenate([hub_rows, start_rows, end_rows]), [*starts, *ends, *hubs])
        candidates.prune_by_pairs(max_pair_count, CLUSTERING_SOURCE_COUNT)
        if len(candidates.nodes) > STALL_FRACTION * previous_count:
            max_pair_count = min(2 * max_pair_count, MAX_CLUSTER_PAIRS)
            if 2 * len(hubs) <= len(starts):
                # Many paths cross one hub, as at a globe's pole. Cluster by the distances from it and its antipode.
                antipode = hub_rows[0].argmax(keepdims=True)
                candidates.add_rows(np.concatenate([hub_rows[:1], compute_rows(antipode)]), antipode)
                candidates.prune_by_pairs(max_pair_count, clustering_source_count=2)
        if len(candidates.nodes) < 2:
            return candidates.diameter
        promising_count = len(candidates.nodes) // 32 + 2 * MAX_STARTS_PER_ROUND
        promising_nodes = candidates.nodes[np.argsort(-candidates.bounds)[:promising_count]]
        start_count = min(len(promising_nodes), 1 + row_count // 6, MAX_STARTS_PER_ROUND)
        starts = rng.choice(promising_nodes, start_count, replace=False)


def _select_hubs(start_rows: np.ndarray, end_rows: np.ndarray, diameter: float) -> np.ndarray:
    """Greedily select nodes through which each start reaches its end within `diameter`: crossings, else midpoints."""
    excess = start_rows + end_rows - diameter * TIE_FACTOR
    costs = np.where(excess <= 0, excess - diameter, 0) + 1e-6 * np.maximum(start_rows, end_rows)
    hubs = []
    uncovered_paths = np.arange(len(costs))
    while len(uncovered_paths):
        hub = costs[uncovered_paths].sum(axis=0).argmin()
        hubs.append(hub)
        hub_excess = excess[uncovered_paths, hub]
        uncovered_paths = uncovered_paths[hub_excess > max(hub_excess.min(), 0)]
    return np.array(hubs)
