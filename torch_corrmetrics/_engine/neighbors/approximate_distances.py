"""Whole rows of approximate distances from library calls, with their error bounds.

A squared Euclidean distance is computed as |a|² + |b|² − 2a·b, so that a block of them is one matrix product. The
points are centered first, because the error grows with their norms.
"""

import torch
from torch import Tensor

from torch_corrmetrics._engine.context import split_range
from torch_corrmetrics._engine.neighbors import error_bounds
from torch_corrmetrics._engine.neighbors.error_bounds import ErrorBound
from torch_corrmetrics._engine.space import Space
from torch_corrmetrics._engine.sparse.space import SparseSpace

_CHUNK_WIDTH = 256  # coordinates per float32 product, whose error bound is proportional to this


def compute_float64_rows(space: Space, queries: Tensor) -> Tensor:
    """Return the `[len(queries), n]` distances of any kind of space."""
    if isinstance(space, SparseSpace):
        return space.compute_approximate_rows(queries)
    if space.metric == "precomputed":
        return space.get_matrix_rows(queries)[:, : space.n].contiguous()
    if space.metric == "manhattan":
        return torch.cdist(space.float64_points[queries], space.float64_points[: space.n], p=1)
    points, squared_norms = space.centered_with_norms
    distances = torch.addmm(squared_norms[: space.n], points.index_select(0, queries), points[: space.n].T, alpha=-2)
    return distances.add_(squared_norms[queries, None])


def bound_float64_error(space: Space) -> ErrorBound:
    """Return the error bound of `compute_float64_rows`, for every row of the space."""
    noise_error = error_bounds.get_noise_error(space)
    if isinstance(space, SparseSpace):
        constant = (space.reduced_norms + space.reduced_norms.max())[:, None] * space.relative_error_bound + 1e-290
        return ErrorBound(constant, torch.zeros_like(constant), noise_error)
    if space.metric in ("precomputed", "manhattan"):
        return error_bounds.bound_float64_difference_error(space)
    _, squared_norms = space.centered_with_norms
    error_bound = error_bounds.bound_product_error(squared_norms.sqrt(), 2**-52 * (space.width + 12), 1e-290)
    return error_bound.add_relative_error(noise_error)


def supports_float32(space: Space) -> bool:
    """Return whether `compute_float32_rows` applies to a space on the CPU.

    `torch.set_float32_matmul_precision` and oneDNN's environment variables can lower the precision of a float32
    product, which would invalidate the error bound. A test product detects both.
    """
    if not space.has_coordinates or space.power != 2:
        return False
    matrix = torch.full((64, 64), 1 + 2**-16, dtype=torch.float32)
    return (matrix @ matrix)[0, 0].item() > 64 * (1 + 2**-16)


def compute_float32_rows(space: Space, queries: Tensor) -> Tensor:
    """Return the `[len(queries), n]` distances, times `space.scale²`."""
    points, squared_norms = space.get_or_compute(_convert_to_float32)
    query_points = points.index_select(0, queries).mul_(-2)
    first_chunk, *other_chunks = split_range(slice(0, space.width), _CHUNK_WIDTH)
    distances = query_points[:, first_chunk] @ points[: space.n, first_chunk].T
    for chunk in other_chunks:
        distances += query_points[:, chunk] @ points[: space.n, chunk].T
    return distances.add_(squared_norms[: space.n]).add_(squared_norms[queries, None])


def bound_float32_error(space: Space) -> ErrorBound:
    """Return the error bound of `compute_float32_rows`, for every row of the space."""
    _, squared_norms = space.get_or_compute(_convert_to_float32)
    addition_count = min(space.width, _CHUNK_WIDTH) + space.width // _CHUNK_WIDTH
    return error_bounds.bound_product_error(squared_norms.double().sqrt(), 2**-24 * (addition_count + 12), 1e-30)


def _convert_to_float32(space: Space) -> tuple[Tensor, Tensor]:
    """Return the centered points, scaled into the range of float32, and their squared norms."""
    points = torch.empty(space.points.shape, dtype=torch.float32)
    squared_norms = torch.empty(len(points), dtype=torch.float32)
    for rows in space.get_row_blocks():
        centered_points = space.center_rows(rows, space.scale)
        points[rows] = centered_points
        squared_norms[rows] = centered_points.square_().sum(1)
    return points, squared_norms
