"""Metrics of how well an embedding preserves the distances of all pairs."""

import math
from collections.abc import Callable
from typing import Any, Unpack

import torch
from torch import Tensor

from torch_corrmetrics._engine.all_pairs import AllPairs, PairStatistics, compute_distance_matrix
from torch_corrmetrics._engine.context import ExecutionContext
from torch_corrmetrics._engine.memory import check_fits
from torch_corrmetrics._engine.space import METRICS
from torch_corrmetrics._engine.sparse.space import create_space
from torch_corrmetrics._metric.functional import compute_stateless
from torch_corrmetrics._metric.inputs import Array, as_tensor, check_choice, get_work_device
from torch_corrmetrics._metric.options import Backend
from torch_corrmetrics._metric.results import UndefinedScoreError
from torch_corrmetrics._metric.torch_modes import disable_torch_modes
from torch_corrmetrics.embedding._core.base import EmbeddingMetric
from torch_corrmetrics.embedding._core.checks import validate_points
from torch_corrmetrics.embedding._core.options import Correlation, EmbeddingClassOptions, EmbeddingOptions
from torch_corrmetrics.embedding._core.samples import Samples


def _get_ranked_pair_sets(samples: Samples) -> set[tuple[Any, ...]]:
    """Return the pair sets whose distances some metric will rank. `plan` adds to the memoized set."""
    return set()


def _create_pair_statistics(samples: Samples, build_pairs: Callable[..., AllPairs], *options: Any) -> PairStatistics:
    needs_ranks = (build_pairs, *options) in samples.get_or_compute(_get_ranked_pair_sets)
    return PairStatistics(build_pairs(samples, *options), samples.context, needs_ranks)


def _build_all_pairs(samples: Samples) -> AllPairs:
    return AllPairs(samples._high_space, samples._low_space)


class Stress(EmbeddingMetric):
    """The squared error of the embedding's distances. Lower is better.

    `Σ_{i<j} (d − δ)² / Σ_{i<j} d²`, where d is a pair's distance in the data, and δ that in the embedding.

    Args:
        normalized: `False` leaves out the division.
        optimal_scale: first multiply δ by the factor that minimizes the stress, which makes the score
            independent of the embedding's scale.
        kwargs: the options of `EmbeddingMetric`.

    Example:
        >>> Stress(normalized=False)([0, 1, 3], [0, 2, 6])
        tensor(14., dtype=torch.float64)
    """

    higher_is_better = False
    plot_lower_bound = 0.0

    def __init__(
        self, normalized: bool = True, optimal_scale: bool = False, **kwargs: Unpack[EmbeddingClassOptions]
    ) -> None:
        super().__init__(**kwargs)
        check_choice("normalized", normalized, (True, False))
        check_choice("optimal_scale", optimal_scale, (True, False))
        self.normalized = normalized
        self.optimal_scale = optimal_scale

    def score(self, samples: Samples) -> float:
        samples.require(2, "stress")
        statistics = samples.get_or_compute(_create_pair_statistics, _build_all_pairs)
        value = statistics.moments.compute_stress(self.normalized, self.optimal_scale)
        if math.isnan(value):
            raise UndefinedScoreError("`x_high` is constant, so there are no distances to normalize the stress by")
        return value


def stress(
    x_high: Array,
    x_low: Array,
    normalized: bool = True,
    optimal_scale: bool = False,
    *,
    index: Array | None = None,
    **options: Unpack[EmbeddingOptions],
) -> Tensor:
    """The squared error of the embedding's distances. `Stress` has the formula.

    Args:
        x_high: `[n, ...]`, the data, dense or sparse.
        x_low: `[n, d]`, the embedding.
        normalized: divide by the sum of the data's squared distances.
        optimal_scale: first scale the embedding by the factor that minimizes the stress.
        index: `[n]`, the samples' ids.
        options: those of `EmbeddingMetric`, such as `metric` and `max_samples`.

    Returns:
        A number from 0, which is best.
    """
    return compute_stateless(
        Stress,
        {"normalized": normalized, "optimal_scale": optimal_scale, **options},
        x_high=x_high,
        x_low=x_low,
        index=index,
    )


