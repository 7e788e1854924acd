"""A weighted mean of local and global scores of an embedding."""

import math
from collections.abc import Mapping
from typing import Any, Unpack

from torch_corrmetrics._metric.functional import compute_stateless
from torch_corrmetrics._metric.inputs import Array, validate_integer, validate_weights
from torch_corrmetrics._metric.results import call_or_nan
from torch_corrmetrics.embedding._core.base import EmbeddingMetric
from torch_corrmetrics.embedding._core.options import Disconnected, EmbeddingClassOptions, EmbeddingOptions
from torch_corrmetrics.embedding._core.samples import Samples
from torch_corrmetrics.embedding.geodesic import GeodesicDistanceCorrelation
from torch_corrmetrics.embedding.neighborhoods import Continuity, KNNPreservation, Trustworthiness

_LOCAL_METRICS = {"knn_preservation": KNNPreservation, "trustworthiness": Trustworthiness, "continuity": Continuity}
_GLOBAL_KEY = "geodesic_correlation"


class ManifoldPreservationScore(EmbeddingMetric):
    """Three local scores and a global one, with their weighted mean, as a dict. 1 is best.

    `overall_score = Σ weight·score` over `knn_preservation`, `trustworthiness`, `continuity` and
    `geodesic_correlation`. An undefined correlation is reported as NaN, and counts as 0. The geodesics need every
    sample's neighbours, so `n_queries` would save no time and is not taken.

    Args:
        k: the number of neighbours, at most n − 2.
        weights: for those four keys; equal by default. They are scaled to sum to 1, and a missing key weighs 0.
        disconnected: as for `GeodesicDistanceCorrelation`.
        kwargs: the options of `EmbeddingMetric`.

    Example:
        >>> ManifoldPreservationScore(k=1, key="overall_score")([0, 1, 3, 7], [0, 5, 6, 20])
        tensor(0.8607, dtype=torch.float64)
    """

    higher_is_better = True
    plot_upper_bound = 1.0
    result_keys = (*_LOCAL_METRICS, _GLOBAL_KEY, "overall_score")

    def __init__(
        self,
        k: int = 10,
        weights: Mapping[str, float] | None = None,
        *,
        disconnected: Disconnected = "join",
        **kwargs: Unpack[EmbeddingClassOptions],
    ) -> None:
        super().__init__(**kwargs)
        self.k = validate_integer("k", k)
        self.disconnected = disconnected
        self.weights = validate_weights(weights, dict.fromkeys([*_LOCAL_METRICS, _GLOBAL_KEY], 1.0))
        options: Any = {name: getattr(self, name) for name in ("metric", "metric_low", "max_samples", "_is_function")}
        # A plain dict and not submodules, because the components only provide formulas and store no samples.
        self._components = {
            **{key: metric_class(self.k, **options) for key, metric_class in _LOCAL_METRICS.items()},
            _GLOBAL_KEY: GeodesicDistanceCorrelation(self.k, disconnected=disconnected, **options),
        }

    def plan(self, samples: Samples) -> None:
        for component in self._components.values():
            component.plan(samples)

    def score(self, samples: Samples) -> dict[str, float]:
        scores = {key: float(self._components[key].score(samples)) for key in _LOCAL_METRICS}
        scores[_GLOBAL_KEY] = float(call_or_nan(self._components[_GLOBAL_KEY].score, samples))
        overall_score = sum(self.weights[key] * score for key, score in scores.items() if not math.isnan(score))
        return {**scores, "overall_score": overall_score}


def manifold_preservation_score(
    x_high: Array,
    x_low: Array,
    k: int = 10,
    weights: Mapping[str, float] | None = None,
    *,
    disconnected: Disconnected = "join",
    index: Array | None = None,
    **options: Unpack[EmbeddingOptions],
) -> Any:
    """Three local scores and a global one, with their weighted mean. `ManifoldPreservationScore` has the formula.

    Args:
        x_high: `[n, ...]`, the data, dense or sparse.
        x_low: `[n, d]`, the embedding.
        k: the number of neighbours, at most n − 2.
        weights: for the four scores; equal by default.
        disconnected: as for `GeodesicDistanceCorrelation`.
        index: `[n]`, the samples' ids.
        options: those of `EmbeddingMetric`, such as `metric` and `max_samples`.

    Returns:
        A dict of `knn_preservation`, `trustworthiness`, `continuity`, `geodesic_correlation` and `overall_score`.
    """
    return compute_stateless(
        ManifoldPreservationScore,
        {"k": k, "weights": weights, "disconnected": disconnected, **options},
        x_high=x_high,
        x_low=x_low,
        index=index,
    )
