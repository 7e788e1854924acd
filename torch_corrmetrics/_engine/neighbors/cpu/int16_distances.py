"""Approximate squared distances from int16 dot products, which a CPU computes twice as fast as float32 ones.

Each point is quantized to multiples of its own step size. That displaces it by about 5e-5 of its distance from the
center. The displacement is measured, so the error bound is tight. The integer sums themselves are exact.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_corrmetrics._engine import memory
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.cpu_tiles import TileBounds
from torch_corrmetrics._engine.neighbors import error_bounds
from torch_corrmetrics._engine.neighbors.error_bounds import ErrorBound
from torch_corrmetrics._engine.runtime import simd
from torch_corrmetrics._engine.runtime.numba_runtime import kernel, subroutine
from torch_corrmetrics._engine.runtime.simd import LANES, ROW_GROUP_SIZE
from torch_corrmetrics._engine.space import Space

MIN_WIDTH = 9  # below this, float32 differences are as fast, and more precise
CHUNK_WIDTH = 64  # coordinates that are summed in int32
MAX_CHUNK_NORM = 46_330  # in steps. Rounding adds at most 8, and the product of two such norms still fits int32.
MAX_COORDINATE = 32_766  # in steps
MIN_STEP = 2.0**-60
_VALUES_PER_TASK = 2**19


class QuantizedPoints(NamedTuple):
    """Points that are centered, scaled and quantized. Zeros pad them to whole panels."""

    panels: np.ndarray  # int32 [panel, pair of coordinates, lane]; each value holds two int16, in units of the step
    steps: np.ndarray  # float32
    squared_norms: np.ndarray  # float32, after quantization


class QuantizationError(NamedTuple):
    """What the error bound needs to know of each point."""

    norms: np.ndarray  # before quantization
    displacements: np.ndarray


def supports_space(space: Space) -> bool:
    """Return whether int16 products apply to `space`, and are fast on this CPU."""
    return simd.HAS_AVX2 and space.power == 2 and space.width >= MIN_WIDTH


def is_quantization_exact(space: Space) -> bool:
    """Return whether the points lie on a grid so coarse that neither int16 nor float32 rounds anything."""
    return space.grid is not None and space.grid.span < 2**23


def quantize_points(space: Space, indices: Tensor) -> tuple[QuantizedPoints, QuantizationError]:
    """Quantize the points at `indices`."""
    panel_count = -(-len(indices) // LANES)
    size = panel_count * LANES
    panels = memory.empty((panel_count, -(-space.width // 2), LANES), torch.int32).numpy()
    panels[-1] = 0
    quantized = QuantizedPoints(panels, np.zeros(size, np.float32), np.zeros(size, np.float32))
    error = QuantizationError(np.zeros(size), np.zeros(size))
    points = space.points.numpy()
    center = space.center.numpy()
    grid_step = space.grid.step * space.scale if space.grid is not None and is_quantization_exact(space) else 0.0

    def quantize_block(block: slice) -> None:
        padded_width = -(-space.width // LANES) * LANES
        integers = np.zeros(padded_width, np.int16)
        scratch = (np.zeros(padded_width), np.zeros(padded_width), integers, integers.view(np.int32))
        block_indices = indices.numpy()[block]
        _quantize_rows(points, block_indices, block.start, center, space.scale, grid_step, scratch, quantized, error)

    block_size = (_VALUES_PER_TASK // space.width // LANES + 1) * LANES
    ExecutionContext().run_parallel(quantize_block, slice(0, len(indices)), block_size, "quantizing")
    return quantized, error


def bound_distance_error(rows: QuantizationError, columns: QuantizationError, width: int) -> ErrorBound:
    """Return the error bound of each row's distances to all columns."""
    # A column is displaced by at most `absolute_displacement + relative_displacement·norm`.
    absolute_displacement = MIN_STEP * (width + 1) ** 0.5  # applies however close to the center a point is
    ratios = (columns.displacements - absolute_displacement) / np.maximum(columns.norms, absolute_displacement)
    relative_displacement = float(ratios.max(initial=0))
    max_displacement = float(columns.displacements.max())
    if max_displacement < 1.5 * relative_displacement * np.median(columns.norms):  # tighter, if there is no outlier
        absolute_displacement = max_displacement
        relative_displacement = 0.0

    norms = torch.from_numpy(rows.norms)
    displacements = torch.from_numpy(rows.displacements) + absolute_displacement
    point_error = error_bounds.bound_quantization_error(1.01 * displacements, norms, 1.01 * relative_displacement)
    sum_error = error_bounds.bound_product_error(norms, 2**-24 * ((width + 1) / CHUNK_WIDTH + 11), 1e-30)
    return ErrorBound(
        point_error.constant + sum_error.constant,
        point_error.root + sum_error.root,
        point_error.relative + sum_error.relative,
    )


