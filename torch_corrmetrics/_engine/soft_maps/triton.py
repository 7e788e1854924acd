"""The sums over the rows of soft maps on a GPU: one launch for a whole batch, and no weight is written to memory."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_corrmetrics._engine import triton_tiles
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.runtime import triton_runtime
from torch_corrmetrics._engine.soft_maps import allows_fixed_point
from torch_corrmetrics._engine.triton_tiles import (
    FIXED_POINT_NORM,
    FIXED_POINT_PRODUCTS,
    PRODUCTS,
    LaunchShape,
    Operands,
    compute_distance_tile,
    load_rows,
)

_MATRIX_COLUMN_COUNT = tl.constexpr(1024)  # per step


class _StackRows(NamedTuple):
    """The selected rows of a `[pairs or 1, r, n_a]` stack, as a kernel argument."""

    stack: Tensor
    offsets: Tensor  # [pairs · m], of the first entry of each row
    column_stride: int


def sum_matrix_rows(
    matrices: Tensor, rows_b: Tensor, distances: Tensor, rows_a: Tensor, context: ExecutionContext
) -> Tensor:
    """See `torch_corrmetrics._engine.soft_maps.sum_matrix_rows`."""
    sums = rows_b.new_empty(3, *rows_b.shape, dtype=torch.float64)
    with triton_runtime.use_device(sums.device):
        _sum_matrix_rows[(rows_b.numel(),)](
            weight_rows=_select_rows(matrices, rows_b),
            distance_rows=_select_rows(distances.to(sums.device), rows_a),
            sums_ptr=sums,
            column_count=matrices.shape[2],
            enable_fp_fusion=True,
        )
    return sums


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
    """See `torch_corrmetrics._engine.soft_maps.sum_feature_rows`. The weights are not normalized."""
    pair_count, row_count = rows_b.shape
    width = feat_a.shape[2]
    if allows_fixed_point(tau, scale, averaged_row_count) and width <= triton_tiles.MAX_FIXED_POINT_WIDTH:
        method = FIXED_POINT_PRODUCTS
        norm = FIXED_POINT_NORM
    else:
        method = PRODUCTS
        norm = 1.0
    sums = rows_b.new_empty(3, pair_count, row_count, dtype=torch.float64)
    with triton_runtime.use_device(sums.device):
        operands_a = triton_tiles.prepare_directions(feat_a.contiguous().view(-1, width), method, norm)
        operands_b = triton_tiles.prepare_directions(feat_b.contiguous().view(-1, width), method, norm)
        shape = get_launch_shape(operands_a)
        _sum_feature_rows[(pair_count * triton.cdiv(row_count, shape.row_count),)](
            operands_a=operands_a,
            operands_b=operands_b,
            rows_b_ptr=_compute_offsets(rows_b, feat_b.shape, pair_stride=feat_b.shape[1], row_stride=1),
            distance_rows=_select_rows(distances.to(sums.device), rows_a),
            sums_ptr=sums,
            row_count=row_count,
            column_count=feat_a.shape[1],
            columns_per_pair=feat_a.shape[1] if len(feat_a) > 1 else 0,
            # cosine = 1 − squared distance / (2·norm²)
            factor=min(math.log2(math.e) / (2 * norm**2 * tau), 1e300),
            **shape.get_arguments(),
        )
    return sums


def get_launch_shape(operands: Operands) -> LaunchShape:
    """Return the launch shape of `_sum_feature_rows`."""
    if operands.high.dtype == torch.float64:
        return LaunchShape(triton_tiles.get_float64_row_count(operands.high.device), 64, warp_count=4, stage_count=3)
    return LaunchShape(64, 64, warp_count=4, stage_count=3 if triton_runtime.is_hopper(operands.high.device) else 1)


def _select_rows(stack: Tensor, rows: Tensor) -> _StackRows:
    pair_stride, row_stride, column_stride = stack.stride()
    return _StackRows(stack, _compute_offsets(rows, stack.shape, pair_stride, row_stride), column_stride)


def _compute_offsets(rows: Tensor, shape: torch.Size, pair_stride: int, row_stride: int) -> Tensor:
    """Return the contiguous offsets of the `[pairs, m]` rows in a stack. An unchecked row index is clamped."""
    offsets = rows.clamp(0, shape[1] - 1).contiguous()
    if row_stride != 1:
        offsets.mul_(row_stride)
    if shape[0] > 1:
        offsets.add_(torch.arange(shape[0], device=rows.device)[:, None], alpha=pair_stride)
    return offsets


@triton.jit(do_not_specialize=["column_count"])
def _sum_matrix_rows(
    weight_rows: _StackRows, distance_rows: _StackRows, sums_ptr: tl.tensor, column_count: int
) -> None:
    """Write the three sums of one row."""
    row = tl.program_id(0).to(tl.int64)
    weights_ptr = weight_rows.stack + tl.load(weight_rows.offsets + row)
    distances_ptr = distance_rows.stack + tl.load(distance_rows.offsets + row)
    error_sums = tl.zeros((_MATRIX_COLUMN_COUNT,), tl.float64)
    weight_sums = tl.zeros((_MATRIX_COLUMN_COUNT,), tl.float64)
    unreachable_sums = tl.zeros((_MATRIX_COLUMN_COUNT,), tl.float64)
    for start in range(0, column_count, _MATRIX_COLUMN_COUNT):
        columns = start + tl.arange(0, _MATRIX_COLUMN_COUNT).to(tl.int64)
        is_column = columns < column_count
        weights = tl.load(weights_ptr + columns * weight_rows.column_stride, is_column, 0).to(tl.float64)
        weights = tl.where(weights < 0, 0.0, weights)
        distances = tl.load(distances_ptr + columns * distance_rows.column_stride, is_column, 0).to(tl.float64)
        errors, unreachable_weights = _weight_distances(weights, distances)
        error_sums += errors
        weight_sums += weights
        unreachable_sums += unreachable_weights
    _store_sums(sums_ptr + row, tl.num_programs(0), tl.sum(error_sums), tl.sum(weight_sums), tl.sum(unreachable_sums))


@triton.jit(do_not_specialize=["row_count", "column_count", "columns_per_pair"])
def _sum_feature_rows(
    operands_a: Operands,
    operands_b: Operands,
    rows_b_ptr: tl.tensor,
    distance_rows: _StackRows,
    sums_ptr: tl.tensor,
    row_count: int,
    column_count: int,
    columns_per_pair: int,
    factor: tl.float64,
    ROW_COUNT: tl.constexpr,
    COLUMN_COUNT: tl.constexpr,
) -> None:
    """Write the three sums of a block of one pair's rows, by an online softmax: the largest weight so far is 1."""
    block_count = tl.cdiv(row_count, ROW_COUNT)
    pair = (tl.program_id(0) // block_count).to(tl.int64)
    first_row = tl.program_id(0) % block_count * ROW_COUNT
    rows = pair * row_count + tl.minimum(first_row + tl.arange(0, ROW_COUNT), row_count - 1)  # the last row repeats
    row_data = load_rows(operands_b, tl.load(rows_b_ptr + rows))
    distances_ptr = distance_rows.stack + tl.load(distance_rows.offsets + rows)[:, None]

    factors = tl.full((ROW_COUNT,), factor, tl.float64).to(operands_a.row_norms.dtype.element_ty)
    minima = tl.full((ROW_COUNT,), float("inf"), factors.dtype)
    error_sums = tl.zeros((ROW_COUNT,), tl.float64)
    weight_sums = tl.zeros((ROW_COUNT,), tl.float64)
    unreachable_sums = tl.zeros((ROW_COUNT,), tl.float64)
    for start in range(0, column_count, COLUMN_COUNT):
        columns = start + tl.arange(0, COLUMN_COUNT)
        is_column = columns[None, :] < column_count
        distances = tl.load(distances_ptr + columns[None, :].to(tl.int64) * distance_rows.column_stride, is_column, 0)
        feature_distances = compute_distance_tile(operands_a, row_data, pair * columns_per_pair + columns)
        feature_distances = tl.where(is_column, feature_distances, float("inf"))

        new_minima = tl.minimum(minima, tl.min(feature_distances, 1))
        rescaling = tl.exp2((new_minima - minima) * factors).to(tl.float64)
        weights = tl.exp2((new_minima[:, None] - feature_distances) * factors[:, None])
        errors, unreachable_weights = _weight_distances(weights, distances)
        error_sums = error_sums * rescaling + tl.sum(errors, 1)
        weight_sums = weight_sums * rescaling + tl.sum(weights, 1)
        unreachable_sums = unreachable_sums * rescaling + tl.sum(unreachable_weights, 1)
        minima = new_minima
    total_row_count = tl.num_programs(0) // block_count * row_count
    _store_sums(sums_ptr + rows, total_row_count, error_sums, weight_sums, unreachable_sums)


@triton.jit
def _weight_distances(weights: tl.tensor, distances: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return weight times distance where the distance is finite, and the weight where it is infinite; else 0."""
    if distances.dtype != tl.float64:
        distances = distances.to(weights.dtype)
    is_unreachable = distances == float("inf")
    return weights * tl.where(is_unreachable, 0.0, distances), tl.where(is_unreachable, weights, 0.0)


@triton.jit
def _store_sums(
    sums_ptr: tl.tensor, stride: tl.tensor, error_sums: tl.tensor, weight_sums: tl.tensor, unreachable_sums: tl.tensor
) -> None:
    tl.store(sums_ptr, error_sums)
    tl.store(sums_ptr + stride, weight_sums)
    tl.store(sums_ptr + stride + stride, unreachable_sums)
