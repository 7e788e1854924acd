"""Creating an evaluator's metrics from their names, and checking that some metric uses each option."""

from collections.abc import Collection, Mapping
from typing import Any

from torch_corrmetrics._metric.inputs import check_choice
from torch_corrmetrics.embedding._core import names
from torch_corrmetrics.embedding._core.base import EmbeddingMetric
from torch_corrmetrics.embedding._core.per_sample import PerSampleMetric

QUERY_OPTIONS = ("n_queries", "seed")  # the evaluator applies these itself, also to metrics passed as objects


def create_members(metrics: Any, options: Mapping[str, Any]) -> Any:
    """Return the list or dict `metrics` with a metric in place of each name. Each gets the `options` that it takes."""
    if not isinstance(metrics, Mapping | list | tuple):
        return metrics  # `Evaluator` reports the error
    entries = list(metrics.values() if isinstance(metrics, Mapping) else metrics)
    used_options: set[str] = set()
    members = []
    for entry in entries:
        if not isinstance(entry, str):
            members.append(entry)
            continue
        check_choice("metrics", entry, names.get_metric_classes())
        metric_class = names.get_metric_classes()[entry]
        member_options = {name: value for name, value in options.items() if _takes_option(metric_class, name, value)}
        members.append(metric_class(**member_options))
        used_options.update(member_options)
    if members and all(isinstance(member, EmbeddingMetric) for member in members):
        for name in sorted(options.keys() - used_options):
            _check_unused_option(name, options[name], members)
    return dict(zip(metrics, members, strict=True)) if isinstance(metrics, Mapping) else members


def _takes_option(metric_class: type[EmbeddingMetric], name: str, value: Any) -> bool:
    if name in QUERY_OPTIONS and metric_class._takes_queries:
        return False
    if name == "average" and issubclass(metric_class, PerSampleMetric):
        return value is None or value in metric_class._get_average_choices()
    return name in names.get_option_names(metric_class)


def _check_unused_option(name: str, value: Any, members: Collection[EmbeddingMetric]) -> None:
    """Raise unless an option that was forwarded to no metric changes nothing that the caller could expect."""
    if name == "seed" or (name == "n_queries" and any(member._takes_queries for member in members)):
        return
    member_values = [getattr(member, name, None) for member in members if _takes_option(type(member), name, value)]
    if value in member_values or (name == "average" and value is None and "none" in member_values):
        return
    if member_values:
        raise TypeError(f"`{name}` goes only to metrics that are given by name. Pass it to the metric itself.")
    if value != names.get_member_option_defaults()[name]:
        class_names = ", ".join(dict.fromkeys(type(member).__name__ for member in members))
        raise ValueError(f"`{name}={value!r}` has no effect, because none of the metrics takes it: {class_names}.")
