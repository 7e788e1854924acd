"""The keyword options of the embedding metrics, typed for editors. The metric classes document them."""

from collections.abc import Mapping
from typing import Literal, TypedDict

from torch_corrmetrics._metric.options import ClassOptions, Options

type DistanceOrMatrix = Literal["euclidean", "cosine", "correlation", "manhattan", "precomputed"]
type Average = Literal["mean", "none", "macro"]
type MedianAverage = Literal["median", "none"]
type Correlation = Literal["spearman", "pearson"]
type Disconnected = Literal["join", "ignore"]
type Spectrum = Literal["singular_values", "covariance"]


class EmbeddingOptions(Options, total=False):
    """The options of `EmbeddingMetric`."""

    metric: DistanceOrMatrix
    metric_low: DistanceOrMatrix
    max_samples: int | None


class QueryOptions(EmbeddingOptions, total=False):
    """The options of a metric that can be estimated from a random subset of queries."""

    n_queries: int | None
    seed: int


class PerSampleOptions(QueryOptions, total=False):
    """The options of `PerSampleMetric`."""

    average: Average | None


class MemberOptions(TypedDict, total=False):
    """The options that an evaluator forwards to the metrics given by name. Only type checkers read this list."""

    k: int
    k_max: int | None
    flexibility: float
    normalized: bool
    optimal_scale: bool
    method: Correlation
    n_sources: int | None
    disconnected: Disconnected
    weights: Mapping[str, float] | None
    sigma: float
    debiased: bool
    spectrum: Spectrum
    t: float
    perplexity: float


class EvaluatorOptions(PerSampleOptions, MemberOptions, total=False):
    """The options of `EmbeddingEvaluator`."""


class EmbeddingClassOptions(EmbeddingOptions, ClassOptions, total=False):
    """`EmbeddingOptions`, for a constructor."""


class QueryClassOptions(QueryOptions, ClassOptions, total=False):
    """`QueryOptions`, for a constructor."""


class PerSampleClassOptions(PerSampleOptions, ClassOptions, total=False):
    """`PerSampleOptions`, for a constructor."""


class EvaluatorClassOptions(EvaluatorOptions, ClassOptions, total=False):
    """`EvaluatorOptions`, for a constructor."""
