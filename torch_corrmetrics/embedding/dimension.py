"""The intrinsic dimension of an embedding, from the distances to two nearest neighbours."""

from typing import Unpack

import torch
from torch import Tensor

from torch_corrmetrics._engine.neighbors import search_neighbors
from torch_corrmetrics._engine.sorting import sort_rows
from torch_corrmetrics._metric.functional import compute_stateless
from torch_corrmetrics._metric.inputs import Array
from torch_corrmetrics._metric.results import UndefinedScoreError
from torch_corrmetrics.embedding._core.base import EmbeddingMetric
from torch_corrmetrics.embedding._core.options import (
    EmbeddingOptions,
)
from torch_corrmetrics.embedding._core.samples import Samples

_FITTED_FRACTION = 0.9  # the largest ratios are outliers
_MIN_LOG_RATIO = 1e-5  # below this, the two distances differ only by the rounding of float32 coordinates


class IntrinsicDimension(EmbeddingMetric):
    """TwoNN: the dimension of the manifold that the samples lie on. Equals scikit-dimension's.

    For each sample, `μ = r₂/r₁` is the ratio of the distances to its two nearest others. The N ratios are sorted, and
    the score is the slope of `−ln(1 − i/N)` on `ln μᵢ` through the origin, for i = 1…`int(0.9·N)`. Duplicate rows count
    once. See Facco et al. (2017), "Estimating the intrinsic dimension of datasets by a minimal neighborhood
    information".

    The distance is `metric_low`. Under `"cosine"` and `"correlation"`, r is the Euclidean distance of the unit rows.

    Example:
        >>> IntrinsicDimension()([0, 1, 3, 7, 15])
        tensor(1.8330, dtype=torch.float64)
    """

    plot_lower_bound = 0.0
    required_inputs = ("x_low",)

    def update(self, x_low: Array, *, index: Array | None = None) -> None:  # type: ignore[override]
        """Add samples: their `[n, d]` embedding, and optionally their ids."""
        self._store_batch(x_low=x_low, index=index)

    def plan(self, samples: Samples) -> None:
        samples.expect(neighbors_low=2)

    def score(self, samples: Samples) -> Tensor:
        distances = samples.distances_low(2)
        has_duplicate = distances[:, 0] == 0
        if has_duplicate.any():
            distances = _drop_duplicates(samples, has_duplicate).distances_low(2)
        log_ratios = sort_rows((distances[:, 1] / distances[:, 0]).log())
        if samples.settings.metric_low in ("cosine", "correlation"):  # which are half the squared distance
            log_ratios /= 2
        ratio_count = int(log_ratios.isfinite().sum())
        log_ratios = log_ratios[: int(_FITTED_FRACTION * ratio_count)]
        if not (log_ratios > _MIN_LOG_RATIO).any():
            raise UndefinedScoreError("the two nearest neighbours of most samples are equally far, as on a lattice")
        ranks = torch.arange(1, len(log_ratios) + 1, dtype=torch.float64, device=samples.device)
        return -(log_ratios @ torch.log1p(-ranks / ratio_count)) / (log_ratios @ log_ratios)


def intrinsic_dimension(x_low: Array, *, index: Array | None = None, **options: Unpack[EmbeddingOptions]) -> Tensor:
    """The dimension of the manifold that the samples lie on, by TwoNN. `IntrinsicDimension` has the formula.

    Args:
        x_low: `[n, d]`, the embedding.
        index: `[n]`, the samples' ids.
        options: those of `EmbeddingMetric`, such as `metric_low`.

    Returns:
        A positive number.
    """
    return compute_stateless(IntrinsicDimension, options, x_low=x_low, index=index)


def _drop_duplicates(samples: Samples, has_duplicate: Tensor) -> Samples:
    """Keep the first of each set of samples at distance 0. The engine breaks a tie in favour of the lower index."""
    space = samples._create_unordered_space("x_low")
    duplicates = has_duplicate.nonzero()[:, 0]
    (nearest,) = samples.context.communicator.map_rows(
        len(duplicates), lambda shard: search_neighbors(space, duplicates[shard], 1, None, samples.context)[:1]
    )
    is_kept = ~has_duplicate
    is_kept[duplicates] = duplicates < nearest[:, 0]
    distinct_count = int(is_kept.sum())
    if distinct_count < 4:
        raise UndefinedScoreError(f"TwoNN needs at least 4 distinct rows, but `x_low` has {distinct_count}")
    return samples._select_samples(is_kept.nonzero()[:, 0])
