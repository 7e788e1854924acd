"""The base class of the evaluators, which compute several metrics of one family from one copy of the data."""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, override

from torch_corrmetrics._exports import to_snake_case
from torch_corrmetrics._metric import migrations
from torch_corrmetrics._metric.base import GatheredState, TableMetric


@migrations.add_removed_methods
class Evaluator[M: TableMetric](TableMetric):
    """Assigns a key to each score of several metrics. A subclass lists this before the class that stores its rows.

    Attributes:
        metrics: the metrics by name. They provide formulas and options but store no rows, so they are not submodules.

    Args:
        metrics: a list, keyed by the metrics' snake-case names, or a dict. A metric that returns a dict adds its own
            keys, as `<name>_<key>` if `metrics` is a dict.
        family: the base class of all `metrics`.
        kwargs: the options of `TableMetric`. All metrics use one `backend`: this one, or the first they set.
    """

    def __init__(self, metrics: Sequence[M] | Mapping[str, M], family: type[M], **kwargs: Any) -> None:
        self.metrics = _name_metrics(metrics, family)
        # For each result key, the name of its metric and that metric's own key, which is None for a single score.
        self._sources: dict[str, tuple[str, str | None]] = {}
        for name, metric in self.metrics.items():
            if metric.key is not None or not metric.result_keys:
                self._register_key(name, name, None)
                continue
            for key in metric.result_keys:
                self._register_key(f"{name}_{key}" if isinstance(metrics, Mapping) else key, name, key)
        self.result_keys = {
            result_key: self.metrics[name].higher_is_better if key is None else self.metrics[name]._get_direction(key)
            for result_key, (name, key) in self._sources.items()
            if not self.metrics[name].is_curve
        }
        backends = [kwargs.get("backend", "auto"), *(metric.backend for metric in self.metrics.values())]
        kwargs["backend"] = next((backend for backend in backends if backend != "auto"), "auto")
        super().__init__(**kwargs)

    def curves(self) -> dict[str, Any]:
        """Return the results of the metrics that are curves. Like `compute`, every rank must call it."""
        curve_keys = self._sources.keys() - set(self.result_keys)
        return self._compute_synchronized(lambda rows: self._compute_report(rows, curve_keys))

    @abstractmethod
    def _has_score(self, key: str, columns: Collection[str]) -> bool:
        """Return whether a table with these `columns`, of which there is at least one, has the inputs for `key`."""

    @abstractmethod
    def _compute_members(self, rows: GatheredState, members: Mapping[str, M], **choices: Any) -> dict[str, Any]:
        """Return each metric's `_compute_or_nan` by name, computing what they have in common once."""

    def _is_same_score(self, first: tuple[M, str | None], second: tuple[M, str | None]) -> bool:
        """Return whether two `(metric, key)` pairs denote the same score, so that they may share a result key."""
        return False

    @override
    def _get_present_keys(self, columns: Collection[str]) -> Collection[str]:
        return [key for key in self.result_keys if not columns or self._has_score(key, columns)]

    @override
    def _compute_score(self, rows: GatheredState) -> dict[str, Any]:
        return self._compute_report(rows, self.result_keys if self.key is None else [self.key])

    def _compute_report(self, rows: GatheredState, keys: Collection[str], **choices: Any) -> dict[str, Any]:
        """Return the scores for those `keys` whose inputs are in `rows`. `choices` go to `_compute_members`."""
        sources = {
            result_key: source
            for result_key, source in self._sources.items()
            if result_key in keys and (not rows.columns or self._has_score(result_key, rows.columns))
        }
        results = self._compute_members(rows, {name: self.metrics[name] for name, _ in sources.values()}, **choices)
        report = {}
        for result_key, (name, key) in sources.items():
            result = results[name]
            if key is None and isinstance(result, dict):
                raise TypeError(f"The metric {name!r} returns a dict, so it must list its keys in `result_keys`.")
            if key is None:
                report[result_key] = result
            elif key in result:
                report[result_key] = result[key]
        return report

    def _register_key(self, result_key: str, name: str, key: str | None) -> None:
        first_name, first_key = self._sources.setdefault(result_key, (name, key))
        if first_name == name or self._is_same_score((self.metrics[first_name], first_key), (self.metrics[name], key)):
            return
        raise ValueError(
            f"The metrics {first_name!r} and {name!r} give different scores under the key {result_key!r}. "
            "Pass `metrics` as a dict, with a distinct name for each."
        )


def _name_metrics[M: TableMetric](metrics: Sequence[M] | Mapping[str, M], family: type[M]) -> dict[str, M]:
    if not isinstance(metrics, Mapping | list | tuple):
        raise TypeError(f"`metrics` must be a list or dict of {family.__name__} objects, but got {metrics!r}.")
    if not metrics:
        raise ValueError(f"`metrics` must hold at least one metric, but got {metrics!r}.")
    if isinstance(metrics, Mapping):
        items = list(metrics.items())
    else:
        items = [(to_snake_case(type(metric).__name__), metric) for metric in metrics]
    metrics_by_name: dict[str, M] = {}
    for name, metric in items:
        if not isinstance(metric, family) or not isinstance(name, str):
            raise TypeError(f"`metrics` must hold {family.__name__} objects under string keys, but holds {metric!r}.")
        if name in metrics_by_name:
            raise ValueError(f"`metrics` holds two of {type(metric).__name__}. Pass a dict, to give each its own key.")
        metrics_by_name[name] = metric
    return metrics_by_name
