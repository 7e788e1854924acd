"""GPU kernels that visit every pair once. Launch them with `enable_fp_fusion=False`, so that they round as `Space`.

A tile has few rows and many columns. A thread then holds all rows of its columns, and sums them without communication.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from torch_corrmetrics._engine.all_pairs import task
from torch_corrmetrics._engine.triton_tiles import compute_term

FROM_MATRIX = tl.constexpr(0)  # the distances are given
FROM_PRODUCTS = tl.constexpr(1)  # a·b is given; coordinate differences are used where |a|² + |b|² − 2a·b cancels
FROM_DIFFERENCES = tl.constexpr(2)
SUM_COUNT = tl.constexpr(task.SUM_COUNT)


class DistanceSource(NamedTuple):
    """How a kernel obtains one of the two distances. A tensor that the method does not read is a placeholder.

    Attributes:
        points: `[width, n]` float64 coordinates.
        matrix: `[rows, n − first_column]` distances or products.
        squared_norms: `[n]`, of the points in the products.
        METHOD: one of the constants above.
        IS_SQUARED: whether coordinate differences are squared.
        HAS_ROOT: whether the distance is the square root of their sum.
        CANCELLATION_LIMIT: the fraction of |a|² + |b|² below which a tile is recomputed from differences.
    """

    points: Tensor
    matrix: Tensor
    squared_norms: Tensor
    METHOD: tl.constexpr
    IS_SQUARED: tl.constexpr
    HAS_ROOT: tl.constexpr
    CANCELLATION_LIMIT: tl.constexpr


class BinTables(NamedTuple):
    """The `Bins` of one distance on the device.

    Attributes:
        nodes: the nodes of the tree, four int64 each.
        children: for each bin, the node that subdivides it, or 0.
        entries: the rank of each bin, or `[copy_count, bin_count]` counts.
        sizes: the depth of the tree, `bin_count` and `copy_count`.
    """

    nodes: Tensor
    children: Tensor
    entries: Tensor
    sizes: Tensor


@triton.jit(do_not_specialize=["row_count", "first_column", "n", "first_width", "second_width"])
def reduce_pairs(
    first_source: DistanceSource,
    second_source: DistanceSource,
    first_bins: BinTables,
    second_bins: BinTables,
    rows_ptr: tl.tensor,
    pivot_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    row_count: int,
    first_column: int,
    n: int,
    first_width: int,
    second_width: int,
    IS_TRIANGULAR: tl.constexpr,
    IS_COUNTING: tl.constexpr,
    IS_RANKING: tl.constexpr,
    ROW_COUNT: tl.constexpr,
    COLUMN_COUNT: tl.constexpr,
    COLUMNS_PER_PROGRAM: tl.constexpr,
) -> None:
    """Write the `SUM_COUNT` sums of `ROW_COUNT` rows and `COLUMNS_PER_PROGRAM` columns. `Moments` defines them."""
    positions = tl.program_id(0) * ROW_COUNT + tl.arange(0, ROW_COUNT)[:, None]
    rows = tl.load(rows_ptr + tl.minimum(positions, row_count - 1)).to(tl.int32)
    last_excluded_columns = tl.where(positions < row_count, rows if IS_TRIANGULAR else -1, n)
    matrix_offsets = positions.to(tl.int64) * (n - first_column) - first_column
    first_pivot = tl.load(pivot_ptr)
    second_pivot = tl.load(pivot_ptr + 1)
    slope = tl.load(pivot_ptr + 2)

    zeros = tl.zeros((COLUMN_COUNT,), tl.float64)
    rank_products = zeros
    pair_counts = zeros
    x_sums = zeros
    y_sums = zeros
    xx_sums = zeros
    yy_sums = zeros
    xy_sums = zeros
    residual_squares = zeros
    residual_products = zeros
    program_start = first_column + tl.program_id(1) * COLUMNS_PER_PROGRAM
    for start in range(program_start, tl.minimum(program_start + COLUMNS_PER_PROGRAM, n), COLUMN_COUNT):
        columns = start + tl.arange(0, COLUMN_COUNT)[None, :]
        is_pair = (columns > last_excluded_columns) & (columns < n)
        first = _compute_distances(first_source, rows, columns, is_pair, matrix_offsets, n, first_width)
        second = _compute_distances(second_source, rows, columns, is_pair, matrix_offsets, n, second_width)
        if first_source.METHOD == FROM_MATRIX:
            is_pair &= first < float("inf")
        if IS_RANKING:
            first_ranks = tl.load(first_bins.entries + _find_leaves(first, first_bins)).to(tl.float64)
            second_ranks = tl.load(second_bins.entries + _find_leaves(second, second_bins)).to(tl.float64)
            rank_products += tl.sum(tl.where(is_pair, tl.reshape(first_ranks * second_ranks, first.shape), 0.0), 0)
        else:
            if IS_COUNTING:
                _add_to_histogram(first, columns, is_pair, first_bins)
                _add_to_histogram(second, columns, is_pair, second_bins)
            x = tl.where(is_pair, first - first_pivot, 0.0)
            y = tl.where(is_pair, second - second_pivot, 0.0)
            residuals = tl.where(is_pair, first - slope * second, 0.0)
            pair_counts += tl.sum(is_pair.to(tl.int32), 0)
            x_sums += tl.sum(x, 0)
            y_sums += tl.sum(y, 0)
            xx_sums += tl.sum(x * x, 0)
            yy_sums += tl.sum(y * y, 0)
            xy_sums += tl.sum(x * y, 0)
            residual_squares += tl.sum(residuals * residuals, 0)
            residual_products += tl.sum(residuals * second, 0)

    sums_ptr += (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * SUM_COUNT
    if IS_RANKING:
        tl.store(sums_ptr, tl.sum(rank_products))
    else:
        sums = (pair_counts, x_sums, y_sums, xx_sums, yy_sums, xy_sums, residual_squares, residual_products)
        for index in tl.static_range(SUM_COUNT):
            tl.store(sums_ptr + index, tl.sum(sums[index]))


@triton.jit(do_not_specialize=["n", "width"])
def write_distance_matrix(
    points_ptr: tl.tensor,
    matrix_ptr: tl.tensor,
    n: int,
    width: int,
    IS_SQUARED: tl.constexpr,
    ROW_COUNT: tl.constexpr,
    COLUMN_COUNT: tl.constexpr,
) -> None:
    """Write one tile of the `[n, n]` reduced distances."""
    rows = tl.program_id(0) * ROW_COUNT + tl.arange(0, ROW_COUNT)[:, None]
    columns = tl.program_id(1) * COLUMN_COUNT + tl.arange(0, COLUMN_COUNT)[None, :]
    distances = _sum_differences(points_ptr, tl.minimum(rows, n - 1), columns, n, width, IS_SQUARED)
    tl.store(matrix_ptr + rows.to(tl.int64) * n + columns, distances, mask=(rows < n) & (columns < n))


@triton.jit
def _compute_distances(
    source: DistanceSource,
    rows: tl.tensor,
    columns: tl.tensor,
    is_pair: tl.tensor,
    matrix_offsets: tl.tensor,
    n: int,
    width: int,
) -> tl.tensor:
    if source.METHOD == FROM_DIFFERENCES:
        distances = _sum_differences(source.points, rows, columns, n, width, source.IS_SQUARED)
    else:
        distances = tl.load(source.matrix + matrix_offsets + columns, mask=is_pair, other=0.0)
    if source.METHOD == FROM_PRODUCTS:
        column_norms = tl.load(source.squared_norms + columns, mask=columns < n, other=0.0)
        norm_sums = tl.load(source.squared_norms + rows) + column_norms
        distances = tl.fma(distances, -2.0, norm_sums)
        if tl.max((distances < source.CANCELLATION_LIMIT * norm_sums).to(tl.int32)) > 0:
            distances = _sum_differences(source.points, rows, columns, n, width, source.IS_SQUARED)
    return tl.sqrt(distances) if source.HAS_ROOT else distances


@triton.jit
def _sum_differences(
    points_ptr: tl.tensor, rows: tl.tensor, columns: tl.tensor, n: int, width: int, IS_SQUARED: tl.constexpr
) -> tl.tensor:
    total = tl.zeros((rows.shape[0], columns.shape[1]), tl.float64)
    for _axis in range(width):
        differences = tl.load(points_ptr + rows) - tl.load(points_ptr + columns, mask=columns < n, other=0.0)
        total += compute_term(differences, IS_SQUARED)
        points_ptr += n
    return total


@triton.jit
def _find_leaves(distances: tl.tensor, bins: BinTables) -> tl.tensor:
    """Return the bin of each distance, flattened: for a 2-D gather, Triton would convert the layout of the tile."""
    bits = tl.ravel(distances.to(tl.int64, bitcast=True))
    leaves = _find_bins(bits, bins.nodes)
    for _level in range(tl.load(bins.sizes)):
        children = tl.load(bins.children + leaves)
        leaves = tl.where(children > 0, _find_bins(bits, bins.nodes + 4 * children), leaves)
    return leaves


@triton.jit
def _find_bins(bits: tl.tensor, node_ptr: tl.tensor) -> tl.tensor:
    """Return the bin of each distance within a node: its lowest bits, a shift, and its first and last bin."""
    first_bin = tl.load(node_ptr + 2).to(tl.int32)
    last_bin = tl.load(node_ptr + 3).to(tl.int32)
    steps = (bits - tl.load(node_ptr)) >> tl.load(node_ptr + 1)
    return first_bin + 1 + tl.minimum(tl.maximum(steps, -1), last_bin - first_bin - 1).to(tl.int32)


@triton.jit
def _add_to_histogram(distances: tl.tensor, columns: tl.tensor, is_pair: tl.tensor, bins: BinTables) -> None:
    bin_count = tl.load(bins.sizes + 1)
    copy_count = tl.load(bins.sizes + 2)
    copy_offsets = (tl.program_id(0) + columns) % copy_count * bin_count
    offsets = _find_leaves(distances, bins) + tl.ravel(tl.broadcast_to(copy_offsets, distances.shape))
    tl.atomic_add(bins.entries + offsets, 1, mask=tl.ravel(is_pair), sem="relaxed")
