"""Tiles of the distance matrix on the CPU: the reduced distances between a block of rows and a block of columns.

As in a BLAS library, the points are first packed so that the inner loop reads consecutive memory. A *panel* holds as
many points as a SIMD vector has lanes, stored coordinate by coordinate. A *row group* is the same for
`ROW_GROUP_SIZE` points.
"""

from typing import NamedTuple

import numpy as np
import torch

from torch_corrmetrics._engine import memory
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.runtime import simd
from torch_corrmetrics._engine.runtime.numba_runtime import kernel, subroutine
from torch_corrmetrics._engine.runtime.simd import ROW_GROUP_SIZE
from torch_corrmetrics._engine.space import Space

CHUNK_WIDTH = 128  # coordinates per pass, which keeps a panel in the L1 cache and float32 sums short
_CACHE_LINE_BYTES = 64
_VALUES_PER_TASK = 2**21


class TileBounds(NamedTuple):
    """A rectangle of the distance matrix."""

    row_start: int
    row_stop: int
    column_start: int
    column_stop: int


def to_float_array(values: torch.Tensor) -> np.ndarray:
    """Return a contiguous float32 array, or a float64 one if float32 would round the values."""
    if values.dtype not in (torch.float32, torch.float64):
        values = values.float() if values.itemsize <= 2 else values.double()
    return values.contiguous().numpy(force=True)


def allocate_aligned(shape: tuple[int, ...], dtype: np.typing.DTypeLike) -> np.ndarray:
    """Return an uninitialized array that starts on a cache line, which `np.empty` does not guarantee."""
    byte_count = np.dtype(dtype).itemsize * int(np.prod(shape))
    buffer = np.empty(byte_count + _CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, buffer, offset=-buffer.ctypes.data % _CACHE_LINE_BYTES)


@kernel
def allocate_tile(row_count: int, column_count: int, prototype: np.ndarray) -> np.ndarray:
    """`allocate_aligned` for use inside a kernel. The matrix has the dtype of `prototype`."""
    size = row_count * column_count
    buffer = np.empty(size + _CACHE_LINE_BYTES // 4, prototype.dtype)
    offset = -np.int64(buffer.ctypes.data) % _CACHE_LINE_BYTES // buffer.itemsize
    return buffer[offset : offset + size].reshape(row_count, column_count)


@subroutine
def transpose_tile(tile: np.ndarray, row_count: int, column_count: int, output: np.ndarray) -> None:
    """Write the transpose of `tile[:row_count, :column_count]`. Both counts are rounded up to half a vector."""
    side = simd.get_lane_count(tile) // 2
    for column in range(0, column_count, side):
        for row in range(0, row_count, side):
            simd.transpose(tile, row * tile.shape[1] + column, output, column * output.shape[1] + row)


def pack_panels(space: Space, dtype: torch.dtype, scale: float = 1.0) -> np.ndarray:
    """Return the points times `scale`, as `[panel, coordinate, lane]`. They are centered if `dtype` rounds them."""
    points = space.points.numpy()
    lane_count = simd.LANES * 4 // dtype.itemsize
    panels = memory.empty((-(-len(points) // lane_count), space.width, lane_count), dtype).numpy()
    if points.itemsize > dtype.itemsize:
        origin = space.center.numpy()
    else:  # a constant coordinate could overflow when it is scaled
        origin = np.where(space.column_minima == space.column_maxima, space.column_minima, 0.0)

    def pack_block(block: slice) -> None:
        _write_panels(points[block.start * lane_count : block.stop * lane_count], origin, scale, panels[block])

    block_size = _VALUES_PER_TASK // (space.width * lane_count)
    ExecutionContext().run_parallel(pack_block, slice(0, len(panels)), block_size, "packing")
    return panels


@kernel
def _write_panels(points: np.ndarray, origin: np.ndarray, scale: float, panels: np.ndarray) -> None:
    lane_count = simd.get_lane_count(panels)
    for panel in range(len(panels)):
        for axis in range(panels.shape[1]):
            for lane in range(lane_count):
                row = panel * lane_count + lane
                panels[panel, axis, lane] = (points[row, axis] - origin[axis]) * scale if row < len(points) else 0.0


@kernel
def pack_row_groups(panels: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return the points at `indices` as `[group, coordinate, ROW_GROUP_SIZE]`, padded with copies of the last."""
    lane_count = simd.get_lane_count(panels)
    width = panels.shape[1]
    row_groups = np.empty((-(-len(indices) // ROW_GROUP_SIZE), width, ROW_GROUP_SIZE), panels.dtype)
    for row in range(ROW_GROUP_SIZE * len(row_groups)):
        index = indices[min(row, len(indices) - 1)]
        for axis in range(width):
            value = panels[index // lane_count, axis, index % lane_count]
            row_groups[row // ROW_GROUP_SIZE, axis, row % ROW_GROUP_SIZE] = value
    return row_groups


@kernel
def fill_tile(
    tile: np.ndarray,
    row_groups: np.ndarray,
    panels: np.ndarray,
    column_start: int,
    column_stop: int,
    is_squared: bool,
    is_exact: bool,
) -> None:
    """Write the distances from `row_groups` to a range of columns, and inf in the rest of each row.

    `column_start` is a multiple of the lane count. In float64 with `is_exact`, these are the exact distances.
    Otherwise their last bits may differ, because fused multiply-adds are faster.
    """
    lane_count = simd.get_lane_count(panels)
    width = panels.shape[1]
    stride = tile.shape[1]
    is_float64 = lane_count < simd.LANES
    for column in range(column_start, column_stop, lane_count):
        for chunk_start in range(0, width, CHUNK_WIDTH):
            chunk_stop = min(chunk_start + CHUNK_WIDTH, width)
            for group in range(len(row_groups)):
                tile_offset = ROW_GROUP_SIZE * group * stride + column - column_start
                # A float64 sum continues from left to right. A float32 sum restarts, which makes its error smaller.
                sums = simd.repeat_vector(simd.get_zeros(tile))
                if chunk_start and is_float64:
                    sums = simd.load_group(tile, tile_offset, stride)

                # There is one loop for each kind of term, so that none of them branches.
                panel_offset = column * width
                group_offset = group * width * ROW_GROUP_SIZE
                if not is_squared:
                    for axis in range(chunk_start, chunk_stop):
                        columns = simd.load(panels, panel_offset + axis * lane_count)
                        sums = simd.add_terms(
                            sums, columns, row_groups, group_offset + axis * ROW_GROUP_SIZE, False, False
                        )
                elif is_exact and is_float64:
                    for axis in range(chunk_start, chunk_stop):
                        columns = simd.load(panels, panel_offset + axis * lane_count)
                        sums = simd.add_terms(
                            sums, columns, row_groups, group_offset + axis * ROW_GROUP_SIZE, True, False
                        )
                else:
                    for axis in range(chunk_start, chunk_stop):
                        columns = simd.load(panels, panel_offset + axis * lane_count)
                        sums = simd.add_terms(
                            sums, columns, row_groups, group_offset + axis * ROW_GROUP_SIZE, True, True
                        )

                for row in range(ROW_GROUP_SIZE):
                    row_sums = sums[row]
                    if chunk_start and not is_float64:
                        row_sums = row_sums + simd.load(tile, tile_offset + row * stride)
                    simd.store(tile, tile_offset + row * stride, row_sums)
    for row in range(ROW_GROUP_SIZE * len(row_groups)):
        for column in range(column_stop - column_start, stride):
            simd.store_scalar(tile, row * stride + column, np.inf)
