"""Row sums and the largest distance on a GPU, in one fused kernel.

Wide Euclidean rows first take a pass on tensor cores, which also estimates its error. The results whose error may be
too large are recomputed from float64 coordinate differences, which is the only pass for all other inputs.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torch_corrmetrics._engine import triton_tiles
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.dispatch import check_close
from torch_corrmetrics._engine.neighbors import tensor_cores
from torch_corrmetrics._engine.row_sums.terms import Gaussian
from torch_corrmetrics._engine.runtime import triton_runtime
from torch_corrmetrics._engine.sorting import invert_permutation
from torch_corrmetrics._engine.space import Space
from torch_corrmetrics._engine.triton_tiles import (
    FIXED_POINT_NORM,
    FIXED_POINT_PRODUCTS,
    LaunchShape,
    Operands,
    compute_distance_tile,
    load_rows,
)

DISTANCE_SUM = tl.constexpr(0)
GAUSSIAN_SUM = tl.constexpr(1)
MAXIMUM = tl.constexpr(2)

MIN_PRODUCT_WIDTH = 9  # below it, float64 differences are about as fast
MAX_ESTIMATED_ERROR = 7e-7  # relative, of a sum from tensor cores
MAX_PROBED_ERROR = 5e-7
# Two to three standard deviations of the errors of fixed-point products, in their units: of a distance, from rounding
# the low parts; and of a squared distance, per coordinate, from accumulating the correction.
DISTANCE_ERROR = 2.0**-13
ACCUMULATION_ERROR = 2.0**-15
PROBED_ROW_COUNT = 64
_MISMATCH_TOLERANCE = 1e-3  # no rounding error is this large
_COORDINATES_PER_BLOCK = 2**42  # under a second of work, so that the job can be interrupted


class _Reduction(NamedTuple):
    """What `_reduce_rows` computes from the operands' reduced distances r.

    The term of a sum is `√r` or `2^(−factor·r)` if `has_root`, else `r` or `2^(−(factor·r)²)`.
    """

    kind: tl.constexpr
    has_root: bool = False
    factor: float = 1.0


def compute_sums(
    space: Space, queries: Tensor, term: Gaussian | None, groups: Tensor, group_sizes: Tensor, context: ExecutionContext
) -> Tensor:
    """See `torch_corrmetrics._engine.row_sums.compute_row_sums`."""
    # Sorting by group makes each group a range of columns, and lets the queries of a program share a group.
    order = groups.argsort(stable=True)
    rows, query_order = invert_permutation(order)[queries].sort()
    group_starts = torch.nn.functional.pad(group_sizes.cumsum(0), (1, 0)).int()
    sums = torch.empty(len(queries), len(group_sizes), dtype=torch.float64, device=space.device)
    with triton_runtime.use_device(space.device):
        exact_pass = _SumPass(space, triton_tiles.prepare_differences(space, torch.float64, order=order), 1.0, term)
        fast_pass = _create_fixed_point_pass(space, order, term) if uses_products(space) else None
        for block in context.iterate_blocks(slice(0, len(rows)), _get_block_size(space), "row sums"):
            if fast_pass is None:
                sums[query_order[block]] = exact_pass.compute_sums(rows[block], group_starts)[0]
            else:
                sums[query_order[block]] = _compute_checked_sums(fast_pass, exact_pass, rows[block], group_starts)
    return sums


def compute_max_reduced_distance(space: Space, rows: slice, context: ExecutionContext) -> Tensor:
    """Return the largest reduced distance from one of `rows` to a later row, or 0."""
    maximum = torch.zeros((), dtype=torch.float64, device=space.device)
    group_starts = torch.arange(2, dtype=torch.int32, device=space.device) * space.n
    with triton_runtime.use_device(space.device):
        exact_operands = triton_tiles.prepare_differences(space, torch.float64)
        rounded_operands = triton_tiles.round_to_float16(space) if uses_products(space) else None
        for block in context.iterate_blocks(rows, _get_block_size(space), "largest distance"):
            candidates = torch.arange(block.start, block.stop, device=space.device)
            if rounded_operands is not None:
                candidates = _select_farthest_rows(rounded_operands, candidates, group_starts)
            maxima = _launch_reduction(exact_operands, _Reduction(MAXIMUM), candidates, group_starts)
            maximum = maximum.maximum(maxima.amax())
    return maximum


def uses_products(space: Space) -> bool:
    """Return whether `space` takes a first pass on tensor cores."""
    return space.power == 2 and MIN_PRODUCT_WIDTH <= space.width <= triton_tiles.MAX_FIXED_POINT_WIDTH


def get_launch_shape(operands: Operands) -> LaunchShape:
    """Return the launch shape of `_reduce_rows`."""
    if operands.high.dtype == torch.float64:
        return LaunchShape(64, 64, warp_count=4, stage_count=1)
    if triton_runtime.is_hopper(operands.high.device):
        return LaunchShape(128, 64, warp_count=8, stage_count=3)
    return LaunchShape(64, 64, warp_count=4, stage_count=2)


class _SumPass:
    """The sums of one term over operands whose coordinates are those of `space` times `scale`."""

    def __init__(self, space: Space, operands: Operands, scale: float, term: Gaussian | None) -> None:
        self.operands = operands
        has_root = space.metric == "euclidean"
        unit = space.unit / (scale if has_root else scale**space.power)  # of the kernel's distances
        if term is None:
            self.reduction = _Reduction(DISTANCE_SUM, has_root)
            self.sum_unit = unit
        else:
            factor = math.sqrt(math.log2(math.e)) * unit / term.width
            self.reduction = _Reduction(GAUSSIAN_SUM, has_root, min(factor * factor if has_root else factor, 1e300))
            self.sum_unit = 1.0

    def compute_sums(
        self, rows: Tensor, group_starts: Tensor, is_requested: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the `[rows, groups]` sums, and for fixed-point distances the sums of their reciprocals."""
        sums, reciprocal_sums = _launch_reduction(self.operands, self.reduction, rows, group_starts, is_requested)
        return sums * self.sum_unit, reciprocal_sums

    def estimate_relative_errors(self, sums: Tensor, reciprocal_sums: Tensor, group_sizes: Tensor) -> Tensor:
        """Estimate the relative error of each sum of a fixed-point pass. NaN means that it is unknown."""
        squared_distance_error = ACCUMULATION_ERROR * self.operands.WIDTH.value
        counts = group_sizes.double()
        distance_errors = DISTANCE_ERROR * (1 + counts.rsqrt())  # the errors of a large group's columns average out
        if self.reduction.kind == DISTANCE_SUM:
            errors = counts * distance_errors + squared_distance_error / 2 * reciprocal_sums
            return errors * self.sum_unit / sums.abs() + 2**-22  # the last is for the float32 roots and additions
        # The exponent of the mean term is at least the mean exponent, weighted by the terms.
        exponents = (counts / sums).log().clamp_(min=1)
        power = 1 if self.reduction.has_root else 2
        squared_distances = (exponents * math.log2(math.e)) ** (1 / power) / self.reduction.factor
        errors = squared_distance_error / squared_distances + 2 * distance_errors * squared_distances.rsqrt()
        return power * exponents * (errors + 2**-25)  # the last is the rounding of the exponent


