"""The CPU search in many dimensions: a scan of the whole distance matrix, one cache-sized tile at a time.

The kernel `_scan_tiles` fills a tile with approximate distances, updates the neighbors (`top_k`) and the ranks
(`rank_counts`) of its queries from it, and discards it. If the queries are the references, the matrix is symmetric:
only its upper triangle is computed, and each tile is used a second time, transposed.

Each query has a *recheck budget*: the number of ambiguous pairs that may still be recomputed exactly for it. Once that
is negative, the query is unresolved, and `cascade` searches it again at the next precision.
"""

import math
import threading
from contextlib import nullcontext
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_corrmetrics._engine import cpu_tiles
from torch_corrmetrics._engine.context import ExecutionContext, split_range
from torch_corrmetrics._engine.cpu_tiles import TileBounds, allocate_aligned, fill_tile, transpose_tile
from torch_corrmetrics._engine.neighbors import error_bounds
from torch_corrmetrics._engine.neighbors.cascade import StageResult
from torch_corrmetrics._engine.neighbors.cpu import int16_distances, rank_counts, top_k
from torch_corrmetrics._engine.neighbors.cpu.exact_distances import compute_pair_distances, round_distance
from torch_corrmetrics._engine.neighbors.cpu.int16_distances import QuantizationError, QuantizedPoints, fill_int16_tile
from torch_corrmetrics._engine.neighbors.cpu.rank_counts import AmbiguousPairs, RankCounts, count_closer_references
from torch_corrmetrics._engine.neighbors.cpu.top_k import TopKBuffers, push_candidates
from torch_corrmetrics._engine.neighbors.error_bounds import ErrorBound
from torch_corrmetrics._engine.runtime import simd
from torch_corrmetrics._engine.runtime.numba_runtime import kernel, subroutine
from torch_corrmetrics._engine.runtime.simd import ROW_GROUP_SIZE
from torch_corrmetrics._engine.space import Space

type Precision = Literal["int16", "float32", "float64"]

# Tile shapes. Each row of a tile has a fixed cost per band of targets, so many targets need long rows.
_SYMMETRIC_TILE = (256, 256)
_PLAIN_TILE = (64, 1024)
_MANY_TARGETS_TILE = (32, 4096)
_MANY_TARGETS = 256
# Spare columns keep the rows of a tile out of the same cache sets, and give room for a vector past the last column.
TILE_PADDING = 16
# Above 1 ambiguous pair per 24 columns, searching a query again at the next precision is faster than rechecking.
COLUMNS_PER_RECHECK = 24

# Costs, in units of one coordinate of one pair.
_PAIR_COST = 64  # what a pair costs besides its coordinates
_MAX_TASK_COST = 2**31  # tens of milliseconds, so that Ctrl-C is handled promptly
_MIN_TASK_COST = 2**26  # a shorter task does not pay for a thread
_RECHECK_COST = 11_000  # rechecking a pair costs as much as int16 saves on this many coordinates,
_RECHECK_COST_PER_AXIS = 45  # plus this many per dimension
_TRIAL_QUERY_COUNT = 16


class Int16Operands(NamedTuple):
    """The points, for distances from int16 dot products."""

    rows: QuantizedPoints
    columns: QuantizedPoints


class FloatOperands(NamedTuple):
    """The points, for distances from float32 or float64 coordinate differences."""

    row_groups: np.ndarray  # the queries of one task
    panels: np.ndarray
    is_squared: bool
    rounding_step: int  # see `round_noise_bits`


class SearchState(NamedTuple):
    """What is known of each query so far."""

    queries: np.ndarray
    buffers: TopKBuffers
    counts: RankCounts
    recheck_budgets: np.ndarray


class _Scratch(NamedTuple):
    """The working memory of one task."""

    tile: np.ndarray
    transposed_tile: np.ndarray  # has no rows unless the scan is symmetric
    near_distances: np.ndarray
    lane_values: np.ndarray
    ambiguous_pairs: AmbiguousPairs


def select_precisions(space: Space, queries: Tensor, targets: Tensor) -> list[Precision]:
    """Return the precisions to try, fastest first. The last is exact, and resolves every query."""
    if int16_distances.supports_space(space) and not _is_int16_too_ambiguous(space, queries, targets):
        return ["int16", "float32", "float64"]
    return ["float32", "float64"]


