"""Row sums without a compiler, on any device."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torch_corrmetrics._engine.all_pairs.tiles import DistanceTiles, compute_approximate_sqrt_, get_tile_size
from torch_corrmetrics._engine.context import ExecutionContext, split_range
from torch_corrmetrics._engine.memory import get_scratch_bytes, select_rows
from torch_corrmetrics._engine.row_sums.terms import Gaussian, Term
from torch_corrmetrics._engine.space import Space
from torch_corrmetrics._engine.sparse.space import SparseSpace

_MIN_MEAN_GROUP_SIZE = 64  # for smaller groups, a sum per group and tile costs more than symmetry saves
_SCRATCH_BYTES_PER_PAIR = {"cpu": 64, "cuda": 96}
_MAX_BLOCK_COST = 2**31  # coordinate differences per block on a CPU, so that Ctrl-C is handled promptly
_MIN_EXPONENT = -700.0  # below it, `exp` is slow, so the term is set to 0


def compute_sums(
    space: Space, queries: Tensor, term: Term | None, groups: Tensor, group_sizes: Tensor, context: ExecutionContext
) -> Tensor:
    """Return the `[len(queries), len(group_sizes)]` sums that `compute_row_sums` describes."""
    is_elementwise = term is None or isinstance(term, Gaussian)
    if is_elementwise and can_use_symmetry(space, queries, group_sizes):
        return _sum_upper_triangle(space, term, groups, group_sizes, context)[queries]

    sums = torch.zeros(len(queries), len(group_sizes), dtype=torch.float64, device=space.device)
    group_order = groups.argsort(stable=True)
    tiles = DistanceTiles(space) if space.has_coordinates else None
    for part in context.iterate_blocks(slice(0, len(queries)), _get_block_size(space), "row sums"):
        rows = queries[part]
        if tiles is None:
            reduced_distances = compute_reduced_distance_rows(space, rows, 0)
        else:
            reduced_distances = tiles.compute_tile(rows, slice(0, space.n))
        values = _compute_terms_(space, reduced_distances, term).scatter_(1, rows[:, None], 0.0)
        if len(group_sizes) == 1:
            sums[part, 0] = values.sum(1)
        elif values.is_cpu:
            sums[part].scatter_add_(1, groups.expand_as(values), values)
        else:  # on a GPU, `scatter_add_` is not deterministic, and slow for few groups
            sorted_values = values.gather(1, group_order.expand_as(values)).flatten()
            lengths = group_sizes.repeat(len(rows))
            sums[part] = torch.segment_reduce(sorted_values, "sum", lengths=lengths, unsafe=True).view(len(rows), -1)
    return sums


def compute_max_reduced_distance(space: Space, rows: slice, context: ExecutionContext) -> Tensor:
    """Return the largest reduced distance of `rows` to a later row, or 0. It may include earlier rows too."""
    maximum = torch.zeros((), dtype=torch.float64, device=space.device)
    if space.has_coordinates:
        for _, _, tile in _iterate_upper_tiles(space, rows, context, "largest distance"):
            maximum = maximum.maximum(tile.amax())
        return maximum
    for part in context.iterate_blocks(rows, _get_block_size(space), "largest distance"):
        start = 0 if space.metric == "precomputed" else part.start  # a precomputed matrix may be asymmetric
        row_indices = torch.arange(part.start, part.stop, device=space.device)
        maximum = maximum.maximum(compute_reduced_distance_rows(space, row_indices, start).amax())
    return maximum


def compute_reduced_distance_rows(space: Space, rows: Tensor, start: int) -> Tensor:
    """Return the reduced distances of `rows` to the rows from `start` on, with at least 32 correct bits."""
    if isinstance(space, SparseSpace):
        return space.compute_reduced_distance_rows(rows, start)
    if space.metric == "precomputed":
        return space.get_matrix_rows(rows, start)
    return DistanceTiles(space).compute_tile(rows, slice(start, space.n))


def can_use_symmetry(space: Space, queries: Tensor, group_sizes: Tensor) -> bool:
    """Return whether computing each pair once, for both of its rows, is possible and faster."""
    return space.has_coordinates and len(queries) == space.n and space.n >= _MIN_MEAN_GROUP_SIZE * len(group_sizes)


def _sum_upper_triangle(
    space: Space, term: Term | None, groups: Tensor, group_sizes: Tensor, context: ExecutionContext
) -> Tensor:
    """Return the sums of all rows. With the rows sorted by group, a tile has few groups, each a slice of it."""
    sorted_groups, order = groups.sort(stable=True)
    sorted_space = space
    if len(group_sizes) > 1:
        sorted_space = space.replace_points(select_rows(space.points, order), space.n)
    group_of_row = sorted_groups.cpu().numpy()
    offsets = [0, *group_sizes.cumsum(0).tolist()]

    def iterate_groups(rows: slice) -> Iterator[tuple[int, slice]]:
        """Yield each group that has some of `rows`, and their positions relative to `rows.start`."""
        for group in range(group_of_row[rows.start], group_of_row[rows.stop - 1] + 1):
            yield group, slice(max(offsets[group] - rows.start, 0), offsets[group + 1] - rows.start)

    sums = torch.zeros(len(group_sizes), space.n, dtype=torch.float64, device=space.device)
    for rows, columns, tile in _iterate_upper_tiles(sorted_space, slice(0, space.n), context, "row sums"):
        values = _compute_terms_(space, tile, term)
        if rows == columns:
            values.diagonal().zero_()
        else:
            for group, positions in iterate_groups(columns):
                sums[group, rows].add_(values[:, positions].sum(1))
        for group, positions in iterate_groups(rows):
            sums[group, columns].add_(values[positions].sum(0))
    return sums.new_empty(space.n, len(group_sizes)).index_copy_(0, order, sums.T)


def _iterate_upper_tiles(
    space: Space, row_range: slice, context: ExecutionContext, label: str
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield the rows, columns and reduced distances of the square tiles from the diagonal on."""
    tiles = DistanceTiles(space)
    tile_size = get_tile_size(space.device)
    for rows in context.iterate_blocks(row_range, tile_size, label):
        row_indices = torch.arange(rows.start, rows.stop, device=space.device)
        for columns in split_range(slice(rows.start, space.n), tile_size):
            yield rows, columns, tiles.compute_tile(row_indices, columns)