def _create_fixed_point_pass(space: Space, order: Tensor, term: Gaussian | None) -> _SumPass | None:
    if term is None and space.metric != "euclidean":  # its error is not estimated
        return None
    max_norm = math.sqrt(triton_tiles.round_to_float16(space).row_norms.max()) / triton_tiles.get_float16_scale(space)
    if not 0 < max_norm < math.inf:
        return None
    scale = FIXED_POINT_NORM / max_norm
    operands = triton_tiles.prepare_products(space, FIXED_POINT_PRODUCTS, torch.float16, scale, order)
    return _SumPass(space, operands, scale, term)


def _compute_checked_sums(fast_pass: _SumPass, exact_pass: _SumPass, rows: Tensor, group_starts: Tensor) -> Tensor:
    """Run `fast_pass`, and replace the sums that may exceed `MAX_ESTIMATED_ERROR` by those of `exact_pass`."""
    sums, reciprocal_sums = fast_pass.compute_sums(rows, group_starts)
    group_sizes = group_starts.diff()
    errors = fast_pass.estimate_relative_errors(sums, reciprocal_sums, group_sizes)
    is_accurate = (errors <= MAX_ESTIMATED_ERROR) | (group_sizes == 0)

    # The estimate assumes independent rounding errors. A sample shows if they are correlated, as for quantized data.
    sample = slice(None, None, triton.cdiv(len(rows), PROBED_ROW_COUNT))
    expected = exact_pass.compute_sums(rows[sample].contiguous(), group_starts)[0]
    actual = sums[sample].where(is_accurate[sample], expected)
    if not ((actual - expected).abs() <= MAX_PROBED_ERROR * expected).all():
        check_close(actual, expected, _MISMATCH_TOLERANCE)
        return exact_pass.compute_sums(rows, group_starts)[0]

    inaccurate_rows = (~is_accurate.all(1)).nonzero()[:, 0]
    if len(inaccurate_rows):
        is_requested = ~is_accurate[inaccurate_rows]
        exact_sums = exact_pass.compute_sums(rows[inaccurate_rows], group_starts, is_requested)[0]
        sums[inaccurate_rows] = exact_sums.where(is_requested, sums[inaccurate_rows])
    return sums


def _select_farthest_rows(operands: Operands, rows: Tensor, group_starts: Tensor) -> Tensor:
    """Return those of `rows` that may have the largest distance, judging by one float16 product per pair."""
    maxima = _launch_reduction(operands, _Reduction(MAXIMUM), rows, group_starts)[0]
    model = tensor_cores.get_model(triton_runtime.get_capability(rows.device))
    error_bound = tensor_cores.bound_single_product_error(model, operands.WIDTH.value, operands.row_norms[rows])
    errors = 3 * error_bound.compute_error(maxima)  # with a margin, because the bound is a function of exact distances
    return rows[~(maxima + errors < (maxima - errors).amax())[:, 0]]


