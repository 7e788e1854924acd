"""The pass over the pairs without a compiler, on any device."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from torch_corrmetrics._engine.all_pairs.bins import Bins, find_leaves
from torch_corrmetrics._engine.all_pairs.moments import Pivot
from torch_corrmetrics._engine.all_pairs.task import SUM_COUNT, Block, PairTask
from torch_corrmetrics._engine.all_pairs.tiles import DistanceTiles, TileBuffer, get_tile_size
from torch_corrmetrics._engine.context import ExecutionContext, split_range
from torch_corrmetrics._engine.space import Space

type _TileFunction = Callable[[slice, slice], Tensor]  # from a part of a block's rows, and columns, to distances


def reduce_pairs(
    blocks: Iterable[Block], task: PairTask, device: torch.device, context: ExecutionContext
) -> tuple[Tensor, list[Tensor]]:
    """Return the sums and counts that the module `task` describes."""
    sums = torch.zeros(SUM_COUNT, dtype=torch.float64, device=device)
    leaf_finders = [_create_leaf_finder(side.bins, device) for side in task.sides if side.bins is not None]
    ranks = [side.ranks.to(device, torch.float64) for side in task.sides if side.ranks is not None]
    counts = []
    if task.is_counting:
        counts = [sums.new_zeros(len(side.bins), dtype=torch.int64) for side in task.sides if side.bins is not None]
    buffer = TileBuffer(device)

    for distances in _iterate_tiles(blocks, [side.is_exact for side in task.sides], context):
        leaves = [find(values) for find, values in zip(leaf_finders, distances, strict=False)]
        if task.is_ranking:
            first_ranks = torch.index_select(ranks[0], 0, leaves[0], out=distances[0])
            second_ranks = torch.index_select(ranks[1], 0, leaves[1], out=distances[1])
            sums[0] += first_ranks @ second_ranks
            continue
        for bin_counts, indices in zip(counts, leaves, strict=True):
            bin_counts.scatter_add_(0, indices, indices.new_ones(1).expand_as(indices))
        sums += _compute_moments_(distances[0], distances[1], task.pivot, buffer)
    return sums, counts


def compute_distances(blocks: Iterable[Block], is_exact: Sequence[bool], context: ExecutionContext) -> list[Tensor]:
    """Return the two distances of every pair, as flat tensors."""
    tiles = [[values.clone() for values in distances] for distances in _iterate_tiles(blocks, is_exact, context)]
    return [torch.cat(parts) for parts in zip(*tiles, strict=True)]


def compute_reduced_distance_matrix(space: Space, context: ExecutionContext) -> Tensor:
    """Return the `[n, n]` reduced distances, equal to the definition in every bit."""
    matrix = torch.empty(space.n, space.n, dtype=torch.float64, device=space.device)
    tiles = DistanceTiles(space, is_exact=True)
    tile_size = get_tile_size(space.device)
    for rows in context.iterate_blocks(slice(0, space.n), tile_size, "distances"):
        row_indices = torch.arange(rows.start, rows.stop, device=space.device)
        for columns in split_range(slice(rows.start, space.n), tile_size):
            tile = tiles.compute_tile(row_indices, columns)
            matrix[rows, columns] = tile
            if columns != rows:
                matrix[columns, rows] = tile.T
    return matrix


def _compute_moments_(first: Tensor, second: Tensor, pivot: Pivot, buffer: TileBuffer) -> Tensor:
    """Return the sums of `Moments`. This overwrites both distances."""
    residuals = torch.sub(first, second, alpha=pivot.slope, out=buffer.get_view(len(first)))
    residual_sums = [residuals @ residuals, residuals @ second]
    x = first.sub_(pivot.first)
    y = second.sub_(pivot.second)
    return torch.stack([x.new_full((), len(x)), x.sum(), y.sum(), x @ x, y @ y, x @ y, *residual_sums])


def _create_leaf_finder(bins: Bins, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Return `bins.find_leaves` with its tables on `device`. Each call overwrites the previous result."""
    nodes, children = bins.get_tables(device)
    buffer = TileBuffer(device)
    return lambda values: find_leaves(
        values, nodes, children, bins.depth, buffer.get_view(len(values)).view(torch.int64)
    )


def _iterate_tiles(
    blocks: Iterable[Block], is_exact: Sequence[bool], context: ExecutionContext
) -> Iterator[list[Tensor]]:
    """Yield the two distances of the included pairs of each tile, as flat tensors that the next tile overwrites."""
    for block in blocks:
        device = block.rows.device
        tile_size = get_tile_size(device)
        tile_functions = [
            _create_tile_function(block, source, is_side_exact)
            for source, is_side_exact in zip(block.distances, is_exact, strict=True)
        ]
        for part in context.iterate_blocks(slice(0, len(block.rows)), tile_size, "pairs"):
            rows = block.rows[part]
            # Only the columns before `diagonal_stop` need a triangular mask.
            diagonal_stop = int(rows[-1]) + 1 if block.is_triangular else block.start
            column_count = tile_size**2 // len(rows)
            diagonal_tiles = split_range(slice(block.get_first_column(part), diagonal_stop), column_count)
            for columns in (*diagonal_tiles, *split_range(slice(diagonal_stop, block.n), column_count)):
                tiles = [compute_tile(part, columns) for compute_tile in tile_functions]
                is_included = None
                if columns.start < diagonal_stop:
                    is_included = torch.arange(columns.start, columns.stop, device=device) > rows[:, None]
                if isinstance(block.distances[0], Tensor) and not tiles[0].max() < torch.inf:
                    is_finite = tiles[0] < torch.inf
                    is_included = is_finite if is_included is None else is_included & is_finite
                yield [_select_values(tile, is_included) for tile in tiles]


def _create_tile_function(block: Block, source: Space | Tensor, is_exact: bool) -> _TileFunction:
    if isinstance(source, Space):
        tiles = DistanceTiles(source, is_exact)
        return lambda part, columns: tiles.compute_distances(block.rows[part], columns)
    buffer = TileBuffer(source.device)

    def copy_tile(part: slice, columns: slice) -> Tensor:
        values = source[part, columns.start - block.start : columns.stop - block.start]
        return buffer.get_view(*values.shape).copy_(values)

    return copy_tile


def _select_values(tile: Tensor, mask: Tensor | None) -> Tensor:
    if mask is None:
        return tile.flatten()
    if tile.is_cpu:  # NumPy copies contiguous runs, where torch would first list every index
        return torch.from_numpy(tile.numpy()[mask.numpy()])
    return tile[mask]