def _compute_terms_(space: Space, reduced_distances: Tensor, term: Term | None) -> Tensor:
    """Return `term` of the distances. This overwrites `reduced_distances`."""
    if space.metric == "euclidean" and term is None:
        distances = compute_approximate_sqrt_(reduced_distances)
        return distances if space.unit == 1 else distances.mul_(space.unit)
    if space.metric == "euclidean" and isinstance(term, Gaussian):  # it needs no square root
        inverse_width = space.unit / term.width
        exponents = reduced_distances.mul_(inverse_width).mul_(-inverse_width)
        values = exponents.clamp_(min=_MIN_EXPONENT).exp_()
        return torch.threshold_(values, 2 * math.exp(_MIN_EXPONENT), 0.0)
    distances = space.convert_to_distances_(reduced_distances)
    if term is None:
        return distances
    values = term(distances).double()
    if values.shape != distances.shape:
        raise ValueError(
            f"`term` must return a value for each distance: expected shape {list(distances.shape)}, "
            f"but got {list(values.shape)}."
        )
    return values


def _get_block_size(space: Space) -> int:
    """Return the number of whole rows of distances to compute at once."""
    if space.device.type == "cuda":
        return get_scratch_bytes(space.device) // (_SCRATCH_BYTES_PER_PAIR["cuda"] * space.n)
    row_count = get_scratch_bytes(space.device) // (_SCRATCH_BYTES_PER_PAIR["cpu"] * space.n)
    return min(row_count, _MAX_BLOCK_COST // (space.n * space.width)) if space.has_coordinates else row_count
