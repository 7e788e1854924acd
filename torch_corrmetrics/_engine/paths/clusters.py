"""Bounding the distances of all pairs by pairs of clusters, to rule out nodes as the ends of a diameter."""

from collections.abc import Callable

import numpy as np

from torch_corrmetrics._engine.context import split_range

ROOT_CLUSTER_COUNT = 16


def bound_pair_distances(
    features: np.ndarray,
    coordinates: np.ndarray,
    compute_bounds: Callable[[np.ndarray, np.ndarray], np.ndarray],
    threshold: float,
    max_pair_count: int,
) -> np.ndarray:
    """Return for each node an upper bound on its distance to any other, or 0 if that is at most `threshold`.

    Args:
        features: a row per node. A cluster's row is the elementwise maximum of its nodes' rows.
        coordinates: a row per node, by which the nodes are clustered.
        compute_bounds: takes the rows of pairs of clusters, and returns upper bounds on the distances between them.
        threshold: a pair of clusters is split only while its bound is above this.
        max_pair_count: the splitting stops early once more pairs than this remain.
    """
    leaves = _order_by_kd_tree(coordinates)
    levels = [features[leaves]]
    while len(levels[-1]) > ROOT_CLUSTER_COUNT:
        levels.append(np.maximum(levels[-1][::2], levels[-1][1::2]))
    pairs: np.ndarray = np.array(np.triu_indices(len(levels[-1])))  # [2, pair count]
    while True:
        clusters = levels.pop()
        bounds = np.empty(pairs.shape[1])
        for block in split_range(slice(0, len(bounds)), 2**16 // features.shape[1]):
            bounds[block] = compute_bounds(clusters.take(pairs[0, block], 0), clusters.take(pairs[1, block], 0))
        is_above_threshold = bounds > threshold
        pairs = pairs[:, is_above_threshold]
        bounds = bounds[is_above_threshold]
        if not levels or len(bounds) > max_pair_count:
            break
        child_pairs = (2 * pairs[:, :, None] + [[[0, 0, 1, 1]], [[0, 1, 0, 1]]]).reshape(2, -1)
        pairs = child_pairs[:, child_pairs[0] <= child_pairs[1]]
    cluster_bounds = np.zeros(len(clusters))
    np.maximum.at(cluster_bounds, pairs.ravel(), np.tile(bounds, 2))
    node_bounds = np.zeros(len(features))
    np.maximum.at(node_bounds, leaves, cluster_bounds.repeat(len(leaves) // len(clusters)))
    return node_bounds


def _order_by_kd_tree(coordinates: np.ndarray) -> np.ndarray:
    """Return the nodes, some twice, in a list of length 2^k whose halves, quarters and so on are k-d tree cells."""
    from scipy.spatial import KDTree

    node_count = len(coordinates)
    # SciPy splits tied coordinates unevenly, so they get a small perturbation.
    perturbation = np.random.default_rng(0).random(coordinates.shape) * 1e-9 * np.abs(coordinates).max()
    boundaries = np.array([0, node_count])
    while len(boundaries) <= node_count:
        midpoints = (boundaries[:-1] + boundaries[1:]) // 2
        boundaries = np.append(np.stack([boundaries[:-1], midpoints], axis=1), node_count)
    return KDTree(coordinates + perturbation, leafsize=2).indices[boundaries[:-1]]
