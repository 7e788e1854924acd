"""Metrics of how well an embedding preserves each sample's nearest neighbours."""

from typing import Any, Unpack

import torch
from torch import Tensor

from torch_corrmetrics._engine.space import divide_exactly
from torch_corrmetrics._metric.functional import compute_stateless
from torch_corrmetrics._metric.inputs import Array, validate_integer, validate_number
from torch_corrmetrics.embedding._core.options import PerSampleClassOptions, PerSampleOptions
from torch_corrmetrics.embedding._core.per_sample import PerSampleMetric
from torch_corrmetrics.embedding._core.samples import Samples


def score_ranks(ranks: Tensor, sample_count: int) -> Tensor:
    """Return, for each row of `[m, k]` ranks, 1 minus their summed excess over k, divided by the largest possible."""
    k = ranks.shape[1]
    if k < sample_count / 2:
        max_excess = k * (2 * sample_count - 3 * k - 1) / 2
    else:
        max_excess = (sample_count - k) * (sample_count - k - 1) / 2
    excess = (ranks - k).clamp_(min=0).sum(1)
    return 1 - excess.double() / max_excess


class Trustworthiness(PerSampleMetric):
    """Are neighbours in the embedding also close in the data? 1 if all are, and about 0.5 by chance for k ≪ n.

    `1 − Σ_i Σ_{ρ(i,j) ≤ k} max(0, r(i,j) − k) / Z`, where `r(i,j)` is the rank of j among i's neighbours in the data,
    and `ρ(i,j)` that in the embedding. `Z = nk(2n − 3k − 1)/2` for `k < n/2`, else `n(n − k)(n − k − 1)/2`.
    It equals scikit-learn's if no distances tie and `k < n/2`.

    Args:
        k: the number of neighbours, at most n − 2.
        kwargs: the options of `PerSampleMetric`.

    Example:
        >>> Trustworthiness(k=1)([0, 1, 3, 7], [0, 5, 6, 20])
        tensor(0.8750, dtype=torch.float64)
    """

    higher_is_better = True
    plot_upper_bound = 1.0

    def __init__(self, k: int = 10, **kwargs: Unpack[PerSampleClassOptions]) -> None:
        super().__init__(**kwargs)
        self.k = validate_integer("k", k)

    def plan(self, samples: Samples) -> None:
        samples.expect(ranks_in_high=self.k)

    def score_queries(self, samples: Samples) -> Tensor:
        return score_ranks(samples.ranks_in_high(self.k), samples.n)


def trustworthiness(
    x_high: Array, x_low: Array, k: int = 10, *, index: Array | None = None, **options: Unpack[PerSampleOptions]
) -> Tensor:
    """Are neighbours in the embedding also close in the data? `Trustworthiness` has the formula.

    Args:
        x_high: `[n, ...]`, the data, dense or sparse.
        x_low: `[n, d]`, the embedding.
        k: the number of neighbours, at most n − 2.
        index: `[n]`, the samples' ids.
        options: those of `PerSampleMetric`, such as `metric`, `average` and `n_queries`.

    Returns:
        A score in [0, 1], where higher is better; `[n]` with `average="none"`.

    References:
        Venna and Kaski, "Neighborhood Preservation in Nonlinear Projection Methods: An Experimental Study", 2001.
    """
    return compute_stateless(Trustworthiness, {"k": k, **options}, x_high=x_high, x_low=x_low, index=index)


class Continuity(PerSampleMetric):
    """Are neighbours in the data still close in the embedding? `Trustworthiness` with the spaces swapped.

    `1 − Σ_i Σ_{r(i,j) ≤ k} max(0, ρ(i,j) − k) / Z`, with r, ρ and Z as there.

    Args:
        k: the number of neighbours, at most n − 2.
        kwargs: the options of `PerSampleMetric`.

    Example:
        >>> Continuity(k=1)([0, 1, 3, 7], [0, 5, 6, 20])
        tensor(0.8750, dtype=torch.float64)
    """

    higher_is_better = True
    plot_upper_bound = 1.0

    def __init__(self, k: int = 10, **kwargs: Unpack[PerSampleClassOptions]) -> None:
        super().__init__(**kwargs)
        self.k = validate_integer("k", k)

    def plan(self, samples: Samples) -> None:
        samples.expect(ranks_in_low=self.k)

    def score_queries(self, samples: Samples) -> Tensor:
        return score_ranks(samples.ranks_in_low(self.k), samples.n)


