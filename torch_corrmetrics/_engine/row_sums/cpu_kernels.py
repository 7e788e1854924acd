"""CPU kernels that run over all rows for a chunk of queries.

The queries are the columns of a tile, one per SIMD lane, so a row's terms are added to its group without a gather.
"""

from typing import Any, NamedTuple

import numpy as np

from torch_corrmetrics._engine.cpu_tiles import ROW_GROUP_SIZE, allocate_tile, fill_tile
from torch_corrmetrics._engine.runtime import simd
from torch_corrmetrics._engine.runtime.numba_runtime import inlined, kernel

TILE_HEIGHT = 32
CHUNK_SIZE = 256  # the maximum number of queries in a tile


class Operands(NamedTuple):
    """The queries and a range of rows, in the layouts of `fill_tile`. Rows are numbered with the queries first."""

    query_panels: np.ndarray
    rows: np.ndarray  # those from `start` to `stop`
    start: int
    stop: int
    is_squared: bool  # whether coordinate differences are squared


class TermParameters(NamedTuple):
    """The function from a reduced distance to its term."""

    is_euclidean: bool  # whether the distance is the square root of the reduced distance
    is_gaussian: bool  # whether the term is `exp(−(inverse_width·distance)²)` instead of the distance
    inverse_width: float


@kernel
def add_chunk(
    operands: Operands,
    row_groups: np.ndarray,
    start: int,
    stop: int,
    parameters: TermParameters,
    sums: np.ndarray,
    transposed_sums: np.ndarray,
) -> None:
    """Add the terms of the queries from `start` to `stop`, which fit in one tile, to their columns of `sums`.

    If `transposed_sums` is not empty, the rows are the queries. Rows before `start` are then skipped, and
    `transposed_sums` receives the sum over this chunk for each row from `stop` on.
    """
    tile = allocate_tile(TILE_HEIGHT, CHUNK_SIZE, sums)
    chunk_sums = allocate_tile(len(sums), CHUNK_SIZE, sums)
    chunk_sums.fill(0)
    lanes = simd.get_lane_count(tile)
    column_start = start - start % lanes
    first_row = max(start, operands.start) if len(transposed_sums) else operands.start
    for row_start in range(first_row - (first_row - operands.start) % TILE_HEIGHT, operands.stop, TILE_HEIGHT):
        _fill_reduced_distances(tile, operands, row_start, column_start, stop)
        for row in range(max(row_start, first_row), min(row_start + TILE_HEIGHT, operands.stop)):
            for column in range(start - column_start):  # inf marks an excluded pair
                tile[row - row_start, column] = np.inf
            if start <= row < stop:
                tile[row - row_start, row - column_start] = np.inf
            tile_offset = (row - row_start) * CHUNK_SIZE
            sums_offset = row_groups[row] * CHUNK_SIZE
            row_sum = simd.splat(0.0)
            for column in range(0, stop - column_start, lanes):
                reduced_distances = simd.load(tile, tile_offset + column)
                is_included = reduced_distances < simd.splat(np.inf)
                terms = simd.mask_lanes(is_included, _compute_terms(reduced_distances, parameters))
                simd.store(chunk_sums, sums_offset + column, simd.load(chunk_sums, sums_offset + column) + terms)
                row_sum = row_sum + terms
            if stop <= row < len(transposed_sums):
                transposed_sums[row] = simd.reduce_sum(row_sum)
    for group in range(len(sums)):
        for query in range(start, stop):
            sums[group, query] += chunk_sums[group, query - column_start]


@kernel
def find_maximum(operands: Operands, start: int, stop: int) -> float:
    """Return the largest reduced distance of the queries from `start` to `stop` to a later row, or 0."""
    tile = allocate_tile(TILE_HEIGHT, CHUNK_SIZE, operands.query_panels)
    lanes = simd.get_lane_count(tile)
    maximum = 0.0
    for column_start in range(start - start % lanes, stop, CHUNK_SIZE):
        column_stop = min(column_start + CHUNK_SIZE, stop)
        first_row = max(column_start - column_start % TILE_HEIGHT, operands.start)
        for row_start in range(first_row, operands.stop, TILE_HEIGHT):
            _fill_reduced_distances(tile, operands, row_start, column_start, column_stop)
            for offset in range(0, min(TILE_HEIGHT, operands.stop - row_start) * CHUNK_SIZE, lanes):
                reduced_distances = simd.load(tile, offset)
                larger_mask = (simd.splat(maximum) < reduced_distances) & (reduced_distances < simd.splat(np.inf))
                while larger_mask:
                    maximum = max(maximum, tile.flat[offset + simd.find_first_bit(larger_mask)])
                    larger_mask &= larger_mask - 1
    return maximum


@inlined
def _fill_reduced_distances(
    tile: np.ndarray, operands: Operands, row_start: int, column_start: int, column_stop: int
) -> None:
    offset = (row_start - operands.start) // ROW_GROUP_SIZE
    rows = operands.rows[offset : offset + TILE_HEIGHT // ROW_GROUP_SIZE]
    fill_tile(tile, rows, operands.query_panels, column_start, column_stop, operands.is_squared, False)


@inlined
def _compute_terms(reduced_distances: Any, parameters: TermParameters) -> Any:
    if not parameters.is_gaussian:
        return simd.sqrt(reduced_distances) if parameters.is_euclidean else reduced_distances
    inverse_width = simd.splat(parameters.inverse_width)
    scaled = reduced_distances * inverse_width
    return _compute_negative_exp(scaled * (inverse_width if parameters.is_euclidean else scaled))


@inlined
def _compute_negative_exp(x: Any) -> Any:
    """Return `exp(−x)` for x ≥ 0, to 1e-13 absolute: the Taylor series of `exp(−x/256)`, squared eight times."""
    argument = min(x, simd.splat(64.0)) * simd.splat(-1 / 256)
    value = simd.splat(1 / 720)
    for coefficient in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        value = value * argument + simd.splat(coefficient)
    for _ in range(8):
        value = value * value
    return value
