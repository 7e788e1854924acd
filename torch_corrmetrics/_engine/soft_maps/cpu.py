"""The sums over the rows of soft maps with numba kernels. All arithmetic except the dot products is in float64.

One large pair first tries float32 dot products. Their rounding changes a weight by about 1e-6 in either direction, so
a mean over many rows changes far less, provided that the errors are independent. Equal features would have equal
errors, so each row is first multiplied by a different factor, which the division by its norm removes again. Some errors
are biased nevertheless: beside one dominant feature, float32 drops the products of the small ones. A sample of rows in
float64 detects that, and then all rows are recomputed in float64.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.cpu_tiles import ROW_GROUP_SIZE, to_float_array
from torch_corrmetrics._engine.soft_maps import cpu_kernels
from torch_corrmetrics._engine.soft_maps.torch_backend import normalize_rows

# Float32 products need enough rows to average their errors, and a softmax that does not amplify those too much.
MIN_FLOAT32_ROWS = 2048
MIN_FLOAT32_WEIGHTS = 2048**2
MIN_FLOAT32_TAU = 0.05
SAMPLE_STRIDE = 67  # between the rows that are checked in float64; a prime, so that it follows no grid
MAX_SAMPLE_DEVIATION = 3e-7  # relative to max(score, 1), of the 1e-6 that is allowed
GOLDEN_RATIO_FRACTION = (5**0.5 - 1) / 2

MATRIX_TASK_WEIGHTS = 2**18
# The rows of one task share one pass over A's features.
MIN_TASK_ROWS = 128
MIN_TASK_MULTIPLICATIONS = 2**23
MAX_TASK_PRODUCTS = 2**20


class IndexedRows(NamedTuple):
    """A stack of matrices as one contiguous matrix, and the flat indices of the selected rows."""

    matrix: np.ndarray
    indices: np.ndarray


class PackedFeatures(NamedTuple):
    """The operands of the dot products. The fields are those that `cpu_kernels.pack_features` returns."""

    panels_a: np.ndarray
    inverse_norms_a: np.ndarray
    feat_b: np.ndarray
    inverse_norms_b: np.ndarray
    are_norms_in_range: bool


def sum_matrix_rows(
    matrices: Tensor, rows_b: Tensor, distances: Tensor, rows_a: Tensor, context: ExecutionContext
) -> Tensor:
    """See `torch_corrmetrics._engine.soft_maps.sum_matrix_rows`."""
    weights = _flatten_rows(matrices, rows_b)
    distance_rows = _flatten_rows(distances, rows_a)
    row_count = rows_b.numel()
    sums = np.empty((3, row_count))
    no_factors = np.empty(0)

    def process_block(block: slice) -> None:
        weight_rows = weights.indices[block]
        cpu_kernels.write_sums(
            sums, block.start, weights.matrix, weight_rows, no_factors, no_factors, 0.0, *distance_rows
        )

    task_row_count = MATRIX_TASK_WEIGHTS // matrices.shape[2] + 1
    context.run_parallel(process_block, slice(0, row_count), task_row_count, "soft error")
    return torch.from_numpy(sums).view(3, *rows_b.shape).to(rows_b.device)


def sum_feature_rows(
    feat_a: Tensor,
    feat_b: Tensor,
    rows_b: Tensor,
    distances: Tensor,
    rows_a: Tensor,
    context: ExecutionContext,
    *,
    tau: float,
    scale: Tensor | None,
    averaged_row_count: int,
) -> Tensor:
    """See `torch_corrmetrics._engine.soft_maps.sum_feature_rows`."""
    array_a = to_float_array(feat_a.cpu())
    array_b = to_float_array(feat_b.cpu())
    feature_rows = rows_b.cpu().contiguous().numpy()
    distance_rows = _flatten_rows(distances, rows_a)
    sums = None
    is_large = averaged_row_count >= MIN_FLOAT32_ROWS and averaged_row_count * feat_a.shape[1] >= MIN_FLOAT32_WEIGHTS
    if is_large and len(rows_b) == 1 and tau >= MIN_FLOAT32_TAU:
        divisor = 1.0 if scale is None else scale.item()
        sums = _try_float32_products(array_a, array_b, feature_rows, distance_rows, tau, divisor, context)
    if sums is None:
        features = PackedFeatures(*cpu_kernels.pack_features(array_a, array_b))
        if not features.are_norms_in_range:
            unit_a, unit_b = (to_float_array(normalize_rows(stack.cpu())) for stack in (feat_a, feat_b))
            features = PackedFeatures(*cpu_kernels.pack_features(unit_a, unit_b))
        sums = _sum_softmax_rows(features, np.float64, feature_rows, distance_rows, tau, context)
    return torch.from_numpy(sums).view(3, *rows_b.shape).to(rows_b.device)


def _try_float32_products(
    feat_a: np.ndarray,
    feat_b: np.ndarray,
    rows_b: np.ndarray,
    distances: IndexedRows,
    tau: float,
    scale: float,
    context: ExecutionContext,
) -> np.ndarray | None:
    """Return one pair's sums from float32 products, or None if a sample of rows shows that they are biased."""
    features = PackedFeatures(*cpu_kernels.pack_features(_rescale_rows(feat_a), _rescale_rows(feat_b)))
    if not features.are_norms_in_range:
        return None
    sums = _sum_softmax_rows(features, np.float32, rows_b, distances, tau, context)
    sums /= sums[1]
    sample_distances = IndexedRows(distances.matrix, distances.indices[::SAMPLE_STRIDE].copy())
    sample = _sum_softmax_rows(features, np.float64, rows_b[:, ::SAMPLE_STRIDE].copy(), sample_distances, tau, context)
    sample /= sample[1]
    error_deviation, _, mass_deviation = abs((sums[:, ::SAMPLE_STRIDE] - sample).mean(1))
    is_error_close = error_deviation <= MAX_SAMPLE_DEVIATION * max(sums[0].mean(), scale)
    return sums if is_error_close and mass_deviation <= MAX_SAMPLE_DEVIATION else None