def continuity(
    x_high: Array, x_low: Array, k: int = 10, *, index: Array | None = None, **options: Unpack[PerSampleOptions]
) -> Tensor:
    """Are neighbours in the data still close in the embedding? `Continuity` has the formula.

    Args:
        x_high: `[n, ...]`, the data, dense or sparse.
        x_low: `[n, d]`, the embedding.
        k: the number of neighbours, at most n − 2.
        index: `[n]`, the samples' ids.
        options: those of `PerSampleMetric`, such as `metric`, `average` and `n_queries`.

    Returns:
        A score in [0, 1], where higher is better; `[n]` with `average="none"`.
    """
    return compute_stateless(Continuity, {"k": k, **options}, x_high=x_high, x_low=x_low, index=index)


def _compute_preserved_fraction(samples: Samples, k: int, max_rank: int) -> Tensor:
    """Return the fraction of each query's `k` nearest in the data whose rank in the embedding is at most `max_rank`."""
    return divide_exactly((samples.ranks_in_low(k) <= max_rank).sum(1), k)


class KNNPreservation(PerSampleMetric):
    """The share of each sample's `k` nearest in the data that are among its nearest in the embedding: mutual kNN.

    `|{j : r(i,j) ≤ k and ρ(i,j) ≤ int(k·flexibility)}| / k`, averaged over i, with r and ρ as for `Trustworthiness`.

    Args:
        k: the number of neighbours, at most n − 2.
        flexibility: widens the neighbourhood in the embedding by this factor.
        kwargs: the options of `PerSampleMetric`.

    Example:
        >>> KNNPreservation(k=1)([0, 1, 3, 7], [0, 5, 6, 20])
        tensor(0.7500, dtype=torch.float64)
    """

    higher_is_better = True
    plot_upper_bound = 1.0

    def __init__(self, k: int = 10, flexibility: float = 1.0, **kwargs: Unpack[PerSampleClassOptions]) -> None:
        super().__init__(**kwargs)
        self.k = validate_integer("k", k)
        self.flexibility = validate_number("flexibility", flexibility, low=1 / self.k)

    def plan(self, samples: Samples) -> None:
        samples.expect(ranks_in_low=self.k)

    def score_queries(self, samples: Samples) -> Tensor:
        max_rank = min(int(self.k * self.flexibility), samples.n - 1)
        return _compute_preserved_fraction(samples, self.k, max_rank)


def knn_preservation(
    x_high: Array,
    x_low: Array,
    k: int = 10,
    flexibility: float = 1.0,
    *,
    index: Array | None = None,
    **options: Unpack[PerSampleOptions],
) -> Tensor:
    """The share of neighbours that the embedding keeps, also known as mutual kNN. `KNNPreservation` has the formula.

    Args:
        x_high: `[n, ...]`, the data, dense or sparse.
        x_low: `[n, d]`, the embedding.
        k: the number of neighbours, at most n − 2.
        flexibility: widens the neighbourhood in the embedding by this factor.
        index: `[n]`, the samples' ids.
        options: those of `PerSampleMetric`, such as `metric`, `average` and `n_queries`.

    Returns:
        A score in [0, 1], where higher is better; `[n]` with `average="none"`.
    """
    return compute_stateless(
        KNNPreservation, {"k": k, "flexibility": flexibility, **options}, x_high=x_high, x_low=x_low, index=index
    )


class LCMC(PerSampleMetric):
    """The local continuity meta-criterion: the share of neighbours kept, minus the share expected by chance.

    `KNNPreservation` minus `k/(n − 1)`.

    Args:
        k: the number of neighbours, at most n − 2.
        kwargs: the options of `PerSampleMetric`.

    Example:
        >>> LCMC(k=1)([0, 1, 3, 7], [0, 5, 6, 20])
        tensor(0.4167, dtype=torch.float64)
    """

    higher_is_better = True
    plot_upper_bound = 1.0

    def __init__(self, k: int = 10, **kwargs: Unpack[PerSampleClassOptions]) -> None:
        super().__init__(**kwargs)
        self.k = validate_integer("k", k)

    def plan(self, samples: Samples) -> None:
        samples.expect(ranks_in_low=self.k)

    def score_queries(self, samples: Samples) -> Tensor:
        return _compute_preserved_fraction(samples, self.k, self.k) - self.k / (samples.n - 1)


def lcmc(
    x_high: Array, x_low: Array, k: int = 10, *, index: Array | None = None, **options: Unpack[PerSampleOptions]
) -> Tensor:
    """The share of neighbours kept, minus the share expected by chance. `LCMC` has the formula.

    Args:
        x_high: `[n, ...]`, the data, dense or sparse.
        x_low: `[n, d]`, the embedding.
        k: the number of neighbours, at most n − 2.
        index: `[n]`, the samples' ids.
        options: those of `PerSampleMetric`, such as `metric`, `average` and `n_queries`.

    Returns:
        A number below 1, and 0 by chance; `[n]` with `average="none"`.
    """
    return compute_stateless(LCMC, {"k": k, **options}, x_high=x_high, x_low=x_low, index=index)


