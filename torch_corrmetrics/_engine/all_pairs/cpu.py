"""The pass over the pairs with compiled kernels, in threads on the CPU."""

import math
from collections.abc import Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from torch_corrmetrics._engine import cpu_tiles
from torch_corrmetrics._engine.all_pairs import cpu_kernels
from torch_corrmetrics._engine.all_pairs.cpu_kernels import BinTables, BlockRows, DistanceSource
from torch_corrmetrics._engine.all_pairs.task import SUM_COUNT, Block, DistanceTask, PairTask
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.space import Space

_TASK_COST = 2**28  # coordinate differences per task of a thread: about 10 ms
_MAX_TASK_COST = 2**32  # about 0.2 s, so that Ctrl-C is handled promptly
_PAIR_COST = 32  # the fixed cost of a pair, in coordinate differences
_MIN_WIDE_WIDTH = 128  # from this width on, the coordinates take most of the time
_BIAS_SAMPLE_SIZE = 256
_MAX_FLOAT32_BIAS = 2.0**-27  # relative; a score changes by at most 64 times this

_EMPTY_SOURCE = DistanceSource(
    panels=np.empty((0, 0, 0)),
    float32_panels=np.empty((0, 0, 0), np.float32),
    float32_factor=1.0,
    matrix=np.empty((0, 0)),
    is_squared=False,
    needs_root=False,
    is_exact=False,
)


def reduce_pairs(
    blocks: Iterable[Block], task: PairTask, device: torch.device, context: ExecutionContext
) -> tuple[Tensor, list[Tensor]]:
    """Return the sums and counts that the module `task` describes."""
    tables = tuple(_get_bin_tables(side) for side in task.sides)

    def create_counts() -> tuple[np.ndarray, ...]:
        return tuple(np.zeros(len(table.children) if task.is_counting else 0, np.int64) for table in tables)

    counts_pool = [create_counts()]  # each running thread takes its own counts from here

    def process_rows(rows: BlockRows, sources: tuple[DistanceSource, ...], sums: np.ndarray, part: slice) -> None:
        try:
            counts = counts_pool.pop()
        except IndexError:
            counts = create_counts()
        cpu_kernels.reduce_rows(rows, part.start, part.stop, sources, tables, task.pivot, counts, sums)
        counts_pool.append(counts)

    total_sums = np.zeros(SUM_COUNT)
    for block in blocks:
        sources = tuple(
            _create_source(distances, side, task) for distances, side in zip(block.distances, task.sides, strict=True)
        )
        width = sum(distances.width for distances in block.distances if isinstance(distances, Space))
        tile_height = _get_tile_height(block.n, width)
        rows = BlockRows(block.rows.cpu().numpy(), block.start, block.n, block.is_triangular, tile_height)
        # One row of sums per row of tiles, so that the order of additions does not depend on the threads.
        sums = np.zeros((math.ceil(len(block.rows) / tile_height), SUM_COUNT))
        task_size = _get_task_size(len(block.rows), block.n - block.start, width, tile_height)
        context.run_parallel(partial(process_rows, rows, sources, sums), slice(0, len(block.rows)), task_size, "pairs")
        total_sums += sums.sum(0)

    total_counts = []
    if task.is_counting:
        total_counts = [torch.from_numpy(sum(parts)).to(device) for parts in zip(*counts_pool, strict=True)]
    return torch.from_numpy(total_sums).to(device), total_counts


def compute_reduced_distance_matrix(space: Space, context: ExecutionContext) -> Tensor:
    """Return the `[n, n]` reduced distances, equal to the definition in every bit."""
    matrix = np.empty((space.n, space.n))
    panels = space.get_or_compute(_build_panels, torch.float64)

    def fill_rows(rows: slice) -> None:
        cpu_kernels.fill_matrix_rows(panels, space.power == 2, rows.start, rows.stop, matrix)

    task_size = _get_task_size(space.n, space.n, space.width, cpu_kernels.TILE_HEIGHT)
    context.run_parallel(fill_rows, slice(0, space.n), task_size, "distances")
    return torch.from_numpy(matrix).to(space.device)


def _get_tile_height(column_count: int, width: int) -> int:
    """Return the rows per tile. One row of tiles is the smallest task."""
    # Wide columns do not stay in the cache, so each load must serve more rows.
    height = cpu_kernels.TILE_HEIGHT * (1 if width < _MIN_WIDE_WIDTH else 4)
    max_height = _MAX_TASK_COST // (column_count * (width + _PAIR_COST))
    return min(height, max(max_height // cpu_tiles.ROW_GROUP_SIZE, 1) * cpu_tiles.ROW_GROUP_SIZE)


def _get_task_size(row_count: int, column_count: int, width: int, tile_height: int) -> int:
    """Return the rows per task, a multiple of `tile_height`."""
    row_cost = column_count * (width + _PAIR_COST)
    # Several tasks per thread balance the load, unless starting the threads takes longer than the tasks.
    balanced_size = max(row_count // (8 * torch.get_num_threads()), _TASK_COST // 16 // row_cost)
    return (min(_TASK_COST // row_cost, balanced_size) // tile_height + 1) * tile_height


def _build_panels(space: Space, dtype: torch.dtype) -> np.ndarray:
    cpu_space = space if space.device.type == "cpu" else space.copy_to_cpu()
    return cpu_tiles.pack_panels(cpu_space, dtype, space.scale if dtype == torch.float32 else 1.0)


def _create_source(distances: Space | Tensor, side: DistanceTask, task: PairTask) -> DistanceSource:
    if isinstance(distances, Tensor):
        return _EMPTY_SOURCE._replace(matrix=distances.cpu().numpy())
    space = distances
    source = _EMPTY_SOURCE._replace(
        is_squared=space.power == 2, needs_root=space.metric == "euclidean", is_exact=side.is_exact
    )
    if task.allows_float32 and space.width >= _MIN_WIDE_WIDTH and space.get_or_compute(_is_float32_unbiased):
        panels = space.get_or_compute(_build_panels, torch.float32)
        return source._replace(float32_panels=panels, float32_factor=space.scale**-space.power)
    return source._replace(panels=space.get_or_compute(_build_panels, torch.float64))


def _is_float32_unbiased(space: Space) -> bool:
    """Return whether float32 errors cancel on a sample of rows. For data with few distinct values they do not."""
    points = space.points[:: math.ceil(space.n / _BIAS_SAMPLE_SIZE)].cpu()
    sample = Space(points, "euclidean" if space.power == 2 else "manhattan")

    def compute_tile(dtype: torch.dtype) -> np.ndarray:
        panels = cpu_tiles.pack_panels(sample, dtype, sample.scale)
        tile = np.empty((_BIAS_SAMPLE_SIZE, _BIAS_SAMPLE_SIZE), panels.dtype)
        rows = cpu_tiles.pack_row_groups(panels, np.arange(sample.n))
        cpu_tiles.fill_tile(tile, rows, panels, 0, sample.n, space.power == 2, True)
        return tile[: sample.n, : sample.n]

    exact_tile = compute_tile(torch.float64)
    bias = (compute_tile(torch.float32) - exact_tile).sum()
    return bool(abs(bias) < _MAX_FLOAT32_BIAS * exact_tile.sum())


def _get_bin_tables(side: DistanceTask) -> BinTables:
    ranks = np.empty(0, np.float32) if side.ranks is None else side.ranks.numpy()
    if side.bins is None:
        return BinTables(np.empty((0, 4), np.int64), np.empty(0, np.int32), ranks)
    return BinTables(side.bins.nodes, side.bins.children, ranks)
