"""The pass over all pairs on a GPU. cuBLAS multiplies wide rows in float64, and one kernel does the rest."""

from collections.abc import Iterable

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv

from torch_corrmetrics._engine.all_pairs import triton_kernels
from torch_corrmetrics._engine.all_pairs.task import SUM_COUNT, Block, DistanceTask, PairTask, get_cancellation_limit
from torch_corrmetrics._engine.all_pairs.triton_kernels import (
    FROM_DIFFERENCES,
    FROM_MATRIX,
    FROM_PRODUCTS,
    BinTables,
    DistanceSource,
)
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.memory import get_scratch_bytes
from torch_corrmetrics._engine.runtime.triton_runtime import use_device
from torch_corrmetrics._engine.space import Space
from torch_corrmetrics._engine.triton_tiles import LaunchShape

SHAPE = LaunchShape(row_count=4, column_count=256, warp_count=4, stage_count=1)
COLUMNS_PER_PROGRAM = 2048
MAX_HISTOGRAM_COPY_COUNT = 64
_CUBLAS_TILE_ROW_COUNT = 64


def reduce_pairs(
    blocks: Iterable[Block], task: PairTask, device: torch.device, context: ExecutionContext
) -> tuple[Tensor, list[Tensor]]:
    """See `torch_corrmetrics._engine.all_pairs.task`."""
    sums = torch.zeros(SUM_COUNT, dtype=torch.float64, device=device)
    pivot = sums.new_tensor(task.pivot)
    bin_tables = [_create_bin_tables(side, device) for side in task.sides]
    scratch_bytes = get_scratch_bytes(device)
    with use_device(device):
        for block in blocks:
            limits = list(map(_get_cancellation_limit, block.distances, task.sides))
            matrix_count = 1 if None in limits else 2
            part_size = scratch_bytes // (8 * matrix_count * block.n)
            if part_size > _CUBLAS_TILE_ROW_COUNT:
                part_size -= part_size % _CUBLAS_TILE_ROW_COUNT
            for part in context.iterate_blocks(slice(0, len(block.rows)), part_size, "pairs"):
                sums += _reduce_part(block, part, task, limits, pivot, bin_tables)
    counts = [tables.entries.sum(0) for tables in bin_tables] if task.is_counting else []
    return sums, counts


def compute_reduced_distance_matrix(space: Space, context: ExecutionContext) -> Tensor:
    """Return the `[n, n]` reduced distances, as `Space` defines them."""
    matrix = torch.empty(space.n, space.n, dtype=torch.float64, device=space.device)
    with use_device(space.device):
        triton_kernels.write_distance_matrix[(cdiv(space.n, SHAPE.row_count), cdiv(space.n, SHAPE.column_count))](
            points_ptr=space.get_or_compute(_transpose_points),
            matrix_ptr=matrix,
            n=space.n,
            width=space.width,
            IS_SQUARED=space.power == 2,
            **SHAPE.get_arguments(enable_fp_fusion=False),
        )
    return matrix


def _reduce_part(
    block: Block, part: slice, task: PairTask, limits: list[float | None], pivot: Tensor, bin_tables: list[BinTables]
) -> Tensor:
    """Return the sums over the pairs of `block.rows[part]`."""
    rows = block.rows[part]
    first_column = block.get_first_column(part)
    first_width, second_width = (source.width if isinstance(source, Space) else 0 for source in block.distances)
    grid = (cdiv(len(rows), SHAPE.row_count), cdiv(block.n - first_column, COLUMNS_PER_PROGRAM))
    program_sums = pivot.new_zeros(grid[0] * grid[1], SUM_COUNT)
    triton_kernels.reduce_pairs[grid](
        first_source=_create_source(block.distances[0], limits[0], block, part),
        second_source=_create_source(block.distances[1], limits[1], block, part),
        first_bins=bin_tables[0],
        second_bins=bin_tables[1],
        rows_ptr=rows,
        pivot_ptr=pivot,
        sums_ptr=program_sums,
        row_count=len(rows),
        first_column=first_column,
        n=block.n,
        first_width=first_width,
        second_width=second_width,
        IS_TRIANGULAR=block.is_triangular,
        IS_COUNTING=task.is_counting,
        IS_RANKING=task.is_ranking,
        COLUMNS_PER_PROGRAM=COLUMNS_PER_PROGRAM,
        **SHAPE.get_arguments(enable_fp_fusion=False),
    )
    return program_sums.sum(0)


def _get_cancellation_limit(distances: Space | Tensor, side: DistanceTask) -> float | None:
    return get_cancellation_limit(distances, side.is_exact) if isinstance(distances, Space) else None


def _create_source(distances: Space | Tensor, limit: float | None, block: Block, part: slice) -> DistanceSource:
    first_column = block.get_first_column(part)
    if isinstance(distances, Tensor):
        matrix = distances[part, first_column - block.start :].contiguous()
        unused = tl.constexpr(False)
        return DistanceSource(matrix, matrix, matrix, FROM_MATRIX, unused, unused, unused)
    points = distances.get_or_compute(_transpose_points)
    is_squared = tl.constexpr(distances.power == 2)
    has_root = tl.constexpr(distances.metric == "euclidean")
    if limit is None:
        return DistanceSource(points, points, points, FROM_DIFFERENCES, is_squared, has_root, tl.constexpr(0.0))
    centered, squared_norms = distances.centered_with_norms
    products = centered[block.rows[part]] @ centered[first_column:].T
    return DistanceSource(points, products, squared_norms, FROM_PRODUCTS, is_squared, has_root, tl.constexpr(limit))


def _transpose_points(space: Space) -> Tensor:
    return space.points.new_empty(space.width, space.n, dtype=torch.float64).copy_(space.points.T)


def _create_bin_tables(side: DistanceTask, device: torch.device) -> BinTables:
    if side.bins is None:
        placeholder = torch.empty(1, device=device)
        return BinTables(placeholder, placeholder, placeholder, placeholder)
    # Atomic additions to one address are serialized, so a histogram with a heavy bin is replicated.
    copy_count = min(int(side.bins.max_leaf_fraction * 2048) + 1, MAX_HISTOGRAM_COPY_COUNT)
    if side.ranks is None:
        entries = torch.zeros(copy_count, len(side.bins), dtype=torch.int64, device=device)
    else:
        entries = side.ranks.to(device)
    nodes, children = side.bins.get_tables(device)
    sizes = torch.tensor([side.bins.depth, len(side.bins), copy_count], dtype=torch.int32, device=device)
    return BinTables(nodes, children, entries, sizes)
