"""The co-ranking curve: the share of preserved neighbours at every neighbourhood size."""

from abc import abstractmethod
from typing import Any, NamedTuple, Unpack

import torch
from torch import Tensor

from torch_corrmetrics._metric.base import GatheredState
from torch_corrmetrics._metric.functional import compute_stateless
from torch_corrmetrics._metric.inputs import Array, validate_integer
from torch_corrmetrics.embedding._core.base import EmbeddingMetric
from torch_corrmetrics.embedding._core.options import EmbeddingClassOptions, QueryClassOptions, QueryOptions
from torch_corrmetrics.embedding._core.per_sample import compute_population_correction
from torch_corrmetrics.embedding._core.samples import Samples
from torch_corrmetrics.embedding._core.search import NeighborRequest


class CoRanking(NamedTuple):
    """The share of preserved neighbours at each size `k`: raw, and rescaled so that chance gives 0."""

    k: Tensor
    q_nx: Tensor
    r_nx: Tensor


class CoRankingMetric(EmbeddingMetric):
    """A function of the co-ranking curve for k = 1…`k_max`; by default up to n − 2."""

    higher_is_better: bool | None = True
    k_max: int | None = None
    _takes_queries = True

    def __init__(self, *, n_queries: int | None = None, seed: int = 0, **kwargs: Unpack[EmbeddingClassOptions]) -> None:
        super().__init__(**kwargs)
        self.n_queries = None if n_queries is None else validate_integer("n_queries", n_queries)
        self.seed = validate_integer("seed", seed, minimum=0)

    @abstractmethod
    def score_curve(self, curve: CoRanking) -> Any:
        """Return a number, a dict of numbers, or the curve."""

    def plan(self, samples: Samples) -> None:
        samples.expect(co_ranking=self._get_length(samples.n))

    def score(self, samples: Samples) -> Any:
        return self.score_curve(_build_curve(self._get_fold_counts(samples).sum(0), samples))

    def _compute_standard_error(self, samples: Samples) -> Any:
        """Move the curve by its sampling error towards each fold, and return the RMS change of the score.

        For a linear function of the curve and one query per fold, this is the usual standard error of a mean.
        """
        fold_counts = self._get_fold_counts(samples).double()
        query_count = len(samples.queries)
        correction = compute_population_correction(query_count, samples.n)
        total_counts = fold_counts.sum(0)
        score = self.score(samples)
        values = _convert_to_dict(score)
        squared_changes: dict[str, Any] = dict.fromkeys(values, 0)
        for fold, counts in enumerate(fold_counts):
            fold_size = len(range(fold, query_count, len(fold_counts)))
            deviation = counts * query_count / fold_size - total_counts
            scale = (correction * fold_size / max(query_count - fold_size, 1)) ** 0.5
            moved_values = _convert_to_dict(self.score_curve(_build_curve(total_counts + deviation * scale, samples)))
            for key, value in values.items():
                squared_changes[key] = squared_changes[key] + (moved_values[key] - value) ** 2
        errors = {key: (total / len(fold_counts)) ** 0.5 for key, total in squared_changes.items()}
        if isinstance(score, CoRanking):
            return CoRanking(score.k, errors["q_nx"], errors["r_nx"])
        return errors if isinstance(score, dict) else errors["score"]

    def _get_length(self, sample_count: int) -> int:
        return self.k_max or max(sample_count - 2, 1)

    def _get_fold_counts(self, samples: Samples) -> Tensor:
        length = self._get_length(samples.n)
        samples._ensure_searched(NeighborRequest(co_ranking=length))
        return samples._co_ranking_counts[:, :length]


def _build_curve(counts: Tensor, samples: Samples) -> CoRanking:
    """Return the curve, given the number of pairs whose larger rank is 1, 2, and so on."""
    k = torch.arange(1, len(counts) + 1, device=counts.device)
    q_nx = counts.cumsum(0).double() / (len(samples.queries) * k)
    r_nx = ((samples.n - 1) * q_nx - k) / (samples.n - 1 - k)
    return CoRanking(k, q_nx, r_nx)