class DistanceCorrelation(EmbeddingMetric):
    """The correlation of the distances in the two spaces, over the pairs of `_get_pair_set`."""

    higher_is_better = True
    plot_lower_bound = -1.0
    plot_upper_bound = 1.0

    def __init__(self, method: Correlation = "spearman", **kwargs: Unpack[EmbeddingClassOptions]) -> None:
        super().__init__(**kwargs)
        check_choice("method", method, Correlation)
        self.method = method

    def _get_pair_set(self) -> tuple[Any, ...]:
        """Return a function that builds the pairs from the samples, then its options. Equal sets share one pass."""
        return (_build_all_pairs,)

    def plan(self, samples: Samples) -> None:
        if self.method == "spearman":
            samples.get_or_compute(_get_ranked_pair_sets).add(self._get_pair_set())

    def score(self, samples: Samples) -> float:
        samples.require(3, "a correlation of distances")
        statistics = samples.get_or_compute(_create_pair_statistics, *self._get_pair_set())
        value = statistics.spearman if self.method == "spearman" else statistics.moments.pearson
        if math.isnan(value):
            raise UndefinedScoreError("the distances in `x_high` or in `x_low` are constant, so they do not correlate")
        return value


class ShepardCorrelation(DistanceCorrelation):
    """The correlation of the distances in the data with those in the embedding. 1 is best.

    It is taken over all pairs `i < j`. Between two representations, this is representational similarity analysis (RSA).

    Args:
        method: `"spearman"`, where tied distances share their mean rank, or `"pearson"`.
        kwargs: the options of `EmbeddingMetric`.

    Example:
        >>> ShepardCorrelation()([0, 1, 3, 7], [0, 5, 6, 20])
        tensor(0.9429, dtype=torch.float64)
    """


def shepard_correlation(
    x_high: Array,
    x_low: Array,
    method: Correlation = "spearman",
    *,
    index: Array | None = None,
    **options: Unpack[EmbeddingOptions],
) -> Tensor:
    """The correlation of the distances of all pairs in the data with those in the embedding, also known as RSA.

    Args:
        x_high: `[n, ...]`, the data, dense or sparse.
        x_low: `[n, d]`, the embedding.
        method: `"spearman"` or `"pearson"`.
        index: `[n]`, the samples' ids.
        options: those of `EmbeddingMetric`, such as `metric` and `max_samples`.

    Returns:
        A correlation from −1 to 1, which is best.
    """
    return compute_stateless(ShepardCorrelation, {"method": method, **options}, x_high=x_high, x_low=x_low, index=index)


@disable_torch_modes
def distance_matrix(
    x: Array, metric: str | Callable[..., float] = "euclidean", *, backend: Backend = "auto", progress: bool = True
) -> Tensor:
    """The distances between all the rows of `x`.

    Args:
        x: `[n, ...]` points, dense or sparse.
        metric: `"euclidean"`, `"cosine"`, `"correlation"` and `"manhattan"` run on the device of `x`. Any other metric
            that `scipy.spatial.distance.pdist` takes runs there, on the CPU.
        backend: `"auto"`, `"torch"`, `"cpu"`, `"keops"` or `"triton"`.
        progress: whether long work shows a progress bar on a terminal.

    Returns:
        `[n, n]` in float64: symmetric, and 0 on the diagonal.

    Example:
        >>> distance_matrix([[0, 0], [3, 4]])
        tensor([[0., 5.],
                [5., 0.]], dtype=torch.float64)
    """
    check_choice("backend", backend, Backend)
    if metric == "precomputed" or not (isinstance(metric, str) or callable(metric)):
        raise ValueError(f"`metric` must be a function, or the name of a distance between rows, but got {metric!r}.")
    tensor = as_tensor("x", x)
    name = "manhattan" if metric == "cityblock" else str(metric)
    points = validate_points("x", tensor.to(get_work_device(tensor.device)), name, keep_sparse=name in METRICS)
    if not len(points):
        matrix = torch.empty(0, 0, dtype=torch.float64)
    elif name in METRICS:
        context = ExecutionContext(backend, progress=progress)
        matrix = compute_distance_matrix(create_space(points, name, context), context)
    else:
        matrix = _compute_with_scipy(points.cpu(), metric)
    # Not `convert_result`, which would copy the matrix.
    return matrix.to(torch.float32 if tensor.device.type == "mps" else torch.float64).to(tensor.device)


def _compute_with_scipy(points: Tensor, metric: Any) -> Tensor:
    from scipy.spatial.distance import pdist, squareform

    check_fits(12 * len(points) ** 2, points.device, f"The distances between {len(points):,} rows")
    try:
        condensed = pdist((points if points.dtype == torch.bool else points.double()).numpy(), metric)
    except ValueError as error:
        raise ValueError(f"SciPy cannot compute `metric`={metric!r} for `x`: {error}") from error
    return torch.from_numpy(squareform(condensed))
