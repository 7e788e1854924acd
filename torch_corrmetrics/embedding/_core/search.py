"""The one neighbour search that serves all metrics, for one or several embeddings of a dataset."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.memory import check_fits
from torch_corrmetrics.embedding._core.ties import ShuffledSpace

BYTES_PER_NEIGHBOR = 6 * 8  # a search holds up to 6 int64 values per neighbour


class NeighborRequest(NamedTuple):
    """The number of neighbours per query that is needed for each field of `Neighborhoods`, and for the co-ranking."""

    neighbors_high: int = 0
    neighbors_low: int = 0
    ranks_in_high: int = 0
    ranks_in_low: int = 0
    co_ranking: int = 0

    def merge(self, other: "NeighborRequest") -> "NeighborRequest":
        """Return the smallest request that covers both."""
        return NeighborRequest(*map(max, self, other))

    @property
    def involves_high(self) -> bool:
        """Whether `x_high` must be searched."""
        return any(self._replace(neighbors_low=0))

    @property
    def involves_low(self) -> bool:
        """Whether `x_low` must be searched."""
        return any(self._replace(neighbors_high=0))


class Neighborhoods(NamedTuple):
    """The result of the search, with one row per query. Neighbours are canonical indices, nearest first."""

    neighbors_high: Tensor
    neighbors_low: Tensor
    ranks_in_high: Tensor  # the rank in `x_high` of each neighbour in `x_low`
    ranks_in_low: Tensor  # the rank in `x_low` of each neighbour in `x_high`


class QueriedEmbedding(NamedTuple):
    """An embedding, and the canonical indices of its queries in ascending order."""

    low: ShuffledSpace
    queries: Tensor


def search_neighborhoods(
    high: ShuffledSpace | None,
    embeddings: Sequence[QueriedEmbedding],
    request: NeighborRequest,
    context: ExecutionContext,
) -> list[Neighborhoods]:
    """Return the `Neighborhoods` of each embedding. `high` may be None unless `request.involves_high`.

    One pass over a space finds each query's k nearest neighbours, and the ranks of some given "target" samples. The
    targets are the neighbours in the other space. So if both kinds of ranks are requested, one space needs two passes,
    and the narrower space is chosen for that.
    """
    check_request_fits(request, embeddings)
    k_high = max(request.neighbors_high, request.ranks_in_low)
    k_low = max(request.neighbors_low, request.ranks_in_high)
    no_targets = [queries.new_empty(len(queries), 0) for _, queries in embeddings]
    is_high_narrower = high is not None and any(high.space.width < low.space.width for low, _ in embeddings)
    if request.ranks_in_low and (is_high_narrower or not request.ranks_in_high):
        neighbors_high, _ = _search_high(high, embeddings, k_high, no_targets, context)
        targets = _keep_nearest(neighbors_high, request.ranks_in_low)
        neighbors_low, ranks_in_low = _search_low(embeddings, k_low, targets, context)
        targets = _keep_nearest(neighbors_low, request.ranks_in_high)
        _, ranks_in_high = _search_high(high, embeddings, 0, targets, context)
    else:
        neighbors_low, _ = _search_low(embeddings, k_low, no_targets, context)
        targets = _keep_nearest(neighbors_low, request.ranks_in_high)
        neighbors_high, ranks_in_high = _search_high(high, embeddings, k_high, targets, context)
        targets = _keep_nearest(neighbors_high, request.ranks_in_low)
        _, ranks_in_low = _search_low(embeddings, 0, targets, context)
    neighbors_high = _keep_nearest(neighbors_high, request.neighbors_high)
    neighbors_low = _keep_nearest(neighbors_low, request.neighbors_low)
    return list(map(Neighborhoods, neighbors_high, neighbors_low, ranks_in_high, ranks_in_low))


def check_request_fits(request: NeighborRequest, embeddings: Sequence[QueriedEmbedding]) -> None:
    """Raise `MemoryError` if the requested neighbours of all queries do not fit in memory."""
    k = max(request)
    query_count = sum(len(queries) for _, queries in embeddings)
    check_fits(
        BYTES_PER_NEIGHBOR * query_count * k,
        embeddings[0].queries.device,
        f"Ranking {k:,} neighbours of {query_count:,} samples",
        "Lower `k`, or set `n_queries` or `max_samples`.",
    )


def _keep_nearest(neighbors: Sequence[Tensor], k: int) -> list[Tensor]:
    return [indices[:, :k] if k else indices.new_empty(len(indices), 0) for indices in neighbors]


def _search_low(
    embeddings: Sequence[QueriedEmbedding], k: int, targets: list[Tensor], context: ExecutionContext
) -> tuple[list[Tensor], list[Tensor]]:
    """Return each embedding's neighbours in `x_low`, and the ranks of its targets there."""
    if not k and not targets[0].shape[1]:
        return targets, targets  # both results have no columns
    all_neighbors = []
    all_ranks = []
    for (low, queries), embedding_targets in zip(embeddings, targets, strict=True):
        neighbors, ranks = low.search(queries, k, embedding_targets, context)
        all_neighbors.append(neighbors)
        all_ranks.append(ranks)
    return all_neighbors, all_ranks


def _search_high(
    high: ShuffledSpace | None,
    embeddings: Sequence[QueriedEmbedding],
    k: int,
    targets: list[Tensor],
    context: ExecutionContext,
) -> tuple[list[Tensor], list[Tensor]]:
    """Return each embedding's neighbours in `x_high`, and the ranks of its targets there, from a single pass."""
    target_count = targets[0].shape[1]
    if high is None or (not k and not target_count):
        return targets, targets  # both results have no columns
    if len(embeddings) == 1:
        neighbors, ranks = high.search(embeddings[0].queries, k, targets[0], context)
        return [neighbors], [ranks]
    # If rows of `x_high` repeat, a query's canonical index depends on the embedding, so search the union of the
    # queries. Where an embedding lacks a query, its targets are a placeholder: the next sample.
    all_queries, positions = torch.stack([queries for _, queries in embeddings]).unique(return_inverse=True)
    placeholders = (all_queries + 1) % high.space.n
    all_targets = placeholders[:, None, None].repeat(1, len(embeddings), target_count)
    for i, embedding_targets in enumerate(targets):
        all_targets[positions[i], i] = embedding_targets
    neighbors, ranks = high.search(all_queries, k, all_targets.flatten(1), context)
    ranks = ranks.reshape(all_targets.shape)
    return [neighbors[rows] for rows in positions], [ranks[rows, i] for i, rows in enumerate(positions)]
