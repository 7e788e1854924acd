"""The base class of the metrics that average one value per sample."""

import math
from abc import abstractmethod
from typing import Any, Unpack

import torch
from torch import Tensor

from torch_corrmetrics._engine.sorting import sort_rows
from torch_corrmetrics._engine.space import divide_exactly
from torch_corrmetrics._metric.base import GatheredState
from torch_corrmetrics._metric.inputs import check_choice, validate_integer
from torch_corrmetrics._metric.results import UndefinedScoreError
from torch_corrmetrics.embedding._core.base import EmbeddingMetric
from torch_corrmetrics.embedding._core.options import Average, EmbeddingClassOptions
from torch_corrmetrics.embedding._core.samples import Samples


class PerSampleMetric(EmbeddingMetric):
    """A mean over the samples. Subclass it and implement `score_queries` to add your own.

    Keyword Args:
        average (str): `"mean"`; `"none"` for one value per sample, which is NaN for a sample that is not a query; or,
            if the metric takes `labels`, `"macro"` for the mean of the class means.
        n_queries (int): estimate the mean from this many random samples, each measured against all n. The estimate is
            unbiased, and `standard_error()` gives its error.
        seed (int): selects those samples.

    Example:
        >>> class NearestRank(PerSampleMetric):
        ...     def score_queries(self, samples):
        ...         return samples.ranks_in_high(1)[:, 0]
        >>> NearestRank(average="none")([0, 1, 3, 7], [0, 5, 6, 20])
        tensor([1., 2., 1., 1.], dtype=torch.float64)
    """

    _takes_queries = True

    def __init__(
        self,
        *,
        average: Average | None = "mean",
        n_queries: int | None = None,
        seed: int = 0,
        **kwargs: Unpack[EmbeddingClassOptions],
    ) -> None:
        super().__init__(**kwargs)
        self.average: str = "none" if average is None else average  # torchmetrics accepts both
        check_choice("average", self.average, self._get_average_choices())
        self.n_queries = None if n_queries is None else validate_integer("n_queries", n_queries)
        self.seed = validate_integer("seed", seed, minimum=0)

    @abstractmethod
    def score_queries(self, samples: Samples) -> Tensor | dict[str, Tensor]:
        """Return `[m]` values, one for each of `samples.queries`; or a dict of those, keyed by the `result_keys`."""

    def score(self, samples: Samples) -> Any:
        """Reduce the values of `score_queries` as `average` specifies."""
        result = samples.get_or_compute(self.score_queries)
        if isinstance(result, dict):
            return {key: self._reduce_values(values, samples) for key, values in result.items()}
        return self._reduce_values(result, samples)

    @classmethod
    def _get_average_choices(cls) -> tuple[str, ...]:
        return ("mean", "none", "macro") if "labels" in cls.required_inputs else ("mean", "none")

    def _get_population(self, samples: Samples) -> Tensor | None:
        """Return an `[n]` mask of the samples that the exact score averages over, or None for all samples."""
        return None if samples.is_reference is None else ~samples.is_reference

    def _select_values(self, values: Tensor, samples: Samples) -> tuple[Tensor, Tensor]:
        """Validate one result of `score_queries`. Return the queries in the population, and their float64 values."""
        queries = samples.queries
        if values.shape != queries.shape:
            raise ValueError(
                f"{type(self).__name__}.score_queries must return a value for each of the {len(queries)} "
                f"`samples.queries`, but returned the shape {list(values.shape)}."
            )
        values = values.detach().double()
        population = self._get_population(samples)
        if population is None:
            return queries, values
        is_included = population[queries]
        if not is_included.any():
            raise UndefinedScoreError(f"none of the {len(queries):,} queries has a score; raise `n_queries`")
        return queries[is_included], values[is_included]

    def _reduce_values(self, values: Tensor, samples: Samples) -> Tensor:
        queries, values = self._select_values(values, samples)
        if self.average == "none":
            return values.new_full((samples.n,), math.nan).index_copy_(0, queries, values)
        if self.average == "macro":
            class_values = self._split_by_class(queries, values, samples)
            return _compute_mean(torch.stack([_compute_mean(values) for values, _ in class_values]))
        return self._compute_average(values)

    def _compute_average(self, values: Tensor) -> Tensor:
        return _compute_mean(values)

    def _split_by_class(self, queries: Tensor, values: Tensor, samples: Samples) -> list[tuple[Tensor, int]]:
        """Return, for each class in the population, the values of its queries and its size in the population."""
        population = self._get_population(samples)
        population_classes = samples.classes if population is None else samples.classes[population]
        class_sizes = population_classes.bincount(minlength=samples.n_classes)
        query_classes = samples.classes[queries]
        query_counts = query_classes.bincount(minlength=samples.n_classes)
        if missed_class_count := int(((class_sizes > 0) & (query_counts == 0)).sum()):
            raise UndefinedScoreError(
                f"`average='macro'` needs a query in each class, but {missed_class_count} have none; raise `n_queries`"
            )
        class_values = values[query_classes.argsort()].cpu().split(query_counts.tolist())
        return [(values, size) for values, size in zip(class_values, class_sizes.tolist(), strict=True) if size]

    def _compute_standard_error(self, samples: Samples) -> Any:
        if self.average != "none" and len(samples.queries) == samples.n:
            return super()._compute_standard_error(samples)
        result = samples.get_or_compute(self.score_queries)
        if isinstance(result, dict):
            return {key: self._estimate_error(values, samples) for key, values in result.items()}
        return self._estimate_error(result, samples)

    def _estimate_error(self, values: Tensor, samples: Samples) -> Tensor | float:
        if self.average == "none":  # each value is exact
            return 0 * self._reduce_values(values, samples)
        queries, values = self._select_values(values, samples)
        if self.average == "macro":  # the class means are independent
            class_values = self._split_by_class(queries, values, samples)
            variance = sum(self._estimate_variance(values, size) for values, size in class_values)
            return variance**0.5 / len(class_values)
        population = self._get_population(samples)
        return self._estimate_variance(values, samples.n if population is None else int(population.sum())) ** 0.5

    def _estimate_variance(self, values: Tensor, population_size: int) -> Tensor | float:
        """Return the variance of `_compute_average(values)`, for values drawn without replacement."""
        correction = compute_population_correction(len(values), population_size)
        return sort_rows(values).var() * correction / len(values) if correction else 0.0

    def _make_undefined_result(self, nan: Tensor, rows: GatheredState) -> Any:
        if self.average == "none":
            nan = nan.expand(self._count_scored_rows(rows))
        return super()._make_undefined_result(nan, rows)


def compute_population_correction(query_count: int, population_size: int) -> float:
    """Return the finite-population correction of the variance of a mean."""
    if query_count < min(2, population_size):
        raise UndefinedScoreError("a standard error needs at least 2 queries in each mean; raise `n_queries`")
    return 1 - query_count / population_size


def _compute_mean(values: Tensor) -> Tensor:
    """Sort before summing, so that the result is bitwise independent of the order of the samples."""
    return divide_exactly(sort_rows(values).sum(), len(values))