def _get_block_size(space: Space) -> int:
    return max(_COORDINATES_PER_BLOCK // (space.n * max(space.width, 32)), 128)


def _launch_reduction(
    operands: Operands, reduction: _Reduction, rows: Tensor, group_starts: Tensor, is_requested: Tensor | None = None
) -> Tensor:
    """Return `[2, rows, groups]`: the reduction and the sums of reciprocals. Only `is_requested` entries are valid."""
    shape = get_launch_shape(operands)
    group_count = len(group_starts) - 1
    block_count = triton.cdiv(len(rows), shape.row_count) * group_count
    split_count = triton_runtime.get_target_program_count(rows.device) // block_count
    split_count = max(split_count, triton.cdiv(triton_tiles.MIN_COLUMN_SPLIT_COUNT, group_count))
    split_count = min(split_count, operands.padded_row_count // triton_tiles.ROW_PADDING)
    if is_requested is None:
        is_requested = rows.new_ones(len(rows), group_count, dtype=torch.bool)
    results = rows.new_empty(split_count, 2, len(rows), group_count, dtype=torch.float64)
    _reduce_rows[(block_count * split_count,)](
        operands=operands,
        rows_ptr=rows,
        group_starts_ptr=group_starts,
        is_requested_ptr=is_requested,
        results_ptr=results,
        row_count=len(rows),
        group_count=group_count,
        split_count=split_count,
        factor=reduction.factor,
        MIN_SQUARED_DISTANCE=ACCUMULATION_ERROR * operands.WIDTH.value,
        REDUCTION=reduction.kind,
        HAS_ROOT=reduction.has_root,
        **shape.get_arguments(),
    )
    return results.amax(0) if reduction.kind == MAXIMUM else results.sum(0)


@triton.jit(do_not_specialize=["row_count", "group_count", "split_count"])
def _reduce_rows(
    operands: Operands,
    rows_ptr: tl.tensor,
    group_starts_ptr: tl.tensor,
    is_requested_ptr: tl.tensor,
    results_ptr: tl.tensor,
    row_count: int,
    group_count: int,
    split_count: int,
    factor: tl.float64,
    MIN_SQUARED_DISTANCE: tl.constexpr,
    REDUCTION: tl.constexpr,
    HAS_ROOT: tl.constexpr,
    ROW_COUNT: tl.constexpr,
    COLUMN_COUNT: tl.constexpr,
) -> None:
    """Reduce the distances from a block of rows to one split of one group's columns."""
    split = tl.program_id(0) % split_count
    group = tl.program_id(0) // split_count % group_count
    block = tl.program_id(0) // split_count // group_count
    positions = tl.minimum(block * ROW_COUNT + tl.arange(0, ROW_COUNT), row_count - 1)  # the last row repeats
    rows = tl.load(rows_ptr + positions).to(tl.int32)
    offsets = positions.to(tl.int64) * group_count + group

    group_start = tl.min(rows) if REDUCTION == MAXIMUM else tl.load(group_starts_ptr + group)
    group_stop = tl.load(group_starts_ptr + group + 1)
    if tl.max(tl.load(is_requested_ptr + offsets).to(tl.int32)) == 0:
        group_stop = group_start
    columns_per_split = tl.cdiv(group_stop - group_start, split_count * COLUMN_COUNT) * COLUMN_COUNT
    split_start = group_start + split * columns_per_split

    row_data = load_rows(operands, rows)
    row_factors = tl.full((ROW_COUNT, 1), factor, tl.float64).to(operands.row_norms.dtype.element_ty)
    totals = tl.zeros((ROW_COUNT,), tl.float64)
    reciprocal_totals = tl.zeros((ROW_COUNT,), tl.float32)
    for start in range(split_start, tl.minimum(split_start + columns_per_split, group_stop), COLUMN_COUNT):
        columns = start + tl.arange(0, COLUMN_COUNT)
        distances = compute_distance_tile(operands, row_data, columns)
        if REDUCTION == MAXIMUM:
            is_pair = (columns[None, :] < group_stop) & (columns[None, :] > rows[:, None])
            totals = tl.maximum(totals, tl.max(tl.where(is_pair, distances, 0.0), 1).to(tl.float64))
        else:
            is_pair = (columns[None, :] < group_stop) & (columns[None, :] != rows[:, None])
            if REDUCTION == GAUSSIAN_SUM:
                exponents = distances * row_factors
                terms = tl.exp2(-exponents if HAS_ROOT else -exponents * exponents)
            elif operands.METHOD == FIXED_POINT_PRODUCTS:
                reciprocals = tl.rsqrt(tl.maximum(distances, MIN_SQUARED_DISTANCE))
                reciprocal_totals += tl.sum(tl.where(is_pair, reciprocals, 0.0), 1)
                terms = distances * reciprocals
            else:
                terms = tl.sqrt(distances) if HAS_ROOT else distances
            totals += tl.sum(tl.where(is_pair, terms, 0.0), 1).to(tl.float64)

    result_count = tl.cast(row_count, tl.int64) * group_count
    tl.store(results_ptr + 2 * split * result_count + offsets, totals)
    tl.store(results_ptr + (2 * split + 1) * result_count + offsets, reciprocal_totals)
