"""The selection and construction of the metrics of `corrmetrics embedding`."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch_corrmetrics import EmbeddingMetric
from torch_corrmetrics.cli import format_flag
from torch_corrmetrics.cli.metric_specs import MetricSpec, create_default_specs, get_class_names
from torch_corrmetrics.cli.report import describe_direction
from torch_corrmetrics.embedding._core.names import get_metric_classes, get_option_names

DEFAULT_K = 10
DEFAULT_METRICS = ("knn_preservation", "trustworthiness", "continuity")
LABEL_INPUTS = ("labels", "batch_labels")
# The metrics that each input adds, unless `--metrics` names a metric that needs it.
ADDED_METRICS = {
    "labels": (
        "class_aware_continuity",
        "class_aware_trustworthiness",
        "neighborhood_hit",
        "distance_consistency",
        "knn_accuracy",
        "silhouette",
    ),
    "batch_labels": ("ilisi", "kbet", "bras"),
}
DISTANCE_FLAGS = {"metric": "--distance", "metric_low": "--distance-low"}
SCORE_NOTES = {
    "rnx_auc": "over all k",
    "stress": "normalised, without rescaling the embedding",
    "shepard_correlation": "Spearman",
    "geodesic_distance_correlation": "Spearman",
    "geodesic_correlation": "Spearman",
    "overall_score": "equal weights",
}


class MetricSelection:
    """The metrics to run, from `--metrics` and the available inputs.

    Args:
        specs: the entries of `--metrics`.
        label_inputs: the names of the label inputs that the user gave.
        options: the command's options that the user set, under their Python names.
        has_plot: whether `--plot`, which also uses `k` and `n_queries`, is set.

    Attributes:
        metrics: by the key of their entry.
        shared_options: the options that the evaluator applies to all metrics.
        is_all: whether `all` was requested. It omits the metrics that cannot run, instead of raising.
    """

    def __init__(
        self, specs: list[MetricSpec], label_inputs: Collection[str], options: Mapping[str, Any], has_plot: bool
    ) -> None:
        self.shared_options = {name: value for name, value in options.items() if name != "k"}
        self.is_all = any(spec.name == "all" for spec in specs)
        self.metrics: dict[str, EmbeddingMetric] = {}
        self._k = options.get("k")
        self._label_inputs = label_inputs
        self._specs: dict[str, MetricSpec] = {}
        self._omitted_names: dict[str, list[str]] = {}  # by reason

        named_specs = [spec for spec in specs if spec.name != "all"]
        self._named_keys = {spec.key for spec in named_specs}
        if self.is_all:
            all_specs = [*create_default_specs(get_class_names("embedding")), *named_specs]
        else:
            all_specs = [*(named_specs or create_default_specs(DEFAULT_METRICS)), *self._get_added_specs(named_specs)]
        for spec in all_specs:
            self._add_metric(spec)
        if not has_plot:
            self._check_options_are_used()

    def uses_k(self, k: int) -> bool:
        """Whether a metric uses `k` neighbours."""
        return any(getattr(metric, "k", None) == k for metric in self.metrics.values())

    def omit(self, key: str, reason: str) -> None:
        """Remove a metric that `--metrics` does not name explicitly, and list it in the report."""
        if key not in self._named_keys and not any(key in names for names in self._omitted_names.values()):
            self.metrics.pop(key, None)
            self._omitted_names.setdefault(reason, []).append(key)

    def rename_scores(self, scores: Mapping[str, Any]) -> dict[str, Any]:
        """Return the evaluator's scores of the selected metrics, under their keys in the report."""
        return {key: scores[source_key] for key, source_key, _ in self._iterate_keys() if source_key in scores}

    def describe_scores(self) -> dict[str, str]:
        """Return the note of each key in the report."""
        notes = {}
        for key, _, direction in self._iterate_keys():
            notes[key] = "; ".join(filter(None, [describe_direction(direction), SCORE_NOTES.get(key)]))
        return notes

    def describe_conventions(self) -> dict[str, str]:
        """Return the report's lines about the neighbour counts and the omitted metrics."""
        conventions = {}
        k = self._k or DEFAULT_K
        neighbor_counts = {key: getattr(metric, "k", None) for key, metric in self.metrics.items()}
        phrases = [f"k = {k}"] if self.uses_k(k) else []
        phrases += [f"k = {count} for {key}" for key, count in neighbor_counts.items() if count not in (None, k)]
        if phrases:
            conventions["neighbours"] = "; ".join(phrases)
        if self._omitted_names:
            conventions["left out"] = "; ".join(
                f"{', '.join(names)} ({reason})" for reason, names in self._omitted_names.items()
            )
        return conventions

    def _get_added_specs(self, named_specs: list[MetricSpec]) -> list[MetricSpec]:
        classes = get_metric_classes()
        names: list[str] = []
        for input_name in self._label_inputs:
            if not any(input_name in classes[spec.name].required_inputs for spec in named_specs):
                names += [name for name in ADDED_METRICS[input_name] if not self._get_missing_flags(name)]
        return create_default_specs(names)

    def _get_missing_flags(self, name: str) -> list[str]:
        required_inputs = get_metric_classes()[name].required_inputs
        return [
            format_flag(input_name)
            for input_name in LABEL_INPUTS
            if input_name in required_inputs and input_name not in self._label_inputs
        ]

    def _add_metric(self, spec: MetricSpec) -> None:
        is_named = spec.key in self._named_keys
        if missing_flags := " and ".join(self._get_missing_flags(spec.name)):
            if is_named:
                raise ValueError(f"{spec.key} needs {missing_flags}.")
            self.omit(spec.key, f"without {missing_flags}")
            return
        for name in spec.options.keys() & self.shared_options.keys():
            if spec.options[name] != self.shared_options[name]:
                flag = DISTANCE_FLAGS.get(name, format_flag(name))
                raise ValueError(f"--metrics {spec.key} conflicts with {flag}, which applies to all metrics.")
        metric_class = get_metric_classes()[spec.name]
        takes_k = self._k is not None and "k" in get_option_names(metric_class)
        metric = spec.create_metric(metric_class, {"k": self._k} if takes_k else {})
        distances = {name: self.shared_options.get(name, getattr(metric, name)) for name in DISTANCE_FLAGS}
        try:
            metric._check_distances(**distances)
        except ValueError:
            if is_named:
                raise
            self.omit(spec.key, "not defined for this distance")
            return
        self.metrics[spec.key] = metric
        self._specs[spec.key] = spec

    def _check_options_are_used(self) -> None:
        option_names = {
            name
            for key, metric in self.metrics.items()
            for name in get_option_names(type(metric)) - self._specs[key].options.keys()
        }
        if self._k not in (None, DEFAULT_K) and "k" not in option_names:
            raise ValueError(f"--k {self._k} has no effect: none of {', '.join(self.metrics)} takes it.")
        if "n_queries" in self.shared_options and not any(
            hasattr(metric, "n_queries") for metric in self.metrics.values()
        ):
            raise ValueError(
                f"--n-queries has no effect: none of {', '.join(self.metrics)} takes it. Use --max-samples instead."
            )

    def _iterate_keys(self) -> Iterator[tuple[str, str, bool | None]]:
        """Yield each score's key in the report, its key in the evaluator, and its direction."""
        for key, metric in self.metrics.items():
            if not metric.result_keys or metric.key is not None:
                yield key, key, metric.higher_is_better
                continue
            for result_key in metric.result_keys:
                source_key = f"{key}_{result_key}"
                yield (
                    source_key if self._specs[key].options else result_key,
                    source_key,
                    metric._get_direction(result_key),
                )
