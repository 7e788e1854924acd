"""The batch removal adapted silhouette (BRAS)."""

from typing import Unpack

import torch
from torch import Tensor

from torch_corrmetrics._engine.row_sums import compute_centroids
from torch_corrmetrics._engine.space import Space
from torch_corrmetrics._metric.functional import compute_stateless
from torch_corrmetrics._metric.inputs import Array
from torch_corrmetrics._metric.results import UndefinedScoreError
from torch_corrmetrics.embedding._core.base import EmbeddingMetric
from torch_corrmetrics.embedding._core.options import (
    EmbeddingOptions,
)
from torch_corrmetrics.embedding._core.requirements import (
    require_two_batches,
)
from torch_corrmetrics.embedding._core.samples import Samples


class BRAS(EmbeddingMetric):
    """Are the batches mixed within each class? From 0 to 1, which is best. Equals scib-metrics' `bras`.

    Within a class, a is a sample's mean cosine distance to the others of its batch, b that to the samples of all other
    batches, and `s = (b − a) / max(a, b)`; a sample alone in its batch has s = 0. The score is the mean over the
    classes of their mean `1 − |s|`. A class with one batch, or with one sample per batch, is left out. The distance is
    the cosine whatever `metric_low` is. See Rautenstrauch and Ohler (2025).

    Example:
        >>> BRAS()([[1, 0], [2, 0], [0, 1], [0, 3]], labels=[0, 0, 0, 0], batch_labels=["a", "a", "b", "b"])
        tensor(0., dtype=torch.float64)
    """

    higher_is_better = True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    required_inputs = ("x_low", "labels", "batch_labels")
    _needs_coordinates = True

    def update(  # type: ignore[override]
        self, x_low: Array, labels: Array, batch_labels: Array, *, index: Array | None = None
    ) -> None:
        """Add samples: their `[n, d]` embedding, their `[n]` classes and batches, and optionally their ids."""
        self._store_batch(x_low=x_low, labels=labels, batch_labels=batch_labels, index=index)

    def score(self, samples: Samples) -> Tensor:
        require_two_batches(samples)
        space = samples._create_unordered_space("x_low", "cosine")
        if space.is_constant:
            raise UndefinedScoreError("all rows of `x_low` have the same direction, so their cosine distances are 0")
        classes = samples.classes
        class_sizes = classes.bincount()
        # A group is the samples of one batch within one class.
        group_codes, groups = (classes * samples.n_batches + samples.batches).unique(return_inverse=True)
        batch_counts = (group_codes // samples.n_batches).bincount()
        is_scored = (batch_counts > 1) & (batch_counts < class_sizes)
        if not is_scored.any():
            raise UndefinedScoreError("no class of `labels` has both 2 batches and 2 samples of one batch")

        group_sizes = groups.bincount()[groups]
        group_sums = _sum_squared_distances(space, groups)
        within = group_sums / (group_sizes - 1)
        between = (_sum_squared_distances(space, classes) - group_sums).clamp_(min=0) / (
            class_sizes[classes] - group_sizes
        )
        silhouettes = ((between - within) / torch.maximum(between, within)).nan_to_num_(0)  # a group of one gives 0/0
        class_totals = silhouettes.new_zeros(samples.n_classes).index_add_(0, classes, 1 - silhouettes.abs())
        return (class_totals / class_sizes)[is_scored].mean()


def bras(
    x_low: Array, labels: Array, batch_labels: Array, *, index: Array | None = None, **options: Unpack[EmbeddingOptions]
) -> Tensor:
    """Are the batches mixed within each class? `BRAS` has the formula.

    Args:
        x_low: `[n, d]`, the embedding.
        labels: `[n]`, each sample's class, of any hashable type.
        batch_labels: `[n]`, each sample's batch, of any hashable type.
        index: `[n]`, the samples' ids.
        options: those of `EmbeddingMetric`.

    Returns:
        A number from 0 to 1, which is best.
    """
    return compute_stateless(BRAS, options, x_low=x_low, labels=labels, batch_labels=batch_labels, index=index)


def _sum_squared_distances(space: Space, groups: Tensor) -> Tensor:
    """Return each unit row's sum of squared distances to its own group, which is twice that of the cosine distances.

    For a group of m rows y with the centroid c, `Σ‖x − y‖² = m·‖x − c‖² + Σ‖y − c‖²`, which takes O(n·d) time.
    """
    sizes = groups.bincount()
    centroids = compute_centroids(space, groups, sizes)
    deviations = centroids.index_select(0, groups).sub_(space.points).square_().sum(1)
    group_deviations = deviations.new_zeros(len(sizes)).index_add_(0, groups, deviations)
    return sizes[groups] * deviations + group_deviations[groups]
