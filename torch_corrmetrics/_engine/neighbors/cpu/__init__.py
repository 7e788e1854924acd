"""The numba backend of the search: a k-d tree in a few dimensions, and otherwise a scan of the distance matrix."""

from functools import partial

from torch import Tensor

from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.neighbors import boxes, cascade
from torch_corrmetrics._engine.neighbors.cpu import kd_tree, tile_scan
from torch_corrmetrics._engine.neighbors.cpu.exact_distances import compute_pair_distances
from torch_corrmetrics._engine.neighbors.cpu.row_sort import compute_all_ranks
from torch_corrmetrics._engine.space import Space

__all__ = ["compute_all_ranks", "compute_pair_distances", "search_neighbors"]

# With many targets per query, the queries are searched in blocks, because each target takes about 100 bytes.
_MANY_TARGETS = 32
_MAX_TARGETS_AT_ONCE = 2**21


def search_neighbors(
    space: Space, queries: Tensor, k: int, targets: Tensor, context: ExecutionContext
) -> tuple[Tensor, Tensor]:
    """See `torch_corrmetrics._engine.neighbors.search_neighbors`."""
    if space.device.type != "cpu":
        neighbors, ranks = search_neighbors(
            space.get_or_compute(Space.copy_to_cpu), queries.cpu(), k, targets.cpu(), context
        )
        return neighbors.to(space.device), ranks.to(space.device)
    if boxes.supports_space(space):
        return kd_tree.search_tree(space, queries, k, targets, context)
    if len(queries) == space.n and (queries.diff() < 0).any():
        # In ascending order, the queries may be exactly the references, and the distance matrix symmetric.
        order = queries.argsort()
        neighbors, ranks = search_neighbors(space, queries[order], k, targets[order], context)
        return neighbors.index_copy(0, order, neighbors), ranks.index_copy(0, order, ranks)

    precisions = tile_scan.select_precisions(space, queries, targets)
    stages = [partial(tile_scan.search_at_precision, space, precision, k, context) for precision in precisions]
    if targets.shape[1] > _MANY_TARGETS and targets.numel() > _MAX_TARGETS_AT_ONCE:
        block_size = _MAX_TARGETS_AT_ONCE // 4 // targets.shape[1]
        stages = [partial(cascade.run_in_blocks, stage, block_size, context) for stage in stages]
    return cascade.run_cascade(stages, queries, targets)
