"""Which pairs are compared, where their distances come from, and how they are sharded among the ranks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast, override

import numpy as np
import torch
from torch import Tensor

from torch_corrmetrics._distributed.communicator import LOCAL_COMMUNICATOR, Communicator
from torch_corrmetrics._engine.all_pairs import torch_backend
from torch_corrmetrics._engine.all_pairs.ranks import has_ties
from torch_corrmetrics._engine.all_pairs.task import Block
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.hashing import sample_integers
from torch_corrmetrics._engine.memory import get_scratch_bytes
from torch_corrmetrics._engine.neighbors import compute_pair_distances
from torch_corrmetrics._engine.paths import Graph, compute_shortest_paths
from torch_corrmetrics._engine.space import Space
from torch_corrmetrics._engine.sparse.space import TIE_SAMPLE_SIZE, SparseSpace

_SAMPLED_SOURCE_COUNT = 64
_MIN_SAMPLED_PATH_COUNT = 256
# Paths computed at once for a sample. It is fixed, because ranks with unequal free memory must draw the same sample.
_SAMPLE_BLOCK_SIZE = 2**21


class AllPairs:
    """The pairs i < j of n ≥ 2 samples, with their distances in two spaces.

    Attributes:
        visited_pair_count: about how many pairs a pass computes.
        max_pair_count: an upper bound on how many of them are included.
        is_triangular: the value of `Block.is_triangular`.
        coordinate_spaces: for each distance its space, or None if the blocks hold it as a matrix.
    """

    def __init__(self, first: Space, second: Space) -> None:
        self.spaces = (first, second)
        self.n = first.n
        self.device = first.device
        self.visited_pair_count = self.n * (self.n - 1) // 2
        self.max_pair_count = self.visited_pair_count
        self.is_triangular = True
        self.coordinate_spaces = [space if space.has_coordinates else None for space in self.spaces]

    def iterate_blocks(self, context: ExecutionContext) -> Iterator[Block]:
        """Yield this process's shard of the pairs."""
        has_matrix = None in self.coordinate_spaces
        block_size = self._get_matrix_row_count() // 2 if has_matrix else self.n
        for rows in context.iterate_blocks(get_pair_shard(self.n, context.communicator), block_size, "pairs"):
            row_indices = torch.arange(rows.start, rows.stop, device=self.device)
            first, second = (_get_block_source(space, rows, rows.start) for space in self.spaces)
            yield Block(row_indices, rows.start, self.n, (first, second))

    def compute_distances(self, context: ExecutionContext) -> Sequence[Tensor]:
        """Return the two distances of every pair. There must be few, because each process computes all of them."""
        local_context = replace(context, communicator=LOCAL_COMMUNICATOR)
        is_exact = [True, True]
        if self.max_pair_count > 8 * TIE_SAMPLE_SIZE:
            is_exact = [has_ties(sample) for sample in self.sample_distances(TIE_SAMPLE_SIZE, local_context)]
        return torch_backend.compute_distances(self.iterate_blocks(local_context), is_exact, local_context)

    def sample_distances(self, size: int, context: ExecutionContext) -> list[Tensor]:
        """Return the exact distances of at least `size` pseudo-random pairs. They include every row."""
        rows = torch.arange(self.n, device=self.device)
        columns = self._sample_columns(rows, max(math.ceil(size / self.n), 1), sample_index=0)
        return [_compute_exact_distances(space, rows, columns, context) for space in self.spaces]

    def sample_block(self, block: Block, size: int, context: ExecutionContext) -> Tensor:
        """Return the `[m, 2]` distances that `block` adds to a second sample, of about `size` pairs over all blocks."""
        column_count = math.ceil(size * self.n / self.visited_pair_count)
        columns = self._sample_columns(block.rows, column_count, sample_index=1)
        is_included = columns > (block.rows[:, None] if block.is_triangular else -1)
        positions, draws = is_included.nonzero().T
        return _select_pairs(block, positions, columns[positions, draws], context)

    def gather_parts(self, parts: list[Tensor], context: ExecutionContext) -> Tensor:
        """Return the `[m, 2]` parts of all processes as one `[2, total]` tensor."""
        local_pairs = torch.cat([torch.empty(0, 2, dtype=torch.float64, device=self.device), *parts])
        return torch.cat(context.communicator.gather(local_pairs)).T.contiguous()

    def _sample_columns(self, rows: Tensor, count: int, sample_index: int) -> Tensor:
        """Return `count` pseudo-random other rows for each row. They depend only on that row and `sample_index`."""
        seeds = (2 * rows[:, None] + sample_index) * count + torch.arange(count, device=self.device)
        return (rows[:, None] + 1 + sample_integers(self.n - 1, seeds)) % self.n

    def _get_matrix_row_count(self) -> int:
        return max(get_scratch_bytes(self.device) // (16 * self.n), 1)


class ConnectedPairs(AllPairs):
    """The pairs that a graph connects. Their first distance is the length of the shortest path.

    Args:
        first: the space of the graph's edge lengths.
        second: the space of the second distance.
        graph: a graph on the rows.
        sources: keep only the pairs that contain one of these rows. None keeps all.
    """

    def __init__(self, first: Space, second: Space, graph: Graph, sources: Tensor | None) -> None:
        super().__init__(first, second)
        self.graph = graph
        self.sources = graph.order if sources is None else graph.order[torch.isin(graph.order, sources)]
        self.visited_pair_count = min(self.visited_pair_count, len(self.sources) * self.n)
        component_sizes = np.bincount(graph.component)
        connected_pair_count = int((component_sizes * (component_sizes - 1) // 2).sum())
        self.max_pair_count = min(connected_pair_count, len(self.sources) * int(component_sizes.max()))
        self.is_triangular = len(self.sources) == self.n
        self.coordinate_spaces[0] = None

    @override
    def iterate_blocks(self, context: ExecutionContext) -> Iterator[Block]:
        """Yield this process's shard of the sources. The shards are equal, because each source needs a row of paths."""
        shard = context.communicator.get_shard(len(self.sources))
        for part in context.iterate_blocks(shard, self._get_matrix_row_count(), "geodesics"):
            rows = self.sources[part].sort().values
            paths = compute_shortest_paths(self.graph, rows, replace(context, progress=False)).contiguous()
            if not self.is_triangular:  # include a pair of two sources once
                paths[:, self.sources] = paths[:, self.sources].masked_fill_(self.sources <= rows[:, None], torch.inf)
            yield Block(rows, 0, self.n, (paths, _get_block_source(self.spaces[1], rows, 0)), self.is_triangular)

    @override
    def compute_distances(self, context: ExecutionContext) -> Sequence[Tensor]:
        """The processes share this work: a large graph with many components has few pairs, but many sources."""
        parts = []
        for block in self.iterate_blocks(context):
            positions, columns = (cast(Tensor, block.distances[0]) < torch.inf).nonzero().T
            is_included = columns > (block.rows[positions] if block.is_triangular else -1)
            parts.append(_select_pairs(block, positions[is_included], columns[is_included], context))
        return self.gather_parts(parts, context).unbind()

    @override
    def sample_distances(self, size: int, context: ExecutionContext) -> list[Tensor]:
        """Return the distances of about `size` pairs, or a few if it is 0, from sources spread over the graph."""
        source_count = min(_SAMPLED_SOURCE_COUNT if size else 1, len(self.sources))
        sources = self.sources[torch.arange(source_count, device=self.device) * len(self.sources) // source_count]
        first_parts = []
        second_parts = []
        for rows in sources.split(max(_SAMPLE_BLOCK_SIZE // self.n, 1)):
            paths = compute_shortest_paths(self.graph, rows, context).scatter_(1, rows[:, None], torch.inf).flatten()
            offsets = (paths < torch.inf).nonzero()[:, 0]
            count = min(max(size * len(rows) // source_count, _MIN_SAMPLED_PATH_COUNT), len(offsets))
            offsets = offsets[sample_integers(len(offsets), torch.arange(count, device=self.device))]
            first_parts.append(paths[offsets])
            columns = offsets[:, None] % self.n
            second_parts.append(_compute_exact_distances(self.spaces[1], rows[offsets // self.n], columns, context))
        return [torch.cat(first_parts), torch.cat(second_parts)]


def get_pair_shard(n: int, communicator: Communicator) -> slice:
    """Return this process's rows, if each of `n` rows is paired with the later ones. Shards have equal pair counts."""
    start, stop = (
        round(n * (1 - math.sqrt(1 - rank / communicator.world_size)))
        for rank in (communicator.rank, communicator.rank + 1)
    )
    return slice(start, stop)


def _compute_exact_distances(space: Space, rows: Tensor, columns: Tensor, context: ExecutionContext) -> Tensor:
    return space.convert_to_unscaled_(compute_pair_distances(space, rows, columns, context)).flatten()


def _select_pairs(block: Block, positions: Tensor, columns: Tensor, context: ExecutionContext) -> Tensor:
    """Return the `[m, 2]` distances of `block.rows[positions]` to `columns`, except where the first is inf."""
    distances = []
    for source in block.distances:
        if isinstance(source, Tensor):
            distances.append(source[positions, columns - block.start])
        else:
            distances.append(_compute_exact_distances(source, block.rows[positions], columns[:, None], context))
    return torch.stack(distances, 1)[distances[0] < torch.inf]


def _get_block_source(space: Space, rows: slice | Tensor, start: int) -> Space | Tensor:
    """Return an entry of `Block.distances`: the space if it has coordinates, else the distances of `rows`."""
    if space.has_coordinates:
        return space
    if isinstance(space, SparseSpace):
        row_indices = torch.arange(space.n, device=space.device)[rows]
        return space.convert_to_unscaled_(space.compute_reduced_distance_rows(row_indices, start))
    if space.get_or_compute(_has_identity_order):
        matrix = space.points[rows, start:]
        return space.convert_to_unscaled_(matrix.to(torch.float64, copy=True, memory_format=torch.contiguous_format))
    return space.convert_to_unscaled_(space.get_matrix_rows(rows, start))


def _has_identity_order(space: Space) -> bool:
    identity = torch.arange(space.points.shape[1], device=space.device)
    return torch.equal(space.columns, identity) and torch.equal(space.rows, identity)
