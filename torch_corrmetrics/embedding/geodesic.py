"""The correlation of an embedding's distances with the geodesic distances in the data."""

from typing import Any, Unpack

import torch
from torch import Tensor

from torch_corrmetrics._engine.all_pairs import ConnectedPairs, build_neighbor_graph
from torch_corrmetrics._engine.hashing import sample_row_indices
from torch_corrmetrics._metric.functional import compute_stateless
from torch_corrmetrics._metric.inputs import Array, check_choice, validate_integer
from torch_corrmetrics._metric.results import UndefinedScoreError
from torch_corrmetrics.embedding._core.options import (
    Correlation,
    Disconnected,
    EmbeddingClassOptions,
    EmbeddingOptions,
)
from torch_corrmetrics.embedding._core.samples import Samples
from torch_corrmetrics.embedding.distances import DistanceCorrelation


def _build_connected_pairs(
    samples: Samples, k: int, should_connect: bool, source_count: int | None, seed: int
) -> ConnectedPairs:
    neighbor_rows = samples._get_space_rows(samples.neighbors_high(k))
    query_rows = samples._get_space_rows(samples.queries)
    neighbors = torch.empty_like(neighbor_rows).index_copy_(0, query_rows, neighbor_rows)
    graph = build_neighbor_graph(samples._high_space, neighbors, should_connect, samples.context)
    sources = None if source_count is None else sample_row_indices(samples.n, source_count, seed, samples.device)
    return ConnectedPairs(samples._high_space, samples._low_space, graph, sources)


class GeodesicDistanceCorrelation(DistanceCorrelation):
    """The correlation of the distances along the data's manifold with those in the embedding. 1 is best.

    `corr(g, δ)` over the pairs `i < j`, where g is the shortest path in the undirected graph that joins each sample to
    its `k` nearest in the data, and δ the distance in the embedding.

    Args:
        k: the number of neighbours, at most n − 2.
        method: `"spearman"`, where tied distances share their mean rank, or `"pearson"`.
        n_sources: estimate the score from the pairs that have one of this many random samples.
        seed: selects those samples.
        disconnected: if the graph is disconnected, `"join"` links each pair of components at their closest samples, as
            scikit-learn's Isomap does. `"ignore"` leaves out the pairs between components, and so their layout.
        kwargs: the options of `EmbeddingMetric`.

    Example:
        >>> bent = [[0, 0], [0, 2], [1, 3], [3, 3], [4, 2], [4, 0]]
        >>> GeodesicDistanceCorrelation(k=2, method="pearson")(bent, [0, 2, 3, 5, 6, 8])
        tensor(0.9940, dtype=torch.float64)
    """

    def __init__(
        self,
        k: int = 10,
        method: Correlation = "spearman",
        n_sources: int | None = None,
        seed: int = 0,
        *,
        disconnected: Disconnected = "join",
        **kwargs: Unpack[EmbeddingClassOptions],
    ) -> None:
        super().__init__(method, **kwargs)
        check_choice("disconnected", disconnected, Disconnected)
        self.k = validate_integer("k", k)
        self.seed = validate_integer("seed", seed, minimum=0)
        self.n_sources = None if n_sources is None else validate_integer("n_sources", n_sources)
        self.disconnected = disconnected

    def _get_pair_set(self) -> tuple[Any, ...]:
        seed = self.seed if self.n_sources else 0
        return _build_connected_pairs, self.k, self.disconnected == "join", self.n_sources, seed

    def plan(self, samples: Samples) -> None:
        super().plan(samples)
        samples.expect(neighbors_high=self.k)

    def _compute_standard_error(self, samples: Samples) -> float:
        if self.n_sources is not None and self.n_sources < samples.n:
            raise UndefinedScoreError("the error that `n_sources` adds is not estimated; compare several seeds")
        return 0.0


def geodesic_distance_correlation(
    x_high: Array,
    x_low: Array,
    k: int = 10,
    method: Correlation = "spearman",
    n_sources: int | None = None,
    seed: int = 0,
    *,
    disconnected: Disconnected = "join",
    index: Array | None = None,
    **options: Unpack[EmbeddingOptions],
) -> Tensor:
    """Was the data's manifold unrolled? `GeodesicDistanceCorrelation` has the formula.

    Args:
        x_high: `[n, ...]`, the data, dense or sparse.
        x_low: `[n, d]`, the embedding.
        k: the number of neighbours in the graph, at most n − 2.
        method: `"spearman"` or `"pearson"`.
        n_sources: estimate the score from the pairs that have one of this many random samples.
        seed: selects those samples.
        disconnected: whether to `"join"` the graph's components, or to `"ignore"` the pairs between them.
        index: `[n]`, the samples' ids.
        options: those of `EmbeddingMetric`, such as `metric` and `max_samples`.

    Returns:
        A correlation from −1 to 1, which is best.
    """
    return compute_stateless(
        GeodesicDistanceCorrelation,
        {"k": k, "method": method, "n_sources": n_sources, "seed": seed, "disconnected": disconnected, **options},
        x_high=x_high,
        x_low=x_low,
        index=index,
    )