def _convert_to_dict(score: Any) -> dict[str, Any]:
    if isinstance(score, CoRanking):
        return score._asdict()
    return score if isinstance(score, dict) else {"score": score}


class CoRankingCurve(CoRankingMetric):
    """The curves `(k, q_nx, r_nx)` for k = 1…`k_max`.

    `q_nx` is `KNNPreservation` at k, and `r_nx = ((n − 1)·q_nx − k) / (n − 1 − k)`.

    Args:
        k_max: the largest k; by default n − 2. Memory stays linear in n, but a long curve sorts every row.
        kwargs: the options of `EmbeddingMetric`, and `n_queries` and `seed` as for `PerSampleMetric`.

    Example:
        >>> CoRankingCurve()([0, 1, 3, 7], [0, 5, 6, 20]).q_nx
        tensor([0.7500, 1.0000], dtype=torch.float64)
    """

    is_curve = True

    def __init__(self, k_max: int | None = None, **kwargs: Unpack[QueryClassOptions]) -> None:
        super().__init__(**kwargs)
        self.k_max = None if k_max is None else validate_integer("k_max", k_max)

    def score_curve(self, curve: CoRanking) -> CoRanking:
        return curve

    def _make_undefined_result(self, nan: Tensor, rows: GatheredState) -> CoRanking:
        length = self._get_length(self._count_scored_rows(rows))
        return CoRanking(torch.arange(1, length + 1, device=nan.device), nan.expand(length), nan.expand(length))


def co_ranking_curve(
    x_high: Array,
    x_low: Array,
    k_max: int | None = None,
    *,
    index: Array | None = None,
    **options: Unpack[QueryOptions],
) -> CoRanking:
    """The share of neighbours kept at every neighbourhood size. `CoRankingCurve` has the formulas.

    Args:
        x_high: `[n, ...]`, the data, dense or sparse.
        x_low: `[n, d]`, the embedding.
        k_max: the largest size; by default n − 2.
        index: `[n]`, the samples' ids.
        options: those of `EmbeddingMetric`, and `n_queries` and `seed`.

    Returns:
        The named tuple `(k, q_nx, r_nx)`, each `[k_max]`.
    """
    return compute_stateless(CoRankingCurve, {"k_max": k_max, **options}, x_high=x_high, x_low=x_low, index=index)


class RNXAUC(CoRankingMetric):
    """The area under `CoRankingCurve`'s `r_nx` over log k: one number for all scales, weighted towards the local.

    `Σ(r_nx/k) / Σ(1/k)`

    Args:
        k_max: the largest k; by default n − 2.
        kwargs: the options of `EmbeddingMetric`, and `n_queries` and `seed` as for `PerSampleMetric`.

    Example:
        >>> RNXAUC()([0, 1, 3, 7], [0, 5, 6, 20])
        tensor(0.7500, dtype=torch.float64)
    """

    def __init__(self, k_max: int | None = None, **kwargs: Unpack[QueryClassOptions]) -> None:
        super().__init__(**kwargs)
        self.k_max = None if k_max is None else validate_integer("k_max", k_max)

    def score_curve(self, curve: CoRanking) -> Tensor:
        return (curve.r_nx / curve.k).sum() / curve.k.double().reciprocal().sum()


def rnx_auc(
    x_high: Array,
    x_low: Array,
    k_max: int | None = None,
    *,
    index: Array | None = None,
    **options: Unpack[QueryOptions],
) -> Tensor:
    """How well neighbourhoods of all sizes are kept, as one number. `RNXAUC` has the formula.

    Args:
        x_high: `[n, ...]`, the data, dense or sparse.
        x_low: `[n, d]`, the embedding.
        k_max: the largest size; by default n − 2.
        index: `[n]`, the samples' ids.
        options: those of `EmbeddingMetric`, and `n_queries` and `seed`.

    Returns:
        A number up to 1, which is best, and 0 by chance.
    """
    return compute_stateless(RNXAUC, {"k_max": k_max, **options}, x_high=x_high, x_low=x_low, index=index)
