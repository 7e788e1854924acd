"""CPU kernels that compute each pair once, a tile at a time. In a tile, inf marks an excluded pair."""

from typing import NamedTuple

import numpy as np

from torch_corrmetrics._engine.all_pairs.moments import Pivot
from torch_corrmetrics._engine.cpu_tiles import TileBounds, allocate_tile, fill_tile, pack_row_groups
from torch_corrmetrics._engine.runtime import simd
from torch_corrmetrics._engine.runtime.numba_runtime import inlined, kernel, subroutine

TILE_HEIGHT = 32
TILE_WIDTH = 256


class BlockRows(NamedTuple):
    """A `Block` without its distances."""

    indices: np.ndarray
    start: int
    n: int
    is_triangular: bool
    tile_height: int


class DistanceSource(NamedTuple):
    """The input of one of the two distances. Exactly one of the three arrays is not empty."""

    panels: np.ndarray
    float32_panels: np.ndarray
    float32_factor: float  # undoes the scaling of `float32_panels` in a reduced distance
    matrix: np.ndarray
    is_squared: bool  # whether coordinate differences are squared
    needs_root: bool  # whether the distance is the square root of the reduced distance
    is_exact: bool


class BinTables(NamedTuple):
    """The tables of `Bins`, and the rank of each bin. Those that the task does not use are empty."""

    nodes: np.ndarray
    children: np.ndarray
    ranks: np.ndarray


