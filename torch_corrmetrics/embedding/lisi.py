"""The local inverse Simpson's index (LISI): the effective number of batches or classes around each sample."""

import math
from abc import abstractmethod
from typing import Unpack

import torch
from torch import Tensor

from torch_corrmetrics._engine.context import split_range
from torch_corrmetrics._engine.memory import get_scratch_bytes
from torch_corrmetrics._metric.functional import compute_stateless
from torch_corrmetrics._metric.inputs import Array, validate_number
from torch_corrmetrics.embedding._core.labels import sum_by_class
from torch_corrmetrics.embedding._core.options import (
    MedianAverage,
    QueryClassOptions,
    QueryOptions,
)
from torch_corrmetrics.embedding._core.per_sample import PerSampleMetric, compute_population_correction
from torch_corrmetrics.embedding._core.requirements import (
    require_separable_classes,
    require_two_batches,
)
from torch_corrmetrics.embedding._core.samples import Samples

_ENTROPY_TOLERANCE = 1e-10
_MAX_ITERATION_COUNT = 100  # bisection alone converges in fewer


class LISIMetric(PerSampleMetric):
    """The median LISI of some grouping of the samples. `ILISI` documents the formula and the options."""

    higher_is_better = True
    plot_lower_bound = 0.0

    def __init__(
        self, perplexity: float = 30, *, average: MedianAverage | None = "median", **kwargs: Unpack[QueryClassOptions]
    ) -> None:
        super().__init__(average=average, **kwargs)  # type: ignore[arg-type]
        self.perplexity = validate_number("perplexity", perplexity, low=1)

    @abstractmethod
    def _get_groups(self, samples: Samples) -> tuple[Tensor, int]:
        """Return each sample's group number, and the number of groups."""

    @classmethod
    def _get_average_choices(cls) -> tuple[str, ...]:
        return ("median", "none")

    def plan(self, samples: Samples) -> None:
        samples.expect(neighbors_low=_get_neighbor_count(self.perplexity))

    def score_queries(self, samples: Samples) -> Tensor:
        k = _get_neighbor_count(self.perplexity)
        samples.require(k + 2, f"perplexity={self.perplexity:g}")
        groups, group_count = self._get_groups(samples)
        weights = samples.get_or_compute(_compute_weights, self.perplexity)
        group_shares = sum_by_class(groups.take(samples.neighbors_low(k)), weights, group_count)
        return 1 / group_shares.mul_(weights).sum(1)  # a group's weights sum to its share, so this is 1 / Σ share²

    def score(self, samples: Samples) -> Tensor:
        """Return the median LISI, rescaled from 1…G to 0…1, or with `average="none"` the raw values."""
        values = samples.get_or_compute(self.score_queries)
        if self.average == "none":
            return self._reduce_values(values, samples)
        _, group_count = self._get_groups(samples)
        return ((values.quantile(0.5) - 1) / (group_count - 1)).clamp(0, 1)

    def _estimate_error(self, values: Tensor, samples: Samples) -> Tensor | float:
        """The rank of a sample median has the standard error 0.5/√m. Scale that by the slope of the quantiles."""
        if self.average == "none":
            return super()._estimate_error(values, samples)
        _, group_count = self._get_groups(samples)
        rank_error = 0.5 * math.sqrt(compute_population_correction(len(values), samples.n) / len(values))
        half_width = min(2 * rank_error, 0.5)
        slope = (values.quantile(0.5 + half_width) - values.quantile(0.5 - half_width)) / (2 * half_width)
        return slope * rank_error / (group_count - 1)


class ILISI(LISIMetric):
    """Integration LISI: are the batches mixed? 0 if each neighbourhood has one batch, and 1 if all have equal shares.

    A sample's `3·perplexity − 1` nearest others have the weights `exp(−β·d)`, with β set for that perplexity. Its LISI
    is `1 / Σ (a batch's share of the weight)²`. With G batches and m the median LISI, the score is `(m − 1)/(G − 1)`.
    The distance is `metric_low`. Equals scib-metrics' `ilisi_knn`; see Korsunsky et al. (2019).

    Args:
        perplexity: the effective number of neighbours. If more than that tie for nearest, those share the weight.
        average: `"median"`, or `"none"` for each sample's LISI.
        kwargs: the options of `EmbeddingMetric`, and `n_queries` and `seed` as for `PerSampleMetric`.

    Example:
        >>> ILISI(perplexity=2)([0, 1, 2, 3, 10, 11, 12, 13], list("aaaabbbb")).round(decimals=3)
        tensor(0., dtype=torch.float64)
    """

    required_inputs = ("x_low", "batch_labels")

    def update(  # type: ignore[override]
        self, x_low: Array, batch_labels: Array, *, index: Array | None = None
    ) -> None:
        """Add samples: their `[n, d]` embedding, their `[n]` batch labels, and optionally their ids."""
        self._store_batch(x_low=x_low, batch_labels=batch_labels, index=index)

    def _get_groups(self, samples: Samples) -> tuple[Tensor, int]:
        require_two_batches(samples)
        return samples.batches, samples.n_batches