def search_at_precision(
    space: Space, precision: Precision, k: int, context: ExecutionContext, queries: Tensor, targets: Tensor
) -> StageResult:
    """Search `queries` at one precision. Return neighbors `[m, k]`, target ranks `[m, t]` and `is_resolved` `[m]`."""
    scan = TileScan(space, precision, queries, k, targets, context)
    scan.run_tasks()
    state = scan.state
    is_resolved = state.recheck_budgets >= 0
    neighbors = top_k.select_neighbors(state.buffers, space, state.queries, scan.distance_scale, is_resolved, context)
    return neighbors, rank_counts.get_ranks(state.counts, scan.target_columns), torch.from_numpy(is_resolved)


class TileScan:
    """One scan of the distances from some queries to all references, at one precision.

    Attributes:
        state: the results so far.
        target_columns: for each target, its column in `state.counts`.
        distance_scale: the tiles hold the distances times this power of 2, which keeps them in the range of float32.
        ambiguous_pair_counts: the number of ambiguous pairs of each finished task.
    """

    def __init__(
        self, space: Space, precision: Precision, queries: Tensor, k: int, targets: Tensor, context: ExecutionContext
    ) -> None:
        query_count, target_count = targets.shape
        self._space = space
        self._context = context
        self._dtype = np.float64 if precision == "float64" else np.float32
        self._is_symmetric = _should_use_symmetry(space, queries, target_count)
        self._int16_operands = None
        self._panels = None
        if precision == "int16":
            self._int16_operands, error_bound = _prepare_int16_operands(space, queries, self._is_symmetric)
        else:
            self._panels, error_bound = space.get_or_compute(_prepare_float_panels, precision)
            error_bound = None if error_bound is None else error_bound.select_rows(queries)

        self.distance_scale = 1.0 if precision == "float64" else space.scale**space.power
        target_distances = compute_pair_distances(space, queries, targets, context)
        counts, self.target_columns = rank_counts.create_counts(
            targets, target_distances, self.distance_scale, self._dtype, error_bound
        )
        buffers = top_k.create_buffers(query_count, k, self._dtype, error_bound)
        self.state = SearchState(queries.numpy(), buffers, counts, np.full(query_count, 4 * target_count + 32))
        self.ambiguous_pair_counts: list[int] = []

    def run_tasks(self) -> None:
        """Split the matrix into tasks of many tiles, and scan them in threads."""
        query_count, target_count = self.state.counts.targets.shape
        pair_cost = self._space.width + _PAIR_COST + target_count
        if self._is_symmetric:
            tile_shape = _SYMMETRIC_TILE
            tasks = _split_upper_triangle(query_count, pair_cost)
        else:
            tile_shape = _MANY_TARGETS_TILE if target_count > _MANY_TARGETS else _PLAIN_TILE
            tasks = _split_rectangle(query_count, self._space.n, tile_shape, pair_cost)
        # A task locks each block of queries that it updates, the lower one first.
        locks = {start: threading.Lock() for task in tasks for start in (task.row_start, task.column_start)}

        def run_task(task_slice: slice) -> None:
            task = tasks[task_slice.start]
            updates_columns = self._is_symmetric and task.column_start > task.row_start
            with locks[task.row_start], locks[task.column_start] if updates_columns else nullcontext():
                self._scan_task(task, tile_shape)

        self._context.run_parallel(run_task, slice(0, len(tasks)), 1, "neighbors")

    def _scan_task(self, task: TileBounds, tile_shape: tuple[int, int]) -> None:
        space = self._space
        state = self.state
        float_operands = None
        if self._panels is not None:
            row_groups = cpu_tiles.pack_row_groups(self._panels, state.queries[task.row_start : task.row_stop])
            rounding_step = 1 << space.noise_bits if self._dtype is np.float64 else 1
            float_operands = FloatOperands(row_groups, self._panels, space.power == 2, rounding_step)
        scratch = self._allocate_scratch(task, tile_shape)
        _scan_tiles(task, self._int16_operands, float_operands, state, scratch)
        rank_counts.recheck_exactly(state.counts, scratch.ambiguous_pairs, state.recheck_budgets, space, state.queries)
        self.ambiguous_pair_counts.append(int(scratch.ambiguous_pairs.size[0]))

    def _allocate_scratch(self, task: TileBounds, tile_shape: tuple[int, int]) -> _Scratch:
        counts = self.state.counts
        target_count = counts.targets.shape[1]
        row_count = task.row_stop - task.row_start
        column_count = task.column_stop - task.column_start
        tile_height, tile_width = tile_shape
        if not self._is_symmetric:
            tile_width = min(tile_width, -(-column_count // top_k.MASK_BITS) * top_k.MASK_BITS)
        padded_width = tile_width + TILE_PADDING
        # Pages that are never written cost no memory, so the capacity can be generous.
        capacity = (
            row_count * (column_count // 8 + 8 * target_count + 64) if target_count and not counts.is_exact else 0
        )
        return _Scratch(
            tile=allocate_aligned((tile_height, padded_width), self._dtype),
            transposed_tile=allocate_aligned((tile_height if self._is_symmetric else 0, padded_width), self._dtype),
            near_distances=np.empty((2, tile_width + simd.LANES), self._dtype),
            lane_values=np.empty(simd.LANES, counts.closer_counts.dtype),
            ambiguous_pairs=AmbiguousPairs(np.empty((capacity, 3), np.int32), np.zeros(1, np.int64)),
        )


@kernel
def _scan_tiles(
    task: TileBounds,
    int16_operands: Int16Operands | None,
    float_operands: FloatOperands | None,
    state: SearchState,
    scratch: _Scratch,
) -> None:
    """Update `state` from every tile of `task`. One kind of operands is None, and numba compiles only the other."""
    queries, buffers, counts, recheck_budgets = state
    tile, transposed_tile, near_distances, lane_values, ambiguous_pairs = scratch
    is_symmetric = len(transposed_tile) > 0
    tile_height = len(tile)
    tile_width = tile.shape[1] - TILE_PADDING
    for column_start in range(task.column_start, task.column_stop, tile_width):
        column_stop = min(column_start + tile_width, task.column_stop)
        last_row_stop = min(task.row_stop, column_stop) if is_symmetric else task.row_stop
        for row_start in range(task.row_start, last_row_stop, tile_height):
            row_stop = min(row_start + tile_height, task.row_stop)
            is_used_twice = is_symmetric and row_start < column_start
            is_needed = _has_active_query(recheck_budgets, row_start, row_stop)
            if not is_needed and not (is_used_twice and _has_active_query(recheck_budgets, column_start, column_stop)):
                continue

            bounds = TileBounds(row_start, row_stop, column_start, column_stop)
            if int16_operands is not None:
                fill_int16_tile(tile, int16_operands.rows, int16_operands.columns, bounds)
            if float_operands is not None:
                row_groups, panels, is_squared, rounding_step = float_operands
                first_group = (row_start - task.row_start) // ROW_GROUP_SIZE
                last_group = (row_stop - 1 - task.row_start) // ROW_GROUP_SIZE
                tile_groups = row_groups[first_group : last_group + 1]
                fill_tile(tile, tile_groups, panels, column_start, column_stop, is_squared, np.bool_(True))
                if rounding_step > 1:
                    for offset in range(tile.size):
                        simd.store_scalar(tile, offset, round_distance(simd.load_scalar(tile, offset), rounding_step))

            distances = tile
            for use in range(1 + is_used_twice):
                if use:
                    transpose_tile(tile, row_stop - row_start, column_stop - column_start, transposed_tile)
                    distances = transposed_tile
                    bounds = TileBounds(column_start, column_stop, row_start, row_stop)
                _prepare_rows(queries, recheck_budgets, distances, bounds)
                if buffers.k:
                    push_candidates(buffers, recheck_budgets, distances, bounds)
                if counts.targets.shape[1]:
                    count_closer_references(
                        counts, ambiguous_pairs, recheck_budgets, distances, bounds, near_distances, lane_values
                    )


@subroutine
def _has_active_query(recheck_budgets: np.ndarray, row_start: int, row_stop: int) -> bool:
    row = row_start
    while row < row_stop and recheck_budgets[row] < 0:
        row += 1
    return row < row_stop


@subroutine
def _prepare_rows(queries: np.ndarray, recheck_budgets: np.ndarray, tile: np.ndarray, bounds: TileBounds) -> None:
    """Set each query's distance to itself to inf, and add the columns of the tile to its budget."""
    row_start, row_stop, column_start, column_stop = bounds
    added_budget = (column_stop - column_start + COLUMNS_PER_RECHECK - 1) // COLUMNS_PER_RECHECK
    for row in range(row_start, row_stop):
        if column_start <= queries[row] < column_stop:
            tile[row - row_start, queries[row] - column_start] = np.inf
        if recheck_budgets[row] >= 0:
            recheck_budgets[row] += added_budget


def _should_use_symmetry(space: Space, queries: Tensor, target_count: int) -> bool:
    """Return whether the matrix is symmetric, and computing half of it outweighs the shorter rows of square tiles."""
    is_faster = target_count <= max(32, space.width // 3) and space.n**2 * (space.width + _PAIR_COST) > _MIN_TASK_COST
    return is_faster and len(queries) == space.n and torch.equal(queries, torch.arange(space.n))


def _is_int16_too_ambiguous(space: Space, queries: Tensor, targets: Tensor) -> bool:
    """Estimate from a few queries whether rechecks would cost more than int16 saves, as they do for distant targets."""
    if not targets.shape[1] or len(queries) < 128 * _TRIAL_QUERY_COUNT or int16_distances.is_quantization_exact(space):
        return False
    stride = len(queries) // _TRIAL_QUERY_COUNT
    trial_queries = queries[::stride].contiguous()
    trial = TileScan(space, "int16", trial_queries, 0, targets[::stride].contiguous(), ExecutionContext(progress=False))
    trial.run_tasks()
    saved_cost = len(trial_queries) * space.n * space.width / (2 if len(queries) == space.n else 1)
    return sum(trial.ambiguous_pair_counts) * (_RECHECK_COST + _RECHECK_COST_PER_AXIS * space.width) > saved_cost


def _prepare_int16_operands(
    space: Space, queries: Tensor, is_symmetric: bool
) -> tuple[Int16Operands, ErrorBound | None]:
    """Return the operands, and the error bound of each query unless the distances are exact."""
    columns, column_error = space.get_or_compute(_quantize_references)
    rows, row_error = (columns, column_error) if is_symmetric else int16_distances.quantize_points(space, queries)
    if int16_distances.is_quantization_exact(space):
        return Int16Operands(rows, columns), None
    error_bound = int16_distances.bound_distance_error(row_error, column_error, space.width)
    return Int16Operands(rows, columns), error_bound.select_rows(slice(len(queries)))


def _quantize_references(space: Space) -> tuple[QuantizedPoints, QuantizationError]:
    return int16_distances.quantize_points(space, torch.arange(space.n))


def _prepare_float_panels(space: Space, precision: Precision) -> tuple[np.ndarray, ErrorBound | None]:
    """Return the panels, and the error bound of each point unless the distances are exact."""
    if precision == "float64":
        return cpu_tiles.pack_panels(space, torch.float64), None
    panels = cpu_tiles.pack_panels(space, torch.float32, space.scale)
    if space.grid is not None and space.grid.span < 2**24:
        return panels, None
    addition_count = min(space.width, cpu_tiles.CHUNK_WIDTH) + space.width // cpu_tiles.CHUNK_WIDTH
    return panels, error_bounds.bound_float32_difference_error(space, space.scale, addition_count)


def _split_rectangle(
    row_count: int, column_count: int, tile_shape: tuple[int, int], pair_cost: int
) -> list[TileBounds]:
    """Return tasks. Consecutive ones share their columns, which stay in the cache, but never their rows."""
    tile_height, tile_width = tile_shape
    balanced_height = min(row_count // (4 * torch.get_num_threads()), 512, _MAX_TASK_COST // (tile_width * pair_cost))
    min_height = _MIN_TASK_COST // (column_count * pair_cost)
    task_height = (max(balanced_height, min_height) // tile_height + 1) * tile_height
    task_width = max(_MAX_TASK_COST // (task_height * pair_cost * tile_width), 1) * tile_width
    return [
        TileBounds(rows.start, rows.stop, columns.start, columns.stop)
        for columns in split_range(slice(0, column_count), task_width)
        for rows in split_range(slice(0, row_count), task_height)
    ]


def _split_upper_triangle(row_count: int, pair_cost: int) -> list[TileBounds]:
    """Return a task for each pair of row blocks, in round-robin order: the tasks of one round share no block."""
    tile_size = _SYMMETRIC_TILE[0]
    max_block_size = min(math.isqrt(_MAX_TASK_COST // pair_cost), row_count // (4 * torch.get_num_threads()))
    blocks = list(split_range(slice(0, row_count), max(max_block_size // tile_size, 1) * tile_size))
    tasks = []
    for round_index in range(len(blocks)):
        for block_index, rows in enumerate(blocks):
            columns = blocks[(round_index - block_index) % len(blocks)]
            if rows.start <= columns.start:
                tasks.append(TileBounds(rows.start, rows.stop, columns.start, columns.stop))
    return tasks
