"""The k-nearest-neighbour batch effect test (kBET)."""

from typing import Unpack

import torch
from torch import Tensor

from torch_corrmetrics._metric.functional import compute_stateless
from torch_corrmetrics._metric.inputs import Array, validate_integer
from torch_corrmetrics.embedding._core.labels import sum_by_class
from torch_corrmetrics.embedding._core.options import (
    PerSampleClassOptions,
    PerSampleOptions,
)
from torch_corrmetrics.embedding._core.per_sample import PerSampleMetric
from torch_corrmetrics.embedding._core.requirements import (
    require_two_batches,
)
from torch_corrmetrics.embedding._core.samples import Samples

_SIGNIFICANCE_LEVEL = 0.05


class KBET(PerSampleMetric):
    """The share of neighbourhoods whose batches have the overall proportions. About 0.95 if the batches are mixed.

    The batch counts of a sample and its `k` nearest others pass if a χ² test against the overall shares of the G
    batches, with G − 1 degrees of freedom, gives p ≥ 0.05. The distance is `metric_low`. Equals scib-metrics' `kbet`;
    see Büttner et al. (2019).

    Args:
        k: the number of neighbours, at most n − 2.
        kwargs: the options of `PerSampleMetric`.

    Example:
        >>> KBET(k=3)([0, 1, 2, 3, 10, 11, 12, 13], list("abababab"))
        tensor(1., dtype=torch.float64)
    """

    higher_is_better = True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    required_inputs = ("x_low", "batch_labels")

    def __init__(self, k: int = 49, **kwargs: Unpack[PerSampleClassOptions]) -> None:
        super().__init__(**kwargs)
        self.k = validate_integer("k", k)

    def update(  # type: ignore[override]
        self, x_low: Array, batch_labels: Array, *, index: Array | None = None
    ) -> None:
        """Add samples: their `[n, d]` embedding, their `[n]` batch labels, and optionally their ids."""
        self._store_batch(x_low=x_low, batch_labels=batch_labels, index=index)

    def plan(self, samples: Samples) -> None:
        samples.expect(neighbors_low=self.k)

    def score_queries(self, samples: Samples) -> Tensor:
        samples._require_neighbors(self.k)
        require_two_batches(samples)
        neighborhood_size = self.k + 1
        batches = samples.batches.take(torch.cat([samples.queries[:, None], samples.neighbors_low(self.k)], 1))
        observed_counts = sum_by_class(batches, torch.ones_like(batches), samples.n_batches)
        expected_counts = samples.batches.bincount().double() * neighborhood_size / samples.n
        # Σ (O − E)²/E over the batches is Σ O²/E − size, and a batch's O members each add O/E to that.
        statistics = (observed_counts / expected_counts.take(batches)).sum(1).sub_(neighborhood_size).clamp_(min=0)
        p_values = torch.special.gammaincc(statistics.new_tensor((samples.n_batches - 1) / 2), statistics / 2)
        return p_values >= _SIGNIFICANCE_LEVEL


def kbet(
    x_low: Array, batch_labels: Array, k: int = 49, *, index: Array | None = None, **options: Unpack[PerSampleOptions]
) -> Tensor:
    """In what share of the neighbourhoods do the batches have their overall proportions? `KBET` has the formula.

    Args:
        x_low: `[n, d]`, the embedding.
        batch_labels: `[n]`, each sample's batch, of any hashable type.
        k: the number of neighbours, besides the sample itself.
        index: `[n]`, the samples' ids.
        options: those of `PerSampleMetric`.

    Returns:
        A number from 0 to 1; or with `average="none"`, `[n]` values that are 1 where the test passes.
    """
    return compute_stateless(KBET, {"k": k, **options}, x_low=x_low, batch_labels=batch_labels, index=index)
