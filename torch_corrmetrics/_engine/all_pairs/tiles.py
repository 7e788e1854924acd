"""Rectangular tiles of reduced distances, without a compiler: by a matrix product, by SciPy, or axis by axis."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from torch_corrmetrics._engine.all_pairs.task import MAX_NARROW_WIDTH, get_cancellation_limit
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.memory import empty, get_scratch_bytes
from torch_corrmetrics._engine.space import Space

_SCRATCH_BYTES_PER_PAIR = 96
_MAX_CPU_TILE_SIZE = 512  # a few tiles of this side length stay in the last-level cache
_MAX_RECOMPUTED_FRACTION = 1 / 16  # if more of a tile cancels, recomputing all of it is faster
_MIN_RSQRT_SIZE = 2**16
_SCIPY_METRICS = {1: "cityblock", 2: "sqeuclidean"}
_SCIPY_TASK_SIZE = 2**21  # coordinate differences per task of a thread, about 1 ms
_MAX_PROBE_WIDTH = 259  # more than the step of any unrolled loop, and not a multiple of it

# Per pair and coordinate; on a CPU, for one thread.
_PRODUCT_SECONDS = {"cpu": 9e-11, "cuda": 5e-14}
_DIFFERENCE_SECONDS = {"cpu": 5e-10, "cuda": 2e-11}


def get_tile_size(device: torch.device) -> int:
    """Return the side length of a square tile."""
    size = max(math.isqrt(get_scratch_bytes(device) // _SCRATCH_BYTES_PER_PAIR), 1)
    return min(size, _MAX_CPU_TILE_SIZE) if device.type == "cpu" else size


def estimate_tile_seconds(space: Space, is_exact: bool) -> float:
    """Return the time per pair of `DistanceTiles.compute_tile`; on a CPU, for one thread."""
    uses_products = get_cancellation_limit(space, is_exact) is not None
    coordinate_seconds = _PRODUCT_SECONDS if uses_products else _DIFFERENCE_SECONDS
    return coordinate_seconds["cuda" if space.device.type == "cuda" else "cpu"] * space.width


def compute_approximate_sqrt_(values: Tensor) -> Tensor:
    """Take square roots in place, with an error of up to 2 units in the last place."""
    if values.is_cpu and values.numel() >= _MIN_RSQRT_SIZE:
        return values.rsqrt_().reciprocal_()  # `sqrt_` calls MKL, which takes twice as long on AMD processors
    return values.sqrt_()


class TileBuffer:
    """Reusable float64 memory. Page faults on a new tensor would take longer than most operations on it."""

    def __init__(self, device: torch.device) -> None:
        self._values = torch.empty(0, dtype=torch.float64, device=device)

    def get_view(self, *shape: int) -> Tensor:
        """Return a contiguous, uninitialized tensor, which is valid until the next call."""
        value_count = math.prod(shape)
        if value_count > len(self._values):
            self._values = empty((value_count,), torch.float64, self._values.device)
        return self._values[:value_count].view(shape)


class DistanceTiles:
    """Computes tiles of the reduced distances of a space that has coordinates.

    Args:
        space: the points.
        is_exact: whether every bit must equal the definition in `Space`. Otherwise about 32 bits are correct.
    """

    def __init__(self, space: Space, is_exact: bool = False) -> None:
        self._space = space
        self._is_exact = is_exact
        self._cancellation_limit = get_cancellation_limit(space, is_exact)
        self._tile_buffer = TileBuffer(space.device)
        self._difference_buffer = TileBuffer(space.device)

    def compute_tile(self, rows: Tensor, columns: slice) -> Tensor:
        """Return the `[len(rows), len(columns)]` reduced distances, which the next call overwrites."""
        space = self._space
        tile = self._tile_buffer.get_view(len(rows), columns.stop - columns.start)
        if self._cancellation_limit is not None and self._try_product(rows, columns, self._cancellation_limit, tile):
            return tile
        is_narrow = space.width <= MAX_NARROW_WIDTH
        if not is_narrow and tile.is_cpu and self._try_scipy(rows, columns, tile):
            return tile
        if not is_narrow and not self._is_exact and space.power == 1:
            return torch.cdist(space.float64_points[rows], space.float64_points[columns], p=1)
        self._sum_over_axes(rows, columns, tile)
        return tile

    def compute_distances(self, rows: Tensor, columns: slice) -> Tensor:
        """Return the tile as distances, up to the factor `Space.unit`."""
        tile = self.compute_tile(rows, columns)
        if self._space.metric == "euclidean" and not self._is_exact:
            return compute_approximate_sqrt_(tile)
        return self._space.convert_to_unscaled_(tile)

    def _try_product(self, rows: Tensor, columns: slice, cancellation_limit: float, tile: Tensor) -> bool:
        """Fill `tile` with `[−2a, |a|², 1]·[b, 1, |b|²]`. Return False if too many entries lose their precision."""
        operands = self._space.get_or_compute(_build_product_operands)
        row_operands = operands.index_select(0, rows)
        squared_norms = row_operands[:, -1].clone()
        row_operands.mul_(-2)
        row_operands[:, -2] = squared_norms
        row_operands[:, -1] = 1
        torch.mm(row_operands, operands[columns].T, out=tile)
        if not cancellation_limit:
            return True

        # Cancellation implies |b| ≈ |a|, so one threshold serves a whole row. Its own column is known to be 0.
        thresholds = squared_norms.mul_(2 * cancellation_limit)
        own_rows = ((rows >= columns.start) & (rows < columns.stop)).nonzero()[:, 0]
        own_columns = rows[own_rows] - columns.start
        tile[own_rows, own_columns] = torch.inf
        suspect_rows = (tile.amin(1) < thresholds).nonzero()[:, 0]
        if len(suspect_rows):
            is_cancelled = tile.index_select(0, suspect_rows) < thresholds[suspect_rows, None]
            if is_cancelled.count_nonzero() > _MAX_RECOMPUTED_FRACTION * tile.numel():
                return False
            positions, tile_columns = is_cancelled.nonzero().T
            tile_rows = suspect_rows[positions]
            tile[tile_rows, tile_columns] = self._space.compute_exact_distances(
                rows[tile_rows], tile_columns + columns.start
            )
        tile[own_rows, own_columns] = 0
        return True

    def _try_scipy(self, rows: Tensor, columns: slice, tile: Tensor) -> bool:
        """Fill `tile` by `cdist`, in threads. Return False if its rounding would matter and differs from ours."""
        from scipy.spatial.distance import cdist

        space = self._space
        if self._is_exact and not _rounds_as_defined(cdist, space.power, min(space.width, _MAX_PROBE_WIDTH)):
            return False
        row_points = space.float64_points[rows].numpy()
        column_points = space.float64_points[columns].numpy()
        output = tile.numpy()

        def fill_rows(part: slice) -> None:
            output[part] = cdist(row_points[part], column_points, _SCIPY_METRICS[space.power])

        task_row_count = max(_SCIPY_TASK_SIZE // column_points.size, 1)
        ExecutionContext(progress=False).run_parallel(fill_rows, slice(0, len(rows)), task_row_count, "distances")
        return True

    def _sum_over_axes(self, rows: Tensor, columns: slice, tile: Tensor) -> None:
        """Fill `tile` one coordinate at a time, which is the order of the definition."""
        axes = self._space.get_or_compute(_transpose_points)
        differences = self._difference_buffer.get_view(*tile.shape)
        is_squared = self._space.power == 2
        compute_terms_ = Tensor.square_ if is_squared else Tensor.abs_
        row_axes = axes[:, rows, None]
        compute_terms_(torch.sub(row_axes[0], axes[0, columns], out=tile))
        for axis in range(1, len(axes)):
            torch.sub(row_axes[axis], axes[axis, columns], out=differences)
            if is_squared and not self._is_exact:
                tile.addcmul_(differences, differences)  # may be a fused multiply-add
            else:
                tile.add_(compute_terms_(differences))


def _build_product_operands(space: Space) -> Tensor:
    """Return `[b, 1, |b|²]` for each centered point b, in float64."""
    operands = empty((len(space.points), space.width + 2), torch.float64, space.device)
    operands[:, -2] = 1
    for rows in space.get_row_blocks():
        centered = space.center_rows(rows, 1.0)
        operands[rows, :-2] = centered
        operands[rows, -1] = centered.square_().sum(1)
    return operands


def _transpose_points(space: Space) -> Tensor:
    return space.points.T.contiguous().double()


@cache
def _rounds_as_defined(cdist: Callable[..., np.ndarray], power: int, width: int) -> bool:
    """Return whether `cdist` adds from left to right without fused multiply-adds, which it uses on Linux aarch64.

    Either deviation changes the last bit for many random rows. The row count is odd, to reach any remainder loop.
    """
    points = np.random.default_rng(0).standard_normal((23, width))
    differences = points[:, None] - points
    terms = np.square(differences) if power == 2 else np.abs(differences)
    return np.array_equal(cdist(points, points, _SCIPY_METRICS[power]), terms.cumsum(2)[:, :, -1])
