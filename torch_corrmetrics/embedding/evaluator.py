"""Several embedding metrics over one copy of the samples."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Unpack

import torch
from torch import Tensor

from torch_corrmetrics._metric.base import GatheredState
from torch_corrmetrics._metric.evaluator import Evaluator
from torch_corrmetrics._metric.functional import compute_stateless
from torch_corrmetrics._metric.inputs import Array, validate_integer
from torch_corrmetrics._metric.table import Table
from torch_corrmetrics.embedding._core import names
from torch_corrmetrics.embedding._core.base import EmbeddingMetric
from torch_corrmetrics.embedding._core.dataset import Dataset, Settings, hash_embedding_rows
from torch_corrmetrics.embedding._core.labels import LABEL_INPUTS
from torch_corrmetrics.embedding._core.members import create_members
from torch_corrmetrics.embedding._core.options import EvaluatorClassOptions, EvaluatorOptions
from torch_corrmetrics.embedding._core.samples import Samples
from torch_corrmetrics.embedding._core.store import SampleStore

type Metrics = Sequence[EmbeddingMetric | str] | Mapping[str, EmbeddingMetric | str]
type Members = Mapping[str, EmbeddingMetric]

DEFAULT_METRICS = ("knn_preservation", "trustworthiness", "continuity")


class EmbeddingEvaluator(Evaluator[EmbeddingMetric], SampleStore):
    """Several metrics that store the samples once, and share one neighbour search and one pass over the pairs.

    `compute()` returns a dict of the numbers, `standard_error()` a dict of their errors, and `curves()` a dict of the
    curves. A metric that needs `labels` or `batch_labels` is skipped without them. `x_high` may be omitted if no metric
    needs it.

    Args:
        metrics: metrics, or the names of their functions, in a list or a dict. A list is keyed by those names. A metric
            that returns a dict adds its own keys, as `<name>_<key>` if `metrics` is a dict. Default: kNN preservation,
            trustworthiness and continuity.
        kwargs: `metric`, `metric_low` and `backend` override those of the metrics, and `max_samples` caps theirs.
            `n_queries` and its `seed` override those of the metrics that take queries. Other options, such as `k`, go
            to the metrics that are given by name and take them. An option that no metric takes is an error.

    Example:
        >>> EmbeddingEvaluator(["trustworthiness", "stress"], k=1, optimal_scale=True)([0, 1, 3, 7], [0, 5, 6, 20])
        {'trustworthiness': tensor(0.8750, dtype=torch.float64), 'stress': tensor(0.0475, dtype=torch.float64)}
    """

    def __init__(self, metrics: Metrics | None = None, **kwargs: Unpack[EvaluatorClassOptions]) -> None:
        options: dict[str, Any] = dict(kwargs)
        member_options = {name: options.pop(name) for name in names.get_member_option_defaults() if name in options}
        members = create_members(DEFAULT_METRICS if metrics is None else metrics, member_options)
        super().__init__(members, EmbeddingMetric, **options)  # type: ignore[type-abstract]
        self._overrides: dict[str, Any] = {name: options[name] for name in ("metric", "metric_low") if name in options}
        self._overrides["backend"] = self.backend
        self._query_overrides: dict[str, Any] = {
            name: validate_integer(name, member_options[name], minimum)
            for name, minimum in (("n_queries", 1), ("seed", 0))
            if member_options.get(name) is not None
        }
        uses_x_high = any(member._accepts_input("x_high") for member in self.metrics.values())
        if not uses_x_high and self.metric != "euclidean" and "metric_low" not in options:
            raise ValueError(f"These metrics use only `x_low`: pass `metric_low={self.metric!r}`, not `metric`.")
        for member in self.metrics.values():
            settings = self._get_member_settings(member, ())
            member._check_distances(settings.metric, settings.metric_low)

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
        """Add samples: `[n, ...]` data, their `[n, d]` embedding, and optionally `[n]` ids, labels and flags."""
        self._store_batch(
            x_high=x_high, x_low=x_low, index=index, labels=labels, batch_labels=batch_labels, is_reference=is_reference
        )

    def _convert_batch(self, inputs: Mapping[str, Any]) -> Table:
        inputs = {
            name: value for name, value in inputs.items() if value is not None or name not in ("x_high", *LABEL_INPUTS)
        }
        active_members = self._get_active_members(inputs)
        skipped = [name for name in self.metrics if name not in active_members]
        if skipped and (self._is_function or not active_members):
            missing = sorted({label for name in skipped for label in _get_missing_labels(self.metrics[name], inputs)})
            raise ValueError(f"The metrics {skipped} cannot run: the input lacks `{'` and `'.join(missing)}`.")
        needing_x_high = [name for name, member in active_members.items() if member._accepts_input("x_high")]
        if needing_x_high and "x_high" not in inputs:
            raise TypeError(f"The metrics {needing_x_high} need `x_high`, but it is None.")
        if "is_reference" in inputs and not any(m._accepts_input("is_reference") for m in active_members.values()):
            raise ValueError(f"`is_reference` has no effect, because none of {list(active_members)} takes it.")
        return super()._convert_batch(inputs)

    def _select_update_inputs(self, **kwargs: Any) -> dict[str, Any]:
        if not any(member._accepts_input("is_reference") for member in self.metrics.values()):
            kwargs.pop("is_reference", None)  # meant for another member of a MetricCollection
        return super()._select_update_inputs(**kwargs)

    def _get_active_members(self, input_names: Collection[str]) -> Members:
        """Return the members that are not skipped for lack of labels."""
        return {name: member for name, member in self.metrics.items() if not _get_missing_labels(member, input_names)}

    def _get_member_settings(self, member: EmbeddingMetric, input_names: Collection[str]) -> Settings:
        size_limits = [size for size in (member.max_samples, self.max_samples) if size is not None]
        settings = member._get_settings(input_names)
        settings = settings._replace(**self._overrides, max_samples=min(size_limits, default=None))
        if member._takes_queries:
            settings = settings._replace(**self._query_overrides)
        if settings.n_queries is None:
            settings = settings._replace(seed=0)
        # With ids, `x_high` determines neither ties nor subsets, so metrics with and without it can share a search.
        return settings._replace(uses_x_high=True) if "index" in input_names else settings

    def _get_active_settings(self, input_names: Collection[str]) -> list[Settings]:
        members = self._get_active_members(input_names).values()
        return [self._get_member_settings(member, input_names) for member in members]

    def _has_score(self, key: str, columns: Collection[str]) -> bool:
        member_name, _ = self._sources[key]
        return not _get_missing_labels(self.metrics[member_name], columns)

    def _compute_score(self, rows: GatheredState, **choices: Any) -> dict[str, Any]:
        keys = self._sources if self._is_function else self.result_keys  # a function also returns the curves
        return self._compute_report(rows, keys if self.key is None else [self.key], **choices)

    def _compute_sampling_error(self, rows: GatheredState) -> dict[str, Any]:
        return self._compute_score(rows, should_compute_errors=True)

    def _compute_members(self, rows: GatheredState, members: Members, **choices: Any) -> dict[str, Any]:
        """Return each member's score, or with `should_compute_errors` its standard error.

        `samples_by_member` may supply the samples, for an embedding other than the column `x_low`.
        """
        if not len(rows):
            return {name: member._compute_or_nan(rows) for name, member in members.items()}
        should_compute_errors = choices.get("should_compute_errors", False)
        if "samples_by_member" in choices:
            return {
                name: _score_member(member, choices["samples_by_member"][name], should_compute_errors)
                for name, member in members.items()
            }
        results = {}
        for group, (samples,) in self._create_sample_groups(rows, members, ["x_low"]):
            for name, member in group.items():
                results[name] = _score_member(member, samples, should_compute_errors)
        return results

    def _create_sample_groups(
        self, rows: GatheredState, members: Members, embedding_names: Sequence[str]
    ) -> Iterator[tuple[Members, list[Samples]]]:
        """Yield each group of members that shares a search, with its planned `Samples` of each embedding."""
        label_names = {name: member._get_label_names(rows.columns) for name, member in members.items()}
        # Without ids, labels order the samples whose rows are equal. If there are such rows and both kinds of labels,
        # a member gets the score that it would get alone only from a search with its own kinds.
        should_split_by_labels = (
            {"labels", "batch_labels"} <= frozenset().union(*label_names.values())
            and "index" not in rows.columns
            and any(_has_equal_rows(rows.columns[name]) for name in embedding_names)
        )
        groups: dict[tuple[Settings, Any], dict[str, EmbeddingMetric]] = {}
        for name, member in members.items():
            settings = self._get_member_settings(member, rows.columns)
            groups.setdefault((settings, label_names[name] if should_split_by_labels else None), {})[name] = member
        for (settings, _), group in groups.items():
            dataset = Dataset(rows, settings, frozenset().union(*(label_names[name] for name in group)))
            embeddings = [Samples(dataset, dataset.columns[name]) for name in embedding_names]
            for samples in embeddings:
                for member in group.values():
                    member.plan(samples)
            yield group, embeddings

    def _is_same_score(self, *entries: tuple[EmbeddingMetric, str | None]) -> bool:
        first, second = (member._components.get(key or "", member) for member, key in entries)
        if type(first) is not type(second) or type(first) not in names.get_metric_classes().values():
            return False
        option_names = names.get_option_names(type(first)) | {"metric", "metric_low", "max_samples"}
        return all(getattr(first, name) == getattr(second, name) for name in option_names)


def _get_missing_labels(member: EmbeddingMetric, input_names: Collection[str]) -> list[str]:
    return [name for name in LABEL_INPUTS if name in member.required_inputs and name not in input_names]


def _has_equal_rows(points: Tensor) -> bool:
    hashes = hash_embedding_rows(points, torch.arange(len(points), device=points.device))
    return len(hashes.unique()) < len(hashes)


def _score_member(member: EmbeddingMetric, samples: Samples, should_compute_error: bool) -> Any:
    compute = member._compute_standard_error if should_compute_error else member.score
    # An undefined per-sample result takes its length from the rows, so pass those of the `max_samples` subset.
    return member._compute_or_nan(samples._dataset.rows, lambda rows: compute(samples))


def evaluate_embedding(
    x_high: Array | None,
    x_low: Array,
    metrics: Metrics | None = None,
    *,
    labels: Array | None = None,
    batch_labels: Array | None = None,
    is_reference: Array | None = None,
    index: Array | None = None,
    **options: Unpack[EvaluatorOptions],
) -> dict[str, Any]:
    """Several scores of one embedding, from one neighbour search.

    Args:
        x_high: `[n, ...]`, the data, dense or sparse; or None if no metric needs them.
        x_low: `[n, d]`, the embedding.
        metrics: metrics or their names, as for `EmbeddingEvaluator`.
        labels: `[n]`, each sample's class, of any hashable type. A metric that needs them raises without.
        batch_labels: `[n]`, each sample's batch, likewise.
        is_reference: `[n]` flags, for `KNNAccuracy` and `RetrievalAccuracy`.
        index: `[n]`, the samples' ids.
        options: such as `k`, `metric` and `n_queries`. `EmbeddingEvaluator` forwards them.

    Returns:
        A dict of every metric's result, curves included.
    """
    return compute_stateless(
        EmbeddingEvaluator,
        {"metrics": metrics, **options},
        x_high=x_high,
        x_low=x_low,
        labels=labels,
        batch_labels=batch_labels,
        is_reference=is_reference,
        index=index,
    )
