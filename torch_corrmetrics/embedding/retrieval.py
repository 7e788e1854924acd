"""The accuracy of retrieving a sample's class by its nearest neighbours."""

from typing import Any, Unpack

import torch
from torch import Tensor

from torch_corrmetrics._metric.functional import compute_stateless
from torch_corrmetrics._metric.inputs import Array
from torch_corrmetrics._metric.results import UndefinedScoreError
from torch_corrmetrics.embedding._core.options import (
    PerSampleOptions,
)
from torch_corrmetrics.embedding._core.per_sample import PerSampleMetric
from torch_corrmetrics.embedding._core.requirements import (
    require_separable_classes,
)
from torch_corrmetrics.embedding._core.samples import Samples


class RetrievalAccuracy(PerSampleMetric):
    """Are a query's nearest samples those of its class? A dict; 1 is best. Equals pytorch-metric-learning's.

    With R the number of other samples of the query's class, and `hitᵢ` whether its i-th nearest has that class:
    `precision_at_1 = hit₁`, `r_precision = Σ_{i≤R} hitᵢ / R`, and `map_at_r = Σ_{i≤R} precision@i · hitᵢ / R`. Queries
    with R = 0 are left out. See Musgrave et al. (2020), "A metric learning reality check".

    The distance is `metric_low`. With the input `is_reference`, the flagged samples are the gallery, and the others
    are the queries.

    Example:
        >>> RetrievalAccuracy(key="r_precision")([0, 5, 6, 20], ["a", "b", "b", "b"])
        tensor(0.6667, dtype=torch.float64)
    """

    higher_is_better = True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    result_keys = ("precision_at_1", "r_precision", "map_at_r")
    required_inputs = ("x_low", "labels")
    optional_inputs = ("is_reference",)

    def update(  # type: ignore[override]
        self, x_low: Array, labels: Array, *, index: Array | None = None, is_reference: Array | None = None
    ) -> None:
        """Add samples: their `[n, d]` embedding, their `[n]` labels, and optionally their ids and `[n]` flags."""
        self._store_batch(x_low=x_low, labels=labels, index=index, is_reference=is_reference)

    def score_queries(self, samples: Samples) -> dict[str, Tensor]:
        samples._require_neighbors(1)
        require_separable_classes(samples)
        classes = samples.classes
        relevant_counts = samples.get_or_compute(_count_relevant_samples)
        if not relevant_counts.any():
            raise UndefinedScoreError("no query has a reference with its label")

        def score_block(neighbors: Tensor, queries: Tensor) -> Tensor:
            counts = relevant_counts[queries]
            ranks = torch.arange(1, neighbors.shape[1] + 1, device=samples.device)
            is_hit = (classes.take(neighbors) == classes[queries, None]) & (ranks <= counts[:, None])
            precisions = is_hit.cumsum(1, dtype=torch.float64).div_(ranks)
            average_precisions = precisions.mul_(is_hit).sum(1) / counts
            return torch.stack([is_hit[:, 0].double(), is_hit.sum(1).double() / counts, average_precisions], 1)

        scores = samples.reduce_neighbors_low(relevant_counts[samples.queries].clamp(min=1), score_block)
        return dict(zip(self.result_keys, scores.T, strict=True))

    def _get_population(self, samples: Samples) -> Tensor:
        return samples.get_or_compute(_count_relevant_samples) > 0


def retrieval_accuracy(
    x_low: Array,
    labels: Array,
    *,
    is_reference: Array | None = None,
    index: Array | None = None,
    **options: Unpack[PerSampleOptions],
) -> Any:
    """Are a query's nearest samples those of its class? `RetrievalAccuracy` has the formulas.

    Args:
        x_low: `[n, d]`, the embedding.
        labels: `[n]`, each sample's class, of any hashable type.
        is_reference: `[n]` flags of the gallery. The other samples are the queries. Default: all are both.
        index: `[n]`, the samples' ids.
        options: those of `PerSampleMetric`, such as `metric_low`, `average` and `n_queries`.

    Returns:
        A dict of `precision_at_1`, `r_precision` and `map_at_r`, from 0 to 1; each `[n]` with `average="none"`.
    """
    return compute_stateless(
        RetrievalAccuracy, options, x_low=x_low, labels=labels, is_reference=is_reference, index=index
    )


def _count_relevant_samples(samples: Samples) -> Tensor:
    """Return `[n]` values of R. A reference is not a query, and has R = 0."""
    classes = samples.classes
    if samples.is_reference is None:
        return classes.bincount()[classes] - 1
    reference_counts = classes[samples.is_reference].bincount(minlength=samples.n_classes)
    return reference_counts[classes].masked_fill_(samples.is_reference, 0)
