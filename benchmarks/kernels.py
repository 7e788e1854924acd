"""Each compiled kernel beside the torch backend. A kernel must be twice as fast to be worth maintaining."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.data import make_curved_manifold
from benchmarks.harness import Case
from benchmarks.neighbors import compute_neighbor_distances
from torch_corrmetrics import functional as F


def generate_targets(device: torch.device) -> Iterator[Case]:
    backend = "triton" if device.type == "cuda" else "cpu"
    row_count = 30_000 if device.type == "cuda" else 6000
    x_high, x_low = make_curved_manifold(row_count, 50, device)
    wide = make_curved_manifold(row_count, 768, device)[0]
    labels = torch.arange(row_count, device=device) % 10
    calls = {
        f"tile scan: trustworthiness, {row_count:,}×50": partial(F.trustworthiness, x_high, x_low),
        f"tile scan: nearest_neighbors, {row_count:,}×768": partial(compute_neighbor_distances, wide),
        f"tile scan: Manhattan, {row_count:,}×50": partial(compute_neighbor_distances, x_high, metric="manhattan"),
        f"tree: nearest_neighbors, {row_count:,}×2": partial(compute_neighbor_distances, x_low),
        f"all pairs: stress, {row_count:,}×50": partial(F.stress, x_high, x_low),
        f"all pairs: Spearman, {row_count:,}×50": partial(F.shepard_correlation, x_high, x_low),
        f"row sums: silhouette, {row_count:,}×50": partial(F.silhouette, x_high, labels),
        f"paths: geodesic correlation, {row_count // 4:,}×50": partial(
            F.geodesic_distance_correlation, x_high[::4], x_low[::4]
        ),
    }
    for name, call in calls.items():
        yield Case(
            name, partial(call, backend=backend), partial(call, backend="torch"), 'backend="torch"', 1e-5, min_ratio=2
        )
