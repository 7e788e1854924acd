"""The neighbor search on a GPU.

Up to four dimensions, `box_search` is exact. Otherwise the search is a cascade: `tile_search` at each of the
`precisions`, then the torch backend.
"""

from functools import partial

from torch import Tensor

from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.dispatch import check_close
from torch_corrmetrics._engine.fallback import KernelVariant
from torch_corrmetrics._engine.neighbors import boxes, cascade, torch_backend
from torch_corrmetrics._engine.neighbors.cascade import SearchStage, StageResult
from torch_corrmetrics._engine.neighbors.triton import box_search, exact_distances, tile_search, top_k
from torch_corrmetrics._engine.neighbors.triton.precisions import PrecisionFactory, select_precisions
from torch_corrmetrics._engine.runtime.triton_runtime import use_device, verify_on_first_use
from torch_corrmetrics._engine.space import Space

_VERIFIED_QUERY_COUNT = 4


def search_neighbors(
    space: Space, queries: Tensor, k: int, targets: Tensor, context: ExecutionContext
) -> tuple[Tensor, Tensor]:
    """See `torch_corrmetrics._engine.neighbors.search_neighbors`."""
    use_boxes = boxes.supports_space(space)
    if k > top_k.BUFFER_SIZES[-1] or not (use_boxes or tile_search.supports_k(space, k)):
        return torch_backend.search_neighbors(space, queries, k, targets, context)

    def sort_rows(queries: Tensor, targets: Tensor) -> StageResult:
        return cascade.mark_all_resolved(*torch_backend.search_neighbors(space, queries, k, targets, context))

    def make_optional(name: str, stage: SearchStage) -> SearchStage:
        variant = KernelVariant("triton", space.device, (name, space.metric, space.width, k))
        return cascade.make_stage_optional(stage, variant, k)

    with use_device(space.device):
        if use_boxes:
            return _search_boxes(space, k, context, queries, targets)[:2]
        stages = []
        *fast_precisions, exact_precision = select_precisions(space)
        for precision in fast_precisions:
            stages.append(make_optional(precision.__name__, partial(_search_tiles, space, precision, k, context)))
        # A failure of the last kernel reaches the dispatcher, because another backend is faster than sorting.
        stages.append(partial(_search_tiles, space, exact_precision, k, context))
        return cascade.run_cascade([*stages, sort_rows], queries, targets)


def compute_pair_distances(space: Space, queries: Tensor, references: Tensor, context: ExecutionContext) -> Tensor:
    """See `torch_corrmetrics._engine.neighbors.compute_pair_distances`."""
    with use_device(space.device):
        return exact_distances.compute_pair_distances(space, queries, references)


def _search_boxes(space: Space, k: int, context: ExecutionContext, queries: Tensor, targets: Tensor) -> StageResult:
    result = box_search.search_boxes(space, k, context, queries, targets)
    _verify_stage("boxes", space, context, queries, targets, result)
    return result


def _search_tiles(
    space: Space,
    create_precision: PrecisionFactory,
    k: int,
    context: ExecutionContext,
    queries: Tensor,
    targets: Tensor,
) -> StageResult:
    precision = space.get_or_compute(create_precision)
    result = tile_search.search_tiles(space, precision, k, context, queries, targets)
    _verify_stage((precision.operands.variant, precision.is_exact), space, context, queries, targets, result)
    return result


def _verify_stage(
    kernel: object, space: Space, context: ExecutionContext, queries: Tensor, targets: Tensor, result: StageResult
) -> None:
    """On the first use of a stage's kernels, compare a few of the queries that it resolved with the torch backend."""
    neighbors, ranks, is_resolved = result
    k = neighbors.shape[1]

    def verify() -> bool:
        rows = is_resolved.nonzero()[:, 0]
        if not len(rows):
            return False
        rows = rows[:: len(rows) // _VERIFIED_QUERY_COUNT + 1]
        expected_neighbors, expected_ranks = torch_backend.search_neighbors(
            space, queries[rows], k, targets[rows], context
        )
        check_close(neighbors[rows], expected_neighbors)
        check_close(ranks[rows], expected_ranks)
        return True

    buffer_size = top_k.get_buffer_size(k) if k else 0
    variant = (kernel, space.metric, space.width, space.points.dtype, buffer_size, targets.shape[1] > 0)
    verify_on_first_use(space.device, variant, verify)