@kernel
def _quantize_rows(
    points: np.ndarray,
    indices: np.ndarray,
    first_row: int,
    center: np.ndarray,
    scale: float,
    grid_step: float,
    scratch: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    quantized: QuantizedPoints,
    error: QuantizationError,
) -> None:
    """Write the points at `indices` from `first_row` on. Without a `grid_step`, use the smallest step that fits."""
    values, rounded_values, integers, integer_pairs = scratch  # the last two share their memory
    panels, steps, squared_norms = quantized
    width = points.shape[1]
    pair_count = panels.shape[1]
    lane_count = simd.get_lane_count(values)
    zeros = simd.splat(0.0)
    for position in range(len(indices)):
        row = first_row + position
        point_offset = indices[position] * width
        for axis in range(width):
            values[axis] = (simd.load_scalar(points, point_offset + axis) - center[axis]) * scale

        squared_norm = 0.0
        max_chunk_square = 0.0
        max_squares = zeros
        for chunk_start in range(0, width, CHUNK_WIDTH):
            chunk_squares = zeros
            for offset in range(chunk_start, min(chunk_start + CHUNK_WIDTH, width), lane_count):
                squares = simd.load(values, offset) * simd.load(values, offset)
                chunk_squares = chunk_squares + squares
                max_squares = max(max_squares, squares)
            chunk_square = simd.reduce_sum(chunk_squares)
            squared_norm += chunk_square
            max_chunk_square = max(max_chunk_square, chunk_square)
        simd.store(rounded_values, 0, max_squares)
        max_square = 0.0
        for lane in range(lane_count):
            max_square = max(max_square, rounded_values[lane])
        min_step = max(np.sqrt(max_square) / MAX_COORDINATE, np.sqrt(max_chunk_square) / MAX_CHUNK_NORM)
        steps[row] = grid_step if grid_step else max(min_step, MIN_STEP)

        step = np.float64(steps[row])
        inverse_step = 1 / step
        for axis in range(len(values)):
            multiple = np.rint(values[axis] * inverse_step)
            integers[axis] = np.int32(multiple)
            rounded_values[axis] = multiple * step
        rounded_squares = zeros
        error_squares = zeros
        for offset in range(0, width, lane_count):
            rounded = simd.load(rounded_values, offset)
            rounded_squares = simd.add_term(rounded_squares, rounded, True, True)
            error_squares = simd.add_term(error_squares, rounded - simd.load(values, offset), True, True)
        squared_norms[row] = simd.reduce_sum(rounded_squares)
        error.norms[row] = np.sqrt(squared_norm)
        error.displacements[row] = np.sqrt(simd.reduce_sum(error_squares))
        panel_offset = row // LANES * pair_count * LANES + row % LANES
        for pair in range(pair_count):
            simd.store_scalar(panels, panel_offset + pair * LANES, integer_pairs[pair])


@subroutine
def fill_int16_tile(tile: np.ndarray, rows: QuantizedPoints, columns: QuantizedPoints, bounds: TileBounds) -> None:
    """Write the distances within `bounds`, which start at multiples of `LANES`. Pad rows to whole vectors with inf."""
    row_start, row_stop, column_start, column_stop = bounds
    row_panels, row_steps, row_squared_norms = rows
    pair_count = row_panels.shape[1]
    stride = tile.shape[1]
    for column in range(column_start, column_stop, LANES):
        column_steps = simd.load(columns.steps, column)
        column_squared_norms = simd.load(columns.squared_norms, column)
        for panel_start in range(row_start, row_stop, LANES):
            for first_pair in range(0, pair_count, CHUNK_WIDTH // 2):
                chunk_size = min(CHUNK_WIDTH // 2, pair_count - first_pair)
                column_offset = column * pair_count + first_pair * LANES
                for group_start in range(panel_start, min(panel_start + LANES, row_stop), ROW_GROUP_SIZE):
                    row_offset = panel_start * pair_count + first_pair * LANES + group_start - panel_start
                    sums = simd.compute_int16_products(
                        row_panels, row_offset, columns.panels, column_offset, chunk_size
                    )
                    for lane in range(ROW_GROUP_SIZE):
                        row = group_start + lane
                        tile_offset = (row - row_start) * stride + column - column_start
                        values = sums[lane]
                        if first_pair:
                            values = values + simd.load(tile, tile_offset)
                        if first_pair + chunk_size == pair_count:  # turn the dot products into distances
                            row_step = simd.load_scalar(row_steps, row)
                            squared_norms = column_squared_norms + simd.splat(simd.load_scalar(row_squared_norms, row))
                            values = squared_norms - values * column_steps * simd.splat(row_step + row_step)
                            values = max(values, simd.get_zeros(tile))
                        simd.store(tile, tile_offset, values)
    column_count = column_stop - column_start
    for column in range(column_count, column_count + -column_stop % LANES):
        for row in range(row_stop - row_start):
            simd.store_scalar(tile, row * stride + column, np.inf)