def _compute_relative_rank_error(ranks: Tensor, sample_count: int) -> Tensor:
    own_ranks = torch.arange(1, ranks.shape[1] + 1, dtype=torch.float64, device=ranks.device)
    max_error = ((sample_count - 2 * own_ranks + 1).abs() / own_ranks).sum()
    return ((ranks - own_ranks).abs_() / own_ranks).sum(1) / max_error


class MeanRelativeRankError(PerSampleMetric):
    """How far the ranks of near neighbours move, as a dict. Lower is better.

    `mrre_false = Σ_{ρ ≤ k} |r − ρ|/ρ / H` and `mrre_missing = Σ_{r ≤ k} |r − ρ|/r / H`, with r and ρ as for
    `Trustworthiness`, and `H = n Σ_{j=1..k} |n − 2j + 1|/j`.

    Args:
        k: the number of neighbours, at most n − 2.
        kwargs: the options of `PerSampleMetric`.

    Example:
        >>> MeanRelativeRankError(k=1, key="mrre_false")([0, 1, 3, 7], [0, 5, 6, 20])
        tensor(0.0833, dtype=torch.float64)
    """

    higher_is_better = False
    result_keys = ("mrre_false", "mrre_missing")

    def __init__(self, k: int = 10, **kwargs: Unpack[PerSampleClassOptions]) -> None:
        super().__init__(**kwargs)
        self.k = validate_integer("k", k)

    def plan(self, samples: Samples) -> None:
        samples.expect(ranks_in_high=self.k, ranks_in_low=self.k)

    def score_queries(self, samples: Samples) -> dict[str, Tensor]:
        return {
            "mrre_false": _compute_relative_rank_error(samples.ranks_in_high(self.k), samples.n),
            "mrre_missing": _compute_relative_rank_error(samples.ranks_in_low(self.k), samples.n),
        }


def mean_relative_rank_error(
    x_high: Array, x_low: Array, k: int = 10, *, index: Array | None = None, **options: Unpack[PerSampleOptions]
) -> Any:
    """How far the ranks of near neighbours move. `MeanRelativeRankError` has the formulas.

    Args:
        x_high: `[n, ...]`, the data, dense or sparse.
        x_low: `[n, d]`, the embedding.
        k: the number of neighbours, at most n − 2.
        index: `[n]`, the samples' ids.
        options: those of `PerSampleMetric`, such as `metric`, `average` and `n_queries`.

    Returns:
        A dict of `mrre_false` and `mrre_missing`, where 0 is best; each `[n]` with `average="none"`.
    """
    return compute_stateless(MeanRelativeRankError, {"k": k, **options}, x_high=x_high, x_low=x_low, index=index)


class NeighborhoodHit(PerSampleMetric):
    """The share of each sample's `k` nearest in the embedding that have its label. The distance is `metric_low`.

    Args:
        k: the number of neighbours, at most n − 2.
        kwargs: the options of `PerSampleMetric`.

    Example:
        >>> NeighborhoodHit(k=1)(x_low=[0, 5, 6, 20], labels=["a", "b", "b", "b"])
        tensor(0.7500, dtype=torch.float64)
    """

    higher_is_better = True
    plot_upper_bound = 1.0
    required_inputs = ("x_low", "labels")

    def __init__(self, k: int = 10, **kwargs: Unpack[PerSampleClassOptions]) -> None:
        super().__init__(**kwargs)
        self.k = validate_integer("k", k)

    def update(self, x_low: Array, labels: Array, *, index: Array | None = None) -> None:  # type: ignore[override]
        """Add samples: their `[n, d]` embedding, their `[n]` labels, and optionally their ids."""
        self._store_batch(x_low=x_low, labels=labels, index=index)

    def plan(self, samples: Samples) -> None:
        samples.expect(neighbors_low=self.k)

    def score_queries(self, samples: Samples) -> Tensor:
        is_hit = samples.classes[samples.neighbors_low(self.k)] == samples.classes[samples.queries, None]
        return divide_exactly(is_hit.sum(1), self.k)


def neighborhood_hit(
    x_low: Array, labels: Array, k: int = 10, *, index: Array | None = None, **options: Unpack[PerSampleOptions]
) -> Tensor:
    """The share of each sample's nearest neighbours in the embedding that have its label.

    Args:
        x_low: `[n, d]`, the embedding.
        labels: `[n]`, each sample's class, of any hashable type.
        k: the number of neighbours, at most n − 2.
        index: `[n]`, the samples' ids.
        options: those of `PerSampleMetric`, such as `metric_low`, `average` and `n_queries`.

    Returns:
        A score in [0, 1], where higher is better; `[n]` with `average="none"`.
    """
    return compute_stateless(NeighborhoodHit, {"k": k, **options}, x_low=x_low, labels=labels, index=index)
