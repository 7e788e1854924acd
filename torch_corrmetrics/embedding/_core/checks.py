"""Validating the coordinates or precomputed distances of a batch."""

import math

import torch
from torch import Tensor

from torch_corrmetrics._engine.sparse import csr
from torch_corrmetrics._metric.inputs import as_dense, check_finite
from torch_corrmetrics._metric.matrices import check_complete

# Both are fractions of the largest entry of a precomputed matrix.
_NEGATIVE_TOLERANCE = 1e-4  # `1 − cosine` can round to slightly below 0
_DIAGONAL_TOLERANCE = 0.1  # float32 products leave a small diagonal; a large one indicates similarities


def validate_points(name: str, tensor: Tensor, metric: str, validate: bool = True, keep_sparse: bool = False) -> Tensor:
    """Return the input `name` as `[n, d]` coordinates, or as an `[n, n]` matrix if `metric` is `"precomputed"`.

    With `validate=False`, only the shape is checked. With `keep_sparse`, a sparse matrix is returned as CSR.
    """
    feature_count = tensor.shape[1:].numel()
    if tensor.ndim == 0 or feature_count == 0:
        raise ValueError(f"`{name}` must have shape [n, ...] with at least one feature, but has {list(tensor.shape)}.")
    should_check_values = validate and len(tensor) > 0
    if metric == "precomputed":
        return _validate_distance_matrix(name, tensor, should_check_values)
    stays_sparse = keep_sparse and tensor.layout != torch.strided and tensor.ndim == tensor.sparse_dim() == 2
    tensor = csr.from_tensor(tensor) if stays_sparse else as_dense(name, tensor)
    if should_check_values:
        check_finite(name, tensor)
    return tensor if stays_sparse else tensor.reshape(len(tensor), feature_count)


def _validate_distance_matrix(name: str, matrix: Tensor, should_check_values: bool) -> Tensor:
    if matrix.shape != (len(matrix), len(matrix)):
        raise ValueError(f"A precomputed `{name}` must have shape [n, n], but has {list(matrix.shape)}.")
    if not should_check_values:
        return as_dense(name, matrix)
    check_complete(name, matrix)
    matrix = as_dense(name, matrix)
    minimum, maximum = (bound.item() for bound in matrix.aminmax())
    if not math.isfinite(maximum - minimum):
        check_finite(name, matrix)
    if minimum < -_NEGATIVE_TOLERANCE * maximum:
        raise ValueError(f"A precomputed `{name}` must hold non-negative distances, but holds {minimum}.")
    max_diagonal = matrix.diagonal().max().item()
    if max_diagonal > _DIAGONAL_TOLERANCE * maximum:
        raise ValueError(f"A precomputed `{name}` must hold distances with a zero diagonal, but has {max_diagonal}.")
    return matrix.clamp(min=0) if minimum < 0 else matrix
