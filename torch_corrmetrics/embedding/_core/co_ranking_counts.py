"""The histogram behind the co-ranking curve: how many pairs have each value as the larger of their two ranks."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import batched, chain

import torch
from torch import Tensor

from torch_corrmetrics._distributed.communicator import LOCAL_COMMUNICATOR
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.memory import get_scratch_bytes
from torch_corrmetrics._engine.neighbors import SORT_FRACTION
from torch_corrmetrics.embedding._core.search import (
    BYTES_PER_NEIGHBOR,
    Neighborhoods,
    NeighborRequest,
    QueriedEmbedding,
    check_request_fits,
    search_neighborhoods,
)
from torch_corrmetrics.embedding._core.ties import ShuffledSpace

_MAX_UNBLOCKED_LENGTH = 256  # the ranks of a longer curve are counted in blocks of queries, and never all stored
_MAX_HISTOGRAM_CELLS = 2**23  # limits the number of folds of a full-length curve


def search_with_co_ranking(
    high: ShuffledSpace, embeddings: Sequence[QueriedEmbedding], request: NeighborRequest, context: ExecutionContext
) -> tuple[list[Neighborhoods], Tensor]:
    """Return the result of `search_neighborhoods`, and histograms of shape `[embeddings, folds, request.co_ranking]`.

    Bin j counts the pairs whose larger rank is j + 1. Under `n_queries` the queries are assigned round-robin to several
    folds, whose differences give the sampling error. Otherwise there is one fold.
    """
    sample_count = high.space.n
    query_count = len(embeddings[0].queries)
    device = high.space.device
    fold_count = min(query_count, 1024, max(_MAX_HISTOGRAM_CELLS // sample_count, 32))
    if query_count == sample_count:
        fold_count = 1
    # The first bin counts the queries themselves, and the last all ranks beyond the curve.
    histograms = torch.zeros(len(embeddings), fold_count, request.co_ranking + 2, dtype=torch.int64, device=device)
    should_sort_rows = request.co_ranking > SORT_FRACTION * sample_count  # a search for so many would sort them too

    if not should_sort_rows and request.co_ranking <= _MAX_UNBLOCKED_LENGTH:
        results, larger_ranks = _search_block(high, embeddings, request, should_sort_rows, context)
        _add_to_histograms(histograms, larger_ranks, first_query=0)
        return results, histograms[..., 1:-1]

    check_request_fits(request._replace(co_ranking=0), embeddings)
    local_context = replace(context, communicator=LOCAL_COMMUNICATOR, progress=False)
    # A row of all n ranks takes a quarter of the memory of n searched neighbours.
    neighbors_per_query = max(*request, sample_count // 4 if should_sort_rows else 0)
    block_size = get_scratch_bytes(device) // (BYTES_PER_NEIGHBOR * neighbors_per_query * len(embeddings))
    field_widths = [getattr(request, field) for field in Neighborhoods._fields]

    def process_shard(shard: slice) -> list[Tensor]:
        outputs = [histograms.new_empty(shard.stop - shard.start, k) for k in field_widths * len(embeddings)]
        for block in context.iterate_blocks(shard, block_size, "co-ranking"):
            block_embeddings = [QueriedEmbedding(low, queries[block]) for low, queries in embeddings]
            # The previous `larger_ranks` stays alive during this call. Otherwise malloc would unmap its memory.
            results, larger_ranks = _search_block(high, block_embeddings, request, should_sort_rows, local_context)
            _add_to_histograms(histograms, larger_ranks, block.start)
            for output, field in zip(outputs, chain.from_iterable(results), strict=True):
                output[block.start - shard.start : block.stop - shard.start] = field[:, : output.shape[1]]
        return outputs

    all_fields = context.communicator.map_rows(query_count, process_shard)
    results = [Neighborhoods(*fields) for fields in batched(all_fields, len(field_widths))]
    return results, context.communicator.sum(histograms)[..., 1:-1]


def _search_block(
    high: ShuffledSpace,
    embeddings: Sequence[QueriedEmbedding],
    request: NeighborRequest,
    should_sort_rows: bool,
    context: ExecutionContext,
) -> tuple[list[Neighborhoods], list[Tensor]]:
    """Return each embedding's `Neighborhoods`, and the larger of the two ranks of each pair that the curve counts."""
    length = request.co_ranking
    request = request._replace(co_ranking=0)
    if should_sort_rows:
        return search_neighborhoods(high, embeddings, request, context), _rank_all_pairs(high, embeddings, context)
    results = search_neighborhoods(high, embeddings, request.merge(NeighborRequest(ranks_in_low=length)), context)
    ranks_in_high = torch.arange(1, length + 1, device=high.space.device)
    return results, [result.ranks_in_low[:, :length].clamp(min=ranks_in_high) for result in results]


def _rank_all_pairs(
    high: ShuffledSpace, embeddings: Sequence[QueriedEmbedding], context: ExecutionContext
) -> list[Tensor]:
    shared_queries = embeddings[0].queries
    shared_ranks = high.compute_all_ranks(shared_queries, context)
    larger_ranks = []
    for low, queries in embeddings:
        # If rows of `x_high` repeat, a query's canonical index depends on the embedding.
        is_shared = torch.equal(queries, shared_queries)
        ranks_in_high = shared_ranks if is_shared else high.compute_all_ranks(queries, context)
        larger_ranks.append(low.compute_all_ranks(queries, context).clamp_(min=ranks_in_high))
    return larger_ranks


def _add_to_histograms(histograms: Tensor, larger_ranks: Sequence[Tensor], first_query: int) -> None:
    """Count each embedding's `larger_ranks`, which are overwritten, for the queries from `first_query` on."""
    _, fold_count, bin_count = histograms.shape
    for histogram, ranks in zip(histograms, larger_ranks, strict=True):
        cells = ranks.clamp_(max=bin_count - 1)
        if fold_count > 1:
            folds = torch.arange(first_query, first_query + len(ranks), device=ranks.device) % fold_count
            cells += folds[:, None] * bin_count
        histogram.view(-1).index_add_(0, cells.flatten(), histogram.new_ones(1).expand(cells.numel()))