def ilisi(
    x_low: Array,
    batch_labels: Array,
    perplexity: float = 30,
    *,
    average: MedianAverage | None = "median",
    index: Array | None = None,
    **options: Unpack[QueryOptions],
) -> Tensor:
    """Are the batches mixed in each neighbourhood? `ILISI` has the formula.

    Args:
        x_low: `[n, d]`, the embedding.
        batch_labels: `[n]`, each sample's batch, of any hashable type.
        perplexity: the effective number of neighbours. It needs more than 3 times as many samples.
        average: `"median"`, or `"none"` for each sample's LISI.
        index: `[n]`, the samples' ids.
        options: those of `EmbeddingMetric`, and `n_queries` and `seed`.

    Returns:
        A number from 0 to 1, which is best; or with `average="none"`, `[n]` values from 1 to G.
    """
    return compute_stateless(
        ILISI,
        {"perplexity": perplexity, "average": average, **options},
        x_low=x_low,
        batch_labels=batch_labels,
        index=index,
    )


class CLISI(LISIMetric):
    """Cell-type LISI: are the classes kept apart? 1 if each neighbourhood has one class.

    `(G − m)/(G − 1)`, for G classes and the median m of the LISI that `ILISI` defines. Equals scib-metrics'
    `clisi_knn`.

    Args:
        perplexity: the effective number of neighbours.
        average: `"median"`, or `"none"` for each sample's LISI, in which lower is better.
        kwargs: the options of `EmbeddingMetric`, and `n_queries` and `seed` as for `PerSampleMetric`.

    Example:
        >>> CLISI(perplexity=2)([0, 1, 2, 3, 10, 11, 12, 13], list("aaaabbbb")).round(decimals=3)
        tensor(1., dtype=torch.float64)
    """

    required_inputs = ("x_low", "labels")

    def update(self, x_low: Array, labels: Array, *, index: Array | None = None) -> None:  # type: ignore[override]
        """Add samples: their `[n, d]` embedding, their `[n]` labels, and optionally their ids."""
        self._store_batch(x_low=x_low, labels=labels, index=index)

    def score(self, samples: Samples) -> Tensor:
        score = super().score(samples)
        return score if self.average == "none" else 1 - score

    def _get_groups(self, samples: Samples) -> tuple[Tensor, int]:
        require_separable_classes(samples)
        return samples.classes, samples.n_classes


def clisi(
    x_low: Array,
    labels: Array,
    perplexity: float = 30,
    *,
    average: MedianAverage | None = "median",
    index: Array | None = None,
    **options: Unpack[QueryOptions],
) -> Tensor:
    """Does each neighbourhood hold one class? `CLISI` has the formula.

    Args:
        x_low: `[n, d]`, the embedding.
        labels: `[n]`, each sample's class, of any hashable type.
        perplexity: the effective number of neighbours. It needs more than 3 times as many samples.
        average: `"median"`, or `"none"` for each sample's LISI.
        index: `[n]`, the samples' ids.
        options: those of `EmbeddingMetric`, and `n_queries` and `seed`.

    Returns:
        A number from 0 to 1, which is best; or with `average="none"`, `[n]` values from 1 to G.
    """
    return compute_stateless(
        CLISI, {"perplexity": perplexity, "average": average, **options}, x_low=x_low, labels=labels, index=index
    )


def _get_neighbor_count(perplexity: float) -> int:
    return int(3 * perplexity) - 1


def _compute_weights(samples: Samples, perplexity: float) -> Tensor:
    """Return the `[m, k]` weights of each query's neighbours, which sum to 1."""
    weights = samples.distances_low(_get_neighbor_count(perplexity))
    value_count = 2**17 if samples.device.type == "cpu" else get_scratch_bytes(samples.device) // 32
    for rows in split_range(slice(0, len(weights)), value_count // weights.shape[1]):
        weights[rows] = _fit_weights(weights[rows], perplexity)
    return weights


def _fit_weights(distances: Tensor, perplexity: float) -> Tensor:
    """Solve `entropy(β) = ln(perplexity)` for each row, by Newton's method on ln β with bisection as a safeguard."""
    offsets = (distances - distances[:, :1]).clamp_(min=0)
    scale = offsets[:, math.ceil(perplexity) - 1, None]
    is_tied = scale == 0  # at least `perplexity` tie for nearest, so no β is large enough
    scaled = offsets / scale.masked_fill(is_tied, 1)
    lower = -3 - scaled[:, -1:].clamp(min=1).log()  # nearly uniform weights
    upper = torch.full_like(lower, 5)  # fewer than `perplexity` neighbours have any weight
    log_beta = torch.full_like(lower, 1.5)
    for _ in range(_MAX_ITERATION_COUNT):
        energies = scaled * log_beta.exp()
        weights = energies.neg().exp_()
        total = weights.sum(1, keepdim=True)
        weighted_energies = weights * energies
        mean = weighted_energies.sum(1, keepdim=True) / total
        error = total.log() + mean - math.log(perplexity)
        is_done = is_tied | (error.abs() < _ENTROPY_TOLERANCE)
        if is_done.all():
            break
        lower = log_beta.where(error > 0, lower)
        upper = log_beta.where(error < 0, upper)
        variance = weighted_energies.mul_(energies).sum(1, keepdim=True) / total - mean.square()  # −d entropy / d ln β
        newton = log_beta + error / variance
        log_beta = log_beta.where(is_done, newton.where((lower < newton) & (newton < upper), (lower + upper) / 2))
    weights = weights.where(~is_tied, offsets == 0)
    return weights.div_(weights.sum(1, keepdim=True))
