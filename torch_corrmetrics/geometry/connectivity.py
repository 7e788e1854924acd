"""Connecting vertices: the duplicates in an unwelded mesh, and the neighbours in a point cloud."""

import numpy as np
import torch

from torch_corrmetrics._engine.context import split_range

CLOUD_NEIGHBOR_COUNT = 10
TIE_FACTOR = 1 + 1e-9
MAX_TIED_NEIGHBORS = 24  # a cubic lattice has 18 neighbours that are as near as the tenth
MAX_RANDOM_COMPONENT_SIZE = 32  # random sampling alone disconnects groups of up to this many points
MAX_NEIGHBOR_COUNT = 80  # above this the cloud is subsampled instead, which reaches as far at a lower cost
BLOCK_SIZE = 2**15  # points whose neighbours are in memory at once


def label_components(node_count: int, tails: np.ndarray, heads: np.ndarray) -> np.ndarray:
    """Return each node's connected component, numbered from 0, in the undirected graph with these edges."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    adjacency = coo_array((np.ones(len(tails), bool), (tails, heads)), shape=(node_count, node_count))
    return connected_components(adjacency, directed=False)[1]


def find_first_with_label(labels: np.ndarray) -> np.ndarray:
    """Return for each item the index of the first item with the same label."""
    _, first_indices, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return first_indices[inverse]


def find_first_duplicates(points: np.ndarray) -> np.ndarray:
    """Return for each point the index of the first point that equals it."""
    rows = points + 0.0  # gives −0.0 and 0.0 the same bytes
    return find_first_with_label(rows.view(f"V{3 * rows.itemsize}").ravel())


def weld_vertices(vertices: np.ndarray, used_indices: np.ndarray, component: np.ndarray) -> np.ndarray:
    """Return each vertex's representative, after merging the used vertices that are equal across components."""
    first_duplicates = used_indices[find_first_duplicates(vertices[used_indices])]
    joins_components = np.zeros(len(vertices), bool)
    joins_components[first_duplicates[component[first_duplicates] != component[used_indices]]] = True
    representatives = np.arange(len(vertices))
    representatives[used_indices] = np.where(joins_components[first_duplicates], first_duplicates, used_indices)
    return representatives


def build_cloud_edges(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the tails and heads of a connected graph: each point to its nearest neighbours, and across any gaps."""
    from scipy.spatial import KDTree

    point_count = len(points)
    k = min(CLOUD_NEIGHBOR_COUNT + 1, point_count)  # including the point itself
    tree = KDTree(points)
    thread_count = torch.get_num_threads()
    distances, neighbors = tree.query(points, k + 1, workers=thread_count)
    if np.count_nonzero(distances[:, 1] == 0) > point_count / 10:  # duplicates would fill the neighbour lists
        first_duplicates = find_first_duplicates(points)
        distinct_indices = np.unique(first_duplicates)
        if len(distinct_indices) < point_count:
            tails, heads = build_cloud_edges(points[distinct_indices])
            tails = np.concatenate([distinct_indices[tails], first_duplicates])
            heads = np.concatenate([distinct_indices[heads], np.arange(point_count)])
            return tails, heads

    # On a lattice, rounding and the point order would choose among the neighbours that tie for k-th. Keep them all.
    max_distances = distances[:, k - 1] * TIE_FACTOR
    tied_points = np.flatnonzero(distances[:, k] <= max_distances)
    workers = thread_count if len(tied_points) > BLOCK_SIZE else 1
    tied_distances, tied_neighbors = tree.query(points[tied_points], MAX_TIED_NEIGHBORS, workers=workers)
    rows, columns = np.nonzero(tied_distances <= max_distances[tied_points, None])

    neighbors = neighbors[:, :k]
    bridge_tails, bridge_heads = _connect_components(points, tree.indices, neighbors)
    tails = np.concatenate([np.repeat(np.arange(point_count), k), tied_points[rows], bridge_tails])
    heads = np.concatenate([neighbors.ravel(), tied_neighbors[rows, columns], bridge_heads])
    return tails, heads


def _connect_components(points: np.ndarray, locality_order: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
    """Return `[2, e]` edges that connect a cloud's components, by doubling k for the edges between components only.

    A point at the end of a component has neighbours on one side only, so they extend twice as far. Parallel components,
    such as scan lines, therefore connect at their ends first. One more doubling connects them along the whole gap.

    Args:
        points: `[n, 3]`.
        locality_order: the point indices, such that points that are close in the list are close in space.
        neighbors: `[n, k + 1]`, each point and its neighbours.
    """
    point_count = len(points)
    k = CLOUD_NEIGHBOR_COUNT
    edge_blocks = [np.empty((2, 0), np.int64)]
    tails = np.broadcast_to(np.arange(point_count)[:, None], neighbors.shape)
    half_k_labels = label_components(point_count, tails[:, : k // 2 + 1].ravel(), neighbors[:, : k // 2 + 1].ravel())
    if not half_k_labels.any():
        return edge_blocks[0]
    labels = label_components(point_count, tails.ravel(), neighbors.ravel())
    previous_labels = labels  # the components before the last doubling
    sizes = np.bincount(half_k_labels)
    if 2 * sizes.max() <= point_count:  # k/2 leaves no dominant component, so k may connect them only at their ends
        is_small = sizes[half_k_labels] <= MAX_RANDOM_COMPONENT_SIZE
        small_tails = half_k_labels[tails[is_small]].ravel()
        small_heads = half_k_labels[neighbors[is_small]].ravel()
        previous_labels = label_components(len(sizes), small_tails, small_heads)[half_k_labels]
    while previous_labels.any():
        k *= 2
        # Each component has over k/4 points by now, so subsampling drops none entirely.
        by_component = locality_order[np.argsort(previous_labels[locality_order], kind="stable")]
        subset = by_component[:: max(k // MAX_NEIGHBOR_COUNT, 1)]
        edges = subset[_find_cross_edges(points[subset], previous_labels[subset], min(k, MAX_NEIGHBOR_COUNT))]
        edge_blocks.append(edges)
        previous_labels = labels
        labels = label_components(labels.max() + 1, *labels[edges])[labels]
    return np.concatenate(edge_blocks, axis=1)


def _find_cross_edges(points: np.ndarray, labels: np.ndarray, k: int) -> np.ndarray:
    """Return `[2, e]` edges from each point to those of its `k` nearest that have another label."""
    from scipy.spatial import KDTree

    tree = KDTree(points)
    edge_blocks = []
    for block in split_range(slice(0, len(points)), BLOCK_SIZE):
        neighbors = tree.query(points[block], min(k + 1, len(points)), workers=torch.get_num_threads())[1]
        rows, columns = np.nonzero(labels[neighbors] != labels[block, None])
        edge_blocks.append(np.stack([block.start + rows, neighbors[rows, columns]]))
    return np.concatenate(edge_blocks, axis=1)