def _rescale_rows(features: np.ndarray) -> np.ndarray:
    """Return float32 features, with each row multiplied by a different factor between 1 and 2."""
    factors = (1 + np.arange(features.shape[1]) * GOLDEN_RATIO_FRACTION % 1).astype(np.float32)
    with np.errstate(all="ignore"):  # `pack_features` detects an overflow from the norms
        return (features * factors[:, None]).astype(np.float32, copy=False)


def _sum_softmax_rows(
    features: PackedFeatures,
    dtype: type,
    rows_b: np.ndarray,
    distances: IndexedRows,
    tau: float,
    context: ExecutionContext,
) -> np.ndarray:
    """Return `[3, pairs · m]` sums for the contiguous `[pairs, m]` rows of B, from dot products in `dtype`."""
    pair_count, row_count = rows_b.shape
    n_a = features.inverse_norms_a.shape[1]
    width = features.feat_b.shape[2]
    max_task_rows = min(MAX_TASK_PRODUCTS // n_a, max(MIN_TASK_ROWS, MIN_TASK_MULTIPLICATIONS // (n_a * width)))
    tasks_per_pair = math.ceil(row_count / (max(max_task_rows // ROW_GROUP_SIZE, 1) * ROW_GROUP_SIZE))
    task_row_count = math.ceil(row_count / (tasks_per_pair * ROW_GROUP_SIZE)) * ROW_GROUP_SIZE
    dtype_example: np.ndarray = np.empty(0, dtype)
    sums = np.empty((3, pair_count * row_count))

    def process_task(tasks: slice) -> None:
        pair, block = divmod(tasks.start, tasks_per_pair)
        pair_a = pair % len(features.panels_a)
        pair_b = pair % len(features.feat_b)
        row_start = block * task_row_count
        cpu_kernels.write_softmax_sums(
            sums,
            pair * row_count + row_start,
            rows_b[pair, row_start : row_start + task_row_count],
            features.panels_a[pair_a],
            features.inverse_norms_a[pair_a],
            features.feat_b[pair_b],
            features.inverse_norms_b[pair_b],
            tau,
            distances.matrix,
            distances.indices,
            dtype_example,
        )

    context.run_parallel(process_task, slice(0, pair_count * tasks_per_pair), 1, "soft error")
    return sums


def _flatten_rows(stack: Tensor, rows: Tensor) -> IndexedRows:
    pair_count, row_count, width = stack.shape
    indices = rows.cpu().numpy() + np.arange(0, pair_count * row_count, row_count)[:, None]
    return IndexedRows(to_float_array(stack.cpu()).reshape(-1, width), indices.ravel())
