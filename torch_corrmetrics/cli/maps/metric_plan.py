"""Selection of the metrics of `map` and `dataset`, from the protocol, `--metrics` and the available inputs."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch_corrmetrics
from torch_corrmetrics.cli import format_flag
from torch_corrmetrics.cli.maps.options import ScoringOptions
from torch_corrmetrics.cli.maps.pair_files import TRUTH_INDEX_INPUTS
from torch_corrmetrics.cli.maps.prediction_reader import PredictionReader
from torch_corrmetrics.cli.metric_specs import MetricSpec, check_metric_names, create_default_specs, get_class_names
from torch_corrmetrics.cli.report import OPTIMAL_VALUES, Direction
from torch_corrmetrics.correspondence._core.base import CorrespondenceMetric
from torch_corrmetrics.correspondence._core.distance_metric import DistanceMetric
from torch_corrmetrics.correspondence.protocols import PROTOCOLS, create_protocol_metrics, get_protocol_options

CURVE_KEY = "pck_curve"
DEFAULT_GEODESICS = "dijkstra"
# The settings that a metric outside the protocol takes from the protocol's PCK curve.
SHARED_SETTINGS = {"normalize", "distance", "geodesics", "average", "symmetry", "masked", "t_max", "n_steps"}
# How the user provides the inputs that have no flag of their own name.
INPUT_DESCRIPTIONS = {
    "p2p21": "a vertex map",
    "p2p12": "the reverse map",
    "barycentric_ba": "a barycentric map",
    "points_ba": "a map of points",
    "soft_perm_ba": "a soft map",
    "fmap12": "a functional map",
    "feat_a": "features of A",
    "feat_b": "features of B",
    "scale_a": "`scale_a`, which only the Python interface takes",
}
DATASET_FLAGS = {"--feat-a": "--features", "--evecs-a": "--evecs", "--evals-a": "--evals"}


class MetricPlan:
    """The metrics to run, and how they measure errors.

    Args:
        options: the command's options.
        truth_flag: the option that gives this command a ground truth, for messages.
        needs_curve: whether an output shows the PCK curve.

    Attributes:
        metrics: the candidates by key. `select_metrics` narrows them to those that run for each method.
        curve: the protocol's PCK curve, whose settings are those of its errors.
        geodesics: the geodesic method of the shapes.
    """

    def __init__(self, options: ScoringOptions, truth_flag: str, needs_curve: bool) -> None:
        self.options = options
        self.truth_flag = truth_flag
        if options.t_max is not None and not 0 < options.t_max < math.inf:
            raise ValueError(f"--t-max must be a positive number, but is {options.t_max}.")
        overrides = {"symmetry": options.symmetry, "t_max": options.t_max}
        self._overrides: dict[str, Any] = {name: value for name, value in overrides.items() if value is not None}
        self._protocol_metrics = create_protocol_metrics(options.protocol, **self._overrides)
        self.curve: Any = self._protocol_metrics[CURVE_KEY]
        self.geodesics: Any = self.curve.geodesics or options.geodesics or DEFAULT_GEODESICS
        self._allows_geodesics_option = self.curve.distance == "geodesic" and not self.curve.geodesics
        if options.geodesics not in (None, self.curve.geodesics) and not self._allows_geodesics_option:
            raise ValueError(
                f"--protocol {options.protocol} uses {self.curve.geodesics or self.curve.distance} distances, "
                f"not --geodesics {options.geodesics}."
            )

        protocol_names = [key for key in self._protocol_metrics if key != CURVE_KEY]
        check_metric_names(options.metrics, list(dict.fromkeys([*protocol_names, *get_class_names("correspondence")])))
        self._specs = {spec.key: spec for spec in options.metrics or create_default_specs(protocol_names)}
        self.metrics = {key: self._create_metric(spec) for key, spec in self._specs.items()}
        if needs_curve:
            self.metrics[CURVE_KEY] = self.curve

    def add_metric(self, name: str) -> None:
        """Add a metric with the protocol's settings, unless `--metrics` is set."""
        if not self.options.metrics:
            (self._specs[name],) = create_default_specs([name])
            self.metrics[name] = self._create_metric(self._specs[name])

    def get_reverse_map_usage(self) -> str:
        """Return whether the reverse maps are "required", "optional" or "unused"."""
        input_names = {name for metric in self.metrics.values() for name in _get_used_inputs(metric)}
        if "p2p12" in input_names:
            return "required"
        return "optional" if "fmap21" in input_names else "unused"

    def select_metrics(
        self, readers: Mapping[str, PredictionReader], truth_names: Collection[str]
    ) -> dict[str, dict[str, CorrespondenceMetric]]:
        """Return the metrics that each method's inputs allow. Raises for an option or an input that has no effect."""
        has_truth = "corr_a" in truth_names
        if self.options.symmetry and not has_truth:
            raise ValueError(f"--symmetry needs a ground truth. Pass it as {self.truth_flag}.")
        inputs = {
            method: (*reader.input_names, *truth_names, "shape_a", "shape_b") for method, reader in readers.items()
        }
        selections = {
            method: {
                key: metric
                for key, metric in self.metrics.items()
                if not metric._input_requirements.describe_missing_inputs(input_names)
            }
            for method, input_names in inputs.items()
        }
        for spec in self.options.metrics:
            if not any(spec.key in metrics for metrics in selections.values()):
                missing_inputs = self._describe_missing_inputs(self.metrics[spec.key], next(iter(inputs.values())))
                raise ValueError(f"--metrics {spec.key} needs {missing_inputs}.")
        for method, metrics in selections.items():
            if not metrics.keys() - {CURVE_KEY}:
                raise ValueError(self._explain_empty_selection(method, readers[method], inputs[method]))
            self._check_inputs_are_used(readers[method], metrics, truth_names)
        self.metrics = {
            key: metric for key, metric in self.metrics.items() if any(key in keys for keys in selections.values())
        }
        self._check_options_are_used()
        return selections

    def iterate_scores(self) -> Iterator[tuple[str, CorrespondenceMetric, Direction]]:
        """Yield the key, the metric and the direction of every scalar score."""
        for key, spec in self._specs.items():
            metric = self.metrics.get(key)
            if metric is None:
                continue
            if metric.result_keys and metric.key is None:
                for result_key in metric.result_keys:
                    yield f"{key}_{result_key}", metric, metric._get_direction(result_key)
            else:
                yield key, metric, OPTIMAL_VALUES.get(spec.name, metric.higher_is_better)

    def get_error_settings(self, has_points: bool) -> dict[str, Any]:
        """Return the protocol's options for `plot.mesh_error`. A map of points has only Euclidean errors."""
        settings = {name: getattr(self.curve, name) for name in ("normalize", "distance", "geodesics", "symmetry")}
        return settings | {"distance": "euclidean", "geodesics": None} if has_points else settings

    def rewrite_advice(self, message: str) -> str:
        """Remove the advice to use Python arguments from a library's message, and add what the command allows."""
        shortened = re.sub(r"(, or use|\. Use) (\w+=)?'[^.]*", "", message)
        suggests_dijkstra = self._allows_geodesics_option and "'dijkstra'" in message and "'dijkstra'" not in shortened
        shortened = re.sub(r"geodesics='(\w+)'", r"the \1 method", shortened)
        return f"{shortened} Use --geodesics dijkstra." if suggests_dijkstra else shortened

    def _create_metric(self, spec: MetricSpec) -> CorrespondenceMetric:
        """Construct a metric with the protocol's settings, overridden by the options of its entry."""
        template = self._protocol_metrics.get(spec.name)
        if template is None:
            template = self.curve
            metric_class = getattr(torch_corrmetrics, get_class_names("correspondence")[spec.name])
            setting_names = SHARED_SETTINGS if issubclass(metric_class, DistanceMetric) else set()
        elif spec.options:
            metric_class = type(template)
            protocol = PROTOCOLS[self.options.protocol]
            setting_names = {*protocol.settings, *protocol.fixed.get(spec.name, ()), *self._overrides}
        else:
            return template
        defaults = {name: getattr(template, name) for name in setting_names & get_protocol_options(metric_class)}
        if spec.options.get("distance") == "euclidean":
            defaults.pop("geodesics", None)
        return spec.create_metric(metric_class, defaults)

    def _describe_missing_inputs(self, metric: CorrespondenceMetric, input_names: tuple[str, ...]) -> str:
        descriptions = INPUT_DESCRIPTIONS | {"corr_a": self.truth_flag}
        return re.sub(
            r"`(\w+)`",
            lambda match: descriptions.get(match[1], format_flag(match[1])),
            metric._input_requirements.describe_missing_inputs(input_names),
        )

    def _explain_empty_selection(self, method: str, reader: PredictionReader, input_names: tuple[str, ...]) -> str:
        subject = f"No score of --protocol {self.options.protocol} applies" + (f" to {method}" if method else "")
        if "corr_a" not in input_names:
            return f"{subject}: it needs a ground truth. Pass it as {self.truth_flag}."
        if reader.form == "points":
            return f"{subject}: points have only Euclidean errors. Pass --metrics euclidean_error, or --protocol dpc."
        if "p2p21" not in reader.input_names:
            return f"{subject}: a functional map needs the shapes' eigenvectors."
        key = next(iter(self.metrics))
        return f"{subject}: {key} needs {self._describe_missing_inputs(self.metrics[key], input_names)}."

    def _check_inputs_are_used(
        self, reader: PredictionReader, metrics: Mapping[str, CorrespondenceMetric], truth_names: Collection[str]
    ) -> None:
        used_names = {name for metric in metrics.values() for name in _get_used_inputs(metric)}
        used_names |= {*TRUTH_INDEX_INPUTS, "cross_category", "p2p21", "p2p12", "fmap21", *reader.get_map_inputs()}
        if unused_names := {*truth_names, *reader.input_names} - used_names:
            flag = format_flag(min(unused_names))
            if self.truth_flag == "--corr":  # `dataset` has one flag for the arrays of both shapes
                flag = DATASET_FLAGS.get(flag, flag)
            raise ValueError(
                f"{flag} has no effect on the scores of --protocol "
                f"{self.options.protocol} for these files: {', '.join(key for key in metrics if key != CURVE_KEY)}."
            )

    def _check_options_are_used(self) -> None:
        """A value that equals the default is accepted even if no metric takes it."""
        default_curve: Any = create_protocol_metrics(self.options.protocol)[CURVE_KEY]
        defaults = {
            "t_max": default_curve.t_max,
            "symmetry": None,
            "geodesics": default_curve.geodesics or DEFAULT_GEODESICS,
        }
        for name, default in defaults.items():
            value = getattr(self.options, name)
            if value not in (None, default) and not any(self._uses_option(key, name, value) for key in self.metrics):
                raise ValueError(
                    f"{format_flag(name)} {value} has no effect: none of {', '.join(self.metrics)} takes it."
                )

    def _uses_option(self, key: str, name: str, value: Any) -> bool:
        metric = self.metrics[key]
        if name == "geodesics":  # a setting of the shapes, which a metric's own `geodesics` overrides
            return isinstance(metric, DistanceMetric) and metric.distance == "geodesic" and metric.geodesics is None
        return getattr(metric, name, None) == value


def _get_used_inputs(metric: CorrespondenceMetric) -> set[str]:
    """Return the inputs that affect a metric's score."""
    names = set(metric._input_requirements.used)
    return names if getattr(metric, "masked", True) else names - {"mask_a"}
