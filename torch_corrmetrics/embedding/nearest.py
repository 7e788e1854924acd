"""The exact nearest neighbours of each row."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.memory import check_fits
from torch_corrmetrics._engine.neighbors import compute_pair_distances, search_neighbors
from torch_corrmetrics._engine.sparse.space import create_space
from torch_corrmetrics._metric.inputs import Array, as_tensor, check_choice, get_work_device, validate_integer
from torch_corrmetrics._metric.options import Backend
from torch_corrmetrics._metric.results import convert_result
from torch_corrmetrics._metric.torch_modes import disable_torch_modes
from torch_corrmetrics.embedding._core.checks import validate_points
from torch_corrmetrics.embedding._core.options import DistanceOrMatrix
from torch_corrmetrics.embedding._core.search import BYTES_PER_NEIGHBOR


class Neighbors(NamedTuple):
    """Both are `[n, k]`, nearest first."""

    distances: Tensor
    indices: Tensor


@disable_torch_modes
def nearest_neighbors(
    x: Array, k: int = 10, *, metric: DistanceOrMatrix = "euclidean", backend: Backend = "auto", progress: bool = True
) -> Neighbors:
    """The distances and row numbers of each row's `k` nearest other rows. A tie goes to the lower row number.

    Args:
        x: `[n, ...]` points, dense or sparse, or for `"precomputed"` their `[n, n]` distances.
        k: at most n − 1.
        metric: `"euclidean"`, `"cosine"`, `"correlation"`, `"manhattan"` or `"precomputed"`.
        backend: `"auto"`, `"torch"`, `"cpu"`, `"keops"` or `"triton"`.
        progress: whether long work shows a progress bar on a terminal.

    Returns:
        The named tuple `(distances, indices)`, both `[n, k]` and nearest first.

    Example:
        >>> nearest_neighbors([0, 1, 3, 7], k=1).indices.flatten()
        tensor([1, 0, 1, 2])
    """
    check_choice("metric", metric, DistanceOrMatrix)
    check_choice("backend", backend, Backend)
    k = validate_integer("k", k)
    tensor = as_tensor("x", x)
    points = validate_points("x", tensor.to(get_work_device(tensor.device)), metric, keep_sparse=True)
    row_count = len(points)
    if k >= row_count:
        raise ValueError(f"`k` must be less than the number of rows, {row_count}, but got {k}.")
    description = f"Finding {k:,} neighbours of {row_count:,} rows"
    check_fits(BYTES_PER_NEIGHBOR * row_count * k, points.device, description, "Lower `k`.")
    context = ExecutionContext(backend, progress=progress)
    space = create_space(points, metric, context)
    queries = torch.arange(row_count, device=space.device)
    indices, _ = search_neighbors(space, queries, k, None, context)
    distances = space.convert_to_distances_(compute_pair_distances(space, queries, indices, context))
    return convert_result(Neighbors(distances, indices), tensor.device)
