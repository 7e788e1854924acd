"""The largest straight-line distance between two points, without computing all pairs."""

import numpy as np
import torch

from torch_corrmetrics._engine.paths import bound_pair_distances

MIN_CLUSTERED_POINT_COUNT = 512


def compute_euclidean_diameter(vertices: np.ndarray) -> float:
    """Return the diameter of `[n, 3]` points, by reducing the farthest-point search to a nearest-neighbour search.

    With R the largest norm, the point q farthest from p is the one whose `(q, √(2R² − 2|q|²))` is nearest to `(−p, 0)`:
    that squared distance is `2R² + 2|p|² − |p − q|²`.
    """
    from scipy.spatial import KDTree

    # Repeatedly moving to the farthest point gives a lower bound.
    start = vertices[0]
    end = vertices[0]
    for _ in range(3):
        start = end
        end = vertices[_compute_squared_norms(vertices - start).argmax()]
    squared_diameter = float(_compute_squared_norms(start - end))

    centers = ((start + end) / 2, (vertices.min(axis=0) + vertices.max(axis=0)) / 2)
    center = min(centers, key=lambda candidate: _compute_squared_norms(vertices - candidate).max())
    squared_radii = _compute_squared_norms(vertices - center)
    max_squared_radius = squared_radii.max()
    is_candidate = np.sqrt(squared_radii) + np.sqrt(max_squared_radius) > np.sqrt(squared_diameter) * (1 + 1e-14)
    points = vertices[is_candidate]
    # The search is fast if the enclosing ball is barely wider than the shape. Otherwise bounding boxes prune well.
    if len(points) > MIN_CLUSTERED_POINT_COUNT and 4 * max_squared_radius > 1.02 * squared_diameter:
        boxes = np.hstack([points, -points])
        bounds = bound_pair_distances(boxes, points, _bound_box_distances, squared_diameter, 16 * len(points))
        points = points[bounds > 0]
    if len(points) == 0:
        return float(np.sqrt(squared_diameter))

    points = np.unique(points, axis=0)
    centered = points - center
    heights = np.sqrt(2 * (max_squared_radius - _compute_squared_norms(centered)).clip(min=0))
    queries = np.column_stack([-centered, np.zeros(len(points))])
    max_distance = np.sqrt(max(4 * max_squared_radius - squared_diameter, 0))
    tree = KDTree(np.column_stack([centered, heights]))
    farthest = tree.query(queries, distance_upper_bound=max_distance, workers=torch.get_num_threads())[1]
    is_found = farthest < len(points)
    squared_distances = _compute_squared_norms(points[is_found] - points[farthest[is_found]])
    return float(np.sqrt(squared_distances.max(initial=squared_diameter)))


def _bound_box_distances(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the largest squared distance between boxes, each given by its upper corner and its negated lower one."""
    return _compute_squared_norms(np.maximum(left[:, :3] + right[:, 3:], left[:, 3:] + right[:, :3]))


def _compute_squared_norms(vectors: np.ndarray) -> np.ndarray:
    return np.einsum("...x,...x->...", vectors, vectors)