@kernel
def reduce_rows(
    rows: BlockRows,
    start: int,
    stop: int,
    sources: tuple[DistanceSource, DistanceSource],
    tables: tuple[BinTables, BinTables],
    pivot: Pivot,
    counts: tuple[np.ndarray, np.ndarray],
    sums: np.ndarray,
) -> None:
    """Add the pairs of `rows.indices[start:stop]` to `counts` and `sums`. Every task has this one signature."""
    first, second = sources
    first_tile = allocate_tile(rows.tile_height, TILE_WIDTH, sums)
    second_tile = allocate_tile(rows.tile_height, TILE_WIDTH, sums)
    uses_float32 = len(first.float32_panels) + len(second.float32_panels) > 0
    float32_tile = allocate_tile(rows.tile_height if uses_float32 else 0, TILE_WIDTH, first.float32_panels)
    first_leaves = np.empty(first_tile.size, np.uint32)
    second_leaves = np.empty(first_tile.size, np.uint32)
    for row_start in range(start, stop, rows.tile_height):
        indices = rows.indices[row_start : min(row_start + rows.tile_height, stop)]
        tile_sums = sums[row_start // rows.tile_height]
        size = len(indices) * TILE_WIDTH
        first_rows = (pack_row_groups(first.panels, indices), pack_row_groups(first.float32_panels, indices))
        second_rows = (pack_row_groups(second.panels, indices), pack_row_groups(second.float32_panels, indices))
        first_column = indices[0] - indices[0] % simd.LANES if rows.is_triangular else 0
        for column_start in range(first_column, rows.n, TILE_WIDTH):
            column_stop = min(column_start + TILE_WIDTH, rows.n)
            bounds = TileBounds(row_start, row_start + len(indices), column_start, column_stop)
            _fill_distances(first_tile, first, first_rows, bounds, rows.start, float32_tile)
            _fill_distances(second_tile, second, second_rows, bounds, rows.start, float32_tile)
            if rows.is_triangular:
                for row in range(len(indices)):
                    first_tile[row, : max(indices[row] + 1 - column_start, 0)] = np.inf
            if len(tables[0].nodes):
                _find_leaves(first_tile, size, tables[0], first_leaves)
                _find_leaves(second_tile, size, tables[1], second_leaves)
            if len(tables[0].ranks):
                tile_sums[0] += _sum_rank_products(
                    first_tile, size, first_leaves, second_leaves, tables[0].ranks, tables[1].ranks
                )
                continue
            _add_moments(first_tile, second_tile, size, pivot, tile_sums)
            if len(counts[0]):
                _add_counts(first_tile, size, first_leaves, second_leaves, counts[0], counts[1])


@kernel
def fill_matrix_rows(panels: np.ndarray, is_squared: bool, start: int, stop: int, matrix: np.ndarray) -> None:
    """Write the reduced distances of the rows from `start` to `stop` from the diagonal on, and their transpose."""
    tile = allocate_tile(TILE_HEIGHT, TILE_WIDTH, matrix)
    for row_start in range(start, stop, TILE_HEIGHT):
        height = min(TILE_HEIGHT, stop - row_start)
        rows = pack_row_groups(panels, np.arange(row_start, row_start + height))
        for column_start in range(row_start, len(matrix), TILE_WIDTH):
            width = min(TILE_WIDTH, len(matrix) - column_start)
            fill_tile(tile, rows, panels, column_start, column_start + width, is_squared, True)
            for row in range(height):
                for column in range(width):
                    matrix[row_start + row, column_start + column] = tile[row, column]
            for column in range(width):
                for row in range(height):
                    matrix[column_start + column, row_start + row] = tile[row, column]


@subroutine
def _fill_distances(
    tile: np.ndarray,
    source: DistanceSource,
    rows: tuple[np.ndarray, np.ndarray],
    bounds: TileBounds,
    matrix_start: int,
    float32_tile: np.ndarray,
) -> None:
    """Write the distances within `bounds`, and inf after them. `matrix_start` is the first column of a matrix."""
    row_start, row_stop, column_start, column_stop = bounds
    size = (row_stop - row_start) * TILE_WIDTH
    lanes = simd.get_lane_count(tile)
    if len(source.panels):
        fill_tile(tile, rows[0], source.panels, column_start, column_stop, source.is_squared, source.is_exact)
    elif len(source.float32_panels):
        fill_tile(
            float32_tile, rows[1], source.float32_panels, column_start, column_stop, source.is_squared, source.is_exact
        )
        for offset in range(0, size, lanes):
            simd.store(tile, offset, simd.load_float64(float32_tile, offset) * simd.splat(source.float32_factor))
    else:
        first_column = max(matrix_start, column_start)
        for row in range(row_stop - row_start):
            values = source.matrix[row_start + row, first_column - matrix_start : column_stop - matrix_start]
            output = tile[row, first_column - column_start :]
            for column in range(len(values)):
                output[column] = values[column]
            for column in range(column_stop - column_start, TILE_WIDTH):
                tile[row, column] = np.inf
    if source.needs_root:
        for offset in range(0, size, lanes):
            simd.store(tile, offset, simd.sqrt(simd.load(tile, offset)))


@subroutine
def _add_moments(first_tile: np.ndarray, second_tile: np.ndarray, size: int, pivot: Pivot, sums: np.ndarray) -> None:
    first_pivot = simd.splat(pivot.first)
    second_pivot = simd.splat(pivot.second)
    slope = simd.splat(pivot.slope)
    pair_count = 0
    sum_x = sum_y = sum_xx = sum_yy = sum_xy = sum_rr = sum_r_delta = simd.splat(0.0)
    for offset in range(0, size, simd.get_lane_count(first_tile)):
        is_included = simd.load(first_tile, offset) < simd.splat(np.inf)
        first = simd.mask_lanes(is_included, simd.load(first_tile, offset))
        second = simd.mask_lanes(is_included, simd.load(second_tile, offset))
        x = simd.mask_lanes(is_included, first - first_pivot)
        y = simd.mask_lanes(is_included, second - second_pivot)
        residual = first - slope * second
        pair_count += simd.count_bits(is_included)
        sum_x = sum_x + x
        sum_y = sum_y + y
        sum_xx = sum_xx + x * x
        sum_yy = sum_yy + y * y
        sum_xy = sum_xy + x * y
        sum_rr = sum_rr + residual * residual
        sum_r_delta = sum_r_delta + residual * second
    sums[0] += pair_count
    sums[1] += simd.reduce_sum(sum_x)
    sums[2] += simd.reduce_sum(sum_y)
    sums[3] += simd.reduce_sum(sum_xx)
    sums[4] += simd.reduce_sum(sum_yy)
    sums[5] += simd.reduce_sum(sum_xy)
    sums[6] += simd.reduce_sum(sum_rr)
    sums[7] += simd.reduce_sum(sum_r_delta)


@inlined
def _find_bin(bits: int, base: int, shift: int, first: int, last: int) -> int:
    return first + 1 + min(max((bits - base) >> shift, -1), last - first - 1)


@kernel
def _find_leaves(tile: np.ndarray, size: int, tables: BinTables, leaves: np.ndarray) -> None:
    nodes, children, _ = tables
    bits = tile.reshape(-1).view(np.int64)
    base = nodes[0, 0]
    shift = nodes[0, 1]
    first = nodes[0, 2]
    last = nodes[0, 3]
    for offset in range(size):
        leaves[offset] = _find_bin(bits[offset], base, shift, first, last)
    if len(nodes) == 1:
        return
    for offset in range(size):
        node = np.uint32(children[leaves[offset]])
        while node:
            leaves[offset] = _find_bin(bits[offset], nodes[node, 0], nodes[node, 1], nodes[node, 2], nodes[node, 3])
            node = np.uint32(children[leaves[offset]])


@kernel
def _add_counts(
    first_tile: np.ndarray,
    size: int,
    first_leaves: np.ndarray,
    second_leaves: np.ndarray,
    first_counts: np.ndarray,
    second_counts: np.ndarray,
) -> None:
    distances = first_tile.reshape(-1)
    for offset in range(size):
        is_included = distances[offset] < np.inf
        first_counts[first_leaves[offset]] += is_included
        second_counts[second_leaves[offset]] += is_included


@kernel
def _sum_rank_products(
    first_tile: np.ndarray,
    size: int,
    first_leaves: np.ndarray,
    second_leaves: np.ndarray,
    first_ranks: np.ndarray,
    second_ranks: np.ndarray,
) -> float:
    distances = first_tile.reshape(-1)
    total = 0.0
    for offset in range(size):
        product = np.float64(first_ranks[first_leaves[offset]]) * np.float64(second_ranks[second_leaves[offset]])
        total += product * (distances[offset] < np.inf)
    return total
