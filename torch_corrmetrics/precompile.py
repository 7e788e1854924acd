"""Filling the kernel cache ahead of time, as when building a container image."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.spatial import ConvexHull
from torch import Tensor

from torch_corrmetrics import functional
from torch_corrmetrics._engine.dispatch import ignore_startup_time
from torch_corrmetrics._engine.fallback import check_backend_available
from torch_corrmetrics._engine.kernel_cache import get_cache_directory
from torch_corrmetrics._metric.inputs import validate_integer
from torch_corrmetrics._metric.options import Backend
from torch_corrmetrics.geometry import Shape

# Above these sizes, Spearman's correlation uses its kernels instead of a sort.
ROW_COUNTS = {"cpu": 1100, "triton": 3000}
CPU_WIDTH = 128  # the CPU kernels take any width, and this one reaches all of them
VERTEX_COUNT = 1500


def compile_kernels(device: str | torch.device = "cpu", widths: Sequence[int] = (128,)) -> Path:
    """Compile the kernels for `device` into the disk cache, so that later processes only load them.

    Without this call, a kernel is compiled once that has become the faster way to finish your jobs.

    Args:
        device: `"cpu"`, or a CUDA device. The compiled code is specific to the model of CPU or GPU.
        widths: the feature widths that you will score. A GPU compiles once per width; the CPU ignores them.

    Returns:
        The cache directory.
    """
    device = torch.device(device)
    widths = [validate_integer("widths", width) for width in widths]
    backend: Backend = "triton" if device.type == "cuda" else "cpu"
    check_backend_available(backend, device)
    generator = torch.Generator().manual_seed(0)
    with ignore_startup_time():
        for width in widths if backend == "triton" else [CPU_WIDTH]:
            points = torch.randn(ROW_COUNTS[backend], width, generator=generator).to(device)
            _run_embedding_jobs(points, backend)
            _run_soft_map_jobs(points, backend)
        _run_geodesic_jobs(device, backend)
        if backend == "cpu":
            _run_sparse_jobs(generator)
    return get_cache_directory(backend)


def _run_embedding_jobs(points: Tensor, backend: Backend) -> None:
    """Run every dense operation on inputs that need each precision of its kernels."""
    labels = torch.arange(len(points), device=points.device) % 3
    x_low = torch.stack([points[:, 0], points[:, -1].flip(0)], dim=1)
    metrics = ["trustworthiness", "continuity", "stress", "shepard_correlation", "density_divergence"]
    duplicates = points[labels]  # ties need the float32 and float64 stages
    for dtype in (torch.float32, torch.float64):
        x_high = points.to(dtype)
        for metric in ("euclidean", "cosine", "manhattan"):
            functional.evaluate_embedding(x_high, x_low.to(dtype), metrics, metric=metric, backend=backend)
        functional.evaluate_embedding(duplicates.to(dtype), x_low.to(dtype), metrics[:2], k=40, backend=backend)
        functional.trustworthiness(x_high, x_low.to(dtype), k=40, backend=backend)
        functional.rnx_auc(x_high, x_low.to(dtype), backend=backend)
        functional.nearest_neighbors(x_high, backend=backend)
        functional.nearest_neighbors(x_low.to(dtype), backend=backend)
        functional.stress(x_high, x_low, backend=backend)
        functional.silhouette(x_high, labels, backend=backend)
    functional.silhouette(x_low, labels, backend=backend)
    functional.nearest_map(points, points.flip(0), backend=backend)
    functional.geodesic_distance_correlation(points, x_low, backend=backend)
    functional.distance_matrix(points, backend=backend)


def _run_soft_map_jobs(features: Tensor, backend: Backend) -> None:
    soft_map = torch.cdist(features, features).neg().softmax(1)
    for dtype in (torch.float32, torch.float64):  # geodesics from a mesh are float64
        options: Any = {"dist_a": torch.cdist(features, features).to(dtype), "corr_a": "identity", "backend": backend}
        functional.soft_geodesic_error(feat_a=features, feat_b=features, **options)
        functional.soft_geodesic_error(soft_map, **options)


def _run_geodesic_jobs(device: torch.device, backend: Backend) -> None:
    """Score a map with short errors, which are searched one by one, and a random map, which needs whole rows."""
    rng = np.random.default_rng(0)
    vertices = rng.normal(size=(VERTEX_COUNT, 3))
    vertices /= np.linalg.norm(vertices, axis=1, keepdims=True)
    faces = ConvexHull(vertices).simplices
    adjacent_vertices = np.empty(VERTEX_COUNT, np.int64)
    adjacent_vertices[faces] = np.roll(faces, 1, axis=1)
    shape = Shape(vertices, faces).to(device)
    for p2p21 in (adjacent_vertices, rng.permutation(VERTEX_COUNT)):
        indices = torch.from_numpy(p2p21).to(device)
        functional.geodesic_error(indices, shape_a=shape, corr_a="identity", backend=backend)
    functional.geodesic_error(adjacent_vertices, shape_a=(vertices, faces), corr_a="identity", geodesics="exact")


def _run_sparse_jobs(generator: torch.Generator) -> None:
    values = torch.rand(ROW_COUNTS["cpu"], 2000, generator=generator)
    x_low = torch.rand(len(values), 2, generator=generator)
    for dtype in (torch.float32, torch.float64):
        x_high = values.where(values > 0.95, 0).to(dtype).to_sparse()
        functional.evaluate_embedding(x_high, x_low, ["trustworthiness", "continuity", "stress"], backend="cpu")
        functional.nearest_neighbors(x_high, backend="cpu")
