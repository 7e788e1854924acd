"""Metrics of how well the classes are separated in an embedding. They use only `x_low` and `labels`."""

from typing import Unpack

import torch
from torch import Tensor

from torch_corrmetrics._engine.context import split_range
from torch_corrmetrics._engine.memory import get_scratch_bytes
from torch_corrmetrics._engine.row_sums import (
    compute_centroids,
    compute_reduced_distance_rows,
    compute_squared_deviations,
)
from torch_corrmetrics._engine.space import Space
from torch_corrmetrics._metric.functional import compute_stateless
from torch_corrmetrics._metric.inputs import Array, validate_integer
from torch_corrmetrics._metric.results import UndefinedScoreError
from torch_corrmetrics.embedding._core.labels import sum_by_class
from torch_corrmetrics.embedding._core.options import PerSampleClassOptions, PerSampleOptions
from torch_corrmetrics.embedding._core.per_sample import PerSampleMetric
from torch_corrmetrics.embedding._core.requirements import require_separable_classes
from torch_corrmetrics.embedding._core.samples import Samples

# A centroid is a rounded sum, so the distances to two centroids tie if they agree within these tolerances. The second
# is relative to the class's radius, and applies to a sample that lies on both centroids.
_DISTANCE_TOLERANCE = 1e-10
_RADIUS_TOLERANCE = 1e-12


def _require_nonconstant(space: Space) -> None:
    if space.is_constant:
        raise UndefinedScoreError("`x_low` is constant, so no class is nearer to a sample than another")


class Silhouette(PerSampleMetric):
    """Is each sample nearer to its own class than to the next? From −1 to 1, which is best. Equals scikit-learn's.

    The mean of `(b − a) / max(a, b)`, where a is a sample's mean distance to the others of its class, and b the least
    such mean over the other classes. A class of one scores 0. The distance is `metric_low`. See Rousseeuw (1987).

    Example:
        >>> Silhouette()(x_low=[0, 1, 4, 5], labels=["a", "a", "b", "b"])
        tensor(0.7460, dtype=torch.float64)
    """

    higher_is_better = True
    plot_lower_bound = -1.0
    plot_upper_bound = 1.0
    required_inputs = ("x_low", "labels")

    def update(self, x_low: Array, labels: Array, *, index: Array | None = None) -> None:  # type: ignore[override]
        """Add samples: their `[n, d]` embedding, their `[n]` labels, and optionally their ids."""
        self._store_batch(x_low=x_low, labels=labels, index=index)

    def score_queries(self, samples: Samples) -> Tensor:
        require_separable_classes(samples)
        _require_nonconstant(samples._low_space)
        classes = samples.classes
        class_sizes = classes.bincount()

        def compute_silhouettes(distance_sums: Tensor, queries: Tensor) -> Tensor:
            own_class = classes[queries, None]
            within = distance_sums.gather(1, own_class) / (class_sizes[own_class] - 1)
            between = distance_sums.div_(class_sizes).scatter_(1, own_class, torch.inf).amin(1, keepdim=True)
            # 0/0 occurs in a class of one, or if a sample coincides with all of its own class and all of another.
            return ((between - within) / torch.maximum(between, within)).nan_to_num_(0)[:, 0]

        return samples.row_sums("x_low", groups=classes, reduce=compute_silhouettes)


def silhouette(
    x_low: Array, labels: Array, *, index: Array | None = None, **options: Unpack[PerSampleOptions]
) -> Tensor:
    """Is each sample nearer to its own class than to the next? `Silhouette` has the formula.

    Args:
        x_low: `[n, d]`, the embedding.
        labels: `[n]`, each sample's class, of any hashable type.
        index: `[n]`, the samples' ids.
        options: those of `PerSampleMetric`.

    Returns:
        A number from −1 to 1, or `[n]` of them with `average="none"`.
    """
    return compute_stateless(Silhouette, options, x_low=x_low, labels=labels, index=index)


class KNNAccuracy(PerSampleMetric):
    """The share of samples whose `k` nearest others in the embedding vote for their label.

    A tied vote goes to the class with the nearest member. The distance is `metric_low`. With the input
    `is_reference`, the flagged samples vote and the others are scored, as in a kNN probe or label transfer.

    Args:
        k: the number of voters: at most n − 2, or fewer than the references.
        kwargs: the options of `PerSampleMetric`.

    Example:
        >>> KNNAccuracy(k=1)(x_low=[0, 5, 6, 20], labels=["a", "b", "b", "b"])
        tensor(0.7500, dtype=torch.float64)
    """

    higher_is_better = True
    plot_upper_bound = 1.0
    required_inputs = ("x_low", "labels")
    optional_inputs = ("is_reference",)

    def __init__(self, k: int = 10, **kwargs: Unpack[PerSampleClassOptions]) -> None:
        super().__init__(**kwargs)
        self.k = validate_integer("k", k)

    def update(  # type: ignore[override]
        self, x_low: Array, labels: Array, *, index: Array | None = None, is_reference: Array | None = None
    ) -> None:
        """Add samples: their `[n, d]` embedding, their `[n]` labels, and optionally their ids and `[n]` flags."""
        self._store_batch(x_low=x_low, labels=labels, index=index, is_reference=is_reference)

    def plan(self, samples: Samples) -> None:
        samples.expect(neighbors_low=self.k)

    def score_queries(self, samples: Samples) -> Tensor:
        samples._require_neighbors(self.k)
        require_separable_classes(samples)
        votes = samples.classes.take(samples.neighbors_low(self.k))
        vote_counts = sum_by_class(votes, torch.ones_like(votes), samples.n_classes)
        predictions = votes.gather(1, vote_counts.max(1, keepdim=True).indices)[:, 0]  # the first maximum is nearest
        return (predictions == samples.classes[samples.queries]).double()


