"""The base class of the metrics that score an embedding."""

from abc import abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Unpack

from torch_corrmetrics._metric.base import GatheredState
from torch_corrmetrics._metric.inputs import Array, check_choice
from torch_corrmetrics._metric.keywords import make_unknown_keyword_error
from torch_corrmetrics._metric.table import Table
from torch_corrmetrics.embedding._core.dataset import Dataset, Settings
from torch_corrmetrics.embedding._core.labels import LABEL_INPUTS
from torch_corrmetrics.embedding._core.options import EmbeddingClassOptions
from torch_corrmetrics.embedding._core.samples import Samples
from torch_corrmetrics.embedding._core.store import INPUTS, SampleStore


class EmbeddingMetric(SampleStore):
    """A score of all the samples seen. Subclass it and implement `score` to add your own.

    The class attribute `required_inputs` is `("x_high", "x_low")`. A subclass may drop `"x_high"`, and add `"labels"`
    or `"batch_labels"`. One without `"x_high"` may list `"is_reference"` in `optional_inputs`.

    Keyword Args:
        metric (str): the distance in `x_high`: `"euclidean"`, `"cosine"`, `"correlation"` or `"manhattan"`. Functions
            also take `"precomputed"`.
        metric_low (str): the same for `x_low`.
        max_samples (int): score a pseudo-random subset of this size, in bounded memory.

    Example:
        >>> class MeanRank(EmbeddingMetric):
        ...     def score(self, samples):
        ...         return samples.ranks_in_high(1).double().mean()
        >>> MeanRank()([0, 1, 3, 7], [0, 5, 6, 20])
        tensor(1.2500, dtype=torch.float64)
    """

    required_inputs: ClassVar[tuple[str, ...]] = ("x_high", "x_low")
    optional_inputs: ClassVar[tuple[str, ...]] = ()
    _takes_queries: ClassVar[bool] = False  # whether the attributes `n_queries` and `seed` select its queries
    _needs_coordinates: ClassVar[bool] = False  # whether precomputed distances are an error

    def __init__(self, **kwargs: Unpack[EmbeddingClassOptions]) -> None:
        super().__init__(**kwargs)
        for name in self.required_inputs:
            check_choice("required_inputs", name, INPUTS)
        for name in self.optional_inputs:
            check_choice("optional_inputs", name, LABEL_INPUTS)
        self._components: Mapping[str, EmbeddingMetric] = {}  # the result keys that are other metrics' scores
        class_name = type(self).__name__
        if self._accepts_input("x_high") and self._accepts_input("is_reference"):
            raise ValueError(f"{class_name} takes `is_reference`, which applies to `x_low` only, so not `x_high`.")
        if not self._accepts_input("x_high") and self.metric != "euclidean" and "metric_low" not in kwargs:
            raise ValueError(f"{class_name} uses only `x_low`: pass `metric_low={self.metric!r}`, not `metric`.")
        self._check_distances(self.metric, self.metric_low)

    def update(
        self,
        x_high: Array | None = None,
        x_low: Array | None = None,
        index: Array | None = None,
        labels: Array | None = None,
        *,
        batch_labels: Array | None = None,
        is_reference: Array | None = None,
    ) -> None:
        """Add samples: `[n, ...]` data, their `[n, d]` embedding, and optionally their ids in the dataset.

        The other inputs are for a metric that lists them in `required_inputs` or `optional_inputs`.
        """
        self._store_batch(
            x_high=x_high, x_low=x_low, index=index, labels=labels, batch_labels=batch_labels, is_reference=is_reference
        )

    def plan(self, samples: Samples) -> None:
        """Optionally call `samples.expect`, so that an evaluator can serve all its metrics with one search."""

    @abstractmethod
    def score(self, samples: Samples) -> Any:
        """Return a number or a dict of numbers. Raise `UndefinedScoreError` if the samples have no score."""

    def _compute_score(self, rows: GatheredState) -> Any:
        return self.score(self._create_samples(rows))

    def _compute_sampling_error(self, rows: GatheredState) -> Any:
        return self._compute_standard_error(self._create_samples(rows))

    def _compute_standard_error(self, samples: Samples) -> Any:
        """Return the standard error of `score(samples)`, in the same form."""
        return dict.fromkeys(self.result_keys, 0.0) if self.result_keys else 0.0

    def _create_samples(self, rows: GatheredState) -> Samples:
        dataset = Dataset(rows, self._get_settings(rows.columns), self._get_label_names(rows.columns))
        samples = Samples(dataset, dataset.columns["x_low"])
        self.plan(samples)
        return samples

    def _get_settings(self, input_names: Collection[str]) -> Settings:
        return Settings(
            uses_x_high=self._accepts_input("x_high"),
            uses_references=self._accepts_input("is_reference") and "is_reference" in input_names,
            metric=self.metric,
            metric_low=self.metric_low,
            max_samples=self.max_samples,
            backend=self.backend,
            n_queries=self.n_queries if self._takes_queries else None,  # type: ignore[arg-type]
            seed=self.seed if self._takes_queries else 0,  # type: ignore[arg-type]
        )

    def _get_active_settings(self, input_names: Collection[str]) -> list[Settings]:
        return [self._get_settings(input_names)]

    def _get_label_names(self, input_names: Collection[str]) -> frozenset[str]:
        """Return the `LABEL_INPUTS` among `input_names` that this metric reads."""
        return frozenset(name for name in LABEL_INPUTS if name in input_names and self._accepts_input(name))

    def _count_scored_rows(self, rows: GatheredState) -> int:
        return min(len(rows), self.max_samples or len(rows))

    def _accepts_input(self, name: str) -> bool:
        return name == "x_low" or name in self.required_inputs or name in self.optional_inputs

    def _check_distances(self, metric: str, metric_low: str) -> None:
        """Raise if this metric cannot use these distances, which are its own or those that an evaluator sets."""
        for name, distance in (("x_high", metric), ("x_low", metric_low)):
            if self._needs_coordinates and self._accepts_input(name) and distance == "precomputed":
                raise ValueError(f"{type(self).__name__} needs coordinates, not a precomputed `{name}`.")

    def _convert_batch(self, inputs: Mapping[str, Any]) -> Table:
        accepted_names = [name for name in INPUTS if self._accepts_input(name)]
        for name in LABEL_INPUTS:
            if inputs.get(name) is not None and name not in accepted_names:
                raise make_unknown_keyword_error(name, f"{type(self).__name__}.update", (*accepted_names, "index"))
        # A missing required input stays None, which the conversion reports.
        names = [name for name in accepted_names if name not in self.optional_inputs or inputs.get(name) is not None]
        return super()._convert_batch({name: inputs.get(name) for name in names})

    def _select_update_inputs(self, **kwargs: Any) -> dict[str, Any]:
        if type(self).update is EmbeddingMetric.update:
            for name in LABEL_INPUTS:
                if not self._accepts_input(name):
                    kwargs.pop(name, None)  # meant for another member of a MetricCollection
        return super()._select_update_inputs(**kwargs)
