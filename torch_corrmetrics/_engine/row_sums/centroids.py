"""Centroids of groups of rows, and sums of cosine distances that are computed from them."""

import torch
from torch import Tensor

from torch_corrmetrics._engine.row_sums.torch_backend import compute_reduced_distance_rows
from torch_corrmetrics._engine.space import Space


def compute_centroids(space: Space, groups: Tensor, group_sizes: Tensor, origin: Tensor | float = 0.0) -> Tensor:
    """Return each group's float64 mean minus `origin`. It is exact for equal rows, and arbitrary for an empty group."""
    rows = torch.arange(space.n, device=space.device)
    last_rows = torch.zeros_like(group_sizes).scatter_reduce_(0, groups, rows, "amax")
    pivots = space.points[last_rows].double()  # subtracting a row of the group avoids cancellation
    totals = torch.zeros_like(pivots)
    for block in space.get_row_blocks():
        totals.index_add_(0, groups[block], pivots.index_select(0, groups[block]).sub_(space.points[block]))
    return pivots - origin - totals / group_sizes.clamp(min=1)[:, None]


def compute_squared_deviations(space: Space, groups: Tensor, centroids: Tensor) -> Tensor:
    """Return each group's sum of squared Euclidean distances from its centroid."""
    totals = centroids.new_zeros(len(centroids))
    for block in space.get_row_blocks():
        differences = centroids.index_select(0, groups[block]).sub_(space.points[block])
        totals.index_add_(0, groups[block], differences.square_().sum(1))
    return totals


class CosineSums:
    """Sums of cosine distances over each group, in O(group_count) per query.

    A cosine distance is half the squared distance between unit rows. For a group of m rows y with the mean c,
    `Σ|x − y|² = m·|x − c|² + Σ|y − c|²`. No term is negative, so there is no cancellation.
    """

    def __init__(self, space: Space, groups: Tensor, group_sizes: Tensor) -> None:
        self._space = space
        self._group_sizes = group_sizes
        self._centroids = compute_centroids(space, groups, group_sizes)
        self._squared_deviations = compute_squared_deviations(space, groups, self._centroids)

    def compute_sums(self, queries: Tensor) -> Tensor:
        """Return the `[len(queries), group_count]` sums."""
        combined = Space(torch.cat([self._space.points.index_select(0, queries), self._centroids]))
        rows = torch.arange(len(queries), device=queries.device)
        squared_distances = compute_reduced_distance_rows(combined, rows, len(queries)).mul_(combined.unit**2)
        return squared_distances.mul_(self._group_sizes).add_(self._squared_deviations).mul_(self._space.unit)