def knn_accuracy(
    x_low: Array,
    labels: Array,
    k: int = 10,
    *,
    index: Array | None = None,
    is_reference: Array | None = None,
    **options: Unpack[PerSampleOptions],
) -> Tensor:
    """Do a sample's nearest others vote for its label? `KNNAccuracy` has the formula.

    Args:
        x_low: `[n, d]`, the embedding.
        labels: `[n]`, each sample's class, of any hashable type.
        k: the number of voters.
        index: `[n]`, the samples' ids.
        is_reference: `[n]` flags. Only the flagged samples vote, and only the others are scored.
        options: those of `PerSampleMetric`.

    Returns:
        A number from 0 to 1, or `[n]` of them with `average="none"`.
    """
    return compute_stateless(
        KNNAccuracy, {"k": k, **options}, x_low=x_low, labels=labels, index=index, is_reference=is_reference
    )


class DistanceConsistency(PerSampleMetric):
    """The share of samples whose nearest class centroid in the embedding is their own. Equals zadu's `dsc`.

    A sample that is equally near to t centroids, its own among them, counts 1/t. The distance is `metric_low`, which
    cannot be `"precomputed"`. Under `"cosine"` and `"correlation"` a centroid is the mean of rows at unit length.

    Example:
        >>> DistanceConsistency()(x_low=[0, 5, 6, 20], labels=["a", "b", "b", "b"])
        tensor(0.7500, dtype=torch.float64)
    """

    higher_is_better = True
    plot_lower_bound = 0.0
    plot_upper_bound = 1.0
    required_inputs = ("x_low", "labels")
    _needs_coordinates = True

    def update(self, x_low: Array, labels: Array, *, index: Array | None = None) -> None:  # type: ignore[override]
        """Add samples: their `[n, d]` embedding, their `[n]` labels, and optionally their ids."""
        self._store_batch(x_low=x_low, labels=labels, index=index)

    def score_queries(self, samples: Samples) -> Tensor:
        require_separable_classes(samples)
        space = samples._create_unordered_space("x_low")
        _require_nonconstant(space)
        (hits,) = samples.context.communicator.map_rows(
            len(samples.queries), lambda shard: [_compute_centroid_hits(space, samples.classes, samples.queries[shard])]
        )
        return hits


def distance_consistency(
    x_low: Array, labels: Array, *, index: Array | None = None, **options: Unpack[PerSampleOptions]
) -> Tensor:
    """Is a sample's nearest class centroid its own? `DistanceConsistency` has the formula.

    Args:
        x_low: `[n, d]`, the embedding.
        labels: `[n]`, each sample's class, of any hashable type.
        index: `[n]`, the samples' ids.
        options: those of `PerSampleMetric`.

    Returns:
        A number from 0 to 1, or `[n]` of them with `average="none"`.
    """
    return compute_stateless(DistanceConsistency, options, x_low=x_low, labels=labels, index=index)


def _compute_centroid_hits(space: Space, classes: Tensor, queries: Tensor) -> Tensor:
    """Return 1/t for each query whose own class is among its t equally nearest centroids, and 0 for the others."""
    # Coordinates relative to the centre lose no precision at a large offset.
    origin = torch.zeros_like(space.center) if space.metric == "cosine" else space.center
    class_sizes = classes.bincount()
    class_count = len(class_sizes)
    centroids = compute_centroids(space, classes, class_sizes, origin)
    radii = (compute_squared_deviations(space, classes, centroids + origin) / class_sizes).sqrt()
    if space.metric == "cosine":  # if a class's directions cancel, rounding would give its centroid a random direction
        centroids *= centroids.norm(dim=1, keepdim=True) > _DISTANCE_TOLERANCE
    centroid_rows = torch.arange(class_count, device=space.device)
    hits = origin.new_empty(len(queries))
    block_size = get_scratch_bytes(space.device) // (64 * (class_count + space.width))
    for block in split_range(slice(0, len(queries)), block_size):
        query_points = space.points.index_select(0, queries[block]) - origin
        joint_space = Space(torch.cat([centroids, query_points]), space.metric)
        distances = compute_reduced_distance_rows(joint_space, centroid_rows, class_count)  # [classes, queries]
        if joint_space.power == 2:
            distances.sqrt_()
        tolerances = _RADIUS_TOLERANCE * radii[:, None] / joint_space.unit
        is_nearest = distances - tolerances <= (distances + tolerances).amin(0) * (1 + _DISTANCE_TOLERANCE)
        is_own_nearest = is_nearest.gather(0, classes[queries[block]][None])[0]
        hits[block] = is_own_nearest.double() / is_nearest.sum(0, dtype=torch.int32)
    return hits
